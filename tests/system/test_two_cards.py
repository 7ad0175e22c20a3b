"""Two cards on a machine that has none: Ray's logical GPUs, real actors, and an NCCL that fails on request."""

import os
import re
import shutil
from pathlib import Path

import fake_cards
import numpy as np
from support import relative_error, run_python, save_seeded_t5, transformers_encoder, transformers_states

import meta_backend as mb
from testbed.servers import Program

COMMAND = "import sys, fake_cards; fake_cards.install(); from meta_backend.cli.main import main; sys.exit(main())"


def test_meshes_and_the_fall_back_from_nccl(tmp_path):
    cases = Path(__file__).with_name("on_fake_cards") / "cases.py"
    arguments = ("-m", "pytest", cases, "-q", "--noconftest", "-p", "no:cacheprovider")
    done = run_python(*arguments, env=os.environ | fake_cards.environment(tmp_path))
    assert done.returncode == 0, done.stdout + done.stderr


def test_two_served_models_each_span_both_cards(tmp_path):
    first = save_seeded_t5(tmp_path / "first")
    second = shutil.copytree(first, tmp_path / "second")
    ids = np.arange(1, 9)[None]
    expected = transformers_states(transformers_encoder(first), ids)
    (tmp_path / "fault").write_text("is missing")
    arguments = ("serve", first, second, "--policy", "tensor", "--port", "0")
    with Program("-c", COMMAND, *arguments, **fake_cards.environment(tmp_path)) as server:
        url = server.says(r"ready at (\S+)")
        for name in ("first", "second"):
            assert relative_error(mb.connect(url, name).encode(input_ids=ids).last_hidden_state, expected) < 1e-4
        assert sorted(path.read_text() for path in tmp_path.glob("opened-*")) == ["4", "4", "7", "7"]
        assert "the same card" not in server.output
        warned = re.findall(r"(\w+): NCCL cannot be used.*libnccl was not found", server.output)
        assert sorted(warned) == ["first", "second"]
