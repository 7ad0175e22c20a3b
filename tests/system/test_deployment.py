"""The ready Serve configs under `serve run`, and the command on a cluster that it did not start."""

import contextlib
import io
import re
import secrets
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import soundfile
import yaml
from doc_examples import run_with_stand_ins
from real_voices import voice_path
from seeded_models import reference
from service_callers import private_network, try_examples
from support import ROOT, eventually, relative_error, run_python, transformers_encoder, transformers_states
from tiny_pipelines import assert_same, embeddings, flux

import meta_backend as mb
from testbed.servers import QUIET_RAY, Program, fetch, serve, status_of

URL = "http://127.0.0.1:8000"


def serve_config(name):
    return yaml.safe_load((ROOT / "services" / name).read_text())


@pytest.fixture(scope="module")
def cluster(small, tmp_path_factory):
    """Both configs at once. The encoders are tiny seeded ones, on CPUs."""
    folder, config, tts = (
        tmp_path_factory.mktemp("flux"),
        serve_config("diffusion-encoders.yaml"),
        serve_config("tts.yaml"),
    )
    flux(small).save_pretrained(folder)
    for model in config["applications"][0]["args"]["models"]:
        model |= {"source": str(folder), "devices": "cpu", "max_replicas": 1}
    voice = tts["applications"][0]["args"]["models"][0]
    voice |= {"threads": None}
    voice_path(voice["source"])
    config["applications"].append(tts["applications"][0] | {"route_prefix": "/tts"})
    (folder / "serve.yaml").write_text(yaml.safe_dump(config))

    # A driver needs these to join a Ray that is on loopback.
    settings = {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_AUTH_MODE": "token"}
    settings |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "META_BACKEND_API_KEY": ""}
    with private_network(), contextlib.ExitStack() as stack:
        address = stack.enter_context(Program("-c", QUIET_RAY, **settings)).says(r"Ray is at (\S+)")
        command = (Path(sys.executable).with_name("serve"), "run", folder / "serve.yaml", "--address", address)
        running = stack.enter_context(Program(*command, **settings))
        assert eventually(lambda: status_of(f"{URL}/readyz") == status_of(f"{URL}/tts/readyz") == 200, 180), (
            running.output
        )
        yield address, settings


def test_diffusers_uses_served_encoders(cluster, small):
    t5 = mb.connect(URL, "t5-xxl")
    assert_same(embeddings(pipeline := mb.shard_pipeline(flux(small), t5)), embeddings(flux(small)))
    assert sum(parameter.numel() for parameter in pipeline.text_encoder_2.parameters()) == 1
    with pytest.raises(mb.InputError, match="one served encoder replaces one"):
        mb.shard_pipeline(flux(small), t5, "all")


def test_the_manuals_examples(cluster, small, tmp_path):
    found = run_with_stand_ins("service.md-0", {"google/flan-t5-base": "t5-xxl"})
    assert found["out"].last_hidden_state.shape == (1, 256, len(found["answer"].data[0].embedding))
    flux(small).save_pretrained(tmp_path)
    found = run_with_stand_ins("service.md-1", {"black-forest-labs/FLUX.1-schnell": tmp_path})
    assert_same(embeddings(found["pipe"]), embeddings(flux(small)))


def test_embeddings_of_clip_are_its_pooled_output(cluster, small):
    pipeline = flux(small)
    ids = pipeline.tokenizer(["a red fox", "dusk"]).input_ids
    answer = fetch(f"{URL}/v1/embeddings", json={"model": "clip-l", "input": ["a red fox", "dusk"]})
    for row, found in zip(ids, answer.json()["data"], strict=True):
        expected = reference(pipeline.text_encoder, np.array([row]))["pooler_output"][0]
        assert relative_error(np.array(found["embedding"]), expected) < 1e-4
    for body, cause in (({"input": "a"}, "give model, one of"), ({"model": "clip-l", "input": "a " * 99}, "77 tokens")):
        assert cause in fetch(f"{URL}/v1/embeddings", json=body).json()["error"]["message"]


def test_speech_under_a_prefix(cluster):
    request = {"model": "tts-1", "voice": "alloy", "input": "A red fox.", "response_format": "wav", "seed": 1}
    samples, rate = soundfile.read(io.BytesIO(fetch(f"{URL}/tts/v1/audio/speech", json=request).data))
    assert rate == 22050
    assert samples.std() > 0.01
    assert relative_error(samples, mb.connect(f"{URL}/tts").speak("A red fox.", seed=1)) < 1e-3


def test_the_examples_work_with_two_encoders_and_under_a_prefix(cluster):
    encoders, voices = try_examples(URL, {}, {}), try_examples(f"{URL}/tts", {}, {})
    assert {*encoders.values(), *voices.values()} == {200}
    assert {("/v1/encode", "t5-xxl"), ("/v1/embeddings", "clip-l")} <= encoders.keys()
    assert ("/v1/audio/speech", "tts-1") in voices


def test_without_a_key_only_programs_on_this_host_get_in(cluster):
    models = f"{URL}/v1/models"
    assert status_of(models) == status_of(models, headers={"Origin": URL}) == 200
    for headers in ({"Host": "rebound.example:8000"}, {"Origin": "http://page.example"}, {"Origin": "null"}):
        assert status_of(models, headers=headers) == 403
    assert status_of(models, headers={"X-Forwarded-For": "192.0.2.1"}) == 403  # as a reverse proxy on this host says


def test_the_images_health_check(cluster):
    assert [run_python(ROOT / "docker/healthcheck.py", *port).returncode for port in ([], [8001])] == [0, 1]


def test_a_backlog_adds_a_replica_and_a_late_request_gets_503(cluster, small, tmp_path):
    (address, settings), ids = cluster, np.arange(3, 63).reshape(2, 30)
    model = f'source = "{small}", devices = "cpu", max_replicas = 2'
    (tmp_path / "s.toml").write_text(f"version = 1\nlimits.request_seconds = 4\nmodels = [{{ {model} }}]")
    expected = transformers_states(transformers_encoder(small), ids)
    with serve("--config", tmp_path / "s.toml", "--address", address, **settings) as program:
        url = program.says(r"ready at (\S+)")
        long_job = {"input": ["fox"] * 1000, "pad_to": 256, "mask_padding": False}
        late = fetch(f"{url}/v1/encode", json=long_job)
        assert (late.status, "4 s" in late.json()["error"]["message"]) == (503, True)

        def has_two():
            return re.search(r"ready_replicas\S+ 2", fetch(f"{url}/metrics").data.decode())

        def press(_):
            encoder, deadline = mb.connect(url), time.monotonic() + 90
            while not has_two() and time.monotonic() < deadline:
                assert relative_error(encoder.encode(input_ids=ids).last_hidden_state, expected) < 1e-4

        with ThreadPoolExecutor(6) as pool:
            list(pool.map(press, range(6)))
        assert has_two()


def test_joining_reports_a_model_that_cannot_load_and_leaves_the_rest(cluster):
    address, settings = cluster
    with serve("/nowhere/model.gguf", "--devices", "cpu", "--address", address, **settings) as program:
        assert program.process.wait(120) == 1
        assert program.output.endswith("error: model did not start: there is no file or folder /nowhere/model.gguf\n")
    assert status_of(f"{URL}/readyz") == 200
