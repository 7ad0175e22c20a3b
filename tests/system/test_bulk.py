"""`encode --prompts` on many prompts: order, memory, truncation, and being killed."""

import json
import re
import signal
import subprocess
import sys
import tempfile
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file
from seeded_models import reference, seeded
from support import eventually, relative_error
from tiny_tokenizers import clip_tokenizer, qwen_tokenizer

from meta_backend.cli.main import main
from meta_backend.io.outputs.partial_output import PartialOutput
from meta_backend.tasks import bulk
from meta_backend.tasks.encoder_spec import EncoderSpec


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    model, folder = seeded("clip-g"), tmp_path_factory.mktemp("clip")
    model.save_pretrained(folder)
    return model, clip_tokenizer(folder), folder


def prompts(count):
    rng = np.random.default_rng(0)
    return [" ".join(rng.choice(["fox", "snow", "dusk", "old", "red"], rng.integers(1, 13))) for _ in range(count)]


def test_every_field_in_input_order_with_truncation_reported(ray_meshes, clip, tmp_path, monkeypatch, capsys):
    (model, tokenizer, folder), texts = clip, prompts(70)
    monkeypatch.setattr(bulk, "WINDOW", 32)
    monkeypatch.setattr(bulk, "_BATCH_TOKENS", 60)
    (tmp_path / "p.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    ray_meshes(1)  # Ray is up already
    options = ["--column", "text", "--layers=-2,-1", "--pad-to", "12", "--zero-padding", "--devices", "2xcpu"]
    assert (
        main(["encode", str(folder), "--prompts", f"{tmp_path}/p.jsonl", *options, "-o", f"{tmp_path}/o.safetensors"])
        == 0
    )

    saved, tokens = (
        load_file(tmp_path / "o.safetensors"),
        tokenizer(texts, padding=True, truncation=True, max_length=12),
    )
    cut = [len(ids) > 12 for ids in tokenizer(texts).input_ids]
    assert (saved["input_ids"].tolist(), saved["truncated"].tolist()) == (tokens.input_ids, cut)
    assert (
        f"{sum(cut)} of 70 prompts were truncated to 12 tokens (line {cut.index(True) + 1} of"
        in capsys.readouterr().err
    )
    expected, mask = reference(model, tokens.input_ids, tokens.attention_mask), saved["attention_mask"][..., None]
    assert relative_error(saved["hidden_states"], expected["hidden_states"][-2:] * mask) < 1e-5
    assert relative_error(saved["last_hidden_state"], expected["last_hidden_state"] * mask) < 1e-5
    assert relative_error(saved["text_embeds"], expected["text_embeds"]) < 1e-5
    assert sorted(path.name for path in tmp_path.iterdir()) == ["o.safetensors", "p.jsonl"]


def test_it_resumes_after_a_kill_and_spares_the_old_output(clip, tmp_path, capsys):
    (model, tokenizer, folder), texts = clip, prompts(6000)
    (tmp_path / "p.txt").write_text("\n".join(texts))
    output, record = tmp_path / "o.npy", tmp_path / "o.npy.partial.json"
    output.write_text("old")
    arguments = ["encode", str(folder), "--prompts", str(tmp_path / "p.txt"), "-o", str(output), "--devices", "cpu"]
    with subprocess.Popen([sys.executable, "-m", "meta_backend", *arguments], stderr=subprocess.DEVNULL) as first:
        try:
            assert eventually(record.exists, 120)
            first.send_signal(signal.SIGSTOP)
            assert main(arguments) == 2
            assert "another process is writing" in capsys.readouterr().err
        finally:
            first.kill()
    done = json.loads(record.read_text())["done"]
    assert 0 < done < len(texts)
    assert output.read_text() == "old"

    assert main([*arguments, "--no-mask-padding"]) == 2
    assert "unfinished work of other prompts, options or weights" in capsys.readouterr().err
    assert main(arguments) == 0
    assert f"resuming: {done} of 6000" in capsys.readouterr().err
    tokens = tokenizer(texts, padding=True)
    expected = reference(model, tokens.input_ids, tokens.attention_mask)["last_hidden_state"]
    assert max(map(relative_error, np.load(output), expected)) < 1e-5
    assert not list(tmp_path.glob("*partial*"))


@pytest.fixture
def interrupted(tmp_path, monkeypatch, capsys):
    """`interrupted(**settings)` runs a job on a Qwen3 until Ctrl-C. It returns the model and the command."""

    def run(**settings):
        model = seeded("qwen3", **settings)
        model.save_pretrained(tmp_path / "model")
        qwen_tokenizer(tmp_path / "model")
        command = ["encode", str(tmp_path / "model"), *prompts(8), "--devices", "cpu", "-o", str(tmp_path / "o.npy")]
        write = PartialOutput.write

        def write_and_stop(*arguments):
            write(*arguments)
            raise KeyboardInterrupt

        monkeypatch.setattr(bulk, "_BATCH_TOKENS", 60)
        with monkeypatch.context() as patch:
            patch.setattr(PartialOutput, "write", write_and_stop)
            assert main(command) == 130
        return model, command

    return run


def edit_json(path, **changes):
    before = path.read_text()
    path.write_text(json.dumps({key: x for key, x in (json.loads(before) | changes).items() if x is not None}))
    return before


def test_ctrl_c_says_that_a_rerun_resumes_but_not_with_other_settings(interrupted, tmp_path, capsys):
    model, command = interrupted()
    assert re.search(r"interrupted; [1-7] of 8 prompts are done, .* again resumes", capsys.readouterr().err)

    config = tmp_path / "model/config.json"
    for key, change in (("rope_theta", {"rope_parameters": {"rope_theta": 50.0}}), ("is_causal", {"is_causal": False})):
        original = edit_json(config, **change)
        assert main(command) == 2
        assert re.search(f"another value of .*'{key}'", capsys.readouterr().err)
        config.write_text(original)

    edit_json(config, transformers_version="9.0", use_cache=False)
    assert main(command) == 0
    assert "resuming" in capsys.readouterr().err
    tokens = qwen_tokenizer()(prompts(8), padding=True)
    expected = reference(model, tokens.input_ids, tokens.attention_mask)["last_hidden_state"]
    assert relative_error(np.load(tmp_path / "o.npy"), expected) < 1e-5


def test_rows_that_were_computed_wrongly_or_by_a_newer_version_are_not_resumed(interrupted, tmp_path, capsys):
    _, command = interrupted(is_causal=False)
    for version, message in ((1, "computed this model wrongly"), (3, "newer meta-backend")):
        original = edit_json(tmp_path / "o.npy.partial.json", version=version)
        assert main(command) == 2
        assert message in capsys.readouterr().err
        assert (tmp_path / "o.npy.partial").exists()
        (tmp_path / "o.npy.partial.json").write_text(original)


@pytest.fixture
def small_disk(tmp_path):
    """A folder with room for 64 KiB."""
    (folder := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", folder], timeout=30).returncode:
        pytest.skip("needs the privileges to mount a file system")
    yield folder
    subprocess.run(["umount", "--lazy", folder], timeout=30, check=True)


@pytest.mark.parametrize(
    ("count", "message"),
    [
        (5000, r"cannot keep the prompts' tokens .* No space left on device \(it takes at least [\d.]+ kB, .* free"),
        (100, r"o\.npy needs [\d.]+ [kM]B, but its disk has [\d.]+ kB free"),
    ],
)
def test_a_full_disk_gets_a_message_with_its_sizes(clip, small_disk, capsys, count, message):
    assert main(["encode", str(clip[2]), *prompts(count), "-o", str(small_disk / "o.npy")]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not list(small_disk.iterdir())


def test_memory_does_not_grow_with_the_prompts_and_batches_are_of_like_length(clip, monkeypatch):
    spec, texts = EncoderSpec(clip[2], tokenizer=clip[2]), prompts(50)
    monkeypatch.setattr(bulk, "WINDOW", 500)

    def peak(count):
        tracemalloc.start()
        with tempfile.TemporaryFile() as spool:
            stream = (("", texts[index % 50]) for index in range(count))
            job, seen = bulk.BulkJob(spec, stream, False, bulk.BulkOptions(zero_padding=True), spool), 0
            for rows, batch in job.batches():
                assert (np.diff(batch.mask.sum(1)) <= 0).all()
                seen += len(rows)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert seen == count
        return most

    assert peak(10000) < 1.2 * peak(1000)


def test_a_disk_that_is_too_small_is_refused_at_once(small, tmp_path, capsys):
    (tmp_path / "p.txt").write_text("a\n" * 100_000)
    arguments = [str(small), "--prompts", str(tmp_path / "p.txt"), "--pad-to", "65536", "--layers", "0,1,2,3,4,5,6,7"]
    assert main(["encode", *arguments, "-o", str(tmp_path / "o.npy")]) == 2
    assert re.search(r"needs 107\.4 TB, but its disk has [\d.]+ .B free", capsys.readouterr().err)
    assert [path.name for path in tmp_path.iterdir()] == ["p.txt"]
