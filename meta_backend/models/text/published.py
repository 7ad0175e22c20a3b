"""Supplies the settings of a file that has only tensors, as ComfyUI's text encoders do.

Tensors do not show settings such as RoPE's theta. A file with the marks and sizes of a model that diffusion
pipelines use gets that model's settings. One with the sizes of a relative that has other settings is refused.
Any other gets the settings of its family, with a warning that names them.
"""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from meta_backend.errors import ModelFileError

Sizes = tuple[int, int]
"""The widths of the hidden state and of the MLP."""
ADVICE = "put its config.json beside it"


class Published(NamedTuple):
    """A family of published models, whose members have the same settings."""

    name: str
    settings: Mapping[str, Any]
    sizes: tuple[Sizes, ...]
    relatives: Mapping[int | Sizes, str] = {}
    """The models that have the same marks and other settings, by their sizes or by their width alone."""

    def settings_for(self, source: str, sizes: Sizes) -> Mapping[str, Any]:
        if relative := self.relatives.get(sizes) or self.relatives.get(sizes[0]):
            raise ModelFileError(
                f"{source} has no settings, and has the sizes of {relative}, not of {self.name}; {ADVICE}"
            )
        if sizes not in self.sizes:
            assumed = ", ".join(f"{name} {value}" for name, value in self.settings.items())
            warnings.warn(
                f"{source} has no settings, and its sizes are not those of a known model. It is taken for "
                f"{self.name} ({assumed}); if it is another model, {ADVICE}",
                stacklevel=2,
            )
        return self.settings


_QWEN3_SIZES = ((1024, 3072), (2048, 6144), (2560, 9728), (4096, 12288), (5120, 17408), (5120, 25600))
QWEN3 = Published("Qwen3", {"theta": 1e6, "eps": 1e-6}, _QWEN3_SIZES)
QWEN3_VL = Published("Qwen3-VL", {"theta": 5e6, "eps": 1e-6}, _QWEN3_SIZES)
QWEN2 = Published("Qwen2.5-VL", {"theta": 1e6, "eps": 1e-6}, ((2048, 11008), (3584, 18944)))

_MISTRAL_SMALL = {"theta": 1e9, "eps": 1e-5, "layers": 40}  # FLUX.2's file leaves out the last ten layers
_MINISTRALS: dict[int | Sizes, str] = {3072: "Ministral 3B", 4096: "Ministral 8B", (5120, 16384): "Ministral 14B"}
_LLAMA_3 = {"theta": 5e5, "eps": 1e-5}
_LLAMA_3_1 = _LLAMA_3 | {"rope_parameters": {"rope_type": "llama3", "factor": 8}}
_LLAMA_3_SIZES = ((4096, 14336), (8192, 28672))

# A tokenizer of its own marks each of these.
BY_VOCABULARY = {
    131072: Published(
        "Mistral Small 3.2",
        _MISTRAL_SMALL,
        ((5120, 32768),),
        _MINISTRALS | {(5120, 14336): "Mistral NeMo", 12288: "Devstral 2"},
    ),
    128256: Published("Llama 3.1", _LLAMA_3_1, _LLAMA_3_SIZES, {2048: "Llama 3.2 1B", 3072: "Llama 3.2 3B"}),
    128320: Published("LLaVA's Llama 3", _LLAMA_3, _LLAMA_3_SIZES),
}
PIXTRAL = Published("Pixtral 12B", _MISTRAL_SMALL, ((5120, 14336),))

SMALL_GEMMA = Published("Gemma 3 1B", {"window": 512}, ((640, 2048), (1152, 6912)), {768: "EmbeddingGemma"})
LARGE_GEMMA = Published("Gemma 3", {"window": 1024, "factor": 8}, ((2560, 10240), (3840, 15360), (5376, 21504)))

OPENAI_CLIP = Published("OpenAI's CLIP", {"activation": "quick_gelu"}, ((768, 3072),))
OPEN_CLIP = Published("OpenCLIP", {"activation": "gelu"}, ((1024, 4096), (1280, 5120)))
