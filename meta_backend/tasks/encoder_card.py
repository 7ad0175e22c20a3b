"""Describes a text encoder to those who call it."""

from meta_backend.errors import ModelFileError
from meta_backend.io.outputs.model_card import EncoderCard, LayerNorm
from meta_backend.io.tensors.converted_tensor import read_floats
from meta_backend.tasks.encoder_spec import EncoderSpec


def encoder_card(spec: EncoderSpec) -> EncoderCard:
    model, results, norm = spec.architecture, spec.trace([1])[1], None
    if "pooler_output" in results:
        names = (model.checkpoint.prefix + model.name("final_norm", kind=kind) for kind in ("weight", "bias"))
        weight, bias = (read_floats(model.weights[name]).tolist() for name in names)
        norm = LayerNorm(weight=weight, bias=bias, eps=model.settings.eps)
    return EncoderCard(
        architecture=model.NAME,
        width=model.settings.width,
        depth=model.settings.layers,
        layers=spec.layers,
        projection=results["text_embeds"].shape[1] if "text_embeds" in results else None,
        max_tokens=model.max_tokens,
        embedding_width=_embedding_width(spec),
        final_norm=norm,
    )


def _embedding_width(spec: EncoderSpec) -> int | None:
    try:
        return spec.embedding_width
    except ModelFileError:  # the model still encodes, and a call for embeddings gets this error
        return None
