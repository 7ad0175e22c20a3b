"""Real models through `compile_torch`, against eager PyTorch.

Each preset runs on two devices or on three. With ALL_MESHES=1 it runs on one, two and three.
"""

import functools
import itertools
import os

import diffusers
import pytest
import torch
import transformers
from torch_checks import assert_alike, runs_wholly_on_devices


def minilm():
    name, prompts = "sentence-transformers/all-MiniLM-L6-v2", ["a red fox in deep snow at dawn", "a fox", "snow falls"]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(prompts, padding=True, return_tensors="pt")
    return transformers.AutoModel.from_pretrained(name), dict(tokens)


def classifier(name):
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    return model, {"pixel_values": torch.randn(1, 3, 224, 224)}


def whisper():
    encoder = transformers.AutoModel.from_pretrained("openai/whisper-tiny").encoder
    return encoder, {"input_features": torch.randn(1, 80, 3000)}


def smollm():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokens = transformers.AutoTokenizer.from_pretrained(name)("The quick red fox jumps over", return_tensors="pt")
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), dict(tokens)


def ddpm():
    unet = diffusers.UNet2DModel.from_pretrained("google/ddpm-cifar10-32")
    return unet, {"sample": torch.randn(2, 3, 32, 32), "timestep": torch.tensor(500)}


MODELS = {
    "minilm": (minilm, "heads sequence batch layers"),
    "vit": (lambda: classifier("google/vit-base-patch16-224"), "heads sequence layers"),
    "resnet": (lambda: classifier("microsoft/resnet-50"), "rows layers"),
    "whisper": (whisper, "heads sequence layers"),
    "smollm": (smollm, "heads sequence layers"),
    "ddpm": (ddpm, "rows sequence batch layers"),
}


def cases():
    for name, (_, others) in MODELS.items():
        presets = ["tensor", "auto", *others.split()]
        if os.environ.get("ALL_MESHES"):
            yield from itertools.product([name], presets, (1, 2, 3))
        else:
            yield from zip(itertools.repeat(name), ["auto", *presets], itertools.chain([1], itertools.cycle([3, 2])))


@functools.lru_cache(1)
def loaded(name):
    torch.manual_seed(0)
    module, arguments = MODELS[name][0]()
    with torch.no_grad():
        return module, arguments, module(**arguments)


@pytest.mark.parametrize(("model", "preset", "devices"), list(cases()))
def test_a_real_model_equals_eager_pytorch(meshes, model, preset, devices):
    module, arguments, expected = loaded(model)
    fast = meshes(devices).compile_torch(module, preset)
    assert_alike(fast(**arguments), expected)
    assert runs_wholly_on_devices(fast)
    fast.unload()
