"""Encoding text on a mesh."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from meta_backend.api.handle import ModelHandle
from meta_backend.api.mesh import Mesh
from meta_backend.backends.executable import Timing
from meta_backend.backends.matmul_kernels import KernelOptions
from meta_backend.io.outputs.encoding import Encoding
from meta_backend.io.tokenizers.tokenizer import Chat
from meta_backend.runtime.model import Compiled
from meta_backend.runtime.weight_store import Progress
from meta_backend.sharding.layout import Policy
from meta_backend.tasks import token_batch
from meta_backend.tasks.encoder_spec import EncoderSpec
from meta_backend.tasks.token_batch import TokenBatch

_CALLS_PER_STAGE, _FEWEST_ROWS = 8, 128
POOLED = ("pooler_output", "text_embeds")
"""The results that have one row for each sequence."""


class TextEncoder(ModelHandle):
    """A text encoder whose weights are on a mesh. `load` returns it, and any thread may call it.

    Example:
        >>> encoder = mb.load("google/flan-t5-small", mesh)
        >>> encoder.encode("a red fox").last_hidden_state.shape
        (1, 6, 512)
    """

    def __init__(
        self,
        spec: EncoderSpec,
        mesh: Mesh,
        policy: Policy,
        options: KernelOptions,
        progress: Progress | None = None,
    ) -> None:
        self._spec = spec
        self._model = mesh._shard(spec.weights, spec.input_names, policy, options)
        if self._model.layout.goal == "throughput":
            self._model.typical = spec.trace([spec.typical_tokens] * spec.typical_batch)[0]
        self._typical = self._compiled((spec.typical_tokens,), spec.layers)
        self._model.load(self._typical, progress)

    def __repr__(self) -> str:
        model = self._spec.architecture
        total = model.settings.layers
        layers = f"{total} layers" if model.depth == total else f"{model.depth} of {total} layers"
        return f"<TextEncoder {model.checkpoint.source!r}: {model.NAME}, {layers}, width {model.settings.width}>"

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
    ) -> Encoding:
        """Encode `prompts`, or `input_ids` with an optional `attention_mask`.

        Args:
            pad_to: Pad each row to this many tokens, and truncate longer prompts with a warning. The default is the
                longest row.
            mask_padding: No token attends to padding.
            zero_padding: The padding's own hidden states are zeros. Otherwise they are what transformers computes.
            layers: Indices into transformers' `hidden_states`. No layer past the last of them runs.
            chat: Put each prompt in the chat template, as the user's turn. A dict gives `system` or the
                template's options.

        Returns:
            An `Encoding`, with the hidden states and the ids that they belong to.

        Raises:
            InputError: An argument cannot be used.
            ModelFileError: There are prompts, but the model has no tokenizer.
            DeviceError: A device failed, and so did its replacement.

        Example:
            >>> encoder.encode(["a red fox"], pad_to=256, layers=[-2]).hidden_states.shape
            (1, 1, 256, 512)
        """
        wanted = self._spec.wanted(layers)
        batch = self._spec.batch(prompts, input_ids, attention_mask, pad_to, chat)
        return self._encode(batch, mask_padding, zero_padding, wanted)

    def embed(
        self,
        prompts: str | Iterable[str] | None = None,
        *,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        chat: Chat = False,
    ) -> np.ndarray:
        """Make one vector of each prompt. The arguments are those of `encode`.

        A folder with a modules.json gives the vectors of sentence-transformers, and a GGUF with a pooling type is
        pooled in that way. Otherwise a vector is CLIP's pooled output, or the mean over the prompt's tokens.

        Returns:
            float32 [prompts, dimensions].

        Raises:
            ModelFileError: The folder declares a module or a setting that is not supported.
            InputError, DeviceError: As for `encode`.

        Example:
            >>> encoder.embed(["a red fox", "snow"]).shape
            (2, 512)
        """
        return self._embed(self._spec.embedding_batch(prompts, input_ids, attention_mask, chat))

    def _embed(self, batch: TokenBatch, timings: list[list[Timing]] | None = None) -> np.ndarray:
        spec, vectors = self._spec, []
        for call, results in self._run(batch, True, True, spec.layers, timings):
            for index, sequence in enumerate(sequences_of(call, results), call.first):
                vectors.append(spec.embedding(sequence, batch.mask[index]))
        return np.stack(vectors)

    def _encode(
        self,
        batch: TokenBatch,
        mask_padding: bool,
        zero_padding: bool,
        wanted: Sequence[int] | None = None,
        timings: list[list[Timing]] | None = None,
    ) -> Encoding:
        found: dict[str, np.ndarray] = {}
        for call, results in self._run(batch, mask_padding, zero_padding, wanted, timings):
            for name, packed in results.items():
                _unpack(found, name, packed, call, batch.ids.shape)
        return self._encoding(found, batch, zero_padding, wanted)

    def _run(
        self,
        batch: TokenBatch,
        mask_padding: bool,
        zero_padding: bool,
        wanted: Sequence[int] | None,
        timings: list[list[Timing]] | None,
    ) -> Iterator[tuple[token_batch.PackedCall, dict[str, np.ndarray]]]:
        """Each call that the batch takes, with its results by name."""
        lengths, pooled = self._rows(batch, mask_padding, zero_padding)
        keys = batch.mask if mask_padding else np.ones_like(batch.mask)
        calls = list(token_batch.pack(batch.ids, keys, lengths, pooled, self._rows_per_call(sum(lengths))))
        planned, named = itertools.tee((self._compiled(call.lengths, wanted), call.inputs) for call in calls)
        results = (self._model.run(*each, timings) for each in planned) if timings else self._model.run_each(planned)
        for call, (compiled, _), arrays in zip(calls, named, results, strict=True):
            yield call, dict(zip(compiled.returned, arrays, strict=True))

    def _rows(self, batch: TokenBatch, mask_padding: bool, zero_padding: bool) -> tuple[list[int], np.ndarray | None]:
        """How many rows of each sequence to compute, and which one is pooled."""
        architecture, (ids, mask, _) = self._spec.architecture, batch
        pooled = architecture.pooled_positions(ids) if architecture.POOLS else None
        if mask_padding and zero_padding:
            lengths = [int(np.flatnonzero(row)[-1]) + 1 for row in mask]
            lengths = lengths if pooled is None else np.maximum(lengths, pooled + 1).tolist()
        elif mask_padding and (horizon := architecture.horizon):
            lengths = [token_batch.rows_to_compute(*row, horizon) for row in zip(ids, mask, strict=True)]
        else:
            lengths = [ids.shape[1]] * len(ids)
        return lengths, pooled

    def _encoding(
        self, found: dict[str, np.ndarray], batch: TokenBatch, zero_padding: bool, wanted: Sequence[int] | None
    ) -> Encoding:
        architecture, (ids, mask, truncated) = self._spec.architecture, batch
        for states in found.values():
            if zero_padding and states.ndim == 3:
                states[mask == 0] = 0
        if wanted:
            chosen = [found[architecture.state_name(index)] for index in wanted]
            found["hidden_states"] = np.stack(chosen) if chosen[1:] else chosen[0][None]
        fields = {name: array for name, array in found.items() if not name.isdigit()}
        return Encoding(**fields, input_ids=ids, attention_mask=mask, truncated=truncated)

    def _rows_per_call(self, rows: int) -> int:
        """A pipeline needs many calls to keep its stages busy."""
        stages = len(self._typical.plan.group) if self._typical.plan.is_pipeline else 0
        most = token_batch.ROWS_PER_CALL
        return min(max(rows // (_CALLS_PER_STAGE * stages), _FEWEST_ROWS), most) if stages else most

    def _compiled(self, lengths: tuple[int, ...], wanted: Sequence[int] | None) -> Compiled:
        states = tuple(sorted(set(wanted or ())))
        return self._model.compiled((lengths, states), functools.partial(self._spec.trace, lengths, states))


def sequences_of(call: token_batch.PackedCall, results: Mapping[str, np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
    """Each sequence's own rows of the results of one call."""
    spans = itertools.pairwise(itertools.accumulate(call.lengths, initial=0))
    for index, (start, stop) in enumerate(spans):
        yield {name: packed[index] if name in POOLED else packed[start:stop] for name, packed in results.items()}


def _unpack(
    found: dict[str, np.ndarray], name: str, packed: np.ndarray, call: token_batch.PackedCall, shape: tuple[int, ...]
) -> None:
    """Put one call's rows in their places. The last row that was computed stands for the rest of its sequence."""
    if name in POOLED:
        found[name] = np.concatenate([found[name], packed]) if name in found else packed
    elif len(packed) == shape[0] * shape[1]:
        found[name] = packed.reshape(*shape, -1)
    else:
        if name not in found:
            found[name] = np.empty((*shape, packed.shape[1]), np.float32)
        for into, rows in zip(found[name][call.first :], np.split(packed, np.cumsum(call.lengths)[:-1]), strict=False):
            into[: len(rows)], into[len(rows) :] = rows, rows[-1]
