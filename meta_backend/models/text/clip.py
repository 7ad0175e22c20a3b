"""CLIP's text model, with its pooled and projected outputs."""

from typing import Literal

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from meta_backend import ops
from meta_backend.io.checkpoints.settings import keys
from meta_backend.ir.tracing import Tensor
from meta_backend.models.attention import split_heads
from meta_backend.models.text import published
from meta_backend.models.text.architecture import LAST, Architecture, Naming, Packed, Parts, Weights, by_tool, linear
from meta_backend.models.text.encoder_settings import EncoderSettings

# Our name: those of transformers and of OpenCLIP, whose fused and transposed tensors are taken apart first.
_NAMES = {
    "tokens": ("embeddings.token_embedding", "token_embedding"),
    "positions": ("embeddings.position_embedding", "positional_embedding"),
    "attention_norm": ("layer_norm1", "ln_1"),
    **{part: (f"self_attn.{part}_proj", f"attn.{part}_proj") for part in ("q", "k", "v", "out")},
    "ffn_norm": ("layer_norm2", "ln_2"),
    "up": ("mlp.fc1", "mlp.c_fc"),
    "down": ("mlp.fc2", "mlp.c_proj"),
    "final_norm": ("final_layer_norm", "ln_final"),
}
_HF, _OPEN_CLIP = by_tool(_NAMES)
_NESTED = {part: f"text_model.{n}" if part in ("tokens", "positions", "final_norm") else n for part, n in _HF.items()}
_MARKER = r"(embeddings\.token_embedding\.|final_layer_norm\.bias)"
_HEAD_DIM, _WIDEST_OF_OPENAI, _LEGACY_END_ID = 64, 768, 2
_TRANSFORMERS_DEFAULTS = {"activation": "quick_gelu", "heads": 8, "end_id": 49407}
_ACTIVATIONS = {"quick_gelu": ops.quick_gelu, "gelu": ops.gelu}


class ClipSettings(EncoderSettings):
    # The tensors show the first, and CLIP is causal whatever the second says.
    HARMLESS = (*EncoderSettings.HARMLESS, "projection_dim", "is_decoder")

    layers: PositiveInt = keys("num_hidden_layers")
    width: PositiveInt = keys("hidden_size")
    hidden: PositiveInt = keys("intermediate_size")
    heads: PositiveInt = keys("num_attention_heads")
    eps: float = keys("layer_norm_eps", default=1e-5, ge=0)
    activation: Literal["quick_gelu", "gelu"] = keys("hidden_act")
    end_id: NonNegativeInt = keys("eos_token_id", default=_LEGACY_END_ID)
    causal: Literal[True] = keys("is_causal", default=True)


class Clip(Architecture):
    NAME, TOKENIZER, MODEL_TYPES, POOLS = "CLIP", "clip", ("clip", "clip_text_model"), True
    NAMINGS = (
        Naming(r"text_model\." + _MARKER, "text_model.encoder.layers.{}.", _NESTED),
        Naming(r"(?<!text_model\.)embeddings\.token_embedding\.", "encoder.layers.{}.", _HF),
        Naming(r"ln_final\.", "transformer.resblocks.{}.", _OPEN_CLIP),
    )
    settings: ClipSettings

    def configure(self) -> None:
        found, layers = self.checkpoint, self.count_layers()
        hidden, width = found.shape(self.name("up", 0), 2)
        self._positions = self.name("positions")
        if self.naming.names is _OPEN_CLIP:
            self._positions = _OPEN_CLIP["positions"]
            for index in range(layers):
                for kind, shape in (("weight", (3 * width, width)), ("bias", (3 * width,))):
                    fused = f"{self.naming.layer.format(index)}attn.in_proj_{kind}"
                    found.cut_rows(fused, shape, [self.name(part, index, kind) for part in "qkv"])
            if "text_projection" in found:
                found.transpose("text_projection", "text_projection.weight")
        if found.declared:
            defaults = _TRANSFORMERS_DEFAULTS
        else:
            family = published.OPENAI_CLIP if width <= _WIDEST_OF_OPENAI else published.OPEN_CLIP
            defaults = {"heads": width // _HEAD_DIM, **family.settings_for(found.source, (width, hidden))}
        self.settings = s = self.parse(ClipSettings, {"layers": layers, "width": width, "hidden": hidden}, defaults)
        if s.width % s.heads:
            raise self.bad_setting("heads", f"a width of {s.width} is not {s.heads} whole heads")
        self.max_tokens = found.shape(self._positions, 2)[0]

    def spare_tensors(self) -> list[str]:
        # OpenCLIP stores its causal mask, and a projection that has been transposed since.
        return [*super().spare_tensors(), "attn_mask", "text_projection"]

    @property
    def pad_id(self) -> int:
        last_id = self.vocabulary - 1
        return last_id if self.settings.end_id == _LEGACY_END_ID else min(self.settings.end_id, last_id)

    def pooled_positions(self, ids: np.ndarray) -> np.ndarray:
        """Of the first end token. Old settings name a wrong one, and mean the largest id."""
        return np.asarray((ids if self.settings.end_id == _LEGACY_END_ID else ids == self.settings.end_id).argmax(1))

    def guess_mask(self, ids: np.ndarray) -> np.ndarray:
        """What follows the first end token is padding."""
        is_end = ids == self.pad_id
        return np.cumsum(is_end, 1) - is_end == 0

    def stem_parts(self) -> Parts:
        rows = (None, self.settings.width)
        return {"tokens": (self.name("tokens"), rows), "positions": (self._positions, rows)}

    def layer_parts(self, index: int) -> Parts:
        s = self.settings
        shapes = {
            "attention_norm": (s.width,),
            "ffn_norm": (s.width,),
            "up": (s.hidden, s.width),
            "down": (s.width, s.hidden),
        }
        return self.biased_parts(shapes | dict.fromkeys(("q", "k", "v", "out"), (s.width, s.width)), index)

    def head_parts(self) -> Parts:
        name, width = "text_projection.weight", self.settings.width
        projection = {"projection": (name, (None, width))} if name in self.checkpoint else {}
        return {**self.biased_parts({"final_norm": (width,)}), **projection}

    def _norm(self, x: Tensor, w: Weights, part: str) -> Tensor:
        return ops.layer_norm(x, w[part], w[f"{part}.bias"], self.settings.eps)

    def stem(self, w: Weights, packed: Packed) -> Tensor:
        return super().stem(w, packed) + ops.embedding(packed.positions(), w["positions"])

    def layer(self, index: int, w: Weights, x: Tensor, packed: Packed) -> Tensor:
        s = self.settings
        h = self._norm(x, w, "attention_norm")
        q, k, v = (split_heads(linear(h, w, part), s.width // s.heads) for part in "qkv")
        x += linear(packed.attend(q, k, v, causal=True), w, "out")
        return x + linear(_ACTIVATIONS[s.activation](linear(self._norm(x, w, "ffn_norm"), w, "up")), w, "down")

    def head(self, w: Weights, x: Tensor, packed: Packed) -> dict[str, Tensor]:
        last = self._norm(x, w, "final_norm")
        pooled = ops.embedding(packed.inputs["pooled_rows"], last)
        projected = {"text_embeds": linear(pooled, w, "projection")} if "projection" in w else {}
        return {LAST: last, "pooler_output": pooled, **projected}
