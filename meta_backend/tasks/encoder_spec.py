"""A text encoder as far as it can be known without devices: enough to plan it."""

import copy
import functools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from meta_backend.backends.matmul_kernels import KernelOptions
from meta_backend.errors import InputError, ModelFileError
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.checkpoints.model_source import Source, open_checkpoint
from meta_backend.io.checkpoints.sentence_modules import SentenceModules
from meta_backend.io.hub.hub_folder import HubFolder
from meta_backend.io.outputs.model_card import EncoderCard, LayerNorm
from meta_backend.io.tensors.converted_tensor import Weight, read_floats
from meta_backend.io.tensors.quantizing import check_quantize, quantized
from meta_backend.io.tensors.views import unrounded
from meta_backend.io.tokenizers.tokenizer import Chat, TextTokenizer
from meta_backend.io.tokenizers.tokenizer_source import open_tokenizer
from meta_backend.ir.dtypes import F32, I32, TensorType
from meta_backend.ir.graph import Graph, Role
from meta_backend.ir.tracing import trace
from meta_backend.models.text.architecture import LAST
from meta_backend.models.text.recognition import check_declared, recognise
from meta_backend.sharding.layout import Policy
from meta_backend.sharding.planning import partition
from meta_backend.tasks import embedding, token_batch
from meta_backend.tasks.model_spec import Capabilities, ModelFiles, ModelSpec, Workload
from meta_backend.tasks.token_batch import TokenBatch

if TYPE_CHECKING:
    from meta_backend.api.mesh import Mesh
    from meta_backend.tasks.text_encoder import TextEncoder

_TYPICAL_TOKENS = 256
_EXAMPLE_PROMPT, _EXAMPLE_IDS = "a red fox in snow", [3, 4, 5, 1]


class EncoderSpec(ModelSpec):
    NOUN = "a text encoder"
    OPTIONS = ("tokenizer", "layers", "quantize", "kernel", "tokens", "batch")

    weights: dict[str, Weight]

    def __init__(
        self,
        source: Source | Checkpoint,
        *,
        component: str | None = None,
        tokenizer: Source | None = None,
        layers: Sequence[int] | None = None,
        quantize: str | None = None,
        precision: str = "default",
    ) -> None:
        check_quantize(quantize)
        if not isinstance(source, Checkpoint):
            source = open_checkpoint(source, component, check_declared)
        self.architecture = architecture = recognise(source, component, layers)
        self.folder = source.folder
        self.layers = architecture.default_layers
        self.input_names = tuple(self._input_types([1]))
        self.typical_tokens = min(_TYPICAL_TOKENS, architecture.max_tokens or _TYPICAL_TOKENS)
        """The work that placements are fixed for at load."""

        self._use(architecture.weights)
        if precision == "exact":  # BF16 would round the product of an FP8 number and its scale
            self._use({name: unrounded(weight) for name, weight in self.weights.items()})
        if quantize:
            self._use(self.weights | self._quantized(quantize.upper()))
        self._unchanged = self.weights
        self._tokenizer_source = tokenizer
        if tokenizer is not None:
            _ = self.tokenizer  # so that a mistake is reported before the weights load

    @classmethod
    def claims(cls, checkpoint: Checkpoint) -> bool:
        """Raises ModelFileError if the config declares an architecture that is not supported."""
        check_declared(checkpoint)
        return True

    @classmethod
    def detect(cls, files: ModelFiles) -> Self:
        return cls(files.checkpoint, **files.options._asdict())

    def workload(
        self, devices: Sequence[str], tokens: int | None = None, batch: int | None = None, for_throughput: bool = False
    ) -> Workload:
        tokens = self.typical_tokens if tokens is None else tokens
        token_batch.check_length(tokens, "--tokens", self.architecture.max_tokens)
        batch = batch or (self.typical_batch if for_throughput else 1)
        graph, _ = self.trace([tokens] * batch)
        return Workload(graph, graph, functools.partial(partition, graph), tokens, batch)

    def card(self) -> EncoderCard:
        model, results, norm = self.architecture, self.trace([1])[1], None
        if model.POOLS and "pooler_output" in results:
            names = (model.checkpoint.prefix + model.name("final_norm", kind=kind) for kind in ("weight", "bias"))
            weight, bias = (read_floats(model.weights[name]).tolist() for name in names)
            norm = LayerNorm(weight=weight, bias=bias, eps=model.settings.eps)
        return EncoderCard(
            architecture=model.NAME,
            width=model.settings.width,
            depth=model.settings.layers,
            layers=self.layers,
            projection=results["text_embeds"].shape[1] if "text_embeds" in results else None,
            max_tokens=model.max_tokens,
            embedding_width=None if self._why_no_embeddings() else self.embedding_width,
            final_norm=norm,
        )

    def capabilities(self) -> Capabilities:
        """The tokenizer and the modules are read now and kept in the spec, so that its copies need no files."""
        has_tokenizer, no_embeddings = self._has_tokenizer(), self._why_no_embeddings()
        self._check_downloads()
        example = _EXAMPLE_PROMPT if has_tokenizer else _EXAMPLE_IDS
        return Capabilities(example, self, no_tokenizer=not has_tokenizer, no_embeddings=no_embeddings)

    def bind(self, mesh: "Mesh", policy: Policy, options: KernelOptions) -> "TextEncoder":
        from meta_backend.tasks.text_encoder import TextEncoder

        return TextEncoder(self, mesh, policy, options)

    def warm_up(self, model: "TextEncoder") -> None:
        model.encode(input_ids=[0])

    def fetch_extras(self, source: Source) -> None:
        self._has_tokenizer()  # without one it still takes ids
        if reason := self._why_no_embeddings():
            self._check_downloads()
            warnings.warn(f"{source} can encode, but gives no embeddings: {reason}", stacklevel=1)

    def _has_tokenizer(self) -> bool:
        try:
            return self.tokenizer is not None
        except ModelFileError:
            return False

    def _why_no_embeddings(self) -> str | None:
        """A model whose modules are not supported still encodes. Only a call for embeddings gets this error."""
        try:
            _ = self.modules
        except ModelFileError as error:
            return str(error)
        return None

    def _check_downloads(self) -> None:
        """A file that failed to arrive must not be taken for one that the model lacks."""
        if isinstance(self.folder, HubFolder):
            self.folder.check_complete()

    @functools.cached_property
    def tokenizer(self) -> TextTokenizer:
        return open_tokenizer(self.architecture.checkpoint, self._tokenizer_source, self.architecture.TOKENIZER)

    @functools.cached_property
    def text_pad_id(self) -> int:
        roles = ("pad_token", "eos_token") if self.architecture.TOKENIZER == "decoder" else ("pad_token",)
        return next((i for i in map(self.tokenizer.special_id, roles) if i is not None), self.architecture.pad_id)

    def token_limit(self, pad_to: int | None) -> int | None:
        token_batch.check_length(pad_to, most=self.architecture.max_tokens)
        return pad_to or self.architecture.max_tokens

    def tokenize(self, prompt: str, label: str, limit: int | None, chat: Chat) -> tuple[list[int], int]:
        return self._checked(self.tokenizer.encode(prompt, label, limit, chat), label)

    def _checked(self, tokens: tuple[list[int], int], label: str) -> tuple[list[int], int]:
        ids, _ = tokens
        if not ids:
            raise InputError(f"{label} has no tokens, and this model adds none of its own; give it text, or use chat")
        token_batch.check_length(len(ids), f"the length of {label}")
        if (largest := max(*ids, self.text_pad_id)) >= self.architecture.vocabulary:
            raise InputError(
                f"the tokenizer gave id {largest} for {label}, but the model has only {self.architecture.vocabulary}; "
                "give its own tokenizer with tokenizer= (--tokenizer)"
            )
        return tokens

    def batch(
        self,
        prompts: str | Iterable[str] | None,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        pad_to: int | None = None,
        chat: Chat = False,
    ) -> TokenBatch:
        limit = self.token_limit(pad_to)
        if prompts is None and input_ids is not None and chat is False:
            return token_batch.from_ids(input_ids, attention_mask, pad_to, self.architecture)
        texts = _texts(prompts, input_ids, attention_mask)
        rows = [self.tokenize(text, f"prompt {index}", limit, chat) for index, text in enumerate(texts)]
        token_batch.warn_if_truncated(rows, limit, self.architecture.max_tokens)
        return token_batch.from_tokens(rows, pad_to, self.text_pad_id)

    @functools.cached_property
    def modules(self) -> SentenceModules | None:
        """How the model's files say to embed a prompt. They are read late, so a fault in them spares `encode`."""
        return embedding.declared_modules(self.architecture)

    @property
    def embedding_width(self) -> int:
        return self.modules.width if self.modules else self.architecture.settings.width

    @property
    def embedding_limit(self) -> int | None:
        """The most tokens of a prompt that are embedded."""
        limits = [self.architecture.max_tokens, self.modules and self.modules.max_tokens]
        return min((limit for limit in limits if limit and limit <= token_batch.MAX_TOKENS), default=None)

    def tokenize_to_embed(self, prompt: str, label: str, limit: int | None, chat: Chat) -> tuple[list[int], int]:
        """Like `tokenize`, with the prompt, the case and the chat template that the modules ask for."""
        modules = self.modules
        if modules is None or not isinstance(prompt, str):
            return self.tokenize(prompt, label, limit, chat)
        if modules.chat:
            given = chat if isinstance(chat, Mapping) else {}
            chat = {"add_generation_prompt": False, "system": modules.prompt or None, **given}
        else:
            prompt = modules.prompt + prompt
        return self._checked(self._embedding_tokenizer.encode(prompt, label, limit, chat), label)

    def embedding_batch(
        self,
        prompts: str | Iterable[str] | None,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        chat: Chat = False,
    ) -> TokenBatch:
        limit = self.embedding_limit
        if prompts is None and input_ids is not None and chat is False:
            return token_batch.from_ids(input_ids, attention_mask, None, self.architecture)
        texts = _texts(prompts, input_ids, attention_mask)
        rows = [self.tokenize_to_embed(text, f"prompt {index}", limit, chat) for index, text in enumerate(texts)]
        token_batch.warn_if_truncated(rows, limit, limit)
        return token_batch.from_tokens(rows, None, self.text_pad_id)

    def embedding(self, results: Mapping[str, np.ndarray], mask: np.ndarray) -> np.ndarray:
        """The vector of one sequence, from the results of its call."""
        deepest = self.architecture.state_name(max(self.layers)) if self.layers else LAST
        if self.modules:
            return embedding.embedding(
                self.modules, results[LAST if LAST in results else deepest], mask, self._unpooled
            )
        if self.architecture.POOLS and "pooler_output" in results:
            return results["pooler_output"].copy()  # or it would keep its whole call's results alive
        return np.asarray(results[deepest][np.flatnonzero(mask)].mean(0))

    @functools.cached_property
    def _embedding_tokenizer(self) -> TextTokenizer:
        return self.tokenizer.lower_casing() if self.modules and self.modules.lower_case else self.tokenizer

    @functools.cached_property
    def _unpooled(self) -> int:
        """How many tokens at the start of each sequence are the modules' prompt, if that is not pooled."""
        if not self.modules or self.modules.pools_prompt or not self.modules.prompt:
            return 0
        tokenizer = self._embedding_tokenizer
        return tokenizer.encode(self.modules.prompt, "the model's prompt", None)[1] - len(tokenizer.suffix)

    @property
    def typical_batch(self) -> int:
        """The prompts in a call when there is no end of them."""
        return token_batch.ROWS_PER_CALL // self.typical_tokens

    def wanted(self, layers: Sequence[int] | None) -> list[int] | None:
        """The hidden states to return: those asked for now, or else at load."""
        return self.layers if layers is None else self.architecture.resolve(layers)

    def trace(self, lengths: Sequence[int], wanted: Sequence[int] | None = None) -> tuple[Graph, Any]:
        forward = functools.partial(self.architecture.forward, lengths=lengths, wanted=wanted or self.layers or ())
        return trace(forward, self.types, self._input_types(lengths))

    def _input_types(self, lengths: Sequence[int]) -> dict[str, TensorType]:
        rows = (sum(lengths),)
        types = {"input_ids": TensorType(rows, I32), "key_mask": TensorType(rows, F32)}
        if self.architecture.POOLS:
            types["pooled_rows"] = TensorType((len(lengths),), I32)
        if self.architecture.takes_position_ids:
            types["position_ids"] = TensorType(rows, I32)
        return types

    def with_weights(self, changes: Mapping[str, Weight]) -> Self:
        """A spec with these weights in the place of its files'. Changes made in that way before are dropped."""
        changed = copy.copy(self)
        changed._use({**self._unchanged, **changes})
        return changed

    def _use(self, weights: dict[str, Weight]) -> None:
        self.weights, self.types = weights, {name: weight.type for name, weight in weights.items()}

    def _quantized(self, type_name: str) -> dict[str, Weight]:
        matrices = [name for name, role in self.trace([1])[0].weights if role is Role.MATMUL]
        return quantized(self.weights, type_name, matrices, [self.architecture.token_table])


def _texts(prompts: str | Iterable[str] | None, input_ids: object, attention_mask: object) -> list[str]:
    if input_ids is not None or attention_mask is not None or not isinstance(prompts, Iterable):
        raise InputError("give either prompts (a string or a list of them), or input_ids with an optional mask")
    texts = [prompts] if isinstance(prompts, str) else list(prompts)
    if not texts:
        raise InputError("there are no prompts; give at least one")
    return texts
