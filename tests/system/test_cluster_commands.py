"""Runs on_two_hosts/, which follows docs/clusters.md in namespaces with no route outside."""

import os
import subprocess
import sys

import numpy as np
import pytest
import seeded_pipelines
from PIL import Image
from support import ROOT

from meta_backend.cli.main import main
from meta_backend.io.outputs.png_file import settings_of
from testbed import nodes


@pytest.mark.timeout(400)
def test_the_manual_on_two_hosts_gives_the_picture_of_one_device(small, tmp_path, monkeypatch):
    if not nodes.can_isolate():
        pytest.skip("needs the privileges to make network namespaces")
    # A folder with the name of the manual's model stands in for it, so that the command runs as it is written.
    model = tmp_path / "head/black-forest-labs/FLUX.1-schnell"
    seeded_pipelines.pipeline("FLUX.1").save_pretrained(model)

    cases = "tests/system/on_two_hosts/cases.py"
    command = [*nodes.ISOLATED, sys.executable, "-m", "pytest", "-qx", "--durations=0", cases]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environment |= {"SMALL": str(small), "HOSTS": str(tmp_path)}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=390)
    print(done.stdout, done.stderr)
    assert done.returncode == 0

    for name in ("DIFFUSERS_VERBOSITY", "TRANSFORMERS_VERBOSITY"):  # the command would leave them set
        monkeypatch.setenv(name, "error")
    found, alone = Image.open(tmp_path / "head/fox.png"), tmp_path / "alone.png"
    seed = str(settings_of(found)["seed"])
    flags = ["--steps", "4", "--devices", "cpu", "--seed", seed, "-o", str(alone)]
    assert main(["generate", str(model), "a red fox in snow", *flags]) == 0
    assert np.abs(np.asarray(found, int) - np.asarray(Image.open(alone), int)).max() <= 1
