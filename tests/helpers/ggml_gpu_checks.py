"""Checks of the lowering for GPUs that have only ggml's kernels. They need devices in this process."""

import gguf
import numpy as np
import reference_ops
import torch
from seeded_pipelines import denoiser_of, picture, pipeline
from support import finish_gguf, quantize, relative_error

import meta_backend as mb
from meta_backend.backends import executable


def forbid_the_host(monkeypatch):
    def refuse(builder, node, *others):
        raise AssertionError(f"{node.label} of {[value.shape for value in node.inputs]} runs on the host")

    monkeypatch.setattr(executable, "on_host", refuse)


def _quantize_in_place(module, path, type_name):
    """Write the module as a GGUF, and give it the values that the file's blocks stand for."""
    writer, kind = gguf.GGUFWriter(path, "any"), gguf.GGMLQuantizationType[type_name]
    for name, tensor in module.state_dict().items():
        if tensor.ndim == 2 and tensor.shape[1] % gguf.GGML_QUANT_SIZES[kind][0] == 0:
            data, values = quantize(tensor.numpy(), type_name)
            writer.add_tensor(name, data, raw_dtype=kind)
            tensor.copy_(torch.from_numpy(values))
        else:
            writer.add_tensor(name, tensor.numpy())
    finish_gguf(writer)


def pictures_from_a_gguf(mesh, family, type_name, folder, **options):
    """Ours, with the denoiser and the VAE on the mesh, and diffusers' own from the same weights."""
    ours, theirs = pipeline(family), pipeline(family)
    _quantize_in_place(denoiser_of(theirs), folder / "denoiser.gguf", type_name)
    mb.shard_pipeline(ours, mesh, (), denoiser=folder / "denoiser.gguf", vae=True, **options)
    return picture(ours, family), picture(theirs, family)


def check_convolutions(mesh):
    """The strides, dilations and uneven paddings of a VAE's encoder and of halos, with a batch."""
    rng = np.random.default_rng(0)
    x, filters = rng.standard_normal((2, 6, 13, 10), np.float32), rng.standard_normal((4, 6, 3, 2), np.float32)
    for options in (
        {"stride": 2, "padding": ((0, 1), (0, 1))},
        {"stride": (1, 2), "padding": ((2, 0), (0, 1))},
        {"dilation": (2, 3), "padding": ((1, 4), (3, 1))},
    ):
        padded = np.pad(x, ((0, 0), (0, 0), *options["padding"]))
        wanted = torch.conv2d(torch.from_numpy(padded), torch.from_numpy(filters), **options | {"padding": 0})
        run = mesh.compile(
            lambda w, x, options=options: mb.ops.conv2d(x, w["filters"], **options), {"filters": filters}
        )
        np.testing.assert_allclose(run(x), wanted.numpy(), 1e-5, 1e-5, err_msg=str(options))


def check_choices_keep_infinity_and_nan(mesh):
    """With more elements than a Vulkan device has workgroups along one axis."""
    rng = np.random.default_rng(0)
    a, b = (rng.choice(np.float32([-np.inf, np.inf, np.nan, 1e-12, -3, 3e38]), size) for size in ((270, 250), 250))
    mask = rng.random((270, 1)) < 0.5

    def choices(ops, a, b, mask):
        return ops.maximum(a, b), ops.minimum(b, a), ops.where(mask, a, b)

    found = mesh.compile(lambda w, a, b, mask: choices(mb.ops, a, b, mask), {}, "mirrored")(a, b, mask)
    np.testing.assert_array_equal(found, choices(np, a, b, mask))


def check_attention_holds_one_block_of_scores(mesh, heads, tokens):
    """The scores of all the queries must be several times `MOST_SCORE_BYTES`."""
    q, k, v = np.random.default_rng(0).standard_normal((3, heads, tokens, 8), np.float32)
    run = mesh.compile(lambda w, q, k, v: mb.ops.attention(q, k, v), {}, "mirrored")
    run.sleep()  # this frees the arena
    found, rows = run(q, k, v), slice(None, None, 61)
    assert relative_error(found[:, rows], reference_ops.attention(q[:, rows], k, v)) < 1e-5
    memory = mesh._dispatcher.call(lambda: mesh._dispatcher.executor().rpc(0, "memory_for_calls"))
    assert 0 < memory.arena_bytes < heads * tokens * tokens * 4 / 3
