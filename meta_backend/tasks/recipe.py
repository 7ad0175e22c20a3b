"""A text encoder as far as it can be known without devices: enough to plan it."""

import functools
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from meta_backend.errors import InputError
from meta_backend.formats.model_source import open_checkpoint
from meta_backend.formats.tokenizer import TextTokenizer
from meta_backend.graph.dtypes import F32, I32, TensorType
from meta_backend.graph.ir import Graph
from meta_backend.graph.ops import check_ids
from meta_backend.graph.tracing import trace
from meta_backend.models import t5
from meta_backend.sharding.policy import Policy, Sharding
from meta_backend.tasks import token_batch

INPUT_NAMES = ("input_ids", "key_mask")
TYPICAL_TOKENS = 256
"""The work that placements are fixed for at load."""


class EncoderRecipe:
    def __init__(self, source: str | os.PathLike[str], headers_only: bool = False) -> None:
        self._checkpoint = open_checkpoint(source, t5.read_settings, headers_only)
        self.architecture = t5.T5Encoder(self._checkpoint)
        self.types = {name: weight.type for name, weight in self.architecture.weights.items()}

    @functools.cached_property
    def tokenizer(self) -> TextTokenizer:
        return self._checkpoint.open_tokenizer()

    def batch(
        self,
        prompts: str | Iterable[str] | None,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        pad_to: int | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Padded ids, and the mask that marks the real ones."""
        settings, vocabulary = self.architecture.settings, self.architecture.vocabulary
        token_batch.check_length(pad_to)
        if prompts is None and input_ids is not None:
            return token_batch.from_ids(input_ids, attention_mask, pad_to, settings.pad_id, vocabulary)
        if input_ids is not None or attention_mask is not None or not isinstance(prompts, Iterable):
            raise InputError("give either prompts (a string or a list of them), or input_ids with an optional mask")
        texts = [prompts] if isinstance(prompts, str) else list(prompts)
        if not texts:
            raise InputError("there are no prompts; give at least one")
        ids, mask = token_batch.from_tokens(self.tokenizer.encode(texts), pad_to, settings.pad_id, settings.end_id)
        check_ids("the tokenizer's output", ids, vocabulary)
        return ids, mask

    def sharding(self, policy: Policy, devices: int) -> Sharding:
        return Sharding(policy, self.types, INPUT_NAMES, devices)

    def trace(self, lengths: Sequence[int]) -> tuple[Graph, Any]:
        rows = (sum(lengths),)
        inputs = {name: TensorType(rows, dtype) for name, dtype in zip(INPUT_NAMES, (I32, F32), strict=True)}
        return trace(functools.partial(self.architecture.forward, lengths=lengths), self.types, inputs)
