"""Callers of the release's service: plain HTTP, and `mb.connect`."""

import base64
import contextlib
import io
import os
import re
import shlex
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors.numpy
import soundfile
import urllib3

import meta_backend as mb

from . import release
from .release import AUDIO, CODES, PROMPTS, SENTENCE, assert_close, assert_encoding, assert_result

pytestmark = pytest.mark.timeout(600)  # a test may have to wait for a server to start

KEY = "a-key-for-tests"
JSON = {"Accept": "application/json"}
SPEECH = {"model": "voice", "input": SENTENCE, "voice": "alloy", "speed": 2.0, "seed": 1, "stream_format": "audio"}
FLAGS = "--component text_encoder --layers=-2,-1 --quantize q8_0 --devices cpu --threads 1 --policy mirrored"


class Server:
    def __init__(self, folder, arguments, key=None):
        self._log = folder / f"server-{key}.log"
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        command = [sys.executable, "-m", "meta_backend", "serve", "--port", "0", *shlex.split(arguments)]
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "META_BACKEND_API_KEY": key or ""}
        with open(self._log, "w") as log:
            self._process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)

    def wait_until_ready(self):
        deadline = time.monotonic() + 540
        while not (ready := re.search(r"ready at (http://127\.0\.0\.1:\d+)", self._log.read_text())):
            assert self._process.poll() is None and time.monotonic() < deadline, self._log.read_text()
            time.sleep(0.1)
        self.url = ready[1]

    def request(self, path, json=None, body=None, headers=None):
        method = "GET" if json is None and body is None else "POST"
        headers = self._headers | (headers or {})
        return urllib3.request(
            method, self.url + path, json=json, body=body, headers=headers, retries=False, timeout=120
        )

    def answer(self, *arguments, **options):
        response = self.request(*arguments, **options)
        assert response.status == 200, response.data
        return response

    def stop(self):
        """SIGTERM ends it with 0."""
        assert self._process.poll() is None, f"it ended by itself: {self._log.read_text()}"
        family = [psutil.Process(self._process.pid), *psutil.Process(self._process.pid).children(recursive=True)]
        self._process.terminate()
        try:
            assert self._process.wait(120) == 0
        finally:
            for process in family:
                with contextlib.suppress(psutil.Error):
                    process.kill()


def serving(folder, arguments, key=None):
    started = Server(folder, arguments, key)
    try:
        started.wait_until_ready()
        yield started
    finally:
        started.stop()


@pytest.fixture(scope="module")
def server(workplace):
    """Serves the stored config, with a key."""
    yield from serving(workplace, "--config service.toml", KEY)


@pytest.fixture
def clip_server(workplace):
    """Serves one model that flags describe, to anyone."""
    yield from serving(workplace, f"pipeline {FLAGS} --host 127.0.0.1 --allow-no-key")


def wav_of_the_audio():
    soundfile.write(file := io.BytesIO(), AUDIO, 24000, "FLOAT", format="WAV")
    return file.getvalue()


def test_the_models(server):
    release.assert_document("models.json", server.answer("/v1/models").json(), varying=["created"])


def test_encode(server):
    request = {"model": "chat", "input": PROMPTS}
    binary = server.answer("/v1/encode", request)
    assert binary.headers["Content-Type"] == "application/octet-stream"
    arrays = safetensors.numpy.load(binary.data)
    assert_encoding("llama", arrays)

    ids = {"input": arrays["input_ids"].tolist(), "attention_mask": arrays["attention_mask"].tolist()}
    assert_encoding("llama", safetensors.numpy.load(server.answer("/v1/encode", ids).data))
    options = {"pad_to": 10, "mask_padding": False, "zero_padding": True, "layers": [1, -1], "chat": {"system": "dusk"}}
    release.assert_document("encode.json", server.answer("/v1/encode", request | options, headers=JSON).json())


def test_embeddings(server):
    answer = server.answer("/v1/embeddings", {"model": "chat", "input": PROMPTS, "dimensions": 32, "user": "me"}).json()
    release.assert_document("embeddings.json", answer)
    first_ids = release.results()["llama.input_ids"][0].tolist()
    for given in (PROMPTS[0], first_ids, [first_ids]):
        (entry,) = server.answer("/v1/embeddings", {"input": given, "encoding_format": "base64"}).json()["data"]
        vector = np.frombuffer(base64.b64decode(entry["embedding"]), "<f4")
        assert_close(vector, np.float32(answer["data"][0]["embedding"]))


def test_the_flags_of_serve(clip_server):
    release.assert_document("model.json", clip_server.answer("/v1/models/pipeline").json(), varying=["created"])
    out = mb.connect(clip_server.url).encode(PROMPTS)
    assert out.hidden_states.shape == (2, 2, 7, 32)
    exact = release.results()["clip.pooler_output"]
    assert 1e-4 < abs(out.pooler_output - exact).max() < 0.1, "it is quantized"
    foreign = {"Origin": "https://another.example"}
    entries = clip_server.answer("/v1/embeddings", {"input": PROMPTS}, headers=foreign).json()["data"]
    assert_close(np.float32([entry["embedding"] for entry in entries]), exact, 0.03)


@pytest.mark.parametrize(
    ("name", "media_type", "rate"),
    [
        ("wav", "audio/wav", 22050),
        ("flac", "audio/flac", 22050),
        ("pcm", "audio/pcm", 24000),
        ("opus", "audio/ogg", 24000),
        ("mp3", "audio/mpeg", 22050),
        (None, "audio/mpeg", 22050),
    ],
)
def test_speech(server, name, media_type, rate):
    expected = np.frombuffer(server.answer("/v1/audio/speech", SPEECH | {"response_format": "f32"}).data, "<f4")
    answer = server.answer("/v1/audio/speech", SPEECH | ({"response_format": name} if name else {}))
    assert (answer.headers["Content-Type"], answer.headers["X-Sample-Rate"]) == (media_type, str(rate))
    if name == "pcm":
        samples = np.frombuffer(answer.data, "<i2") / 32768
    else:
        samples, stated_rate = soundfile.read(io.BytesIO(answer.data), dtype="float32")
        assert stated_rate == rate
    if name in ("wav", "flac"):
        assert_close(samples, expected, 1e-3)
    assert len(samples) / rate == pytest.approx(len(expected) / 22050, abs=0.06)
    assert samples.std() == pytest.approx(expected.std(), rel=0.2)


def test_the_codecs_routes(server):
    codes = server.answer("/v1/audio/encode?model=codec", body=wav_of_the_audio()).data
    assert_result("codec codes", safetensors.numpy.load(codes)["codes"])
    codes = server.answer("/v1/audio/encode", body=wav_of_the_audio(), headers=JSON).json()["codes"]
    assert_result("codec codes", np.array(codes))

    wav = server.answer("/v1/audio/decode", {"codes": CODES.tolist()}).data
    assert_close(soundfile.read(io.BytesIO(wav), dtype="float32")[0], release.results()["codec audio"], 1e-3)
    request = {"model": "codec", "codes": CODES.tolist(), "chunked": True, "response_format": "f32"}
    assert_result("codec audio", np.frombuffer(server.answer("/v1/audio/decode", request).data, "<f4"))


@pytest.mark.parametrize(
    ("status", "kind", "body", "headers"),
    [
        (401, "authentication_error", {"input": "a"}, {"Authorization": "Bearer wrong"}),
        (404, "invalid_request_error", {"input": "a", "model": "no-such-model"}, {}),
        (413, "invalid_request_error", {"input": "a" * 20_000}, {}),
        (422, "invalid_request_error", {"input": ["a"] * 9}, {}),
        (422, "invalid_request_error", {"input": "a", "no_such_field": 1}, {}),
    ],
    ids=["key", "model", "json_bytes", "prompts", "field"],
)
def test_refusals(server, status, kind, body, headers):
    answer = server.request("/v1/encode", body, headers=headers)
    assert (answer.status, answer.json()["error"]["type"]) == (status, kind)
    assert answer.json()["error"]["message"].strip()


def test_the_open_routes(server):
    no_key = {"Authorization": ""}
    assert server.answer("/healthz", headers=no_key).json()["status"] == "alive"
    assert server.answer("/readyz", headers=no_key).json()["status"] == "ready"
    for page in ("/", "/docs"):
        assert server.answer(page, headers=no_key).headers["Content-Type"].startswith("text/html")
    paths = server.answer("/openapi.json", headers=no_key).json()["paths"]
    for path, methods in release.document("names.json")["routes"].items():
        assert set(methods) <= set(paths[path])


def test_the_metrics(server):
    server.answer("/v1/encode", {"input": "a"})
    samples = re.findall(r"^(\w+)\{(.*)\} (\S+)$", server.answer("/metrics").data.decode(), re.MULTILINE)
    labels = {name: set(re.findall(r'(\w+)="', text)) for name, text, _ in samples}
    for name, expected in release.document("names.json")["metrics"].items():
        assert set(expected) <= labels[name]
    wanted = {'model="chat"', 'route="/v1/encode"', 'status="200"'}
    counts = [n for name, text, n in samples if name == "meta_backend_requests_total" and wanted <= {*text.split(",")}]
    assert sum(map(float, counts)) >= 1


def test_a_connected_encoder(server, monkeypatch):
    encoder = mb.connect(url=server.url, model="chat", api_key=KEY, timeout=120)
    release.assert_signatures("connected encoder", encoder)
    out = encoder.encode(PROMPTS, chat=True)
    assert isinstance(out, mb.Encoding)
    assert_encoding("llama chat", out)
    assert_encoding("llama chat", encoder.encode(input_ids=out.input_ids, attention_mask=out.attention_mask))
    with pytest.raises(mb.InputError):
        encoder.encode(PROMPTS, layers=[99])
    monkeypatch.setenv("META_BACKEND_API_KEY", KEY)
    assert_encoding("llama", mb.connect(server.url, "chat").encode(PROMPTS))


def test_a_connected_voice(server):
    voice = mb.connect(server.url, "voice", api_key=KEY)
    release.assert_signatures("connected voice", voice)
    assert (voice.sample_rate, voice.speakers) == (22050, {})
    expected = np.frombuffer(server.answer("/v1/audio/speech", SPEECH | {"response_format": "f32"}).data, "<f4")
    assert_close(voice.speak(SENTENCE, speed=2.0, speaker=0, seed=1), expected)
    assert_close(np.concatenate(list(voice.stream(SENTENCE, speed=2.0, seed=1))), expected)


def test_a_connected_codec(server):
    codec = mb.connect(server.url, "codec", api_key=KEY)
    release.assert_signatures("connected codec", codec)
    assert codec.sample_rate == 24000
    assert_result("codec audio", codec.decode(CODES, chunked=True))
    assert_result("codec audio", np.concatenate(list(codec.stream(CODES))))
    assert_result("codec codes", codec.encode(AUDIO, sample_rate=24000))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray's own
def test_a_serve_config_builds_its_application():
    from ray import serve

    from meta_backend.service import build

    arguments = tomllib.loads(Path("service.toml").read_text())
    assert isinstance(build(args=arguments), serve.Application)
    with pytest.raises(mb.InputError, match="version"):
        build(arguments | {"version": 999})
