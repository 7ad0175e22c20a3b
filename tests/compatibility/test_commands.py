"""Scripts that run the release's commands, and read the files that it wrote."""

import importlib.metadata
import io
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import soundfile
from safetensors import safe_open
from safetensors.numpy import load_file

from meta_backend.cli.main import main

from . import release
from .models import VOICE
from .release import AUDIO, CODES, SENTENCE, STORED, assert_close, assert_encoding, assert_result

COMMANDS = ["encode", "speak", "encode-audio", "decode-audio", "serve", "fetch", "plan", "devices"]
PROMPTS = shlex.join(release.PROMPTS)
ONE_DEVICE = "--devices cpu --threads 1"
EVERY_SPLITTING_FLAG = "--devices 2xcpu --threads 1 --grid 2 --ratios 2,1 --memory 2GB,2GB --wait 5"
BULK_JOBS = {
    "bulk.safetensors": "pipeline --component text_encoder_2 --prompts prompts.csv --column caption --pad-to 8",
    "bulk.npy": "llama --prompts prompts.txt --chat --layers=1,-1 --zero-padding --quantize q8_0 --precision exact",
}
PLANS = {
    "plan-policy.json": "t5-without-tokenizer --devices 2xcpu --policy policy.toml --tokens 16 --batch 2",
    "plan-grid.json": "t5-without-tokenizer --devices 4xcpu --grid 2x2 --policy grid-policy.toml",
    "plan-hardware.json": "pipeline --component text_encoder_2 --hardware hardware.toml --policy mirrored",
    "plan-layers.json": "llama --devices 2xcpu --policy layers --quantize q8_0 --memory 1GB --ratios 1,1",
}
# A better planner may move other tensors, and predict other times.
PLANNED = ("reason", "warnings", "activation_bytes", "collectives", "candidates")


def exit_code(line):
    try:
        return main(shlex.split(line))
    except SystemExit as stop:
        return stop.code


@pytest.fixture
def run(capfdbinary):
    """Runs a command that must succeed, and returns its standard output."""

    def run(line):
        code = exit_code(line)
        output, errors = capfdbinary.readouterr()
        assert code == 0, errors.decode()
        return output

    return run


def start(line, **options):
    return subprocess.Popen([sys.executable, "-m", "meta_backend", *shlex.split(line)], **options)


def test_the_entry_point_the_version_and_the_help(run):
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="meta-backend")
    assert script.load() is main
    assert run("--version").decode().split() == ["meta-backend", importlib.metadata.version("meta-backend")]
    for command in COMMANDS:
        assert command.encode() in run("--help")
        assert f"meta-backend {command}".encode() in run(f"{command} -h")


def test_encode_with_every_flag(mesh, run):
    model = "t5-without-tokenizer --tokenizer pipeline/tokenizer_2 --precision exact --kernel blas"
    flags = f"{EVERY_SPLITTING_FLAG} --policy tensor --pad-to 8 --no-mask-padding --check --profile"
    printed = run(f"encode {model} {flags} {PROMPTS} --output out.safetensors").decode()
    assert_encoding("t5 unmasked", load_file("out.safetensors"))
    assert float(re.search(r"relative L2 error = ([-+.e\d]+)", printed)[1]) < 1e-4
    trace = json.loads(Path("out.trace.json").read_text())
    assert any(event["ph"] == "X" and event["dur"] > 0 for event in trace["traceEvents"])


def test_encode_a_chat_from_json_lines(mesh, run):
    chat = "--chat-option 'system=at dusk' --chat-option enable_thinking=false"
    run(f"encode llama --prompts prompts.jsonl --column text {chat} {ONE_DEVICE} -o out.npy")
    assert_close(np.load("out.npy"), release.results()["llama system.last_hidden_state"])


def read_output(path):
    return {"states": np.load(path)} if str(path).endswith(".npy") else load_file(path)


@pytest.mark.parametrize("name", BULK_JOBS)
def test_an_unfinished_output_resumes_and_keeps_its_rows(mesh, run, name):
    # A number in a finished row is changed, so that computing that row again would show.
    expected = read_output(STORED / name)
    field = "states" if name.endswith(".npy") else "last_hidden_state"
    unfinished = Path(f"{name}.partial").read_bytes()
    first_token = expected[field].reshape(-1, 32)[0]
    place = unfinished.index(first_token.tobytes())
    first_token[0] += 1
    Path(f"{name}.partial").write_bytes(unfinished[:place] + first_token[:1].tobytes() + unfinished[place + 4 :])
    Path(name).unlink()

    assert exit_code(f"encode {BULK_JOBS[name]} 'one more prompt' {ONE_DEVICE} -o {name}") == 2
    run(f"encode {BULK_JOBS[name]} {ONE_DEVICE} -o {name}")
    found = read_output(name)
    for key, array in expected.items():
        assert_close(found[key], array)
    assert not list(Path().glob(f"{name}.partial*"))
    if name.endswith(".safetensors"):
        with safe_open(name, "np") as file:
            assert file.metadata()["format_version"] == "1"


def test_speak(voice, run):
    expected = voice.speak(SENTENCE, speed=2.0, seed=1)
    run(f"speak voice.onnx '{SENTENCE}' --speed 2 --speaker 0 --seed 1 {ONE_DEVICE} --policy time -o out.wav")
    samples, rate = soundfile.read("out.wav", dtype="float32")
    assert (rate, soundfile.info("out.wav").subtype) == (22050, "PCM_16")
    assert_close(samples, expected, 1e-3)


def test_audio_to_codes(mesh, run):
    soundfile.write("clip.wav", AUDIO, 24000, "FLOAT")
    run(f"encode-audio codec clip.wav {ONE_DEVICE} -o out.npy")
    assert_result("codec codes", np.load("out.npy"))


def test_codes_to_standard_output(mesh, run):
    np.save("codes.npy", CODES)
    wav = run(f"decode-audio codec codes.npy --chunked {ONE_DEVICE} -o -")
    samples, rate = soundfile.read(io.BytesIO(wav), dtype="float32")
    assert rate == 24000
    assert_close(samples, release.results()["codec audio"], 1e-3)


@pytest.mark.parametrize("name", PLANS)
def test_the_json_of_a_plan(run, name):
    report = json.loads(run(f"plan {PLANS[name]} --json"))
    held = [tensor["name"] for tensor in release.document(name)["tensors"]]
    tensors = {tensor["name"]: tensor for tensor in report["tensors"]}
    release.assert_document(name, report | {"tensors": [tensors[each] for each in held]}, PLANNED)


def test_a_plan_is_measured_printed_and_drawn(mesh, run):
    report = json.loads(run(f"plan llama --layers 1 {ONE_DEVICE} --measure --wait 5 --json"))
    assert report["prediction"]["hardware"] == "measured"
    assert {tensor["name"].split(".")[2] for tensor in report["tensors"] if ".layers." in tensor["name"]} == {"0"}
    assert b"policy: time" in run("plan codec --devices 2xcpu --svg plan.svg")
    assert ElementTree.parse("plan.svg").getroot().tag.endswith("svg")


def test_devices_reads_the_probe_cache(run, tmp_path, monkeypatch):
    monkeypatch.setenv("META_BACKEND_CACHE", str(tmp_path))
    assert b"cpu" in run("devices --threads 1")
    # A cache counts only for the hardware and the builds in its key, so it gets this machine's.
    (file,) = tmp_path.glob("probe-*.json")
    file.write_text(json.dumps(release.document("probe-cache.json") | {"key": json.loads(file.read_text())["key"]}))
    shutil.copyfile(STORED / "probe-cache.json", tmp_path / "probe-0123456789abcdef.json")

    report = json.loads(run("devices --threads 1 --json"))
    assert (report["cache"], report["devices"][0]["name"]) == (str(tmp_path), "cpu")
    report["kernels"] = [choice for choice in report["kernels"] if choice["device"] == "cpu"]
    release.assert_document("devices.json", report, varying=("devices", "advice", "cache"))


def test_fetch(run):
    pinned = run(f"fetch {VOICE}").decode().strip()
    assert re.fullmatch(rf"{VOICE}@[0-9a-f]{{40}}", pinned)
    assert run(f"fetch {pinned}").decode().strip() == pinned
    assert Path(run("fetch pipeline --component text_encoder").decode().strip()).samefile("pipeline")
    fetched = run("fetch --config service.toml").decode().splitlines()
    assert [Path(line).name for line in fetched] == ["llama", "voice.onnx", "codec"]
    assert Path(run("fetch --config flux-service.toml").decode().strip()).samefile("pipeline")


@pytest.mark.parametrize(
    "line",
    [
        "encode ./missing fox -o out.npy {flags}",
        "speak ./missing.onnx fox --output out.wav {flags}",
        "encode-audio ./missing missing.wav --output out.npy {flags}",
        "decode-audio ./missing missing.npy --output out.wav {flags}",
        "plan ./missing {flags}",
        "serve --config missing.toml --address {address}",
    ],
    ids=lambda line: line.split()[0],
)
def test_the_flags_for_clusters_are_taken_and_a_missing_file_is_named_first(capfd, line):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        flags = f"{EVERY_SPLITTING_FLAG} --policy mirrored --address {address}"
        assert exit_code(line.format(flags=flags, address=address)) == 2
    assert re.match("error: .*missing", capfd.readouterr().err)


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("", 2),
        ("no-such-command", 2),
        ("encode llama fox", 2),
        ("encode llama fox -o out.npy --policy no-such-policy", 2),
        ("encode llama -o out.npy --prompts prompts.csv --column no-such-column", 2),
        ("plan llama --devices 2xcpu --memory 1KB", 1),
        ("encode llama fox -o out.npy --devices cuda:99", 1),
    ],
)
def test_exit_codes(line, code):
    assert exit_code(line) == code


def test_ctrl_c_exits_with_130(tmp_path):
    os.mkfifo(tmp_path / "prompts")
    # A shell's background job inherits an ignored SIGINT, but not a handler.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = start(f"encode llama --prompts {tmp_path / 'prompts'} -o out.npy")
    signal.signal(signal.SIGINT, before)
    with process, open(tmp_path / "prompts", "w"):  # opens once the command is reading
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 130


def test_a_closed_pipe_exits_with_141():
    reader, writer = os.pipe()
    os.close(reader)
    with start("plan llama --json", stdout=writer, env=os.environ | {"PYTHONUNBUFFERED": "1"}) as process:
        os.close(writer)
        assert process.wait(120) == 141
