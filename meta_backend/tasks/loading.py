"""`load`: whichever kind of model a source holds."""

from collections.abc import Sequence
from typing import Any

from meta_backend.cluster.mesh import Mesh
from meta_backend.device.matmul_kernels import KernelOptions
from meta_backend.errors import InputError
from meta_backend.formats.checkpoint import Checkpoint
from meta_backend.formats.model_source import Source
from meta_backend.sharding.policy import Policy
from meta_backend.tasks.codec import Codec
from meta_backend.tasks.codec_recipe import CodecRecipe
from meta_backend.tasks.opening import open_model
from meta_backend.tasks.recipe import EncoderRecipe
from meta_backend.tasks.text_encoder import TextEncoder
from meta_backend.tasks.voice import Voice


def load(
    model: Source,
    mesh: Mesh,
    policy: Policy = "auto",
    *,
    component: str | None = None,
    tokenizer: Source | None = None,
    layers: Sequence[int] | None = None,
    quantize: str | None = None,
    precision: str = "default",
    kernel: str | None = None,
) -> Any:
    """Load a text encoder, a Piper voice or the Qwen3-TTS codec onto `mesh`, from the hub, a folder or a file.

    `component` chooses among the parts of a pipeline or an all-in-one file. The rest is for text encoders.
    `tokenizer` supplies one. `layers` is the default for `encode`, and no layer past them is loaded.
    `quantize`, such as "q8_0", shrinks a file of floats as it loads. `precision="exact"` keeps all arithmetic
    in F32. `kernel` pins a matmul kernel, by the name that `meta-backend devices` shows.
    """
    if not isinstance(mesh, Mesh):
        raise InputError(f'mesh must be a Mesh, such as Mesh("2xcpu"), not {mesh!r}')
    options = KernelOptions(precision, kernel)
    found = open_model(model, component)
    if isinstance(found, Checkpoint):
        recipe = EncoderRecipe(
            found, component=component, tokenizer=tokenizer, layers=layers, quantize=quantize, precision=precision
        )
        return TextEncoder(recipe, mesh, policy, options)
    for name, value in {"tokenizer": tokenizer, "layers": layers, "quantize": quantize, "kernel": kernel}.items():
        if value is not None:
            raise InputError(f"{name}= is for text encoders, but {model} is an audio model; leave it out")
    return Codec(found, mesh, policy) if isinstance(found, CodecRecipe) else Voice(found, mesh, policy)
