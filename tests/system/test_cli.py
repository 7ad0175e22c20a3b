import json
import os
import re
import shlex

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import ROOT, relative_error, run_python, transformers_encoder, transformers_states

import meta_backend as mb
from meta_backend.cli import main as cli
from meta_backend.cli.main import main


def test_encode_with_check_and_profile(small, tmp_path):
    (tmp_path / "prompts.txt").write_text("second\n\nand a third prompt\n")
    options = ["--devices", "2xcpu", "--threads", "1", "--policy", "tensor", "--pad-to", "16", "--check", "--profile"]
    arguments = ["google/flan-t5-small", *options, "first", "--prompts", "prompts.txt", "-o", "out.safetensors"]
    done = run_python("-m", "meta_backend", "encode", *arguments, cwd=tmp_path)
    assert done.returncode == 0, done.stderr

    saved = load_file(tmp_path / "out.safetensors")
    assert saved["attention_mask"].sum(1).tolist() == [2, 2, 6]
    expected = transformers_states(transformers_encoder(small), saved["input_ids"], saved["attention_mask"])
    assert relative_error(saved["last_hidden_state"], expected) < 1e-4
    assert "loading" in done.stderr
    assert len(re.findall(r"\(cpu\) +1 +70\.7 MB +50\.0%", done.stdout)) == 2
    assert 0 < float(re.search(r"relative L2 error = (\S+),", done.stdout)[1]) < 1e-5
    assert len(re.findall(r"all_reduce +17 ", done.stdout)) == 2
    events = json.loads((tmp_path / "out.trace.json").read_text())["traceEvents"]
    assert sorted(event["pid"] for event in events if event["name"] == "attention") == [1] * 8 + [2] * 8


def test_encode_to_npy(meshes, small_gguf, tmp_path):
    flags = ["--pad-to", "9", "--no-mask-padding", "--zero-padding", "--precision", "exact", "--kernel", "blas"]
    expected = mb.load(small_gguf, meshes(1), precision="exact").encode(
        "fox", pad_to=9, mask_padding=False, zero_padding=True
    )
    assert main(["encode", str(small_gguf), "fox", *flags, "-o", str(tmp_path / "out.npy")]) == 0
    assert relative_error(np.load(tmp_path / "out.npy"), expected.last_hidden_state) < 1e-5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no prompts"),
        (["--prompts", "missing.txt"], "cannot read the prompts"),
        (["a", "--devices", "two"], "not a supported device"),
        (["a", "--policy", "tensr"], "did you mean 'tensor'"),
        (["a", "--kernel", "fast"], "no kernel 'fast'"),
        (["a", "--encoding", "cp1252"], "--encoding names the encoding of --prompts"),
        (["a", "-o", "out.txt"], "end its name in .npy"),
        (["a", "-o", "missing/out.npy"], "cannot write"),
    ],
)
def test_a_mistake_gets_one_line_and_spares_the_old_output(small, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out.npy").write_text("old")
    assert main(["encode", str(small), "-o", "out.npy", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert (tmp_path / "out.npy").read_text() == "old"


def test_negative_layers_and_a_table_from_excel(meshes, small, tmp_path, capsys):
    (tmp_path / "p.csv").write_text("id;prompt\n1;“café” €5\n", encoding="cp1252")
    command = ["encode", str(small), "--prompts", str(tmp_path / "p.csv"), "--column", "prompt", "--layers", "-2,-1"]
    command += ["--devices", "cpu", "-o", str(tmp_path / "out.npy")]
    assert main(command) == 2
    assert "--encoding" in capsys.readouterr().err

    expected = mb.load(small, meshes(1)).encode("“café” €5", layers=[-2, -1]).hidden_states
    assert main([*command, "--encoding", "cp1252"]) == 0
    assert relative_error(np.load(tmp_path / "out.npy"), expected) < 1e-5


def test_encode_points_an_audio_model_to_its_own_command(tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_tts_tokenizer_12hz"}')
    for model, command in (("en_US-john-medium", "speak"), (str(tmp_path), "encode-audio")):
        assert main(["encode", model, "a fox", "-o", str(tmp_path / "out.npy")]) == 2
        assert f"`meta-backend {command}`" in capsys.readouterr().err


def test_each_help_has_an_example_that_its_command_accepts(capsys):
    for name, parser in cli._commands().items():
        with pytest.raises(SystemExit):
            main([name, "--help"])
        program, command, *arguments = shlex.split(capsys.readouterr().out.partition("example:")[2])
        assert (program, command) == ("meta-backend", name)
        cli._parse(name, parser, arguments)


def test_plan_loads_neither_ray_nor_ggml_and_downloads_no_weights(tmp_path):
    script = (
        "import sys; from meta_backend.cli.main import main;"
        "from meta_backend.cli import plan_report; plan_report.usable_cores = lambda allowed: 8;"
        "assert main(['plan', 'google/flan-t5-base', '--devices', '8xcpu']) == 0;"
        "assert not {'ray', 'ggml', 'torch'} & set(sys.modules)"
    )
    done = run_python("-c", script, env=os.environ | {"HF_HUB_CACHE": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 1e6
    assert re.search(r"block\.\{0\.\.11\}\.layer\.1\.DenseReluDense\.wo\.weight .* split dim 1: 8 x 256", done.stdout)
    assert re.search(r"reduce_scatter .*\{0\.\.11\}.*o\.weight +12 +786\.4 kB", done.stdout)
    assert "but every device would hold all the weights" in done.stdout


def test_devices(capsys):
    assert main(["devices", "--json", "--threads", "1"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["devices"][0]["name"] == "cpu"
    assert {"F32", "Q4_K"} <= {choice["type"] for choice in report["kernels"]}
    assert all(choice["tried"][choice["default"]] >= choice["tried"][choice["exact"]] for choice in report["kernels"])
    assert main(["devices", "--threads", "1"]) == 0
    assert re.search(r"F16 .*ggml overflows", capsys.readouterr().out)


def test_smoke():
    done = run_python(ROOT / "smoke/meta_smoke.py")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("out length: cpu=512 meta=512") == 4
    assert done.stdout.endswith("RESULT: PASS\n")
