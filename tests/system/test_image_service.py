"""One real `meta-backend serve` with a whole pipeline on two devices. diffusers says what its pictures must be."""

import base64
import contextlib
import io
import json
import re
import textwrap
import time
import typing
from pathlib import Path

import numpy as np
import openai
import psutil
import pytest
import seeded_pipelines
import torch
from openai.types import ImageGenCompletedEvent, ImageModel, ImagesResponse
from openai.types.image_generate_params import ImageGenerateParamsStreaming
from PIL import Image
from playwright.sync_api import expect
from safetensors.torch import save_file
from seeded_pipelines import PROMPT
from service_callers import AUTHORISED, KEY, Server, browser_page, private_network, try_examples
from support import ROOT, eventually

import meta_backend as mb
from meta_backend.cli.main import _commands, main
from meta_backend.cli.service_config import service_config
from meta_backend.service.config import parse_config, read_config
from testbed.servers import serve

ROUTE = "/v1/images/generations"
DEADLINE = 20
LONG_JOB = {"prompt": PROMPT, "steps": 1000, "n": 4}
CONFIG = f"""
version = 1

[limits]
queue = 1
request_seconds = {DEADLINE}
image_pixels = 4096
image_side = 96
image_steps = 1000
image_count = 4
image_prompt_characters = 1000

[[models]]
name = "painter"
kind = "pipeline"
source = "flux"
denoiser = "finetune"
loras = [{{ source = "ink.safetensors", scale = 0.5 }}]
size = "32x32"
steps = 3
precision = "exact"
policy = "tensor"
devices = "2xcpu"
threads = 1
"""


class ImageServer(Server):
    def steps(self):
        """The steps that the replica has run."""
        self.pool.request("GET", f"{self.url}/readyz")  # this makes the gateway ask it
        return self.metric("image_steps_total", model="painter")

    @contextlib.contextmanager
    def busy(self):
        """Yields the caller of a long request that is under way."""
        before = self.steps()
        with self.begin(ROUTE, LONG_JOB) as caller:
            assert eventually(lambda: self.steps() > before)
            yield caller

    @contextlib.contextmanager
    def in_a_step(self):
        """The devices stand still. Yields the steps that were done before. After 2 s the mesh would replace them."""
        devices = self.program.family("ray::DeviceActor")
        for device in devices:
            device.suspend()
        try:
            time.sleep(0.3)  # a step whose result was on its way gets counted
            yield self.steps()
            time.sleep(0.5)  # the replica learns that the request is over
        finally:
            for device in devices:
                with contextlib.suppress(psutil.NoSuchProcess):
                    device.resume()

    def steps_once_idle(self):
        """A replica takes requests in turn, so when this one is answered, all before it have ended."""
        assert self.post(ROUTE, {"prompt": PROMPT, "steps": 1}).status == 200
        return self.steps() - 1


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pictures")


@pytest.fixture(scope="module")
def expected(folder):
    """Writes the served files. `expected(seed, **arguments)` is diffusers' picture from them."""
    pipe = seeded_pipelines.pipeline("FLUX.1")
    pipe.save_pretrained(folder / "flux")
    seeded_pipelines.lively(pipe.transformer).save_pretrained(folder / "finetune")
    save_file(seeded_pipelines.lora_for(pipe.transformer, "transformer"), folder / "ink.safetensors")
    pipe.load_lora_weights(folder, weight_name="ink.safetensors", adapter_name="ink")
    pipe.set_adapters("ink", 0.5)

    def picture(seed, **arguments):
        usual = {"prompt": PROMPT, "width": 32, "height": 32, "num_inference_steps": 3}
        return pipe(**usual | arguments, generator=torch.Generator().manual_seed(seed)).images[0]

    return picture


@pytest.fixture(scope="module")
def server(folder, expected):
    (folder / "service.toml").write_text(CONFIG)
    with private_network(), serve("--config", folder / "service.toml", META_BACKEND_API_KEY=KEY) as program:
        program.says("(ready) at")
        yield ImageServer(program)


@pytest.fixture(scope="module")
def images(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client.images


def opened(image):
    return Image.open(io.BytesIO(base64.b64decode(image.b64_json)))


def assert_same(found, wanted):
    """A few values may round the other way."""
    assert found.size == wanted.size
    difference = np.abs(np.asarray(found, int) - np.asarray(wanted, int))
    assert difference.max() <= 1
    assert difference.mean() < 0.01


def test_each_picture_is_that_of_diffusers_for_its_seed(images, expected):
    answer = images.generate(prompt=PROMPT, n=2, size="auto", extra_body={"seed": 5})
    ImagesResponse.model_validate(answer.to_dict())
    assert (answer.model, answer.size, answer.warnings) == ("painter", "32x32", [])
    assert [image.seed for image in answer.data] == [5, 6]
    for image in answer.data:
        assert_same(opened(image), expected(image.seed))


def test_size_steps_and_guidance_reach_the_pipeline(server, expected):
    # On a busy machine, planning a new size can outlast the deadline. The next try finds it planned.
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=3) as client:
        (image,) = client.images.generate(prompt="dusk", size="48x32", extra_body={"steps": 2, "guidance": 7}).data
    assert_same(opened(image), expected(image.seed, prompt="dusk", width=48, num_inference_steps=2, guidance_scale=7))


def test_a_negative_prompt_reaches_the_pipeline(images, expected):
    (image,) = images.generate(prompt=PROMPT, extra_body={"negative_prompt": "dusk", "guidance": 3}).data
    assert_same(opened(image), expected(image.seed, negative_prompt="dusk", true_cfg_scale=3))


def test_a_png_records_its_settings_but_no_path(images, folder):
    first, second = (images.generate(prompt=PROMPT).data[0] for _ in range(2))
    assert first.seed != second.seed
    record = opened(first).info["meta-backend"]
    assert json.loads(record).items() >= {"prompt": PROMPT, "seed": first.seed, "steps": 3}.items()
    assert folder.name not in record


@pytest.mark.parametrize("kind", ["jpeg", "webp"])
def test_lossy_formats_have_the_quality_that_was_asked_for(images, kind):
    request = {"prompt": PROMPT, "extra_body": {"seed": 1, "steps": 1}}
    wanted = io.BytesIO()
    opened(images.generate(**request).data[0]).save(wanted, kind, quality=40)
    answer = images.generate(**request, output_format=kind, output_compression=40)
    assert (answer.output_format, base64.b64decode(answer.data[0].b64_json)) == (kind, wanted.getvalue())


def test_a_stream_has_an_event_for_each_picture(images, expected):
    events = list(images.generate(prompt=PROMPT, n=2, stream=True, partial_images=0, extra_body={"seed": 5}))
    for event, seed in zip(events, (5, 6), strict=True):
        assert_same(opened(ImageGenCompletedEvent.model_validate(event.to_dict())), expected(seed))


def test_openais_names_mean_the_only_pipeline(server):
    for name in typing.get_args(ImageModel):
        entry = server.pool.request("GET", f"{server.url}/v1/models/{name}").json()
        assert entry["id"] == "painter"
    wanted = {"kind": "pipeline", "architecture": "FluxPipeline", "width": 32, "steps": 3, "guidance": 3.5}
    assert entry["card"].items() >= wanted.items()
    with pytest.raises(mb.InputError, match=r"images\.generate"):
        server.connect("painter")


HARMLESS = {
    "model": "dall-e-3",
    "quality": "standard",
    "background": "opaque",
    "response_format": "b64_json",
    "moderation": "low",
    "user": "someone",
    "safety_identifier": "someone",
}
REFUSED = [
    ("prompt", " ", "is empty"),
    ("prompt", "x" * 1001, "limit is 1000"),
    ("prompt", "\ud800", "(?i)unicode"),
    ("negative_prompt", "x" * 1001, "limit is 1000"),
    ("n", 0, "greater than"),
    ("n", 5, "limit at this size is 4"),
    ("steps", 1001, "limit is 1000"),
    ("size", "large", "WIDTHxHEIGHT"),
    ("size", "68x64", "4096 pixels"),
    ("size", "128x16", "96 on a side"),
    ("size", "33x32", "multiples of 4"),
    ("guidance", -1, "greater than"),
    ("seed", -1, "greater than"),
    ("stream", "yes", "boolean"),
    ("response_format", "url", "b64_json"),
    ("output_format", "gif", "webp"),
    ("output_compression", 50, "ask for jpeg"),
    ("quality", "high", "give steps"),
    ("background", "transparent", "no transparency"),
    ("partial_images", 2, "when it is finished"),
    ("style", "vivid", "in the prompt"),
    ("complexity", "high", "give steps"),
    ("frame_count", 4, "still pictures"),
    ("frame_duration_ms", 100, "still pictures"),
    ("svg", {"model": "any"}, "formats are"),
    ("num_inference_steps", 4, "give steps"),
]


def test_every_field_of_openais_client_is_tried_here():
    assert ImageGenerateParamsStreaming.__annotations__.keys() <= {*HARMLESS, *(field for field, *_ in REFUSED)}


def test_harmless_fields_change_nothing(images, expected):
    raw = images.with_raw_response.generate(prompt=PROMPT, **HARMLESS, extra_body={"seed": 5, "negative_prompt": ""})
    assert raw.headers["X-Ignored-Fields"] == "moderation"
    assert_same(opened(raw.parse().data[0]), expected(5))


def test_what_cannot_be_honoured_is_refused_by_name_before_it_queues(server):
    queued = server.metric("queue_seconds_count")
    for field, value, cause in REFUSED:
        answer = server.post(ROUTE, {"prompt": PROMPT, field: value})
        error = answer.json()["error"]
        assert (answer.status, error["param"]) == (422, field)
        assert re.search(cause, error["message"]), error
    assert server.metric("queue_seconds_count") == queued
    assert server.post(ROUTE, {"prompt": PROMPT}, Authorization="Bearer wrong").status == 401


def test_a_negative_prompt_without_effect_is_refused_before_any_step(server, images):
    steps = server.steps()
    with pytest.raises(openai.UnprocessableEntityError, match="no effect") as caught:
        images.generate(prompt=PROMPT, extra_body={"negative_prompt": "dusk", "guidance": 1})
    assert (caught.value.param, server.steps()) == ("negative_prompt", steps)


def test_a_prompt_that_is_cut_is_reported(images):
    (warning,) = images.generate(prompt="fox " * 100, extra_body={"steps": 1}).warnings
    assert "first 77" in warning


def test_a_caller_who_leaves_stops_the_work_at_the_next_step(server):
    with server.busy() as caller:
        with server.begin(ROUTE, LONG_JOB):
            assert eventually(lambda: server.metric("queue_length") == 1)
            assert server.post(ROUTE, LONG_JOB).status == 429
        assert eventually(lambda: server.metric("queue_length") == 0)
        with server.in_a_step() as steps:
            caller.close()
            assert eventually(lambda: server.metric("requests_total", route=ROUTE, status="499") == 2)
    assert server.steps_once_idle() == steps + 1


def test_the_deadline_stops_the_work_at_the_next_step(server):
    before = server.steps()
    # The last byte comes late, so that the devices work for only the end of the request's time.
    with server.begin(ROUTE, LONG_JOB, withheld=1) as caller:
        time.sleep(DEADLINE - 3)
        caller.sendall(b"}")
        time.sleep(2.3)
        with server.in_a_step() as steps:
            assert caller.recv(4096).startswith(b"HTTP/1.1 503")
    assert before < server.steps_once_idle() <= steps + 1
    assert server.metric("buffer_bytes") == 0


def test_the_examples_work_unchanged(server, expected, tmp_path, monkeypatch):
    statuses = try_examples(server.url, AUTHORISED, AUTHORISED)
    assert (ROUTE, "painter") in statuses
    assert set(statuses.values()) == {200}

    code = re.search(r"\n    import base64.*?\n\n(?=\S)", (ROOT / "docs/service.md").read_text(), re.DOTALL)[0]
    monkeypatch.chdir(tmp_path)
    exec(textwrap.dedent(code).replace("http://127.0.0.1:8000", server.url).replace("unused", KEY), {})
    assert_same(Image.open("fox.png"), expected(7, prompt="a red fox in snow"))


def test_only_the_replica_loads_torch(server):
    def has_torch(process):
        return "libtorch" in Path(f"/proc/{process.pid}/maps").read_text()

    assert [process for process in server.program.family() if has_torch(process)] == server.program.family("0-painter")


def test_the_status_page_tries_it_on_a_phone(server, expected):
    with browser_page(server.url) as page:
        page.set_viewport_size({"width": 390, "height": 844})
        page.goto(server.url)
        page.get_by_label("API key").fill(KEY)
        page.get_by_role("button", name="Use key").click()
        generate, output = page.get_by_role("button", name="Generate"), page.locator("output")
        picture, link = page.locator(".picture img"), page.get_by_role("link", name="Download")

        expect(page.locator(".plan img")).not_to_have_js_property("naturalWidth", 0)

        markup = '"><b>fox</b><img src=x>'
        page.get_by_label("Prompt to try").fill(markup)
        page.get_by_label("Seed").fill("0")
        generate.click()
        expect(picture).to_have_js_property("naturalWidth", 32)
        expect(output).to_contain_text(markup)
        expect(page.locator("section b")).to_have_count(0)
        with page.expect_download() as download:
            link.click()
        assert_same(Image.open(download.value.path()), expected(0, prompt=markup))
        assert page.evaluate("document.documentElement.scrollWidth") == 390

        page.get_by_label("Size").fill("33x32")
        generate.click()
        expect(output).to_contain_text("multiples of 4")
        expect(picture).to_have_count(0)
        expect(link).to_be_hidden()

        # The request waits behind another, so it is still there to be stopped.
        page.get_by_label("Size").fill("auto")
        with server.busy():
            generate.click()
            expect(output).to_have_text("Generating…")
            expect(generate).to_be_disabled()
            expect(page.locator(".steps")).to_contain_text("of 4000 steps")
            expect(page.locator(".waiting")).to_have_text("1")
            page.get_by_role("button", name="Stop").click()
            expect(output).to_have_text("Stopped.")
            assert eventually(lambda: server.metric("queue_length") == 0)
        expect(page.locator("progress")).to_have_count(0)
    assert "Traceback" not in server.program.output


def test_flags_give_the_keys_of_a_config(folder, expected, monkeypatch):
    def model_of(words):
        (model,) = service_config(_commands()["serve"].parse_args(words.split())).models
        return model

    monkeypatch.chdir(folder)
    assert not model_of("flux").is_pipeline
    assert model_of("flux --pipeline").is_pipeline
    keys = {
        "source": "flux",
        "kind": "pipeline",
        "denoiser": "finetune",
        "text_encoders": [{"source": "flux/text_encoder", "component": "text_encoder"}],
        "loras": [{"source": "ink.safetensors", "scale": 0.5}],
        "size": "48x32",
        "steps": 2,
    }
    flags = "--denoiser finetune --text-encoder text_encoder=flux/text_encoder --lora ink.safetensors:0.5"
    model = model_of(f"flux {flags} --size 48x32 --steps 2")
    assert model.model_dump() == parse_config({"version": 1, "models": [keys]}, "keys").models[0].model_dump()
    assert model.loras[0].source == str(folder / "ink.safetensors")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("flux", "add --pipeline"),
        ("finetune --pipeline", "not a diffusers pipeline"),
        ("flux --lora ./missing.safetensors", "no file or folder"),
        ("flux --pipeline --component text_encoder", "does not go with --component"),
        ("flux finetune --vae finetune", "for one pipeline"),
        ("flux --steps 101", "models[0].steps: 101 is over limits.image_steps"),
        ("flux --size 4096x4096", "models[0].size: 4096x4096 is over the limits"),
    ],
)
def test_a_bad_command_is_refused_before_ray_starts(folder, expected, monkeypatch, capsys, words, cause):
    monkeypatch.chdir(folder)
    assert main(["serve", "--port", "0", *words.split()]) == 2
    assert cause in capsys.readouterr().err


def test_a_config_keeps_the_keys_of_pipelines_and_of_encoders_apart():
    for keys, cause in (
        ({"vae": "a/b"}, 'add kind = "pipeline"'),
        ({"kind": "pipeline", "layers": [1]}, "layers does"),
    ):
        with pytest.raises(mb.InputError, match=cause):
            parse_config({"version": 1, "models": [{"source": "a/b", **keys}]}, "the config")
    assert read_config(str(ROOT / "services/pictures.toml")).models[0].is_pipeline
