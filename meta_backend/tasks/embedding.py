"""Makes one vector of a prompt's hidden states, in the way that the model's files declare."""

import math
from collections.abc import Callable

import numpy as np

from meta_backend.io.checkpoints.sentence_modules import (
    Dense,
    LayerNorm,
    Pooling,
    SentenceModules,
    Step,
    read_sentence_modules,
)
from meta_backend.models.text.architecture import Architecture
from meta_backend.models.text.encoder_settings import text_document

_LLAMA_CPP_POOLINGS: dict[int, Pooling] = {1: "mean", 2: "cls", 3: "lasttoken"}
_LAYER_NORM_EPS, _SHORTEST_LENGTH = 1e-5, 1e-12  # PyTorch's defaults


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(x / 2)


_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": np.asarray,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": _sigmoid,
    "SiLU": lambda x: x * _sigmoid(x),
    "GELU": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
}


def declared_modules(model: Architecture) -> SentenceModules | None:
    """What modules.json or a GGUF's pooling type declares. None if the model has neither."""
    checkpoint, settings = model.checkpoint, model.settings
    if settings.pooling_type:
        if settings.pooling_type not in _LLAMA_CPP_POOLINGS:
            raise model.bad_setting("pooling_type", "only mean (1), first-token (2) and last-token (3) give vectors")
        return SentenceModules(settings.width, (_LLAMA_CPP_POOLINGS[settings.pooling_type],))
    # Where the config.json beside a loose file is another model's, so is the modules.json.
    if checkpoint.folder is None or not checkpoint.declared:
        return None
    trained_length = text_document(checkpoint).get("max_position_embeddings")
    return read_sentence_modules(checkpoint.folder, settings.width, trained_length)


def embedding(modules: SentenceModules, states: np.ndarray, mask: np.ndarray, skipped: int = 0) -> np.ndarray:
    """The vector of one sequence. `states` is [tokens, width]. The first `skipped` real tokens are not pooled."""
    real = np.flatnonzero(mask)
    pooled = real[min(skipped, len(real) - 1) :]
    vector = np.concatenate([_pool(mode, states[pooled], pooled - real[0]) for mode in modules.poolings])
    for step in modules.steps:
        vector = _apply(step, vector)
    return vector[: modules.width].astype(np.float32)


def _pool(mode: Pooling, states: np.ndarray, positions: np.ndarray) -> np.ndarray:
    match mode:
        case "cls":
            return states[0]
        case "lasttoken":
            return states[-1]
        case "max":
            return states.max(0)
        case "mean":
            return states.mean(0)
        case "mean_sqrt_len_tokens":
            return states.sum(0) / math.sqrt(len(states))
        case "weightedmean":
            return np.average(states, 0, weights=positions + 1)


def _apply(step: Step, vector: np.ndarray) -> np.ndarray:
    # einsum, not @: BLAS would start threads on the cores that the devices are using.
    if isinstance(step, Dense):
        result = _ACTIVATIONS[step.activation](np.einsum("oi,i", step.weight, vector) + step.bias)
        return result if step.residual is None else result + np.einsum("oi,i", step.residual, vector)
    if isinstance(step, LayerNorm):
        return (vector - vector.mean()) / np.sqrt(vector.var() + _LAYER_NORM_EPS) * step.weight + step.bias
    return vector / max(float(np.linalg.norm(vector)), _SHORTEST_LENGTH)
