"""What all text encoders share: a stem, a stack of layers and a head, over sequences packed end to end."""

import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from meta_backend import ops
from meta_backend.errors import InputError, ModelFileError
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.checkpoints.settings import bad_setting, key_of
from meta_backend.io.tensors.converted_tensor import Weight
from meta_backend.io.tokenizers.tokenizer_source import Style
from meta_backend.ir.tracing import Tensor
from meta_backend.models.attention import attend
from meta_backend.models.text.encoder_settings import E, EncoderSettings, read_encoder_settings, text_document

Parts = Mapping[str, tuple[str, tuple[int | None, ...]]]
"""For our name of each tensor: the file's name, and its shape."""
Weights = Mapping[str, Tensor]
T = TypeVar("T")
LAST = "last_hidden_state"


class Naming(NamedTuple):
    """One tool's names for an architecture's tensors."""

    marker: str
    """A regular expression for the start of names that give it away."""
    layer: str
    """What a layer's names start with, given its number."""
    names: Mapping[str, str]
    is_llama_cpp: bool = False


def by_tool(names: Mapping[str, Sequence[str]]) -> list[dict[str, str]]:
    """From a table with a column for each tool, the `names` of each one's Naming."""
    return [dict(zip(names, column, strict=True)) for column in zip(*names.values(), strict=True)]


@dataclass
class Packed:
    """The sequences of one call."""

    lengths: Sequence[int]
    inputs: Mapping[str, Tensor]
    _cache: dict[Hashable, Any] = field(default_factory=dict)

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """A table that several layers share, and that is worked out only for the first."""
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Attention within each sequence, on states of [positions, heads, width]."""
        return attend(query, key, value, self.inputs["key_mask"], lengths=self.lengths, **options)

    def positions(self) -> np.ndarray:
        return np.concatenate([np.arange(length) for length in self.lengths])


def linear(x: Tensor, w: Weights, part: str) -> Tensor:
    return ops.linear(x, w[part], w.get(f"{part}.bias"))


def before_trailing_padding(ids: np.ndarray, pad_id: int) -> np.ndarray:
    """A mask that hides the pad ids which end each row. It keeps a row's first token in any case."""
    real = np.logical_or.accumulate(ids[:, ::-1] != pad_id, axis=1)[:, ::-1]
    return real | (np.arange(ids.shape[1]) == 0)


class Architecture:
    """Hidden state k is the state after k layers. Only the weights up to the last of `layers` are needed."""

    NAME: ClassVar[str]
    MODEL_TYPES: ClassVar[tuple[str, ...]]
    """As config.json and GGUF files call it."""
    NAMINGS: ClassVar[tuple[Naming, ...]]
    TOKENIZER: ClassVar[Style]
    POOLS: ClassVar[bool] = False
    """It takes the input `pooled_rows`, and what it pools there is its embedding. Its last hidden state is the one
    before the final norm."""
    NEEDS_SETTINGS: ClassVar[bool] = False
    """It cannot be loaded from tensors alone."""
    TASK_HEADS: ClassVar[tuple[str, ...]] = ()
    """Patterns for the heads that such models are fine-tuned with. They are not run, so they get a warning."""

    settings: EncoderSettings
    max_tokens: int | None = None
    horizon: int | None = None
    """From this distance on, all positions look alike."""
    takes_position_ids = False
    """Its positions depend on the ids, so they are the input `position_ids`."""

    def __init__(self, checkpoint: Checkpoint, naming: Naming, layers: Sequence[int] | None = None) -> None:
        self.checkpoint, self.naming = checkpoint, naming
        self.weights: dict[str, Weight] = {}
        self._measured: Mapping[str, Any] = {}
        self.configure()

        total, stored = self.settings.layers, self.count_layers()
        if stored > total:
            raise self.bad_setting("layers", f"the file has more layers than the {total} it declares")
        if layers is None and stored < total and not checkpoint.declared:
            layers = [stored]  # a published model without its last layers
        self.depth = total
        """How many layers are loaded."""
        self.default_layers = None if layers is None else self.resolve(layers)
        """The hidden states to return when a call names none."""
        self.depth = max(self.default_layers or [total])

        self._stem = self._require(self.stem_parts())
        self._layers = [self._require(self.layer_parts(index), in_layer=True) for index in range(self.depth)]
        self._head = self._require(self.head_parts()) if self.depth == total else {}
        self.token_table = self._stem["tokens"]
        self.vocabulary = self.weights[self.token_table].type.shape[0]

    @classmethod
    def contradiction(cls, checkpoint: Checkpoint, naming: Naming) -> str | None:
        """A tensor which shows that the checkpoint is not of the `model_type` that it declares, if there is one."""
        return None

    def spare_tensors(self) -> list[str]:
        """Patterns for the tensors of this architecture that no loaded layer depends on."""
        later = [self.naming.layer.format(index) + "*" for index in self._stored_layers() if index >= self.depth]
        return later + [name for name, _ in self.head_parts().values()]

    def configure(self) -> None:
        """Set `settings`."""
        raise NotImplementedError

    def stem_parts(self) -> Parts:
        raise NotImplementedError

    def layer_parts(self, index: int) -> Parts:
        raise NotImplementedError

    def head_parts(self) -> Parts:
        raise NotImplementedError

    def stem(self, w: Weights, packed: Packed) -> Tensor:
        return ops.embedding(packed.inputs["input_ids"], w["tokens"])

    def layer(self, index: int, w: Weights, x: Tensor, packed: Packed) -> Tensor:
        raise NotImplementedError

    def head(self, w: Weights, x: Tensor, packed: Packed) -> dict[str, Tensor]:
        raise NotImplementedError

    @property
    def pad_id(self) -> int:
        """Unless the tokenizer has one."""
        return 0

    def guess_mask(self, ids: np.ndarray) -> np.ndarray:
        """The real tokens among ids that come without a mask."""
        return np.ones_like(ids)

    def pooled_positions(self, ids: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def position_ids(self, ids: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def resolve(self, layers: Sequence[int]) -> list[int]:
        """Indices of hidden states, counted from the front."""
        total, given = self.settings.layers, list(layers) if np.iterable(layers) else []
        if not given or not all(isinstance(k, numbers.Integral) and -total - 1 <= k <= total for k in given):
            raise InputError(
                f"layers is {layers!r}; give a list of hidden states' indices from {-total - 1} to {total}"
            )
        resolved = [int(k) % (total + 1) for k in given]
        if max(resolved) > self.depth:
            raise InputError(
                f"layers {given} needs {max(resolved)} layers, but only {self.depth} were loaded; "
                "give them as layers= when loading"
            )
        return resolved

    def state_name(self, index: int) -> str:
        return LAST if index == self.settings.layers and not self.POOLS else str(index)

    def forward(self, w: Weights, lengths: Sequence[int], wanted: Sequence[int], **inputs: Tensor) -> dict[str, Tensor]:
        """The `wanted` hidden states, and the head's results if all layers run. With none wanted, all do."""

        def own(names: Mapping[str, str]) -> Weights:
            return {part: w[name] for part, name in names.items()}

        packed, depth = Packed(lengths, inputs), max(wanted, default=self.settings.layers)
        states = [self.stem(own(self._stem), packed)]
        for index in range(depth):
            states.append(self.layer(index, own(self._layers[index]), states[-1], packed))
        results = {self.state_name(index): states[index] for index in wanted}
        return results | (self.head(own(self._head), states[-1], packed) if depth == self.settings.layers else {})

    def name(self, part: str, layer: int | None = None, kind: str = "weight") -> str:
        return f"{'' if layer is None else self.naming.layer.format(layer)}{self.naming.names[part]}.{kind}"

    def linear_layers(self) -> dict[str, str]:
        """For transformers' name of each linear layer within the loaded layers, the name of its weight."""
        theirs = self.NAMINGS[0]
        return {
            theirs.layer.format(index) + theirs.names[part]: name
            for index, layer in enumerate(self._layers)
            for part, name in layer.items()
            if len(self.weights[name].type.shape) == 2 and not part.endswith("table")
        }

    def biased_parts(self, shapes: Mapping[str, tuple[int, ...]], layer: int | None = None) -> Parts:
        """Weights of these shapes, each with its bias."""
        biases = {f"{part}.bias": (self.name(part, layer, "bias"), shape[:1]) for part, shape in shapes.items()}
        return {part: (self.name(part, layer), shape) for part, shape in shapes.items()} | biases

    def count_layers(self) -> int:
        return 1 + max(self._stored_layers(), default=-1)

    def _stored_layers(self) -> set[int]:
        start = self.naming.layer.partition("{")[0]
        found = {
            name.removeprefix(start).partition(".")[0] for name in self.checkpoint.names() if name.startswith(start)
        }
        return {int(number) for number in found if number.isdecimal() and len(number) < 9}

    def parse(self, kind: type[E], measured: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> E:
        """Read the settings. Those that the file leaves out are `defaults`, or else `measured` on its tensors."""
        self._measured = measured
        return read_encoder_settings(kind, self.checkpoint, {**measured, **(defaults or {})})

    def key(self, field: str) -> str:
        """What the file calls one of `settings`."""
        return key_of(type(self.settings), field, text_document(self.checkpoint))

    def bad_setting(self, field: str, reason: str) -> ModelFileError:
        return bad_setting(self.checkpoint.source, self.key(field), reason)

    def _require(self, parts: Parts, in_layer: bool = False) -> dict[str, str]:
        for part, (name, shape) in parts.items():
            is_matrix = in_layer and len(shape) == 2 and not part.endswith("table")
            try:
                self.weights[self.checkpoint.prefix + name] = self.checkpoint.require(name, shape, is_matrix)
            except ModelFileError as error:
                raise ModelFileError(f"{error}{self._unlike_the_tensors()}") from None
        return {part: self.checkpoint.prefix + name for part, (name, _) in parts.items()}

    def _unlike_the_tensors(self) -> str:
        """Sentences that name the settings which the tensors contradict."""
        if not self.checkpoint.declared:
            return ""
        return "".join(
            f". Its setting {self.key(field)!r} is {getattr(self.settings, field)!r}, but its tensors show {value!r}"
            for field, value in self._measured.items()
            if getattr(self.settings, field) != value
        )
