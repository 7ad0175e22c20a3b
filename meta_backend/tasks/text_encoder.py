"""Encoding text on a mesh."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from meta_backend.api.handle import ModelHandle
from meta_backend.api.mesh import Mesh
from meta_backend.backends.executable import Timing
from meta_backend.backends.matmul_kernels import KernelOptions
from meta_backend.errors import DeviceError
from meta_backend.io.outputs.encoding import Encoding
from meta_backend.io.tensors.converted_tensor import Weight
from meta_backend.io.tokenizers.tokenizer import Chat
from meta_backend.runtime.replica import Compiled
from meta_backend.runtime.weight_store import Progress
from meta_backend.sharding.layout import Policy
from meta_backend.tasks import token_batch
from meta_backend.tasks.batching import Arrays, Order, pack_orders, unpack_orders
from meta_backend.tasks.encoder_spec import EncoderSpec
from meta_backend.tasks.token_batch import PackedCall, TokenBatch

_CALLS_PER_STAGE, _FEWEST_ROWS = 8, 128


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
        takes_turns: bool = False,
    ) -> None:
        self._spec = spec
        self._binding = mesh, policy, options
        self._model = mesh._shard(spec.weights, spec.input_names, policy, options)
        if takes_turns:
            self._model.take_turns()
        if self._model.layout.goal == "throughput":
            self._model.typical = spec.workload(mesh.devices, for_throughput=True).typical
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
            DeviceError: The call does not fit in memory. Or a device failed, and so did its replacement.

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

    def _loaded_again(self, changes: Mapping[str, Weight]) -> "TextEncoder":
        """Another encoder on the same mesh, whose weights are those of its files but for `changes`."""
        return TextEncoder(self._spec.with_weights(changes), *self._binding, None, self._model.weight_store.takes_turns)

    def _embed(self, batch: TokenBatch, timings: list[list[Timing]] | None = None) -> np.ndarray:
        order = Order(batch, zero_padding=True, embed=True)
        return self._encode_together([order], self._spec.layers, timings=timings)[0]["embeddings"]

    def _encode(
        self,
        batch: TokenBatch,
        mask_padding: bool,
        zero_padding: bool,
        wanted: Sequence[int] | None = None,
        timings: list[list[Timing]] | None = None,
    ) -> Encoding:
        (fields,) = self._encode_together([Order(batch, mask_padding, zero_padding)], wanted, timings=timings)
        return Encoding(**fields)

    def _encode_together(
        self,
        orders: Sequence[Order],
        wanted: Sequence[int] | None,
        abandoned: Callable[[], bool] = lambda: False,
        timings: list[list[Timing]] | None = None,
    ) -> list[Arrays]:
        """For each order, the fields of the Encoding that it would have got alone. One request is a batch of one."""
        calls = pack_orders(orders, self._spec, self._rows_per_call)
        return unpack_orders(orders, self._spec, wanted, self._run(calls, wanted, abandoned, timings))

    def _run(
        self,
        calls: Iterable[PackedCall],
        wanted: Sequence[int] | None,
        abandoned: Callable[[], bool],
        timings: list[list[Timing]] | None,
    ) -> Iterator[tuple[PackedCall, Arrays]]:
        """Each call, with its results by name."""
        planned = ((self._compiled(call.lengths, wanted), call) for call in calls if not abandoned())
        to_send, sent = itertools.tee(planned)
        requests = ((compiled, call.inputs) for compiled, call in to_send)
        results = (self._model.run(*each, timings) for each in requests) if timings else self._model.run_each(requests)
        for arrays, (compiled, call) in zip(results, sent, strict=True):
            yield call, dict(zip(compiled.returned, arrays, strict=True))
        if abandoned():
            raise DeviceError("the callers have left")

    def _rows_per_call(self, rows: int) -> int:
        """A pipeline needs many calls to keep its stages busy."""
        stages = len(self._typical.plan.group) if self._typical.plan.is_pipeline else 0
        most = token_batch.ROWS_PER_CALL
        return min(max(rows // (_CALLS_PER_STAGE * stages), _FEWEST_ROWS), most) if stages else most

    def _compiled(self, lengths: tuple[int, ...], wanted: Sequence[int] | None) -> Compiled:
        states = tuple(sorted(set(wanted or ())))
        return self._model.compiled((lengths, states), functools.partial(self._spec.trace, lengths, states))
