"""A sharded encoder that is called like transformers' own."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NoReturn, Self

import numpy as np
import torch
from transformers import PreTrainedModel

from meta_backend.compat.torch import MoveAwareModule, uncompiled
from meta_backend.errors import InputError
from meta_backend.integrations.encoder_loras import EncoderLoras
from meta_backend.integrations.profiles import PipelineProfile
from meta_backend.io.outputs.encoding import Encoding
from meta_backend.io.outputs.model_card import EncoderCard, LayerNorm

ADAPTER_ADVICE = (
    "apply it before shard_pipeline (for a LoRA: load_lora_weights, fuse_lora, unload_lora_weights), "
    "or leave that encoder unsharded"
)


@dataclass(frozen=True)
class ModuleWeights:
    """Enough to build one of transformers' encoders again. The tensors are on the CPU."""

    kind: type
    config: Any
    generation_config: Any
    tensors: dict[str, torch.Tensor] = field(repr=False)


@dataclass(frozen=True)
class Origin:
    """What a sharded encoder took the place of, which is what a saved pipeline holds instead of it."""

    name: str
    pipeline_files: str | None
    weights: ModuleWeights | None
    """Those that were sharded, if they came from the pipeline's loaded encoder."""
    is_replacement: bool
    """Whether the user gave a file, a loaded encoder or a served one."""
    was_loaded: bool
    """Whether the pipeline had an encoder there, and not None."""


@dataclass(frozen=True)
class EncoderHandle:
    """The part of a sharded encoder that never changes, and that its copies therefore share."""

    first_encoder: Any
    """None if `loras` has it, which may replace it."""
    card: EncoderCard
    origin: Origin
    on_gpu: bool
    loras: EncoderLoras | None
    """None if it takes no LoRAs."""

    @property
    def encoder(self) -> Any:
        return self.loras.encoder if self.loras else self.first_encoder

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise InputError(
            f"{self.origin.name} is sharded, so it cannot be pickled or sent to another process; call "
            "save_pretrained on the pipeline, or shard_pipeline in that process"
        )


class _HiddenStates(tuple):
    """An entry that was not expected to be read is computed when it is."""

    compute: Callable[[int], torch.Tensor]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self[each] for each in range(len(self))[index])
        found = super().__getitem__(index)
        return self.compute(index) if found is None else found

    def __iter__(self) -> Any:
        return iter(self[:])


class _Output(SimpleNamespace):
    """Also indexed by position, among the fields that it has."""

    def __getitem__(self, key: int | str) -> Any:
        return getattr(self, key) if isinstance(key, str) else [v for v in vars(self).values() if v is not None][key]


def _layer_norm(norm: LayerNorm, x: torch.Tensor) -> torch.Tensor:
    gain, bias = (torch.tensor(factor).to(x) for factor in (norm.weight, norm.bias))
    return torch.nn.functional.layer_norm(x, x.shape[-1:], gain, bias, norm.eps)


class ShardedEncoder(MoveAwareModule, PreTrainedModel):
    """Its `dtype` and `device` are those of its results. The weights stay on the mesh, or on the server.

    It is a PreTrainedModel only because diffusers passes over any other encoder when it sets or unloads LoRAs.
    """

    def __init__(
        self, handle: EncoderHandle, profile: PipelineProfile, projects: bool, config: Any, like: torch.Tensor
    ) -> None:
        torch.nn.Module.__init__(self)
        self.config = config
        self._handle, self._profile, self._projects = handle, profile, projects
        # Offloading hooks and `to` look for a parameter.
        self.placeholder = torch.nn.Parameter(like.new_zeros(1), requires_grad=False)
        if norm := handle.card.final_norm:  # Stable Diffusion 1's clip skip applies it itself
            self.text_model = torch.nn.Module()
            self.text_model.final_layer_norm = functools.partial(_layer_norm, norm)
        if handle.loras:
            handle.loras.add_layers(self, like)

    @property
    def card(self) -> EncoderCard:
        return self._handle.card

    @property
    def origin(self) -> Origin:
        return self._handle.origin

    @property
    def dtype(self) -> torch.dtype:
        return self.placeholder.dtype

    @property
    def device(self) -> torch.device:
        return self.placeholder.device

    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        *,
        output_hidden_states: bool | None = None,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
        **others: Any,
    ) -> _Output:
        if (unknown := [name for name, value in others.items() if value is not None]) or input_ids is None:
            raise InputError(
                f"a sharded encoder takes only input_ids and attention_mask, not {unknown}; leave it unsharded"
            )
        ids, masked = input_ids.cpu().numpy(), attention_mask is not None
        mask = np.ones_like(ids) if attention_mask is None else attention_mask.cpu().long().numpy()
        zeroed, count = masked and self._profile.drops_padding, self.card.depth + 1

        def encode(layers: Sequence[int] | None) -> Encoding:
            loras = self._handle.loras
            with loras.applied(self) if loras else contextlib.nullcontext(self._handle.encoder) as encoder:
                return encoder.encode(
                    input_ids=ids, attention_mask=mask, mask_padding=masked, zero_padding=zeroed, layers=layers
                )

        def tensor(array: np.ndarray | None) -> Any:
            return None if array is None else torch.from_numpy(array).to(input_ids.device, self.dtype)

        layers = (self._profile.layers or range(count)) if output_hidden_states else ()
        result, states = encode(layers or None), None
        if result.hidden_states is not None and output_hidden_states:
            known = {index % count: tensor(state) for index, state in zip(layers, result.hidden_states, strict=True)}
            states = _HiddenStates(map(known.get, range(count)))
            states.compute = lambda index: tensor(encode([index]).hidden_states)[0]
        last = tensor(result.last_hidden_state)
        if self._projects:
            return _Output(text_embeds=tensor(result.text_embeds), last_hidden_state=last, hidden_states=states)
        return _Output(last_hidden_state=last, pooler_output=tensor(result.pooler_output), hidden_states=states)

    def moved(self, before: torch.device, after: torch.device) -> None:
        if self._handle.on_gpu and before.type not in ("cpu", "meta") and after.type == "cpu":
            self._handle.encoder.sleep()  # the pipeline is offloading it, to make room for the denoiser

    def load_adapter(  # type: ignore[override]
        self, adapter_name: str, adapter_state_dict: dict[str, torch.Tensor], peft_config: Any, **options: Any
    ) -> None:
        """As a pipeline's `load_lora_weights` calls it."""
        if not self._handle.loras:
            raise InputError(f"{self.origin.name} is sharded, and takes no LoRA; {ADAPTER_ADVICE}")
        import peft

        if adapter_name in getattr(self, "peft_config", {}):
            raise InputError(f"{self.origin.name} has an adapter called {adapter_name!r} already; give another name")
        if peft_config.use_dora or peft_config.lora_bias:
            raise InputError(f"a sharded encoder takes plain LoRAs, but no DoRA and no biases; {ADAPTER_ADVICE}")
        peft.inject_adapter_in_model(peft_config, self, adapter_name, state_dict=adapter_state_dict)
        peft.set_peft_model_state_dict(self, adapter_state_dict, adapter_name)
        self._hf_peft_config_loaded = True

    def fused_weights(self) -> dict[str, torch.Tensor]:
        """Those that LoRAs have been fused into since it was sharded, by their names under `text_model`."""
        fused = self._handle.loras.fused_in(self) if self._handle.loras else {}
        return {name: each.real() for name, each in fused.items()}

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise InputError(f"training or textual inversion cannot change a sharded encoder; {ADAPTER_ADVICE}")

    add_adapter = get_input_embeddings = resize_token_embeddings = _refuse

    def save_pretrained(self, *arguments: Any, **options: Any) -> NoReturn:
        raise InputError("a sharded encoder cannot be saved alone; call save_pretrained on its pipeline")


def sharded_encoders(pipeline: Any) -> dict[str, ShardedEncoder]:
    """By name, also where `torch.compile` has wrapped one."""
    modules = {name: part for name, part in vars(pipeline).items() if isinstance(part, torch.nn.Module)}
    unwrapped = {name: uncompiled(part) for name, part in modules.items()}
    return {name: part for name, part in unwrapped.items() if isinstance(part, ShardedEncoder)}
