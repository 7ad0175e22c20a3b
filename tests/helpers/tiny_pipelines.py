"""Real diffusers pipelines with tiny seeded parts."""

import copy

import diffusers
import torch
from seeded_models import seeded
from support import relative_error
from tiny_tokenizers import clip_tokenizer, qwen_tokenizer
from transformers import AutoTokenizer

PROMPTS = ["a red fox in the snow!", "the old lighthouse"]


def t5_parts(small, suffix="", name="t5"):
    return {
        f"text_encoder{suffix}": seeded(name, vocab_size=32128),
        f"tokenizer{suffix}": AutoTokenizer.from_pretrained(small),
    }


def clip_parts(suffix="", name="clip-l"):
    tokenizer = clip_tokenizer(pad_token="!" if suffix else "<|endoftext|>")
    return {f"text_encoder{suffix}": seeded(name, intermediate_size=96 + len(suffix)), f"tokenizer{suffix}": tokenizer}


def flux(small):
    torch.manual_seed(0)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=16, num_attention_heads=2,
        joint_attention_dim=64, pooled_projection_dim=64, axes_dims_rope=(4, 4, 8),
    )  # fmt: skip
    vae = diffusers.AutoencoderKL(block_out_channels=(4,), latent_channels=1, norm_num_groups=1, shift_factor=0.1)
    parts = {"scheduler": diffusers.FlowMatchEulerDiscreteScheduler(), "vae": vae, "transformer": transformer}
    return diffusers.FluxPipeline(**parts, **clip_parts(), **t5_parts(small, "_2"))


def build(family, small):
    if family == "Flux":
        return flux(small)
    parts = {
        "vae": None,
        "scheduler": None,
        "unet" if "XL" in family or family == "StableDiffusion" else "transformer": None,
    }
    if family == "StableDiffusion3":
        parts |= clip_parts("", "clip-g") | clip_parts("_2", "clip-g") | t5_parts(small, "_3")
        parts["text_encoder_3"] = seeded("t5", vocab_size=32128, d_model=160)
    elif family == "StableDiffusionXL":
        parts |= clip_parts() | clip_parts("_2", "clip-g")
    elif family == "Wan":
        parts |= t5_parts(small, name="umt5")
    else:
        name, layers = {"QwenImage": ("qwen2.5-vl", 3), "Flux2Klein": ("qwen3", 28)}.get(family, ("qwen3", 3))
        parts |= {"text_encoder": seeded(name, num_hidden_layers=layers), "tokenizer": qwen_tokenizer()}
    return getattr(diffusers, f"{family}Pipeline")(**parts)


@torch.no_grad()
def embeddings(pipeline, **options):
    def leaves(item):
        return [leaf for part in item for leaf in leaves(part)] if isinstance(item, list | tuple) else [item]

    return [
        leaf for leaf in leaves(pipeline.encode_prompt(list(PROMPTS), **copy.deepcopy(options))) if leaf is not None
    ]


def assert_same(found, expected):
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert relative_error(ours.numpy(), theirs.numpy()) < 1e-4 if theirs.any() else not ours.any()
