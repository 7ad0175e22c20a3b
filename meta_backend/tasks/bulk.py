"""Encodes any number of prompts into one file, in bounded memory."""

import functools
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from meta_backend.errors import InputError
from meta_backend.io.outputs.array_file import ArrayType
from meta_backend.io.outputs.partial_output import JobIdentity
from meta_backend.io.tensors.converted_tensor import ConvertedTensor
from meta_backend.io.tokenizers.tokenizer import Chat
from meta_backend.models.text.llama import Llama, deepstack_tensor
from meta_backend.tasks import token_batch
from meta_backend.tasks.encoder_spec import EncoderSpec
from meta_backend.tasks.token_batch import TokenBatch

# Prompts are sorted by length this many at a time. An unfinished output counts its rows in that order.
WINDOW = 4096
_BATCH_TOKENS, _BATCH_BYTES = 2048, 128 << 20
_FLOAT, _INTEGER, _BOOL = map(np.dtype, ("float32", "int64", "bool"))


@dataclass(frozen=True)
class BulkOptions:
    pad_to: int | None = None
    mask_padding: bool = True
    zero_padding: bool = False
    embed: bool = False
    """Save one vector for each prompt. `pad_to` then only truncates."""


class BulkJob:
    """Tokenizes every prompt into `spool` first, so that a bad one is found before any is encoded."""

    def __init__(
        self,
        spec: EncoderSpec,
        prompts: Iterable[tuple[str, str]],
        chat: Chat,
        options: BulkOptions,
        spool: IO[bytes],
    ) -> None:
        self._spec, self._options, self._spool = spec, options, spool
        self._digest = hashlib.sha256()
        limit = spec.token_limit(options.pad_to)
        tokenize, most = spec.tokenize, spec.architecture.max_tokens
        if options.embed:
            tokenize, most = spec.tokenize_to_embed, spec.embedding_limit
            limit = min(filter(None, (limit, most)), default=None)

        self.count = longest = truncated = 0
        first_cut = None
        for label, prompt in prompts:
            ids, length = tokenize(prompt, label, limit, chat)
            record = np.array([len(ids), length, *ids], np.int32).tobytes()
            spool.write(record)
            self._digest.update(record)
            self.count, longest = self.count + 1, max(longest, len(ids))
            if length > len(ids):
                truncated, first_cut = truncated + 1, first_cut or (label, length)
        if not self.count:
            raise InputError("there are no prompts; give them as arguments, or with --prompts FILE")
        if first_cut:
            token_batch.warn_of_truncation(truncated, self.count, first_cut, limit, most)
        spool.flush()
        self.tokens = options.pad_to or longest

    def identity(self, precision: str) -> JobIdentity:
        model = self._spec.architecture
        # A GGUF holds its own settings, so its stamp covers them.
        settings: dict[str, Any] = {} if model.checkpoint.is_gguf else dict(model.checkpoint.settings)
        if self._options.embed:
            settings["modules"] = self._spec.modules.files if self._spec.modules else {}
        was_wrong = isinstance(model, Llama) and (not model.causal or deepstack_tensor(model.checkpoint) is not None)
        return JobIdentity(
            self._fingerprint(precision),
            json.loads(json.dumps(settings)),  # as it will be read back
            kind=type(model.settings),
            resumes_version_1=not was_wrong,
        )

    def _fingerprint(self, precision: str) -> str:
        """Unfinished outputs store this, so the same job must always give the same one."""
        spec, options = self._spec, self._options
        weights = []
        for name, weight in sorted(spec.weights.items()):
            stored = weight.source if isinstance(weight, ConvertedTensor) else weight
            weights.append((name, weight.type.dtype.name, getattr(stored, "stamp", None)))
        choices = (
            self.tokens,
            options.mask_padding,
            options.zero_padding,
            spec.layers,
            spec.text_pad_id,
            precision,
        )
        return hashlib.sha256(repr((self._digest.hexdigest(), choices, weights)).encode()).hexdigest()

    @functools.cached_property
    def arrays(self) -> dict[str, ArrayType]:
        """The results for all the prompts, with the main one first."""
        spec, rows = self._spec, (self.count, self.tokens)
        if self._options.embed:
            vectors = ArrayType((self.count, spec.embedding_width), _FLOAT)
            return {"embeddings": vectors, "truncated": ArrayType((self.count,), _BOOL)}
        arrays = {}
        if spec.layers:
            arrays["hidden_states"] = ArrayType((len(spec.layers), *rows, spec.architecture.settings.width), _FLOAT, 1)
        for name, result in spec.trace([2])[1].items():
            if not name.isdigit():  # a pooled result has one row for the two tokens
                arrays[name] = ArrayType((*rows[: result.shape[0]], result.shape[1]), _FLOAT)
        arrays |= dict.fromkeys(("input_ids", "attention_mask"), ArrayType(rows, _INTEGER))
        return arrays | {"truncated": ArrayType((self.count,), _BOOL)}

    def batches(self, done: int = 0) -> Iterator[tuple[list[int], TokenBatch]]:
        """Prompts of like length, with their places in the input. The first `done` in this order are left out."""
        most = max(1, _BATCH_BYTES * self.count // sum(array.nbytes for array in self.arrays.values()))
        skips_padding, records = self._options.mask_padding and self._options.zero_padding, self._records()
        for start in range(0, self.count, WINDOW):
            window = list(itertools.islice(records, WINDOW))
            # Longest first, so that a lack of memory shows at once.
            order = sorted(range(len(window)), key=lambda index: -len(window[index][0]))[max(done - start, 0) :]
            while order:
                tokens = len(window[order[0]][0]) if skips_padding else self.tokens
                size = min(most, max(1, _BATCH_TOKENS // tokens))
                taken, order = order[:size], order[size:]
                batch = token_batch.from_tokens([window[i] for i in taken], self.tokens, self._spec.text_pad_id)
                yield [start + index for index in taken], batch

    def _records(self) -> Iterator[tuple[np.ndarray, int]]:
        self._spool.seek(0)
        while sizes := self._spool.read(8):
            kept, length = np.frombuffer(sizes, np.int32).tolist()
            yield np.frombuffer(self._spool.read(4 * kept), np.int32), length
