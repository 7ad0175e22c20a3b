"""Encoding text on a mesh."""

import functools
import os
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from meta_backend.cluster.mesh import Mesh
from meta_backend.cluster.model import Compiled, Progress
from meta_backend.device.executable import Timing
from meta_backend.device.matmul_kernels import KernelOptions
from meta_backend.errors import InputError
from meta_backend.sharding.policy import Policy
from meta_backend.tasks import token_batch
from meta_backend.tasks.recipe import INPUT_NAMES, TYPICAL_TOKENS, EncoderRecipe


@dataclass(frozen=True, eq=False, kw_only=True)
class Encoding:
    last_hidden_state: np.ndarray
    """float32 [batch, tokens, width]"""
    input_ids: np.ndarray
    """int64 [batch, tokens]"""
    attention_mask: np.ndarray
    """int64 [batch, tokens]: 0 for padding, whether or not it was masked."""


class TextEncoder:
    """What `load` returns."""

    def __init__(
        self,
        recipe: EncoderRecipe,
        mesh: Mesh,
        policy: Policy,
        options: KernelOptions,
        progress: Progress | None = None,
    ) -> None:
        self._recipe = recipe
        self._model = mesh._shard(recipe.architecture.weights, INPUT_NAMES, policy, options)
        self._typical = self._compiled((TYPICAL_TOKENS,))
        self._model.load(self._typical, progress)

    def encode(
        self,
        prompts: str | Iterable[str] | None = None,
        *,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        pad_to: int | None = None,
        mask_padding: bool = True,
        zero_padding: bool = False,
    ) -> Encoding:
        """Encode `prompts`, or `input_ids` with an optional `attention_mask`.

        Rows are padded to `pad_to` tokens, or else to the longest. A longer prompt is truncated, with a
        warning. With `mask_padding`, no token attends to padding. With `zero_padding`, the padding's own
        hidden states are zeros; otherwise they are what transformers computes.
        """
        ids, mask = self._recipe.batch(prompts, input_ids, attention_mask, pad_to)
        return self._encode(ids, mask, mask_padding, zero_padding)

    def sleep(self) -> None:
        """Give the devices' memory back. The next call loads the weights again."""
        self._model.sleep()

    def unload(self) -> None:
        """Free the weights on every device. Dropping the last reference does the same."""
        self._model.unload()

    def _encode(
        self,
        ids: np.ndarray,
        mask: np.ndarray,
        mask_padding: bool,
        zero_padding: bool,
        timings: list[list[Timing]] | None = None,
    ) -> Encoding:
        architecture = self._recipe.architecture
        if not mask_padding:
            lengths = [ids.shape[1]] * len(ids)
        elif zero_padding:
            lengths = [int(np.flatnonzero(row)[-1]) + 1 for row in mask]
        else:
            lengths = [token_batch.rows_to_compute(*row, architecture.horizon) for row in zip(ids, mask, strict=True)]

        states = np.empty((*ids.shape, architecture.settings.width), np.float32)
        for call in token_batch.pack(ids, mask if mask_padding else np.ones_like(mask), lengths):
            (packed,) = self._model.run(self._compiled(call.lengths), call.inputs, timings)
            if packed.size == states.size:
                states = packed.reshape(states.shape)
                continue
            for into, rows in zip(states[call.first :], np.split(packed, np.cumsum(call.lengths)[:-1]), strict=False):
                into[: len(rows)], into[len(rows) :] = rows, rows[-1]
        if zero_padding:
            states[mask == 0] = 0
        return Encoding(last_hidden_state=states, input_ids=ids, attention_mask=mask)

    def _compiled(self, lengths: tuple[int, ...]) -> Compiled:
        return self._model.compiled(lengths, functools.partial(self._recipe.trace, lengths))


def load(
    model: str | os.PathLike[str],
    mesh: Mesh,
    policy: Policy = "auto",
    *,
    precision: str = "default",
    kernel: str | None = None,
) -> TextEncoder:
    """Load a hub model, a Hugging Face folder or a GGUF file onto `mesh`.

    `precision="exact"` keeps all arithmetic in F32. `kernel` pins a matmul kernel, by the name that
    `meta-backend devices` shows.
    """
    if not isinstance(mesh, Mesh):
        raise InputError(f'mesh must be a Mesh, such as Mesh("2xcpu"), not {mesh!r}')
    options = KernelOptions(precision, kernel)
    return TextEncoder(EncoderRecipe(model), mesh, policy, options)
