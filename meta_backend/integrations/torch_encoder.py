"""A sharded encoder that is called like transformers' own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NoReturn, Self

import numpy as np
import torch

from meta_backend.errors import InputError
from meta_backend.formats.encoding import Encoding
from meta_backend.formats.model_card import EncoderCard

ADAPTER_ADVICE = (
    "apply it before shard_pipeline (for a LoRA: load_lora_weights, fuse_lora, unload_lora_weights), "
    "or leave that encoder unsharded"
)


@dataclass(frozen=True)
class Habits:
    """What a pipeline reads of its encoder's results, so that the rest need not be computed."""

    layers: Sequence[int] | None = None
    drops_padding: bool = False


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


class ShardedEncoder(torch.nn.Module):
    """Its `dtype` and `device` are those of its results. The weights stay on the mesh, or on the server."""

    def __init__(
        self, encoder: Any, card: EncoderCard, habits: Habits, projects: bool, config: Any, like: torch.Tensor,
        on_gpu: bool,
    ) -> None:  # fmt: skip
        super().__init__()
        self.config, self._encoder, self._card = config, encoder, card
        self._habits, self._projects, self._on_gpu = habits, projects, on_gpu
        # Offloading hooks and `to` look for a parameter.
        self.placeholder = torch.nn.Parameter(like.new_zeros(1), requires_grad=False)

    @property
    def dtype(self) -> torch.dtype:
        return self.placeholder.dtype

    @property
    def device(self) -> torch.device:
        return self.placeholder.device

    @property
    def text_model(self) -> Any:
        """Stable Diffusion 1's clip skip applies the final norm itself."""
        if (norm := self._card.final_norm) is None:
            raise AttributeError("text_model")

        def final_layer_norm(x: torch.Tensor) -> torch.Tensor:
            gain, bias = (torch.tensor(factor).to(x) for factor in (norm.weight, norm.bias))
            return torch.nn.functional.layer_norm(x, x.shape[-1:], gain, bias, norm.eps)

        return SimpleNamespace(final_layer_norm=final_layer_norm)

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
        zeroed, count = masked and self._habits.drops_padding, self._card.depth + 1

        def encode(layers: Sequence[int] | None) -> Encoding:
            return self._encoder.encode(
                input_ids=ids, attention_mask=mask, mask_padding=masked, zero_padding=zeroed, layers=layers
            )

        def tensor(array: np.ndarray | None) -> Any:
            return None if array is None else torch.from_numpy(array).to(input_ids.device, self.dtype)

        layers = (self._habits.layers or range(count)) if output_hidden_states else ()
        result, states = encode(layers or None), None
        if result.hidden_states is not None and output_hidden_states:
            known = {index % count: tensor(state) for index, state in zip(layers, result.hidden_states, strict=True)}
            states = _HiddenStates(map(known.get, range(count)))
            states.compute = lambda index: tensor(encode([index]).hidden_states)[0]
        last = tensor(result.last_hidden_state)
        if self._projects:
            return _Output(text_embeds=tensor(result.text_embeds), last_hidden_state=last, hidden_states=states)
        return _Output(last_hidden_state=last, pooler_output=tensor(result.pooler_output), hidden_states=states)

    def _apply(self, *arguments: Any, **options: Any) -> Self:
        before = self.device.type
        super()._apply(*arguments, **options)
        if self._on_gpu and before not in ("cpu", "meta") and self.device.type == "cpu":
            self._encoder.sleep()  # the pipeline is offloading it, to make room for the denoiser
        return self

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise InputError(f"a LoRA or textual inversion cannot change a sharded encoder; {ADAPTER_ADVICE}")

    load_adapter = add_adapter = get_input_embeddings = resize_token_embeddings = _refuse
