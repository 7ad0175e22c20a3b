"""Llama-style decoders, used as encoders: Llama, Mistral, Qwen2 (biases), Qwen3 (head norms) and their VL models."""

import re
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from meta_backend import ops
from meta_backend.errors import ModelFileError
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.checkpoints.settings import read_settings
from meta_backend.ir.tracing import Tensor
from meta_backend.models import rotary
from meta_backend.models.attention import split_heads
from meta_backend.models.text import published
from meta_backend.models.text.architecture import LAST, Architecture, Naming, Packed, Parts, Weights, by_tool, linear
from meta_backend.models.text.encoder_settings import text_document, text_model_type
from meta_backend.models.text.llama_settings import FAMILIES, Family, LlamaSettings

# Our name: those of transformers and llama.cpp.
_NAMES = {
    "tokens": ("embed_tokens", "token_embd"),
    "attention_norm": ("input_layernorm", "attn_norm"),
    **{part: (f"self_attn.{part}_proj", f"attn_{part}") for part in "qkv"},
    **{part: (f"self_attn.{part}", f"attn_{part}") for part in ("q_norm", "k_norm")},
    "o": ("self_attn.o_proj", "attn_output"),
    "ffn_norm": ("post_attention_layernorm", "ffn_norm"),
    **{part: (f"mlp.{part}_proj", f"ffn_{part}") for part in ("gate", "up", "down")},
    "final_norm": ("norm", "output_norm"),
}
HF, LLAMA_CPP = by_tool(_NAMES)
_USUAL_HEAD_DIM = 128
_BIASED_BY_SETTING = {"attention_bias": ("q", "k", "v", "o"), "mlp_bias": ("gate", "up", "down")}


def names_in_transformers(names: Collection[str]) -> dict[str, str]:
    """For each name of a tensor in llama.cpp, its name in transformers."""
    parts = {LLAMA_CPP[ours]: HF[ours] for ours in _NAMES}
    renamed = {}
    for name in names:
        found = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
        if found and found[2] in parts:
            layer = f"layers.{found[1]}." if found[1] else ""
            renamed[name] = f"model.{layer}{parts[found[2]]}.{found[3]}"
        else:
            renamed[name] = "lm_head.weight" if name == "output.weight" else name
    return renamed


class Llama(Architecture):
    NAME, TOKENIZER = "Llama", "decoder"
    FAMILIES: ClassVar[Mapping[str, Family]] = FAMILIES
    MODEL_TYPES: ClassVar[tuple[str, ...]] = tuple(FAMILIES)
    SETTINGS: ClassVar[type[LlamaSettings]] = LlamaSettings
    NAMINGS = (
        Naming(r"layers\.0\.(input_layernorm|mlp\.gate_proj)\.", "layers.{}.", HF),
        Naming(r"^blk\.0\.(attn_norm|ffn_gate)\.", "blk.{}.", LLAMA_CPP, is_llama_cpp=True),
    )
    settings: LlamaSettings

    @classmethod
    def contradiction(cls, checkpoint: Checkpoint, naming: Naming) -> str | None:
        family = cls._declared_family(checkpoint)
        if family is None:
            return None
        head_norm, query_bias = (
            f"{naming.layer.format(0)}{naming.names[part]}.{kind}"
            for part, kind in (("q_norm", "weight"), ("q", "bias"))
        )
        if (head_norm in checkpoint) != family.head_norms:
            return f"{'lacks' if family.head_norms else 'has'} the tensor {checkpoint.prefix + head_norm!r}"
        if (deepstack := deepstack_tensor(checkpoint)) and not family.deepstack:
            return f"has the tensor {deepstack!r}"
        allows_biases = text_document(checkpoint).get("attention_bias", family.defaults.get("attention_bias", True))
        if query_bias in checkpoint and not (allows_biases or checkpoint.is_gguf):
            return f"has the tensor {checkpoint.prefix + query_bias!r} without 'attention_bias'"
        return None

    @classmethod
    def _declared_family(cls, checkpoint: Checkpoint) -> Family | None:
        model_type = text_model_type(checkpoint)
        return cls.FAMILIES[model_type] if model_type else None

    def configure(self) -> None:
        found = self.checkpoint
        width, hidden = found.shape(self.name("down", 0), 2)
        self._norms_heads = any(self.name(part, 0) in found for part in ("q_norm", "k_norm"))
        family = self._declared_family(found)
        # Only config.json has keys that transformers disregards. In a GGUF, a window that is given counts.
        self._windows = family.windows if family and not found.is_gguf else "always"
        measured = {"layers": self.count_layers(), "width": width, "hidden": hidden}
        self.settings = self.parse(self.SETTINGS, measured, self.defaults(family, (width, hidden)))
        self._count_heads()
        self._find_biases()

        # llama.cpp reorders the rows of Llama's Q and K, and stores Llama 3's slowing down as a tensor.
        self._interleaved = self.naming.is_llama_cpp and not self._norms_heads and "qwen" not in str(found.declared)
        self._frequency_divisors = (
            found.floats("rope_freqs.weight", (self.head_dim // 2,)) if "rope_freqs.weight" in found else 1
        )
        self._rotations = {is_local: self._rotation(is_local) for is_local in (False, True)}

    def defaults(self, family: Family | None, sizes: published.Sizes) -> Mapping[str, Any]:
        """The settings that the file leaves out. `family` is None if it has no settings at all."""
        if family is None:
            return self._published(sizes).settings_for(self.checkpoint.source, sizes)
        return {} if self.checkpoint.is_gguf else family.defaults

    def _published(self, sizes: published.Sizes) -> published.Published:
        found = self.checkpoint
        if self._norms_heads:
            return published.QWEN3_VL if deepstack_tensor(found) else published.QWEN3
        if self.name("q", 0, "bias") in found:
            return published.QWEN2
        if sizes in published.PIXTRAL.sizes and any("vision_tower." in name for name in found.tensors):
            return published.PIXTRAL
        vocabulary, _ = found.shape(self.name("tokens"), 2)
        if vocabulary not in published.BY_VOCABULARY:
            raise ModelFileError(f"{found.source} does not say how it encodes positions; {published.ADVICE}")
        return published.BY_VOCABULARY[vocabulary]

    def _count_heads(self) -> None:
        found, s = self.checkpoint, self.settings
        query_rows, key_rows = (found.shape(self.name(part, 0), 2)[0] for part in "qk")
        usual = found.shape(self.name("q_norm", 0), 1)[0] if self._norms_heads else s.head_dim or _USUAL_HEAD_DIM
        self.heads = s.heads or query_rows // usual
        self.head_dim = query_rows // max(self.heads, 1)
        if (
            not self.heads
            or query_rows % self.heads
            or self.head_dim % 2
            or (self._norms_heads and self.head_dim != usual)
        ):
            raise self.bad_setting("heads", f"tensor {self.name('q', 0)!r} is not {self.heads} heads of a usable width")
        self.kv_heads = s.kv_heads or key_rows // self.head_dim
        if self.kv_heads * self.head_dim != key_rows or self.heads % self.kv_heads:
            raise self.bad_setting(
                "kv_heads",
                f"tensor {self.name('k', 0)!r} is not {self.kv_heads} key heads, each for an equal share of "
                f"the {self.heads} in {self.key('heads')!r}",
            )
        for field in ("head_dim", "value_dim", "rotated_dim"):
            if getattr(s, field) not in (None, self.head_dim):
                raise self.bad_setting(
                    field, f"the {self.heads} heads of {self.key('heads')!r} are {self.head_dim} wide"
                )

    def _find_biases(self) -> None:
        self._biased: list[str] = []
        for field, parts in _BIASED_BY_SETTING.items():
            stored = [part for part in parts if self.name(part, 0, "bias") in self.checkpoint]
            if stored and not getattr(self.settings, field):
                raise self.bad_setting(field, f"it is false, but the file has {self.name(stored[0], 0, 'bias')!r}")
            self._biased += stored
        if {*"qkv"} & {*self._biased}:
            self._biased += [*"qkv"]

    def _rotation(self, is_local: bool) -> rotary.Rotation:
        key = "rope_scaling" if self.settings.rope_scaling else "rope_parameters"
        source = f"{self.checkpoint.source} has unsupported RoPE settings: its {key!r}"
        return read_settings(rotary.Rotation, self.settings.rope(is_local), source, strict=True)

    def is_local(self, index: int) -> bool:
        """Whether a layer attends within a sliding window."""
        s = self.settings
        if self._windows == "never" or (self._windows == "if asked" and not s.use_sliding_window):
            return False
        if s.layer_types:
            return s.layer_types[index % len(s.layer_types)] == "sliding_attention"
        return self._windows == "always" or index >= s.max_window_layers

    def window(self, index: int) -> int | None:
        """A query sees the keys that are nearer than this."""
        s = self.settings
        if s.window is None or not self.is_local(index):
            return None
        return s.window if s.causal else s.window + 1

    @property
    def causal(self) -> bool:
        return self.settings.causal

    def stem_parts(self) -> Parts:
        return {"tokens": (self.name("tokens"), (None, self.settings.width))}

    def layer_parts(self, index: int) -> Parts:
        s, inner, shared = self.settings, self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes = {"q": (inner, s.width), "k": (shared, s.width), "v": (shared, s.width), "o": (s.width, inner)}
        shapes |= {"gate": (s.hidden, s.width), "up": (s.hidden, s.width), "down": (s.width, s.hidden)}
        norms = {part: (s.width,) for part in self.naming.names if part.endswith(("attention_norm", "ffn_norm"))}
        norms |= dict.fromkeys(("q_norm", "k_norm") if self._norms_heads else (), (self.head_dim,))
        biases = {f"{part}.bias": (self.name(part, index, "bias"), shapes[part][:1]) for part in self._biased}
        return {part: (self.name(part, index), shape) for part, shape in (*shapes.items(), *norms.items())} | biases

    def head_parts(self) -> Parts:
        return {"final_norm": (self.name("final_norm"), (self.settings.width,))}

    def gain(self, weight: Tensor) -> Tensor:
        return weight

    def norm(self, x: Tensor, w: Weights, part: str) -> Tensor:
        return ops.rms_norm(x, self.gain(w[part]), self.settings.eps)

    def attend(self, index: int, w: Weights, h: Tensor, packed: Packed, scale: float) -> Tensor:
        is_local = self.is_local(index)

        def rotary_tables() -> tuple[Tensor, Tensor]:
            frequencies = self._rotations[is_local].frequencies(self.head_dim) / self._frequency_divisors
            return rotary.tables(packed.positions(), frequencies, like=h)

        cos, sin = packed.cached(("rope", is_local), rotary_tables)
        q, k, v = (split_heads(linear(h, w, part), self.head_dim) for part in "qkv")
        if self._norms_heads:
            q, k = self.norm(q, w, "q_norm"), self.norm(k, w, "k_norm")
        q, k = ops.rope(q, cos, sin, self._interleaved), ops.rope(k, cos, sin, self._interleaved)
        h = packed.attend(q, k, v, scale=scale, causal=self.causal, window=self.window(index))
        return linear(h, w, "o")

    def layer(self, index: int, w: Weights, x: Tensor, packed: Packed) -> Tensor:
        x += self.attend(index, w, self.norm(x, w, "attention_norm"), packed, self.head_dim**-0.5)
        h = self.norm(x, w, "ffn_norm")
        return x + linear(ops.silu(linear(h, w, "gate")) * linear(h, w, "up"), w, "down")

    def head(self, w: Weights, x: Tensor, packed: Packed) -> dict[str, Tensor]:
        return {LAST: self.norm(x, w, "final_norm")}


def deepstack_tensor(checkpoint: Checkpoint) -> str | None:
    """Only these tensors of its vision tower tell Qwen3-VL from Qwen3."""
    return next((name for name in (*checkpoint.tensors, *checkpoint.unsupported) if "deepstack" in name), None)
