"""One real `meta-backend serve`, with an encoder, a voice and the codec. The last test stops it."""

import contextlib
import io
import json
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import openai
import psutil
import pytest
import safetensors.numpy
import soundfile
import soxr
import urllib3
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families
from seeded_models import reference
from servers import loopback_only, serve, status_of
from support import eventually, relative_error, run_python, transformers_encoder, worst_window_db
from test_piper import JOHN, SENTENCE, expected_audio, piper_ids, voice_path
from transformers import AutoTokenizer

import meta_backend as mb

KEY = "a-key-that-no-log-may-hold"
AUTHORISED = {"Authorization": f"Bearer {KEY}"}
PROMPTS = ["a red fox in snow", "the old lighthouse keeper climbed the stairs at dusk", ""]
QUEUE = 12
LONG_JOB = {"model": "t5", "input": ["fox"] * 1000, "pad_to": 128, "mask_padding": False}
"""A minute of work."""
CONFIG = """
version = 1
limits = {{ queue = {queue}, json_bytes = 300_000, audio_bytes = 2_000_000, audio_seconds = 10, prompt_tokens = 600 }}
models = [
    {{ name = "t5", source = "google/flan-t5-small", devices = "2xcpu", policy = "tensor" }},
    {{ source = "john.onnx", devices = "cpu", threads = 1 }},
    {{ name = "codec", source = "{codec}", devices = "cpu", threads = 1 }},
]
"""


class Server:
    def __init__(self, program):
        self.program, self.url = program, program.says(r"loading .* for (\S+)")
        self.address = urlsplit(self.url).hostname, urlsplit(self.url).port
        self.pool = urllib3.PoolManager(maxsize=64, retries=False, timeout=120, headers=AUTHORISED)

    def post(self, path, body, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body)
        headers = AUTHORISED | {"Content-Type": "application/json"} | headers
        return self.pool.request("POST", self.url + path, body=data, headers=headers)

    def connect(self, model, **options):
        return mb.connect(self.url, model, api_key=KEY, **options)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.pool.request("GET", f"{self.url}/metrics").data.decode())
        samples = [sample for family in families for sample in family.samples if sample.name == f"meta_backend_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def begin(self, path, body):
        """A caller who leaves when the socket is closed."""
        caller, data = socket.create_connection(self.address, 60), json.dumps(body)
        headers = f"Host: x\r\nAuthorization: Bearer {KEY}\r\nContent-Type: application/json"
        caller.sendall(f"POST {path} HTTP/1.1\r\n{headers}\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode())
        return caller

    @contextlib.contextmanager
    def frozen(self):
        """The encoder's replica is stopped, with a request on its way there, so that later ones queue."""
        replica = self.processes_of_t5()[0]
        replica.suspend()
        try:
            with self.begin("/v1/encode", {"input": "fox"}):
                assert eventually(lambda: self.metric("running_requests", model="t5") == 1)
                yield
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                replica.resume()

    def processes_of_t5(self):
        """Its replica and its two devices, which are the only two that share memory."""
        (replica,) = self.program.family("0-t5")
        shared = {}
        for device in self.program.family("ray::DeviceActor"):
            lines = Path(f"/proc/{device.pid}/maps").read_text().splitlines()
            for inode in {line.split()[4] for line in lines if "meta-backend" in line and " rw-s " in line}:
                shared.setdefault(inode, []).append(device)
        (pair,) = [devices for devices in shared.values() if len(devices) == 2]
        return [replica, *pair]


@pytest.fixture(scope="module")
def t5(small):
    model, tokenizer = transformers_encoder(small), AutoTokenizer.from_pretrained(small)

    def expected(prompts, pad_to=None, masked=True):
        padding = {"padding": "max_length", "max_length": pad_to, "truncation": True} if pad_to else {"padding": True}
        batch = tokenizer(prompts, return_tensors="np", **padding)
        return reference(model, batch["input_ids"], batch["attention_mask"] if masked else None) | dict(batch)

    return expected


@pytest.fixture(scope="module")
def spoken():
    return expected_audio(voice_path(JOHN), *piper_ids(JOHN, SENTENCE))


@pytest.fixture(scope="module")
def server(small, seeded_codec, tmp_path_factory):
    folder, voice = tmp_path_factory.mktemp("service"), voice_path(JOHN)
    # Without noise, so that ONNX Runtime can say what it should sound like.
    settings = json.loads(Path(f"{voice}.json").read_bytes()) | {"inference": {"noise_scale": 0, "noise_w": 0}}
    (folder / "john.onnx").symlink_to(voice)
    (folder / "john.onnx.json").write_text(json.dumps(settings))
    (folder / "service.toml").write_text(CONFIG.format(queue=QUEUE, codec=seeded_codec("small")[0]))
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(loopback_only())
        except PermissionError as error:
            pytest.skip(f"needs root: {error}")
        yield Server(stack.enter_context(serve("--config", folder / "service.toml", META_BACKEND_API_KEY=KEY)))


@pytest.fixture
def ready(server):
    server.program.says("(ready) at")
    return server


def test_it_is_alive_before_it_is_ready(server):
    assert status_of(f"{server.url}/healthz") == 200, server.program.output
    assert status_of(f"{server.url}/readyz") == 503
    refused = server.post("/v1/encode", {"model": "t5", "input": "fox"})
    assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
    assert server.connect("t5").encode("fox").last_hidden_state.shape == (1, 3, 512)  # the client waits
    server.program.says("(ready) at")
    assert status_of(f"{server.url}/readyz") == 200


def test_the_client_equals_transformers(ready, t5):
    encoder = ready.connect("t5")
    for options, expected in (({}, t5(PROMPTS)), ({"pad_to": 160}, t5(PROMPTS, 160))):
        found = encoder.encode(PROMPTS, **options)
        assert relative_error(found.last_hidden_state, expected["last_hidden_state"]) < 1e-4
        assert (found.input_ids == expected["input_ids"]).all()
        assert (found.attention_mask == expected["attention_mask"]).all()
        assert found.hidden_states is found.pooler_output is None
    found = encoder.encode(input_ids=expected["input_ids"], attention_mask=expected["attention_mask"], layers=[2, 1])
    assert relative_error(found.hidden_states, expected["hidden_states"][[2, 1]]) < 1e-4
    with pytest.warns(UserWarning, match="1 of 3 prompts were truncated to 9"):
        assert encoder.encode(PROMPTS, pad_to=9).truncated.tolist() == [False, True, False]

    as_json = ready.post("/v1/encode", {"input": PROMPTS}, Accept="application/json").json()
    assert relative_error(np.array(as_json["last_hidden_state"]), t5(PROMPTS)["last_hidden_state"]) < 1e-4
    assert as_json.keys() == {"last_hidden_state", "input_ids", "attention_mask", "truncated"}


def test_the_client_imports_neither_ray_nor_ggml(ready):
    script = """
import sys, meta_backend as mb
encoder = mb.connect(sys.argv[1], "t5", api_key=sys.argv[2])
print(encoder.encode("fox").input_ids.shape, {"ray", "ggml"} & set(sys.modules))
"""
    done = run_python("-c", script, ready.url, KEY)
    assert done.stdout.strip() == "(1, 3) set()", done.stderr


def test_openai_client(ready, t5, spoken):
    client = openai.OpenAI(base_url=f"{ready.url}/v1", api_key=KEY, max_retries=0)
    assert [model.id for model in client.models.list()] == ["t5", "john", "codec"]
    expected = t5(PROMPTS)
    mask = expected["attention_mask"][..., None]
    for options in ({}, {"encoding_format": "float"}):
        answer = client.embeddings.create(model="t5", input=PROMPTS, **options)
        means = (expected["last_hidden_state"] * mask).sum(1) / mask.sum(1)
        assert relative_error(np.array([each.embedding for each in answer.data]), means) < 1e-4
        assert answer.usage.prompt_tokens == mask.sum()
    with pytest.raises(openai.NotFoundError, match="this server has"):
        client.embeddings.create(model="text-embedding-3-small", input="fox")

    request = {"model": "john", "voice": "alloy", "input": SENTENCE}
    with client.audio.speech.with_streaming_response.create(**request, response_format="pcm") as response:
        pcm = np.frombuffer(b"".join(response.iter_bytes()), "<i2") / 32767
    assert relative_error(pcm, soxr.resample(spoken, 22050, 24000)) < 1e-3
    for kind, container, bound in (
        ("wav", "WAV", 1e-3),
        ("flac", "FLAC", 1e-3),
        (None, "MP3", 0.3),
        ("opus", "OGG", 0.3),
    ):
        data = client.audio.speech.create(**request, **({"response_format": kind} if kind else {})).content
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            assert file.format == container
            assert relative_error(file.read(), soxr.resample(spoken, 22050, file.samplerate)) < bound


def test_speech_streams_and_stops_when_the_listener_leaves(ready, spoken):
    voice = ready.connect("john")
    assert (voice.sample_rate, voice.speakers) == (22050, {})
    assert worst_window_db(voice.speak(SENTENCE), spoken) >= 60
    left = ready.metric("requests_total", model="john", status="499")
    pieces = voice.stream(f"{SENTENCE} " * 200)  # ten minutes
    assert len(next(pieces)) < len(spoken)
    assert ready.metric("running_requests", model="john") == 1
    del pieces
    assert eventually(lambda: ready.metric("requests_total", model="john", status="499") == left + 1)
    assert eventually(lambda: ready.metric("running_requests", model="john") == 0, 5)


def test_the_codec_equals_qwen_tts(ready, seeded_codec, tmp_path):
    codec, expected = ready.connect("codec"), seeded_codec("small")[1]
    assert worst_window_db(codec.decode(expected["codes"]), expected["whole"]) >= 60
    assert worst_window_db(codec.decode(expected["codes"], chunked=True), expected["chunked"]) >= 60
    soundfile.write(tmp_path / "clip.wav", np.stack([expected["audio"]] * 2, 1), 24000, "FLOAT")
    for audio in (expected["audio"], tmp_path / "clip.wav"):
        assert (codec.encode(audio) == expected["encoded"]).mean() >= 0.99
    with pytest.raises(mb.InputError, match=r"lasts 11\.0 s, and the limit is 10 s"):
        codec.encode(np.zeros(11 * 24000))


REFUSALS = [
    ("encode", b"{", 422, "must be a JSON object"),
    ("encode", {"input": []}, 422, "input must be text"),
    ("encode", {"input": ["a", 1]}, 422, "input must be text"),
    ("encode", {"input": "\ud800"}, 422, "Unicode"),
    ("encode", {"input": "a", "padto": 8}, 422, "padto: Extra"),
    ("encode", {"input": [32128]}, 422, "32128"),
    ("encode", {"input": "a", "layers": [9]}, 422, "from -9 to 8"),
    ("encode", {"input": "a", "chat": True}, 422, "no chat template"),
    ("encode", {"input": "a", "pad_to": 601}, 422, "limit is 600"),
    ("encode", {"input": "fox " * 700}, 422, "limit is 600"),
    ("encode", {"input": "a" * 20_000}, 422, "19200 characters"),
    ("encode", {"input": ["a"] * 2049}, 422, "limit is 2048"),
    ("encode", {"input": ["a"] * 2000, "pad_to": 600}, 422, "524288 tokens"),
    ("encode", {"input": ["a"] * 800, "pad_to": 600, "layers": [1, 2]}, 422, "the result has"),
    ("encode", {"input": "a" * 300_000}, 413, "300000 bytes"),
    ("encode", {"input": "a", "model": "john"}, 422, "john is a voice"),
    ("encode", {"input": "a", "model": "google/flan-t5-small"}, 404, "this server has"),
    ("embeddings", {"input": "a", "dimensions": 3}, 422, "512 dimensions"),
    ("audio/speech", {"input": " "}, 422, "empty"),
    ("audio/speech", {"input": "a", "voice": "nobody"}, 422, "no speaker 'nobody'"),
    ("audio/speech", {"input": "a", "response_format": "aac"}, 422, "response_format"),
    ("audio/speech", {"input": "a" * 5001, "speed": 0.5}, 422, "is 5000"),
    ("audio/decode", {"codes": [[1, 2]]}, 422, "[frames, 16]"),
    ("audio/decode", {"codes": [[0] * 16] * 2501}, 422, "limit is 10 s"),
    ("audio/encode", __file__.encode(), 422, "cannot read the audio"),
    ("audio/encode", bytes(2_000_001), 413, "2000000 bytes"),
]


def test_refusals_name_their_cause(ready):
    for route, body, status, cause in REFUSALS:
        answer = ready.post(f"/v1/{route}", body)
        assert (answer.status, cause in answer.json()["error"]["message"]) == (status, True), (cause, answer.data)
    unannounced = ready.pool.request("POST", f"{ready.url}/v1/encode", body=iter([b" " * 100_000] * 4))
    assert unannounced.status == 413


def test_only_the_key_gets_in(ready):
    for path in ("/v1/models", "/metrics", "/status.json", "/v1/encode", "/assets/../v1/models"):
        for headers in ({}, {"Authorization": f"Bearer {KEY}x"}, {"Authorization": KEY}, {"Authorization": "Bearer é"}):
            assert status_of(ready.url + path, headers=headers) == 401
    with pytest.raises(mb.InputError, match="API key is missing or wrong"):
        mb.connect(ready.url, "t5")
    with pytest.raises(mb.InputError, match=r"serves \['t5', 'john', 'codec'\]"):
        ready.connect(None)


def test_every_port_is_on_loopback(ready):
    sockets = [each for process in ready.program.family() for each in process.net_connections("tcp")]
    hosts = [each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == psutil.CONN_LISTEN]
    assert len(hosts) > 10
    assert set(hosts) == {"127.0.0.1"}


def test_a_full_queue_refuses_and_then_runs_as_one_batch(ready, t5):
    requests = [
        {"input": PROMPTS[: 1 + index % 3], "pad_to": (None, 24, 130)[index // 4], "mask_padding": index % 2 == 0}
        for index in range(QUEUE)
    ]
    requests[0]["zero_padding"] = requests[8]["zero_padding"] = True
    batches = ready.metric("batch_size_count", model="t5")
    with ThreadPoolExecutor(QUEUE) as pool, ready.frozen():
        assert ready.post("/v1/encode", {"input": [99999]}).status == 422
        with ready.begin("/v1/encode", LONG_JOB):
            assert eventually(lambda: ready.metric("running_requests", model="t5") == 2)
            with ready.begin("/v1/encode", LONG_JOB):
                assert eventually(lambda: ready.metric("queue_length", model="t5") == 1)
            assert eventually(lambda: ready.metric("queue_length", model="t5") == 0)
        assert eventually(lambda: ready.metric("running_requests", model="t5") == 1)
        answers = [pool.submit(ready.post, "/v1/encode", request) for request in requests]
        assert eventually(lambda: ready.metric("queue_length", model="t5") == QUEUE)
        refused = ready.post("/v1/embeddings", {"input": "fox"})
        assert refused.status == 429
        assert int(refused.headers["Retry-After"]) >= 1
        assert status_of(f"{ready.url}/healthz") == 200
        with pytest.raises(mb.DeviceError, match="is full"):
            ready.connect("t5", timeout=0.9).encode("fox")
    assert ready.metric("batch_size_count", model="t5") == batches + 3
    for request, answer in zip(requests, answers, strict=True):
        expected = t5(request["input"], request["pad_to"], request["mask_padding"])
        states = expected["last_hidden_state"] * (
            expected["attention_mask"][..., None] if request.get("zero_padding") else 1
        )
        assert relative_error(safetensors.numpy.load(answer.result().data)["last_hidden_state"], states) < 1e-4
    for rank in "01":
        assert ready.metric("device_memory_bytes", model="t5", rank=rank) > 30e6
        assert ready.metric("device_compute_seconds_total", model="t5", rank=rank) > 0
    assert ready.metric("device_waiting_seconds_total", model="t5") > 0


def test_work_that_has_begun_stops_when_its_caller_leaves(ready):
    device = ready.processes_of_t5()[1]
    start = device.cpu_times().user
    with ready.begin("/v1/encode", LONG_JOB):
        assert eventually(lambda: device.cpu_times().user > start + 0.1)
    assert ready.post("/v1/encode", {"input": "fox"}).status == 200
    assert device.cpu_times().user < start + 10  # all of its 32 calls would be over 30 s of work


def test_status_page(ready, spoken):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "install Chromium"
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page, fetched, errors = browser.new_page(), [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        expect.set_options(timeout=30_000)
        page.goto(ready.url)
        expect(page.locator("#state")).to_have_text("needs a key")
        page.get_by_label("API key").fill(KEY)
        page.get_by_role("button", name="Use key").click()
        expect(page.locator("#state")).to_have_text("ready")
        encoder, voice, _ = page.locator("section").all()
        expect(encoder.locator("tbody tr")).to_contain_text(["0: cpu", "1: cpu"])
        expect(encoder.locator("img")).not_to_have_js_property("naturalWidth", 0)

        answered, markup = int(encoder.locator(".answered").inner_text()), "<b>fox</b><img src=x>"
        encoder.get_by_label("Text to try").fill(markup)
        encoder.get_by_role("button", name="Encode").click()
        expect(encoder.locator("output")).to_contain_text(markup)
        expect(encoder.locator("output")).to_contain_text("512 dimensions")
        expect(encoder.locator("output *")).to_have_count(0)
        expect(encoder.locator(".answered")).to_have_text(str(answered + 1))

        voice.get_by_label("Text to try").fill(SENTENCE)
        voice.get_by_role("button", name="Speak").click()
        expect(voice.locator("audio")).to_have_js_property("readyState", 4)
        assert voice.locator("audio").evaluate("audio => audio.duration") == pytest.approx(
            len(spoken) / 22050, abs=0.01
        )

        page.get_by_role("link", name="API").click()
        expect(page.get_by_text("/v1/audio/speech")).to_be_visible()
    assert not errors
    assert all(url.removeprefix("blob:").startswith((ready.url, "data:")) for url in fetched)


def test_schemathesis_finds_no_5xx(ready, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{ready.url}/openapi.json", "--seed=1"]
    checks = "not_a_server_error,content_type_conformance,response_schema_conformance"
    options = [
        "--checks",
        checks,
        "--phases=examples,fuzzing",
        "--max-examples=10",
        "-H",
        f"Authorization: Bearer {KEY}",
    ]
    answered = ready.metric("requests_total", status="200")
    done = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout[-5000:]
    assert ready.metric("requests_total", status="200") > answered


def test_a_device_killed_while_idle_is_replaced_unasked(ready):
    old = ready.processes_of_t5()
    old[1].kill()
    assert eventually(lambda: status_of(f"{ready.url}/readyz") == 503)
    assert eventually(lambda: status_of(f"{ready.url}/readyz") == 200, 60)
    assert not set(old[1:]) & set(ready.processes_of_t5())


def test_a_killed_replica_costs_a_delay(ready, t5):
    with ThreadPoolExecutor(1) as pool, ready.frozen():
        # A full batch, which goes to the replica at once.
        answer = pool.submit(ready.post, "/v1/encode", {"input": PROMPTS * 2, "pad_to": 400, "layers": [1]})
        assert eventually(lambda: ready.metric("running_requests", model="t5") == 2)
        ready.processes_of_t5()[0].kill()
        assert eventually(lambda: status_of(f"{ready.url}/readyz") == 503)
        assert status_of(f"{ready.url}/healthz") == 200
        found = safetensors.numpy.load(answer.result(120).data)["hidden_states"]
    assert relative_error(found, np.tile(t5(PROMPTS, 400)["hidden_states"][[1]], (1, 2, 1, 1))) < 1e-4


def test_a_stream_whose_replica_dies_does_not_look_whole(ready):
    pieces = ready.connect("john").stream(f"{SENTENCE} " * 200)
    next(pieces)
    ready.program.family("1-john")[0].kill()
    with pytest.raises(mb.DeviceError, match="broke off its answer"):
        list(pieces)


def test_sigterm_drains(ready, t5):
    family = ready.program.family()
    with ThreadPoolExecutor(1) as pool:
        with ready.frozen():
            answer = pool.submit(ready.connect("t5").encode, PROMPTS)
            assert eventually(lambda: ready.metric("queue_length", model="t5") == 1)
            ready.program.process.terminate()
            assert eventually(lambda: status_of(f"{ready.url}/healthz") is None)
        assert relative_error(answer.result().last_hidden_state, t5(PROMPTS)["last_hidden_state"]) < 1e-4
    assert ready.program.process.wait(30) == 0
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(family, 10)[1])
    assert KEY not in ready.program.output
    assert "Traceback" not in ready.program.output
