"""`load`: whichever kind of model a source holds."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from meta_backend.api.mesh import Mesh
from meta_backend.backends.matmul_kernels import KernelOptions
from meta_backend.errors import InputError
from meta_backend.io.checkpoints.model_source import Source
from meta_backend.io.outputs.encoding import Encoding
from meta_backend.io.tokenizers.tokenizer import Chat
from meta_backend.sharding.layout import Policy
from meta_backend.tasks.codec import Codec
from meta_backend.tasks.model_spec import SpecOptions
from meta_backend.tasks.registry import open_model
from meta_backend.tasks.text_encoder import TextEncoder
from meta_backend.tasks.voice import Voice

if TYPE_CHECKING:
    # Only its files tell a model's kind, so type checkers are shown the calls of all three.

    class _EncodingOrCodes(Encoding, np.ndarray):
        """What `encode` gives for one string, which is a prompt to an encoder and a path to the codec."""

    class Model(TextEncoder, Voice, Codec):  # type: ignore[misc, override]
        """What `load` returns: a `TextEncoder`, a `Voice` or a `Codec`."""

        @overload
        def encode(self, prompts: str | np.ndarray, /) -> _EncodingOrCodes: ...
        @overload
        def encode(
            self,
            prompts: str | Iterable[str] | None = None,
            *,
            input_ids: ArrayLike | None = None,
            attention_mask: ArrayLike | None = None,
            pad_to: int | None = None,
            mask_padding: bool = True,
            zero_padding: bool = False,
            layers: Sequence[int] | None = None,
            chat: Chat = False,
        ) -> Encoding: ...
        @overload
        def encode(self, audio: ArrayLike | str | os.PathLike[str], sample_rate: int | None = None) -> np.ndarray: ...
        def encode(self, *arguments: Any, **options: Any) -> Any: ...

        @overload
        def stream(
            self,
            text: str,
            *,
            speed: float = 1.0,
            speaker: int | str | None = None,
            seed: int | None = None,
            sentence_pause: float = 0.0,
            line_pause: float | None = None,
        ) -> Iterator[NDArray[np.float32]]: ...
        @overload
        def stream(self, codes: ArrayLike, *, chunked: bool = False) -> Iterator[NDArray[np.float32]]: ...
        def stream(self, *arguments: Any, **options: Any) -> Any: ...

else:
    Model = TextEncoder | Voice | Codec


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
) -> Model:
    """Load a text encoder, a Piper voice or the Qwen3-TTS codec onto `mesh`.

    Args:
        model: A hub name, a folder or a file.
        mesh: The devices.
        policy: How to split the weights: the name of a preset, a TOML file, a dict or a function.
        component: One part of a pipeline or of an all-in-one file, such as "text_encoder_2".
        tokenizer: A hub name, a folder or a file, for a text encoder that has no tokenizer.
        layers: The hidden states that `encode` returns by default. No layer past them is loaded.
        quantize: A type such as "q8_0", to shrink a text encoder's floats as they load.
        precision: "exact" keeps all arithmetic in F32. "fast" allows 8-bit matmuls on a CUDA GPU.
        kernel: Pins a text encoder's matmul kernel, by the name that `meta-backend devices` shows.

    Returns:
        A `TextEncoder`, a `Voice` or a `Codec`, whichever the files hold.

    Raises:
        ModelFileError: The model is missing or damaged, or has a tensor or a setting that is not supported.
        PolicyError: The policy does not fit the model.
        InputError: An argument cannot be used.
        DeviceError: The model does not fit in the devices' memory, or a device failed.

    Example:
        >>> with mb.Mesh("2xcpu") as mesh:
        ...     encoder = mb.load("google/flan-t5-small", mesh)
        ...     encoder.encode("a red fox").last_hidden_state.shape
        (1, 6, 512)
    """
    if not isinstance(mesh, Mesh):
        raise InputError(f'mesh must be a Mesh, such as Mesh("2xcpu"), not {mesh!r}')
    options = KernelOptions(precision, kernel)
    spec = open_model(model, SpecOptions(component, tokenizer, layers, quantize, precision))
    spec.check_options(model, {"tokenizer": tokenizer, "layers": layers, "quantize": quantize, "kernel": kernel}, "{}=")
    return cast(Model, spec.bind(mesh, policy, options))
