"""`meta-backend generate`, and `plan` and `fetch` of whole pipelines."""

import http.server
import json
import re
import shlex
import shutil
import sys
import threading

import huggingface_hub
import numpy as np
import pytest
import seeded_pipelines
import torch
from PIL import Image
from support import run_python
from test_hub import COMMIT, Handler, Repository

from meta_backend.cli import generate, step_progress
from meta_backend.cli.main import main
from meta_backend.io.outputs.png_file import settings_of

WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    for family in ("DDPM", "SD", "FLUX.1"):
        seeded_pipelines.pipeline(family).save_pretrained(folder / family)
    return folder


@pytest.fixture
def run(models, tmp_path, monkeypatch, capsys):
    """Runs a command in this process, in a folder that has the pipelines. Gives its code, output and errors."""
    monkeypatch.chdir(tmp_path)
    for name in ("DIFFUSERS_VERBOSITY", "TRANSFORMERS_VERBOSITY"):  # the commands would leave them set
        monkeypatch.setenv(name, "error")
    for each in models.iterdir():
        (tmp_path / each.name).symlink_to(each)

    def run(line):
        capsys.readouterr()
        return main(shlex.split(line)), *capsys.readouterr()

    return run


@pytest.fixture
def on_hub(models, tmp_path, monkeypatch):
    """FLUX.1 as us/flux, on a hub that is a small server on loopback."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repositories = {"us/flux": Repository("us/flux", models / "FLUX.1", tmp_path / "hub")}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        huggingface_hub.close_session()
        yield server.repositories["us/flux"]
        huggingface_hub.close_session()
        server.shutdown()


def weights_in(repository):
    return {name.partition("/")[0] for name in repository.cached() if name.endswith(".safetensors")}


def test_pictures_from_two_processes_are_diffusers_own(models, tmp_path):
    flags = shlex.split("--steps 3 --count 2 --seed 5 --devices 2xcpu --threads 1 --precision exact -o tiny.png")
    done = run_python("-m", "meta_backend", "generate", str(models / "DDPM"), *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert re.search(r"step [24] of 6, .* each, .* left", done.stderr), "two pictures may be in flight"
    assert "wrote tiny-2.png: 16x16, seed 6" in done.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["tiny-1.png", "tiny-2.png"]
    pipe = seeded_pipelines.pipeline("DDPM")
    for number, seed in ((1, 5), (2, 6)):
        picture = Image.open(tmp_path / f"tiny-{number}.png")
        (expected,) = pipe(num_inference_steps=3, generator=torch.Generator().manual_seed(seed)).images
        assert np.abs(np.asarray(picture, int) - np.asarray(expected, int)).max() <= 1
        assert settings_of(picture)["seed"] == seed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("SD fox -o missing/fox.png", "cannot write missing/fox.png"),
        ("SD fox -o fox.jpg", "end its name in .png"),
        ("SD fox -o fox.png --size 100x60", "multiples of 8"),
        ("SD fox -o fox.png --size 99999", "width is 99999"),
        ("SD fox -o fox.png --count 0", "count is 0"),
        ("SD fox -o fox.png --image missing.png", "cannot read the image missing.png"),
        ("SD fox -o fox.png --negative-prompt dusk --guidance 1", "has no effect"),
        ("SD fox -o fox.png --devices 2xcpu --policy sideways", "sideways"),
        ("SD fox -o fox.png --quantize q3", "q3"),
        (f"SD fox -o fox.png --lora SD/vae/{WEIGHTS}:0.5", "is not a LoRA for this StableDiffusionPipeline"),
        (f"SD fox -o fox.png --lora SD/vae/{WEIGHTS}:inf", "scale of .* is inf"),
        (f"SD fox -o fox.png --denoiser FLUX.1/transformer/{WEIGHTS}", "FLUX.1/transformer"),
        (f"FLUX.1 fox -o fox.png --vae SD/unet/{WEIGHTS}", "SD/unet"),
        ("FLUX.1 fox -o fox.png --text-encoder text_encoder=FLUX.1/text_encoder_2", "must be CLIP"),
        (f"SD/unet/{WEIGHTS} fox -o fox.png", "is not a diffusers pipeline.*--denoiser"),
        ("DDPM fox -o fox.png", "takes no prompt"),
    ],
    ids=lambda value: value.partition("fox.png ")[2][:24],
)
def test_bad_input_is_refused_before_the_devices_start(run, monkeypatch, line, message):
    monkeypatch.setattr(generate, "start_mesh", lambda arguments: pytest.fail("the devices were started"))
    code, output, errors = run(f"generate {line}")
    assert (code, output) == (2, "")
    assert re.search(f"^error: .*{message}", errors, re.MULTILINE)


def test_without_diffusers_it_says_what_to_install(run, monkeypatch):
    monkeypatch.delitem(sys.modules, "meta_backend.integrations.pipeline_files", raising=False)
    monkeypatch.setitem(sys.modules, "diffusers", None)
    code, _, errors = run("generate SD fox -o fox.png")
    assert code == 2
    assert 'needs diffusers; run `pip install "meta-backend[diffusers]"`' in errors


def test_too_little_memory_is_refused_before_the_download(run, on_hub):
    code, _, errors = run("generate us/flux fox -o fox.png --devices cpu --memory 100KB")
    assert code == 1
    assert re.search(r"error: text_encoder does not fit: .* 0\.1 MB", errors)
    assert not weights_in(on_hub)


def test_fetch_downloads_only_what_generate_reads(run, on_hub):
    denoiser = f"FLUX.1/transformer/{WEIGHTS}"
    flags = f"--denoiser {denoiser} --text-encoder FLUX.1/text_encoder_2"
    assert run(f"fetch us/flux {flags}")[:2] == (0, f"us/flux@{COMMIT}\n{denoiser}\nFLUX.1/text_encoder_2\n")
    assert weights_in(on_hub) == {"text_encoder", "vae"}
    on_hub.asked.clear()
    small = "--devices cpu --threads 1 --precision exact --size 32 --steps 1"
    assert run(f"generate us/flux@{COMMIT} fox -o fox.png {small} {flags}")[0] == 0
    assert not on_hub.asked
    assert settings_of(Image.open("fox.png"))["model"] == f"us/flux@{COMMIT}"
    assert run("fetch us/flux")[:2] == (0, f"us/flux@{COMMIT}\n")
    assert weights_in(on_hub) == {"text_encoder", "text_encoder_2", "transformer", "vae"}


def test_plan_says_what_fits_and_downloads_no_weights(run, on_hub):
    def plan(flags):
        code, output, errors = run(f"plan us/flux --size 32 --steps 5 --devices 2xcuda --policy tensor {flags} --json")
        return code, json.loads(output), errors

    code, report, _ = plan("--memory 1GB")
    parts, pipe = report["parts"], seeded_pipelines.pipeline("FLUX.1")
    assert (code, report["fits"], report["take_turns"]) == (0, True, False)
    assert {name: part["calls"] for name, part in parts.items()} == {
        "text_encoder": 1,
        "text_encoder_2": 1,
        "transformer": 5,
        "vae": 1,
    }
    for name, module in (("transformer", pipe.transformer), ("vae", pipe.vae.decoder)):
        assert parts[name]["weight_bytes"] == sum(each.nbytes for each in module.parameters())
    assert 0 < 5 * report["step_seconds"] < report["picture_seconds"]
    latents = next(each for each in parts["transformer"]["tensors"] if each["name"] == "hidden_states")
    assert latents["shape"] == [1, 64, 16]

    devices = [each for part in parts.values() for each in part["devices"]]
    needs = [each["weight_bytes"] + each["activation_bytes"] + each["scratch_bytes"] for each in devices]
    code, report, _ = plan(f"--memory {max(needs)}")
    assert (code, report["fits"], report["take_turns"]) == (0, True, True)
    code, report, errors = plan("--memory 100KB")
    assert (code, report["fits"]) == (1, False)
    assert "does not fit" in report["parts"]["transformer"]["problem"]
    assert "does not fit" in errors
    assert not weights_in(on_hub)


def test_a_pipeline_with_one_encoder_still_stands_for_it(run):
    code, output, errors = run("plan SD --devices cpu --json")
    assert (code, json.loads(output)["tokens"]) == (0, 77)
    assert "add --pipeline" in errors
    shutil.copytree("SD", "partial", ignore=shutil.ignore_patterns(WEIGHTS))
    assert run("fetch partial")[0] == 0
    assert run("fetch partial --pipeline")[0] == 2
    assert "does not go with --component" in run("plan SD --size 32 --component text_encoder")[2]


def test_plan_prints_the_devices_that_a_part_leaves_out(run):
    code, output, _ = run("plan FLUX.1 --size 32 --devices cuda:0,cpu@far --threads 1")
    assert code == 0
    for part in ("transformer", "vae"):
        assert f"For the {part}, device 1 is left out: device 0 is 500 times as fast." in output


def test_plan_puts_pictures_in_flight_on_far_hosts(run):
    line = "plan FLUX.1 --size 256 --devices cpu@near,cpu@far --threads 1"
    one, two = (json.loads(run(f"{line} --count {count} --json")[1]) for count in (1, 2))
    assert (one["pictures_in_flight"], two["pictures_in_flight"]) == (1, 2)
    assert [each["devices"] for each in two["parts"]["transformer"]["replicas"]] == [[0], [1]]
    assert two["step_seconds"] < 0.85 * one["step_seconds"]
    assert re.search(
        r"held more than once: for 2 calls at a time.*\n2 pictures are in flight", run(f"{line} --count 2")[1]
    )


def test_plan_prints_that_a_vae_runs_in_bands(run):
    code, output, _ = run("plan FLUX.1 --size 128 --devices cpu --memory 6MB")
    assert code == 0
    assert re.search(r"\ntransformer .* 28 +yes *\nvae .* in \d+ bands", output)
    assert re.search(r"take turns in memory.*\nA step takes \d", output)


def test_the_time_left_leaves_out_the_first_step(monkeypatch, capsys):
    times = iter([0, 0, 300, 330, 360])
    monkeypatch.setattr(step_progress, "time", type("Clock", (), {"monotonic": times.__next__}))
    progress = step_progress.StepProgress()
    for done in range(4):
        progress(done, 10)
    assert capsys.readouterr().err.splitlines()[-1] == "step 3 of 10, 30.0 s each, 3 min 30 s left"
