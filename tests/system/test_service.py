"""One real `meta-backend serve`, with an encoder, a voice and the codec. The last test stops it."""

import base64
import contextlib
import io
import json
import subprocess
import sys
import typing
import wave
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import piper_reference
import psutil
import pytest
import safetensors.numpy
import soundfile
import soxr
from openai.types import EmbeddingModel
from openai.types.audio import SpeechModel
from openai.types.audio.speech_create_params import Voice
from playwright.sync_api import expect
from real_voices import JOHN, SENTENCE, expected_audio, voice_path
from seeded_models import reference
from service_callers import AUTHORISED, KEY, Server, browser_page, execute, private_network, seconds_of, try_examples
from support import eventually, relative_error, run_python, transformers_encoder, worst_window_db
from transformers import AutoTokenizer

import meta_backend as mb
from meta_backend.cli.main import main
from testbed.servers import serve, status_of

PROMPTS = ["a red fox in snow", "the old lighthouse keeper climbed the stairs at dusk", ""]
QUEUE = 12
LONG_JOB = {"model": "t5", "input": ["fox"] * 1000, "pad_to": 128, "mask_padding": False}
"""A minute of work."""
FULL_BATCH = LONG_JOB | {"input": ["fox"] * 16}
CONFIG = """
version = 1
limits = {{ queue = {queue}, json_bytes = 300_000, audio_bytes = 3_000_000, audio_seconds = 20, prompt_tokens = 600 }}
models = [
    {{ name = "t5", source = "google/flan-t5-small", devices = "2xcpu", policy = "tensor" }},
    {{ source = "john.onnx", devices = "cpu", threads = 1 }},
    {{ name = "codec", source = "{codec}", devices = "cpu", threads = 1 }},
]
"""


class ServerOfThree(Server):
    @contextlib.contextmanager
    def suspended(self, model):
        replica = self.replica_of(model)
        replica.suspend()
        try:
            yield
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                replica.resume()

    @contextlib.contextmanager
    def frozen(self):
        """The encoder's replica is stopped, with a request on its way there, so that later ones queue."""
        with self.suspended("t5"), self.begin("/v1/encode", {"input": "fox"}):
            assert eventually(lambda: self.metric("running_requests", model="t5") == 1)
            yield

    def replica_of(self, model):
        place_in_config = ["t5", "john", "codec"].index(model)
        (replica,) = self.program.family(f"{place_in_config}-{model}")
        return replica

    def processes_of_t5(self):
        """Its replica and its two devices, which are the only two that share memory."""
        shared = {}
        for device in self.program.family("ray::DeviceActor"):
            lines = Path(f"/proc/{device.pid}/maps").read_text().splitlines()
            for inode in {line.split()[4] for line in lines if "meta-backend" in line and " rw-s " in line}:
                shared.setdefault(inode, []).append(device)
        (pair,) = {tuple(devices) for devices in shared.values() if len(devices) == 2}
        return [self.replica_of("t5"), *pair]


@pytest.fixture(scope="module")
def t5(small):
    model, tokenizer = transformers_encoder(small), AutoTokenizer.from_pretrained(small)

    def expected(prompts, pad_to=None, masked=True):
        padding = {"padding": "max_length", "max_length": pad_to, "truncation": True} if pad_to else {"padding": True}
        batch = tokenizer(prompts, return_tensors="np", **padding)
        return reference(model, batch["input_ids"], batch["attention_mask"] if masked else None) | dict(batch)

    return expected


@pytest.fixture(scope="module")
def spoken(tmp_path_factory):
    config = json.loads(Path(f"{voice_path(JOHN)}.json").read_bytes())
    answers = piper_reference.ask({JOHN: (config, SENTENCE, None)}, tmp_path_factory.mktemp("piper"))
    return expected_audio(voice_path(JOHN), *answers[JOHN]["ids"])


@pytest.fixture(scope="module")
def server(small, seeded_codec, tmp_path_factory):
    folder, voice = tmp_path_factory.mktemp("service"), voice_path(JOHN)
    # Without noise, so that ONNX Runtime can say what it should sound like.
    settings = json.loads(Path(f"{voice}.json").read_bytes()) | {"inference": {"noise_scale": 0, "noise_w": 0}}
    (folder / "john.onnx").symlink_to(voice)
    (folder / "john.onnx.json").write_text(json.dumps(settings))
    (folder / "service.toml").write_text(CONFIG.format(queue=QUEUE, codec=seeded_codec("small")[0]))
    with private_network(), serve("--config", folder / "service.toml", META_BACKEND_API_KEY=KEY) as program:
        yield ServerOfThree(program)


@pytest.fixture
def ready(server):
    server.program.says("(ready) at")
    return server


@pytest.fixture
def client(ready):
    with openai.OpenAI(base_url=f"{ready.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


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


def test_openai_client(client, t5, spoken):
    assert [model.id for model in client.models.list()] == ["t5", "john", "codec"]
    expected = t5(PROMPTS)
    mask = expected["attention_mask"][..., None]
    for options in ({}, {"encoding_format": "float"}):
        answer = client.embeddings.create(model="t5", input=PROMPTS, **options)
        means = (expected["last_hidden_state"] * mask).sum(1) / mask.sum(1)
        assert relative_error(np.array([each.embedding for each in answer.data]), means) < 1e-4
        assert answer.usage.prompt_tokens == mask.sum()
    with pytest.raises(openai.NotFoundError, match="this server has"):
        client.embeddings.create(model="t6", input="fox")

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


def test_openais_model_names_mean_the_only_model_that_fits(client):
    expected = client.embeddings.create(model="t5", input="fox").data[0].embedding
    for name in typing.get_args(EmbeddingModel):
        answer = client.embeddings.create(model=name, input="fox")
        assert (answer.model, answer.data[0].embedding) == ("t5", expected)
        assert client.models.retrieve(name).id == "t5"
    for name in typing.get_args(SpeechModel):
        assert client.audio.speech.create(model=name, voice="alloy", input="A.").content


def test_ids_for_one_of_openais_models_are_refused(client):
    with pytest.raises(openai.UnprocessableEntityError, match="check_embedding_ctx_length=False"):
        client.embeddings.create(model="text-embedding-ada-002", input=[[64, 2579]])
    assert client.embeddings.create(model="t5", input=[[64, 2579]]).usage.prompt_tokens == 2


def test_openais_voices_mean_the_default_speaker(ready, client):
    request = {"model": "john", "input": "A.", "response_format": "pcm"}
    expected = ready.post("/v1/audio/speech", request).data
    _, names, _ = typing.get_args(Voice)
    for voice in (*typing.get_args(names), {"id": "voice_1234"}, {"id": "alloy"}, {"id": "0"}):
        assert client.audio.speech.create(**request, voice=voice).content == expected


def test_nulls_are_defaults_and_unused_fields_are_reported(ready):
    nulls = dict.fromkeys(["speed", "response_format", "stream_format", "instructions"])
    plain = ready.post("/v1/audio/speech", {"input": "A.", "user": "ann"} | nulls)
    assert (plain.status, plain.headers["Content-Type"]) == (200, "audio/mpeg")
    assert "X-Ignored-Fields" not in plain.headers
    for route in ("audio/speech", "embeddings"):
        answer = ready.post(f"/v1/{route}", {"input": "A.", "instructions": "Whisper.", "é\r\n": 1})
        assert answer.headers["X-Ignored-Fields"] == "instructions, %C3%A9%0D%0A"


def test_speech_as_aac(client, spoken):
    import av

    data = client.audio.speech.create(model="john", voice="alloy", input=SENTENCE, response_format="aac").content
    with av.open(io.BytesIO(data)) as file:
        assert (file.streams.audio[0].name, file.streams.audio[0].rate) == ("aac", 24000)
        samples = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
    expected, priming = soxr.resample(spoken, 22050, 24000), 1024
    assert relative_error(samples[priming : priming + len(expected)], expected) < 0.3


@pytest.mark.parametrize("kind", ["mp3", "wav", "pcm"])
def test_speech_as_server_sent_events(client, kind):
    request = {"model": "john", "voice": "alloy", "input": "A red fox.", "response_format": kind}
    answer = client.audio.speech.create(**request, stream_format="sse").response
    assert answer.headers["Content-Type"].startswith("text/event-stream")
    *deltas, done = openai.Stream(cast_to=object, response=answer, client=client)
    assert {delta["type"] for delta in deltas} == {"speech.audio.delta"}
    audio = b"".join(base64.b64decode(delta["audio"]) for delta in deltas)
    assert audio == client.audio.speech.create(**request).content
    assert done == {"type": "speech.audio.done", "usage": {"input_tokens": 10, "output_tokens": 0, "total_tokens": 10}}


def test_dimensions_keeps_the_first_numbers(client):
    whole = client.embeddings.create(model="t5", input=PROMPTS).data
    for options in ({}, {"encoding_format": "float"}):
        short = client.embeddings.create(model="t5", input=PROMPTS, dimensions=24, **options).data
        np.testing.assert_allclose([each.embedding for each in short], [each.embedding[:24] for each in whole], 1e-6)


def test_errors_have_openais_param_and_code(client):
    embed, speak = client.embeddings.create, client.audio.speech.create
    stranger = client.with_options(api_key="wrong").embeddings.create
    for call, request, param, code in (
        (embed, {"model": "t6"}, "model", "model_not_found"),
        (embed, {"model": "tts-1"}, "model", "invalid_value"),
        (embed, {"model": "t5", "dimensions": 513}, "dimensions", "invalid_value"),
        (embed, {"model": "t5", "input": "fox " * 700}, "input", "context_length_exceeded"),
        (embed, {"model": "t5", "input": [99999]}, "input", "invalid_value"),
        (embed, {"model": "t5", "input": None}, "input", "missing_required_parameter"),
        (speak, {"model": "john", "voice": {"id": "nobody"}}, "voice", "invalid_value"),
        (speak, {"model": "john", "voice": "alloy", "input": " "}, "input", "invalid_value"),
        (speak, {"model": "john", "voice": "alloy", "speed": 11}, "speed", "invalid_value"),
        (stranger, {"model": "t5"}, None, "invalid_api_key"),
    ):
        with pytest.raises(openai.APIStatusError) as caught:
            call(**{"input": "fox"} | request)
        assert (caught.value.param, caught.value.code) == (param, code), request
        assert caught.value.body.keys() == {"message", "type", "param", "code"}


def test_a_wav_that_is_not_streamed_has_its_true_length(ready, spoken):
    frame = ready.pool.request("GET", f"{ready.url}/v1/models/codec").json()["card"]["samples_per_frame"]
    for route, body, samples in (
        ("speech", {"input": SENTENCE}, len(spoken)),
        ("decode", {"codes": [[0] * 16] * 3}, 3 * frame),
    ):
        answer = ready.post(f"/v1/audio/{route}", body | {"response_format": "wav", "stream": False})
        with wave.open(io.BytesIO(answer.data)) as file:
            assert file.getnframes() == len(file.readframes(2 * samples)) // 2 == samples


def test_pauses_reach_the_voice(ready):
    voice, text = ready.connect("john"), "One. Two.\n\nThree."
    plain = voice.speak(text, line_pause=0)
    assert len(voice.speak(text, sentence_pause=0.2, line_pause=1)) - len(plain) == 1.2 * 22050


def test_remote_models_say_what_they_are(ready):
    assert [repr(ready.connect(name)).replace(ready.url, "URL") for name in ("t5", "john", "codec")] == [
        "<RemoteEncoder 't5' at URL: T5, 8 layers, width 512>",
        "<RemoteVoice 'john' at URL: 22050 Hz, one speaker>",
        "<RemoteCodec 'codec' at URL: 24000 Hz, 96 samples in a frame>",
    ]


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
    with pytest.raises(mb.InputError, match=r"lasts 21\.0 s, and the limit is 20 s"):
        codec.encode(np.zeros(21 * 24000))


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
    ("embeddings", {"input": "a", "dimensions": 513}, 422, "512 dimensions"),
    ("audio/speech", {"input": " "}, 422, "empty"),
    ("audio/speech", {"input": "a", "voice": "nobody"}, 422, "no speaker 'nobody'"),
    ("audio/speech", {"input": "a", "response_format": "wma"}, 422, "response_format"),
    ("audio/speech", {"input": "a" * 5001, "speed": 0.5}, 422, "is 5000"),
    ("audio/speech", {"input": "A. " * 100, "sentence_pause": 10}, 422, "shorten the pauses"),
    ("audio/speech", {"input": "a", "voice": {"name": "x"}}, 422, "an object like"),
    ("audio/decode", {"codes": [[1, 2]]}, 422, "[frames, 16]"),
    ("audio/decode", {"codes": [[0] * 16] * 5001}, 422, "limit is 20 s"),
    ("audio/encode", __file__.encode(), 422, "cannot read the audio"),
    ("audio/encode", bytes(3_000_001), 413, "3000000 bytes"),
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
        with ready.begin("/v1/encode", FULL_BATCH):
            assert eventually(lambda: ready.metric("running_requests", model="t5") == 2)
            with ready.begin("/v1/encode", FULL_BATCH):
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
    assert device.cpu_times().user < start + 10  # all of its 63 batches would be over 30 s of work


def test_a_short_request_waits_for_at_most_two_batches_of_a_long_one(ready, record_property):
    encoder, waits = ready.connect("t5"), []
    alone = encoder.encode("fox").last_hidden_state
    start = ready.metric("batch_size_count", model="t5")
    with ready.begin("/v1/encode", LONG_JOB | {"input": ["fox"] * 2048}):
        assert eventually(lambda: ready.metric("batch_size_count", model="t5") > start)
        for _ in range(3):
            before = ready.metric("batch_size_count", model="t5")
            assert (encoder.encode("fox").last_hidden_state == alone).all()
            # Its own batch, and one for each of the long request's that ended meanwhile.
            waits.append(ready.metric("batch_size_count", model="t5") - before)
            assert ready.metric("running_requests", model="t5") == 1
    record_property("batches", waits)
    assert np.median(waits) <= 2, waits  # a batch may also end while the metric is read


def test_a_request_of_several_batches_equals_transformers(ready, t5):
    prompts = [f"{count} {'red ' * (count % 7)}foxes" for count in range(35)]
    expected, batches = t5(prompts, 60), ready.metric("batch_size_count", model="t5")
    found = ready.connect("t5").encode(prompts, pad_to=60, layers=[2, 1])
    assert relative_error(found.hidden_states, expected["hidden_states"][[2, 1]]) < 1e-4
    assert (found.input_ids == expected["input_ids"]).all()
    assert ready.metric("batch_size_count", model="t5") == batches + 2


def silence(seconds):
    soundfile.write(file := io.BytesIO(), np.zeros(int(seconds * 24000)), 24000, format="FLAC")
    return file.getvalue()


AUDIO_JOBS = {
    "speech": ("john", {"input": f"{SENTENCE} " * 50}, {"input": "A."}),
    "decode": ("codec", {"codes": [[0] * 16] * 5000}, {"codes": [[0] * 16]}),
    "encode": ("codec", silence(20), silence(0.1)),
}


@pytest.mark.parametrize("route", AUDIO_JOBS)
def test_short_audio_is_answered_before_the_long_audio_ahead_of_it(ready, route):
    (model, long, short), path = AUDIO_JOBS[route], f"/v1/audio/{route}"
    assert ready.post(path, short).status == 200
    with contextlib.ExitStack() as callers, ThreadPoolExecutor(1) as pool:
        with ready.suspended(model):  # or a long one could end before the short one is sent
            for _ in range(5):
                callers.enter_context(ready.begin(path, long))
            assert eventually(lambda: ready.metric("queue_length", model=model) == 1)
            assert eventually(lambda: ready.metric("running_requests", model=model) == 4)
            answer = pool.submit(ready.post, path, short)
            assert eventually(lambda: ready.metric("running_requests", model=model) == 5)
        assert answer.result().status == 200
        assert ready.metric("queue_length", model=model) == 1  # so none of the first four has ended
    assert eventually(lambda: ready.metric("running_requests", model=model) == 0)


def test_large_answers_leave_room_in_the_buffers_for_small_ones(ready):
    large = {"input": ["a"] * 800, "pad_to": 600}
    with ready.frozen(), contextlib.ExitStack() as callers:
        for _ in range(3):
            callers.enter_context(ready.begin("/v1/encode", large))
        assert eventually(lambda: ready.metric("buffer_bytes") > 3 * 800 * 600 * 512 * 4)
        refused = ready.post("/v1/encode", large)
        assert (refused.status, "buffer_bytes" in refused.json()["error"]["message"]) == (429, True)
        assert ready.post("/v1/audio/speech", {"input": "A."}).status == 200
    assert eventually(lambda: ready.metric("buffer_bytes") == 0)


def test_each_openapi_example_works_unchanged(ready):
    routes = {"/v1/encode", "/v1/embeddings", "/v1/audio/speech", "/v1/audio/decode", "/v1/audio/encode"}
    anonymous, named = try_examples(ready.url, {}, AUTHORISED), try_examples(ready.url, AUTHORISED, AUTHORISED)
    assert {*anonymous.values(), *named.values()} == {200}
    assert routes <= {path for path, _ in anonymous}
    assert routes | {"/v1/models/{model}"} <= {path for path, name in named if name in ("t5", "john", "codec")}
    assert b"john" not in ready.pool.request("GET", f"{ready.url}/openapi.json", headers={"Accept": "*/*"}).data


def test_the_pages_plans_are_those_of_the_plan_command(ready, seeded_codec, tmp_path):
    models = ready.pool.request("GET", f"{ready.url}/status.json?plans=true").json()
    for model, source in zip(models[1:], (voice_path(JOHN), seeded_codec("small")[0]), strict=True):
        assert main(["plan", str(source), "--devices", "cpu", "--svg", str(tmp_path / "plan.svg")]) == 0
        assert model["plan"] == (tmp_path / "plan.svg").read_text()


class TestInTheBrowser:
    @pytest.fixture(scope="class")
    @classmethod
    def tab(cls, server):
        server.program.says("(ready) at")
        with browser_page(server.url) as page:
            yield page

    @pytest.fixture
    def page(self, tab, server):
        """The status page, at the width of a phone."""
        tab.set_viewport_size({"width": 390, "height": 844})
        tab.goto(server.url)
        expect(tab.locator("#state")).to_have_text("needs a key")
        self.enter(tab, KEY)
        expect(tab.locator("#state")).to_have_text("ready")
        return tab

    @staticmethod
    def enter(page, key):
        page.get_by_label("API key").fill(key)
        page.get_by_role("button", name="Use key").click()

    def test_a_key_in_curly_quotes_is_a_wrong_key(self, page):
        page.reload()
        self.enter(page, f"\u201c{KEY}\u201d")
        expect(page.locator("#state")).to_have_text("wrong key")
        self.enter(page, KEY)
        expect(page.locator("#state")).to_have_text("ready")

    def test_back_shows_no_cards_from_before(self, page):
        page.get_by_role("link", name="API").click()
        expect(page.get_by_text("/v1/audio/speech")).to_be_visible()
        page.go_back()
        expect(page.locator("#state")).to_have_text("needs a key")
        expect(page.locator("section")).to_have_count(0)

    def test_an_encoders_card(self, page):
        encoder = page.locator("section").first
        expect(encoder.locator("tbody tr")).to_contain_text(["0: cpu", "1: cpu"])
        answered, markup = int(encoder.locator(".answered").inner_text()), "<b>fox</b><img src=x>"
        encoder.get_by_label("Text to try").fill(markup + " fox" * 200)
        encoder.get_by_role("button", name="Encode").click()
        expect(encoder.locator("output")).to_contain_text(markup)
        expect(encoder.locator("output")).to_contain_text("512 dimensions")
        expect(encoder.locator("output *")).to_have_count(0)
        expect(encoder.locator(".answered")).to_have_text(str(answered + 1))
        assert encoder.locator("output").bounding_box()["height"] < 150

    def test_a_phone_shows_the_plan_at_its_own_size(self, page):
        plan = page.locator("section img").first
        expect(plan).not_to_have_js_property("naturalWidth", 0)
        assert plan.bounding_box()["width"] == plan.evaluate("image => image.naturalWidth")
        assert page.evaluate("document.documentElement.scrollWidth") == 390

    def test_a_voices_card(self, page, spoken):
        voice, held = page.locator("section").nth(1), []
        speak, audio, output = (
            voice.get_by_role("button", name="Speak"),
            voice.locator("audio"),
            voice.locator("output"),
        )
        voice.get_by_label("Text to try").fill(SENTENCE)
        speak.click()
        assert seconds_of(audio) == pytest.approx(len(spoken) / 22050, abs=0.01)
        with page.expect_download() as download:
            voice.get_by_role("link", name="Download").click()
        assert relative_error(soundfile.read(download.value.path())[0], spoken) < 1e-3

        # A slow request, which then fails.
        page.route("**/speech", lambda route: held.append(route), times=1)
        voice.get_by_label("Text to try").fill(" ")
        speak.click()
        expect(output).to_have_text("Speaking…")
        expect(speak).to_be_disabled()
        expect(audio).to_be_hidden()
        assert eventually(lambda: output.is_visible() and held)
        held[0].continue_()
        expect(output).to_contain_text("empty")
        expect(speak).to_be_enabled()
        expect(audio).to_be_hidden()
        expect(voice.get_by_role("link", name="Download")).to_be_hidden()

    def test_the_codecs_card(self, page, tmp_path):
        codec = page.locator("section").nth(2)
        frame = 96 / 24000  # the seeded decoder's, though its encoder makes a frame every 80 ms
        codec.get_by_role("button", name="Encode and decode").click()
        assert seconds_of(codec.locator("audio")) == pytest.approx(13 * frame, abs=0.001)
        (tmp_path / "quiet.flac").write_bytes(silence(0.5))
        codec.get_by_label("Audio file").set_input_files(tmp_path / "quiet.flac")
        codec.get_by_role("button", name="Encode and decode").click()
        expect(codec.locator("output")).to_contain_text("quiet.flac")
        assert seconds_of(codec.locator("audio")) == pytest.approx(7 * frame, abs=0.001)

    def test_each_example_of_the_docs_works_as_offered(self, tab, server, tmp_path):
        tab.set_viewport_size({"width": 1280, "height": 900})
        tab.goto(f"{server.url}/docs")
        tab.locator(".auth-wrapper .authorize").click()
        tab.locator(".auth-container input").fill(KEY)
        with tab.expect_response("**/openapi.json"):
            tab.locator(".auth-container button.authorize").click()
        tab.locator(".auth-container .btn-done").click()
        expect(execute(tab, "/v1/embeddings")).to_contain_text("prompt_tokens")
        expect(execute(tab, "/v1/encode").locator("a[download]")).to_be_visible()
        for route in ("speech", "decode"):
            answer = execute(tab, f"/v1/audio/{route}")
            assert seconds_of(answer.locator("audio")) > 0
            expect(answer.locator("a[download]")).to_be_visible()
        (tmp_path / "tone.wav").write_bytes(server.pool.request("GET", f"{server.url}/example.wav").data)
        execute(tab, "/v1/audio/encode", tmp_path / "tone.wav")
        expect(execute(tab, "/v1/models/{model}")).to_contain_text("T5")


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
        # More than a batch, so it goes to the replica at once.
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
