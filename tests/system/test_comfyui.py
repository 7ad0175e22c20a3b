"""The nodes in a real ComfyUI, against its own loaders. The seeded files are kept between runs."""

import copy
import itertools
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest
from peers import peer
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from service_callers import private_network
from support import eventually

from benchmarks.files import DEFAULT_FOLDER
from testbed import comfyui as server
from testbed.comfyui import node

pytestmark = pytest.mark.timeout(1800)
MESH, MODEL, CLIP, VAE, POSITIVE, NEGATIVE, LATENT, SAMPLER, DECODE, SAVE, PLAN = map(str, range(1, 12))
SIDE = 64
MESHES = {"cpu": "auto", "2xcpu": "tensor"}
_numbers = itertools.count()
_PROBE = """
import logging, signal, sys
import comfy.memory_management

class Probe:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True
    INPUT_TYPES = classmethod(lambda cls: {"required": {"number": ("INT",)}})

    def run(self, number):
        root, handlers = logging.getLogger(), [signal.getsignal(each) for each in signal.Signals]
        return {"ui": {"state": [repr([root.level, root.handlers, sys.stdout, sys.stderr, handlers])]}}

class LazyLayers(Probe):
    INPUT_TYPES = classmethod(lambda cls: {"required": {"enabled": ("BOOLEAN",)}})

    def run(self, enabled):
        comfy.memory_management.aimdo_enabled = enabled
        return ()

NODE_CLASS_MAPPINGS = {"Probe": Probe, "LazyLayers": LazyLayers}
"""


@pytest.fixture(scope="module")
def comfyui(tmp_path_factory):
    checkout, base, models = peer("COMFYUI"), tmp_path_factory.mktemp("comfyui"), DEFAULT_FOLDER / "comfyui-models"
    from comfyui_files import write_models

    write_models(models)
    (base / "models").symlink_to(models)
    for folder in ("input", "custom_nodes"):
        (base / folder).mkdir()
    Image.fromarray(np.random.default_rng(0).integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)).save(
        base / "input/hint.png"
    )
    (base / "custom_nodes/probe.py").write_text(_PROBE)
    with private_network(), server.started(checkout, base, "--preview-method", "latent2rgb") as started:
        started.state_before_ray = process_state(started, {})
        yield started


def process_state(comfyui, workflow):
    """The probe joins a workflow, because ComfyUI drops the values of one that it no longer runs."""
    return comfyui.run(workflow | {"probe": node("Probe", number=next(_numbers))}).outputs("state")


def open_example(playwright, comfyui, name):
    page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
    page.goto(comfyui.url)
    page.wait_for_function("!!window.app?.graph && !!LiteGraph.registered_node_types.MetaBackendPlan", timeout=120e3)
    workflow = comfyui.get(f"/api/workflow_templates/meta-backend/{name}.json").json()
    page.evaluate("workflow => app.loadGraphData(workflow)", workflow)
    return page


@pytest.fixture(scope="module")
def examples(comfyui):
    """The shipped workflows, as ComfyUI's own page sends them, but for small pictures of two steps."""
    assert sorted(comfyui.get("/api/workflow_templates").json()["meta-backend"]) == ["FLUX.1", "SDXL"]
    found = {}
    with sync_playwright() as playwright:
        for family, name in (("flux", "FLUX.1"), ("sdxl", "SDXL")):
            found[family] = open_example(playwright, comfyui, name).evaluate("app.graphToPrompt()")["output"]
    for workflow in found.values():
        workflow[LATENT]["inputs"] |= {"width": SIDE, "height": SIDE}
        workflow[SAMPLER]["inputs"]["steps"] = 2
    found["sd15"] = copy.deepcopy(found["sdxl"])
    found["sd15"][MODEL]["inputs"]["ckpt_name"] = "sd15.safetensors"
    # T5-XXL would take minutes over its 256 tokens of padding.
    found["flux"]["short"] = node("T5TokenizerOptions", clip=[CLIP, 0], min_padding=0, min_length=16)
    found["flux"][POSITIVE]["inputs"]["clip"] = ["short", 0]
    return found


def on_mesh(workflow, devices):
    workflow = copy.deepcopy(workflow)
    workflow[MESH]["inputs"] |= {"devices": devices, "policy": MESHES[devices], "precision": "exact"}
    return workflow


def with_stock_loaders(workflow):
    workflow = {key: each for key, each in copy.deepcopy(workflow).items() if key not in (MESH, PLAN)}
    if name := workflow[MODEL]["inputs"].get("ckpt_name"):
        return workflow | {MODEL: node("CheckpointLoaderSimple", ckpt_name=name)}
    encoders = {key: workflow[CLIP]["inputs"][key] for key in ("type", "clip_name1", "clip_name2")}
    return workflow | {
        MODEL: node("UNETLoader", unet_name="flux1-dev-decoded.safetensors", weight_dtype="default"),
        CLIP: node("DualCLIPLoader", **encoders),
        VAE: node("VAELoader", vae_name=workflow[VAE]["inputs"]["vae_name"]),
    }


def with_model_node(workflow, kind, **inputs):
    """It comes just before the sampler."""
    workflow, key = copy.deepcopy(workflow), f"{kind}-{len(workflow)}"
    workflow[key] = node(kind, model=workflow[SAMPLER]["inputs"]["model"], **inputs)
    workflow[SAMPLER]["inputs"]["model"] = [key, 0]
    return workflow


def with_lora(workflow, name):
    clip = workflow[POSITIVE]["inputs"]["clip"]
    options = {"lora_name": f"{name}.safetensors", "strength_model": 0.8, "strength_clip": 0.9}
    workflow = with_model_node(workflow, "LoraLoader", clip=clip, **options)
    workflow[POSITIVE]["inputs"]["clip"] = [workflow[SAMPLER]["inputs"]["model"][0], 1]
    return workflow


def with_weights(workflow, family):
    workflow = copy.deepcopy(workflow)
    workflow[POSITIVE]["inputs"]["text"] = "a (red:4) fox in (snow:0.2)"
    return workflow


def with_controlnet(workflow, family):
    workflow = copy.deepcopy(workflow)
    given = {"positive": [POSITIVE, 0], "negative": [NEGATIVE, 0], "vae": workflow[DECODE]["inputs"]["vae"]}
    settings = {"strength": 0.7, "start_percent": 0, "end_percent": 1}
    workflow["net"] = node("ControlNetLoader", control_net_name=f"{family}.safetensors")
    workflow["hint"] = node("LoadImage", image="hint.png")
    workflow["control"] = node(
        "ControlNetApplyAdvanced", control_net=["net", 0], image=["hint", 0], **given, **settings
    )
    workflow[SAMPLER]["inputs"] |= {"positive": ["control", 0], "negative": ["control", 1]}
    return workflow


def run(comfyui, workflow, **options):
    workflow = copy.deepcopy(workflow)
    workflow[SAVE]["inputs"]["filename_prefix"] = f"picture{next(_numbers)}"  # so that it is never skipped
    return comfyui.run(workflow, **options)


def picture(comfyui, workflow):
    return comfyui.picture(run(comfyui, workflow))


def decibels(found, expected):
    return 10 * np.log10(255**2 / max(np.mean((found - expected) ** 2), 1e-9))


def free_memory(comfyui):
    comfyui.post("/free", unload_models=True, free_memory=True)
    assert eventually(lambda: not comfyui.actors(), 60)


@pytest.mark.parametrize("family", ["sd15", "sdxl", "flux"])
def test_pictures_equal_those_of_the_stock_loaders(comfyui, examples, family):
    """Each workflow adds one thing to the one before."""
    changes = (with_weights, with_lora, with_controlnet)
    workflows = list(itertools.accumulate(changes, lambda each, change: change(each, family), initial=examples[family]))
    expected = [picture(comfyui, with_stock_loaders(each)) for each in workflows]
    assert all(decibels(*pair) < 45 for pair in itertools.pairwise(expected)), "each change must show"
    for devices in MESHES:
        free_memory(comfyui)
        runs = [run(comfyui, on_mesh(each, devices)) for each in workflows]
        found = [decibels(comfyui.picture(each), wanted) for each, wanted in zip(runs, expected, strict=True)]
        print(family, devices, np.round(found))
        assert min(found) > 50
        for (plan,) in (each.outputs("text") for each in runs):
            assert "Left in PyTorch" not in plan
            assert ("Device 1 (cpu) holds" in plan) == ("Moves: " in plan) == (devices == "2xcpu")
    free_memory(comfyui)


def printed_by(helper):
    """The JSON lines of a script that runs in ComfyUI's own Python."""
    checkout, script = peer("COMFYUI"), Path(__file__).parents[1] / "helpers" / helper
    done = subprocess.run([checkout / "venv/bin/python", script], cwd=checkout, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return list(map(json.loads, done.stdout.splitlines()))


def test_text_encoders_from_llama_cpp_equal_comfyuis_own():
    errors = {each["name"]: each["error"] for each in printed_by("comfyui_encoders.py")}
    assert errors.keys() == {"qwen3", "umt5", "ministral"}
    assert max(errors.values()) < 1e-5, errors


def test_small_models_of_other_families_equal_pytorch():
    results = printed_by("comfyui_families.py")
    assert len(results) == 7
    for each in results:
        assert each["error"] < 1e-5, each["name"]
        assert "Moves: " in each["plan"] and "Left in PyTorch" not in each["plan"], each


def test_other_patches_are_carried_out(comfyui, examples):
    """A LoHa and a bias are merged, and what a node does around the model needs nothing of us."""
    plain = examples["sd15"]
    patched = with_model_node(with_lora(plain, "loha"), "RescaleCFG", multiplier=0.7)
    patched = with_model_node(patched, "ModelSamplingDiscrete", sampling="v_prediction", zsnr=False)
    patched["skip"] = node("CLIPSetLastLayer", clip=[MODEL, 1], stop_at_clip_layer=-2)
    patched[NEGATIVE]["inputs"]["clip"] = ["skip", 0]
    again = copy.deepcopy(plain)
    again[SAMPLER]["inputs"]["seed"] = 1
    for workflow in (with_lora(plain, "loha"), patched, again):
        expected = picture(comfyui, with_stock_loaders(workflow))
        assert decibels(picture(comfyui, on_mesh(workflow, "2xcpu")), expected) > 50
    compiled = with_model_node(again, "TorchCompileModel", backend="inductor")
    assert decibels(picture(comfyui, on_mesh(compiled, "2xcpu")), expected) > 50


def test_a_merge_and_a_picture_to_start_from_on_two_meshes(comfyui, examples):
    """The VAE and the model that is merged in are on a second mesh. The text encoder is ComfyUI's own."""
    workflow = on_mesh(examples["sd15"], "2xcpu")
    stock = with_stock_loaders(workflow)
    workflow["mesh"] = on_mesh(workflow, "cpu")[MESH]
    workflow["other"] = node("MetaBackendCheckpointLoader", mesh=["mesh", 0], ckpt_name="sd15.safetensors")
    stock["other"] = stock[MODEL]
    pictures = []
    for each in (workflow, stock):
        each["clip"], each["start"] = stock[MODEL], node("LoadImage", image="hint.png")
        each[POSITIVE]["inputs"]["clip"] = each[NEGATIVE]["inputs"]["clip"] = ["clip", 1]
        each[LATENT] = node("VAEEncode", pixels=["start", 0], vae=["other", 2])
        each[DECODE]["inputs"]["vae"] = ["other", 2]
        each["lora"] = node("LoraLoaderModelOnly", model=["other", 0], lora_name="sd15.safetensors", strength_model=1)
        each["merge"] = node("ModelMergeSimple", model1=[MODEL, 0], model2=["lora", 0], ratio=0.4)
        each[SAMPLER]["inputs"] |= {"model": ["merge", 0], "denoise": 0.6}
        pictures.append(picture(comfyui, each))
    assert decibels(*pictures) > 50
    free_memory(comfyui)


def test_a_hook_lora_is_refused(comfyui, examples):
    workflow = on_mesh(examples["sd15"], "cpu")
    workflow["hook"] = node("CreateHookLora", lora_name="sd15.safetensors", strength_model=1, strength_clip=0)
    settings = {"hooks": ["hook", 0], "strength": 1, "set_cond_area": "default"}
    workflow["hooked"] = node("ConditioningSetProperties", cond_NEW=[POSITIVE, 0], **settings)
    workflow[SAMPLER]["inputs"]["positive"] = ["hooked", 0]
    (error,) = run(comfyui, workflow).of_type("execution_error")
    assert "Create Hook LoRA" in error["exception_message"]


def test_no_weights_are_read_where_comfyui_makes_its_layers_lazily(comfyui, examples):
    """It does so on a host with a GPU."""
    expected, process = picture(comfyui, with_stock_loaders(examples["sd15"])), psutil.Process(comfyui.process.pid)
    free_memory(comfyui)
    workflow = on_mesh(examples["sd15"], "cpu")
    workflow[MESH]["inputs"]["memory"] = "20GB"  # another mesh, so the loader runs again
    comfyui.run({"1": node("LazyLayers", enabled=True)}).outputs("text")
    try:
        before = process.memory_info().rss
        found = picture(comfyui, workflow)
        assert process.memory_info().rss < before + 0.5e9, "the file has 2 GB"
    finally:
        comfyui.run({"1": node("LazyLayers", enabled=False)})
    assert decibels(found, expected) > 50


@pytest.mark.parametrize(
    ("kind", "inputs", "message"),
    [
        ("FreeU_V2", {"b1": 1.3, "b2": 1.4, "s1": 0.9, "s2": 0.2}, "FreeU_V2 (node FreeU_V2-9) runs code of its own"),
        ("PerturbedAttentionGuidance", {"scale": 3}, "PerturbedAttentionGuidance runs code of its own"),
        (
            "EasyCache",
            {"reuse_threshold": 0.2, "start_percent": 0, "end_percent": 1, "verbose": False},
            "EasyCache (node",
        ),
        ("LoraLoaderBypassModelOnly", {"lora_name": "sd15.safetensors", "strength_model": 1}, "Only (node"),
        ("LoraLoaderModelOnly", {"lora_name": "sdxl.safetensors", "strength_model": 1}, "it is for another model"),
    ],
)
def test_a_patch_that_cannot_run_is_refused_by_its_node(comfyui, examples, kind, inputs, message):
    workflow = with_model_node(with_model_node(examples["sd15"], kind, **inputs), "RescaleCFG", multiplier=0.7)
    (error,) = run(comfyui, on_mesh(workflow, "2xcpu")).of_type("execution_error")
    assert error["node_id"] == SAMPLER
    assert message in error["exception_message"]
    unpatched = on_mesh(examples["sd15"], "2xcpu")
    unpatched[SAMPLER]["inputs"] |= {"seed": next(_numbers), "steps": 1}
    assert run(comfyui, unpatched).outputs("images"), "the refusal must leave the model as it was"


def test_errors_are_shown_on_their_node(comfyui, examples):
    workflow = on_mesh(examples["sd15"], "cpu")
    workflow[MESH]["inputs"]["devices"] = "2xcup"
    (error,) = run(comfyui, workflow).of_type("execution_error")
    assert (error["node_id"], error["exception_type"]) == (MESH, "meta_backend.errors.InputError")


def test_comfyuis_habits_hold(comfyui, examples):
    workflow = on_mesh(examples["sd15"], "2xcpu")

    def sampled(seed, steps, **options):
        workflow[SAMPLER]["inputs"] |= {"seed": seed, "steps": steps}
        return run(comfyui, workflow, **options)

    def resident_bytes():
        return sum(each.memory_info().rss for each in actors)

    first, actors = sampled(10, 3), comfyui.actors()
    assert [each["value"] for each in first.of_type("progress") if each["node"] == SAMPLER] == [1, 2, 3]
    assert first.of_type("preview")
    assert len(actors) == 2
    assert process_state(comfyui, workflow) == comfyui.state_before_ray
    listening = psutil.net_connections("inet")
    assert {each.laddr.ip for each in listening if each.status == "LISTEN"} <= {"127.0.0.1", "::ffff:127.0.0.1"}

    def cancel(kind, data):
        if kind == "progress" and data["value"] == 2:
            comfyui.post("/interrupt")

    cancelled = sampled(11, 500, on_event=cancel)
    assert cancelled.of_type("execution_interrupted")
    assert len(cancelled.of_type("progress")) <= 3

    loaded = resident_bytes()
    comfyui.post("/free", unload_models=True)
    assert eventually(lambda: resident_bytes() < loaded - 1.5e9, 60)
    assert sampled(12, 2).outputs("images")
    assert comfyui.actors() == actors, "one mesh has served all these runs"
    free_memory(comfyui)


def test_the_page_shows_the_plan(comfyui):
    with sync_playwright() as playwright:
        page = open_example(playwright, comfyui, "SDXL")
        page.evaluate(
            """(ids) => {
                app.graph.getNodeById(ids.model).widgets[0].value = "sd15.safetensors";
                const plan = app.graph.getNodeById(ids.plan);
                plan.disconnectInput(1);
                app.graph.remove(app.graph.getNodeById(ids.save));
                return app.queuePrompt(0);
            }""",
            {"model": MODEL, "plan": PLAN, "save": SAVE},
        )
        expect(page.locator(".meta-backend-plan")).to_contain_text("It has not run yet", timeout=120e3)
