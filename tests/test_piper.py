"""Piper voices through real actors, against onnxruntime."""

import functools
import io
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import soundfile
import soxr
from huggingface_hub import hf_hub_download
from support import peak_above_idle, run_python, worst_window_db

import meta_backend as mb
from meta_backend.cli.main import main
from meta_backend.formats.piper_voice import read_voice
from meta_backend.tasks import voice as voice_module
from meta_backend.tasks.voice_recipe import VoiceRecipe

JOHN = "en_US-john-medium"
SENTENCE = "The quick brown fox jumps over the lazy dog."


@functools.cache
def voice_path(name):
    region, speaker, quality = name.split("-")
    path = f"en/{region}/{speaker}/{quality}/{name}.onnx"
    return [hf_hub_download("rhasspy/piper-voices", path + end) for end in ("", ".json")][0]  # noqa: RUF015


@functools.cache
def expected_audio(path, ids, length_scale=1.0, **speaker):
    inputs = {
        "input": np.array([ids]),
        "input_lengths": np.array([len(ids)]),
        "scales": np.float32([0, length_scale, 0]),
    }
    return (
        onnxruntime.InferenceSession(path).run(None, inputs | {k: np.array([v]) for k, v in speaker.items()})[0].ravel()
    )


@functools.cache
def piper_ids(name, text):
    """In a process of its own: espeak-ng reads freed memory once both Piper and we have started it."""
    script = """
import json, sys, piper
voice = piper.PiperVoice(None, piper.PiperConfig.from_dict(json.load(open(sys.argv[1], "rb"))))
print(json.dumps([voice.phonemes_to_ids(sentence) for sentence in voice.phonemize(sys.argv[2])]))
"""
    done = run_python("-c", script, voice_path(name) + ".json", text)
    assert done.returncode == 0, done.stderr
    return [tuple(ids) for ids in json.loads(done.stdout)]


@pytest.fixture(scope="module")
def john(meshes):
    return mb.load(JOHN, meshes(2))


@pytest.mark.parametrize("devices", [1, 2, 3])
@pytest.mark.parametrize("name", ["en_US-ljspeech-medium", JOHN, "en_GB-cori-high"])
def test_equals_onnxruntime(meshes, monkeypatch, name, devices):
    for constant in ("SOUND_FRAMES", "FLOW_FRAMES"):  # so that windows meet, as well as shares
        monkeypatch.setattr(voice_module, constant, 50)
    (ids,), voice = piper_ids(name, SENTENCE), mb.load(name, meshes(devices))
    assert worst_window_db(voice.synthesize(ids, noise_scale=0, noise_w=0), expected_audio(voice_path(name), ids)) >= 60


@pytest.mark.parametrize(("policy", "ids"), [("time", (1,)), ("time", (1, 0, 2)), ("tensor", (1, 0, 38, 0, 120, 0, 2))])
def test_short_inputs_and_split_channels(meshes, policy, ids):
    found = mb.load(voice_path(JOHN), meshes(3), policy).synthesize(ids, noise_scale=0, noise_w=0, speed=2)
    assert worst_window_db(found, expected_audio(voice_path(JOHN), ids, 0.5)) >= 60


def test_a_voice_with_several_speakers(meshes, tmp_path):
    import torch
    from piper.train.vits.models import SynthesizerTrn

    torch.manual_seed(0)
    blocks = {"resblock": "2", "resblock_kernel_sizes": (3, 5), "resblock_dilation_sizes": ((1, 2), (2, 6))}
    ups = {"upsample_rates": (4, 2), "upsample_initial_channel": 32, "upsample_kernel_sizes": (8, 4)}
    model = SynthesizerTrn(40, 9, 8, 16, 24, 32, 2, 2, 3, 0.0, **blocks, **ups, n_speakers=3, gin_channels=12).eval()
    model.dec.remove_weight_norm()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.05
    model.forward = lambda ids, lengths, scales, sid: model.infer(ids, lengths, sid, *scales)[0]
    ids, path, names = tuple(range(3, 33)), str(tmp_path / "v.onnx"), ["input", "input_lengths", "scales", "sid"]
    example = (torch.tensor([ids]), torch.tensor([30]), torch.tensor([0.0, 1, 0]), torch.tensor([0]))
    torch.onnx.export(model, example, path, input_names=names, opset_version=15, dynamo=False)
    settings = {"audio": {"sample_rate": 16000}, "phoneme_id_map": {}, "speaker_id_map": {"ann": 0, "bo": 2}}
    (tmp_path / "v.onnx.json").write_text(json.dumps(settings))

    voice = mb.load(path, meshes(2))
    for speaker, number in ((None, 0), (1, 1), ("bo", 2)):
        found = voice.synthesize(ids, noise_scale=0, noise_w=0, speaker=speaker)
        assert worst_window_db(found, expected_audio(path, ids, sid=number)) >= 60
    with pytest.raises(mb.InputError, match="no speaker 'cy'; this voice has 0 to 2, or ann, bo"):
        voice.synthesize(ids, speaker="cy")


def test_text_gives_the_ids_that_piper_gives():
    text = "Dr. Who paid $3.50, twice; really? Yes: café naïve!\nA new line (in brackets)."
    found = VoiceRecipe(read_voice(JOHN)).phoneme_ids(text)
    assert [tuple(ids.tolist()) for ids in found] == piper_ids(JOHN, text)
    endless = VoiceRecipe(read_voice(JOHN)).phoneme_ids("and so it goes " * 500)
    assert len(endless) > 3
    assert max(map(len, endless)) <= 2051


def test_whisper_understands_it_and_a_seed_fixes_it(meshes, john):
    from transformers import pipeline

    audio = john.speak(SENTENCE, seed=1)
    heard = pipeline("automatic-speech-recognition", "openai/whisper-tiny")(
        soxr.resample(audio, john.sample_rate, 16000)
    )
    assert re.findall(r"\w+", heard["text"].lower()) == re.findall(r"\w+", SENTENCE.lower())
    pieces = list(mb.load(JOHN, meshes(3)).stream(SENTENCE, seed=1))
    assert len(pieces[0]) < john.sample_rate
    assert worst_window_db(np.concatenate(pieces), audio) >= 80
    assert not np.array_equal(john.speak(SENTENCE, seed=2), audio)


def test_a_stream_ten_times_as_long_needs_no_more_memory(monkeypatch):
    monkeypatch.setattr(voice_module, "FLOW_FRAMES", 96)
    (ids,) = piper_ids(JOHN, SENTENCE)
    with mb.Mesh("cpu") as mesh:
        voice = mb.load(JOHN, mesh)
        short, long = peak_above_idle(
            mesh, [functools.partial(voice.synthesize, ids, speed=speed, seed=0) for speed in (1, 0.1)]
        )
    assert long <= 1.2 * short


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda voice: voice.stream(" \n"), "text is empty"),
        (lambda voice: voice.speak("... ,"), "nothing that can be spoken"),
        (lambda voice: voice.speak("a\0b"), "not valid Unicode"),
        (lambda voice: voice.stream("hi", speaker=1), "no speaker 1; this voice has only one"),
        (lambda voice: voice.stream("hi", speed=0), "speed is 0"),
        (lambda voice: voice.speak("hi", seed=-1), "seed is -1"),
        (lambda voice: voice.synthesize([1, 256]), "holds 256.*0 to 255"),
        (lambda voice: voice.synthesize([-1]), "holds -1"),
        (lambda voice: voice.synthesize([]), "one list of 1 to"),
        (lambda voice: voice.synthesize([1], noise_w=float("nan")), "must be from 0"),
    ],
)
def test_bad_requests(john, call, message):
    with pytest.raises(mb.InputError, match=message):
        call(john)


@pytest.mark.parametrize("policy", ["time", "tensor"])
def test_plan_tells_what_the_devices_then_hold(meshes, capsys, policy):
    assert main(["plan", JOHN, "--devices", "2xcpu", "--policy", policy, "--json"]) == 0
    report, model = json.loads(capsys.readouterr().out), mb.load(JOHN, meshes(2), policy)._model
    assert [d["weight_bytes"] for d in report["devices"]] == meshes(2)._dispatcher.group().held[model.residence.number]
    assert bool(report["collectives"]) == (policy == "tensor")
    if policy == "time":
        sizes = {tensor["name"]: tensor.get("sizes", tensor.get("devices")) for tensor in report["tensors"]}
        assert (sizes["text: ids"], sizes["flow: high"]) == ([0], [512 + 32, 512 + 32])


def test_bad_files(meshes, tmp_path):
    path = shutil.copy(voice_path(JOHN), tmp_path / "v.onnx")
    with pytest.raises(mb.ModelFileError, match=r"needs v\.onnx\.json beside it"):
        mb.load(path, meshes(1))
    shutil.copy(voice_path(JOHN) + ".json", tmp_path / "v.onnx.json")
    for content, message in (
        (path.read_bytes()[:5000], "truncated"),
        (b"\x08\x07", "not a Piper voice"),
        (b"<html>", "web page"),
    ):
        path.write_bytes(content)
        with pytest.raises(mb.ModelFileError, match=message):
            mb.load(path, meshes(1))


def test_the_command_with_files_and_with_pipes(john, tmp_path):
    expected = john.speak("Hello there.", seed=3, speed=1.5)
    options = ["--seed", "3", "--speed", "1.5", "--devices", "2xcpu"]
    assert main(["speak", JOHN, "Hello", "there.", *options, "-o", str(tmp_path / "o.wav")]) == 0
    script = (
        "import sys; from meta_backend.cli.main import main; assert main() == 0 and 'onnxruntime' not in sys.modules"
    )
    command = [sys.executable, "-c", script, "speak", JOHN, *options, "-o", "-"]
    piped = subprocess.run(command, input=b"Hello there.\n", capture_output=True, timeout=200, check=True).stdout
    for file in (tmp_path / "o.wav", io.BytesIO(piped)):
        audio, rate = soundfile.read(file)
        assert rate == 22050
        np.testing.assert_allclose(audio, expected, atol=1e-4)
