"""The routes of text encoders. A request is tokenized and checked here, before it can meet others in a batch."""

import base64
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response

from meta_backend.errors import InputError
from meta_backend.service import arrays, schemas
from meta_backend.service.config import Limits
from meta_backend.service.gateway import TheGateway, aside
from meta_backend.service.refusal import checking, invalid
from meta_backend.service.served import ServedModel
from meta_backend.tasks import token_batch
from meta_backend.tasks.batching import Order
from meta_backend.tasks.encoder_spec import EncoderSpec
from meta_backend.tasks.token_batch import TokenBatch

# The tokenizer holds the GIL for a whole prompt. No vocabulary averages this many characters in a token.
_CHARACTERS_PER_TOKEN = 32
# JSON is written in one step that holds the GIL too, so it is counted as much larger than it is.
_BYTES_PER_NUMBER = {False: 4, True: 64}
_LARGE_BODY = 4096
_TOO_LONG = "context_length_exceeded"

router = APIRouter(responses=schemas.ERRORS)


@router.post(
    "/v1/encode",
    response_class=Response,
    responses=schemas.answers("The fields of an Encoding, as safetensors or JSON", arrays.BINARY, arrays.JSON),
)
async def encode(body: schemas.EncodeRequest, request: Request, gateway: TheGateway) -> Response:
    """Hidden states, with the names and shapes of the Python result."""
    model, limits = gateway.choose(request, body.model, "encoder"), gateway.limits
    spec = _spec(model)
    with checking("layers"):
        wanted = spec.wanted(body.layers)
    with checking("pad_to"):
        tokenize = functools.partial(spec.tokenize, limit=spec.token_limit(body.pad_to))
    with model.queue.place(), checking("input"):
        options = (body.input, body.attention_mask, body.pad_to, body.chat)
        batch = await aside(len(await request.body()) > _LARGE_BODY, _tokenize, model, limits, tokenize, *options)
        states = len(wanted or ()) + (not wanted or spec.architecture.settings.layers in wanted)
        numbers = states * batch.ids.size * spec.architecture.settings.width
        _reserve_result(request, numbers, arrays.wants_json(request), limits)
        answer = model.encode(Order(batch, body.mask_padding, body.zero_padding), wanted)
    return await arrays.arrays_response(request, await answer)


@router.post("/v1/embeddings", response_model=schemas.Embeddings)
async def embeddings(body: schemas.EmbeddingsRequest, request: Request, gateway: TheGateway) -> Response:
    """One vector for each prompt, as OpenAI's route.

    A model with a modules.json gives the vectors of sentence-transformers. Otherwise a vector is CLIP's pooled output,
    or the mean over the prompt's tokens, and is not normalised.
    """
    model, limits = gateway.choose(request, body.model, "encoder"), gateway.limits
    spec = _spec(model)
    _check_embeddings(body, model)
    with model.queue.place(), checking("input"):
        tokenize = functools.partial(spec.tokenize_to_embed, limit=spec.embedding_limit)
        options = (body.input, body.attention_mask, None, body.chat)
        batch = await aside(len(await request.body()) > _LARGE_BODY, _tokenize, model, limits, tokenize, *options)
        truncated = np.flatnonzero(batch.truncated).tolist()
        # sentence-transformers cuts a prompt to the length that its model declares. OpenAI refuses it.
        if truncated and not (spec.modules and spec.modules.max_tokens):
            message = f"prompt {truncated[0]} is over the model's {spec.embedding_limit} tokens; shorten it"
            raise invalid("input", message, _TOO_LONG)
        _reserve_result(request, len(batch.ids) * spec.embedding_width, True, limits)
        answer = model.encode(Order(batch, zero_padding=True, embed=True), spec.layers)

    vectors: Any = _shortened((await answer)["embeddings"], body.dimensions or spec.embedding_width)
    if body.encoding_format == "base64":
        vectors = [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    tokens = int(batch.mask.sum())
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    document: dict[str, Any] = {"object": "list", "model": model.name, "data": data, "usage": usage}
    if truncated:
        document["truncated"] = truncated
    response = arrays.json_response(document)
    response.headers.update(body.ignored_fields_header())
    return response


def _check_embeddings(body: schemas.EmbeddingsRequest, model: ServedModel) -> None:
    if model.introduction and model.introduction.capabilities.no_embeddings:
        raise invalid("model", model.introduction.capabilities.no_embeddings)
    width = _spec(model).embedding_width
    if body.dimensions and body.dimensions > width:
        raise invalid("dimensions", f"{model.name} gives {width} dimensions; ask for at most that many")
    if body.model not in (None, model.name) and not isinstance(_rows(body.input)[0], str):
        message = (
            f"{body.model} stands for {model.name} here, to which OpenAI's token ids mean nothing; send text. "
            "In LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False"
        )
        raise invalid("input", message)


def _shortened(vectors: np.ndarray, dimensions: int) -> np.ndarray:
    """Their first numbers. Vectors of length 1 keep that length, as OpenAI's do."""
    if dimensions == vectors.shape[1]:
        return vectors
    kept = np.ascontiguousarray(vectors[:, :dimensions])
    if np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5):
        return kept / np.maximum(np.linalg.norm(kept, axis=1, keepdims=True), np.finfo(np.float32).tiny)
    return kept


def _rows(given: Any) -> list[Any]:
    """An `input` as a list of texts, or a list of lists of ids."""
    return [given] if isinstance(given, str) or isinstance(given[0], int) else given


def _spec(model: ServedModel) -> EncoderSpec:
    assert model.introduction and model.introduction.capabilities.batched_by
    return model.introduction.capabilities.batched_by


def _tokenize(
    model: ServedModel,
    limits: Limits,
    tokenize: Callable[..., Any],
    given: Any,
    mask: Any,
    pad_to: int | None,
    chat: Any,
) -> TokenBatch:
    """As the recipe's `batch` and `embedding_batch`, but it stops at the first prompt that passes a limit."""
    spec = _spec(model)
    rows = _rows(given)
    if len(rows) > limits.prompts:
        raise InputError(f"there are {len(rows)} prompts, and the limit is {limits.prompts}; send several requests")
    if not isinstance(rows[0], str):
        if chat is not False:
            raise invalid("chat", "chat is for text; leave it out with token ids")
        _check_tokens(len(rows), pad_to or max(map(len, rows)), limits)
        return spec.batch(None, rows, mask, pad_to)

    if mask is not None:
        raise invalid("attention_mask", "attention_mask is for token ids; leave it out with text")
    if model.introduction and model.introduction.capabilities.no_tokenizer:
        raise InputError(f"{model.name} has no tokenizer; send token ids, or give it `tokenizer` in the config")
    shared = sum(len(str(value)) for value in chat.values()) if isinstance(chat, dict) else 0
    sizes, most = [shared + len(text) for text in rows], _CHARACTERS_PER_TOKEN * limits.prompt_tokens
    if max(sizes) > most or sum(sizes) > limits.json_bytes:
        message = f"the limits are {most} characters in a prompt, and {limits.json_bytes} in all; send less"
        raise invalid("input", message, _TOO_LONG)
    tokenized, longest = [], 0
    for index, text in enumerate(rows):
        tokenized.append(tokenize(text, f"prompt {index}", chat=chat))
        _check_tokens(len(rows), longest := max(longest, pad_to or len(tokenized[-1][0])), limits)
    return token_batch.from_tokens(tokenized, pad_to, spec.text_pad_id)


def _check_tokens(prompts: int, tokens: int, limits: Limits) -> None:
    if tokens > limits.prompt_tokens:
        message = f"a prompt has {tokens} tokens, and the limit is {limits.prompt_tokens}; shorten it"
        raise invalid("input", message, _TOO_LONG)
    if prompts * tokens > limits.request_tokens:
        raise InputError(
            f"{prompts} prompts padded to {tokens} tokens are over the limit of {limits.request_tokens} tokens; "
            "send several requests"
        )


def _reserve_result(request: Request, numbers: int, as_json: bool, limits: Limits) -> None:
    if numbers > (most := limits.result_bytes // _BYTES_PER_NUMBER[as_json]):
        form = " as JSON" if as_json else ""
        raise InputError(f"the result has {numbers} numbers, and the limit{form} is {most}; send several requests")
    request.state.reservation.grow(numbers * _BYTES_PER_NUMBER[as_json])
