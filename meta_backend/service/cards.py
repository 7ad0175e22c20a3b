"""Which cards each replica gets, on a Ray that has no other tenants.

Ray fills one card before it starts on the next. Two halves of a GPU are therefore one card, even if a model asked for
them in order to span two.
"""

from collections.abc import Sequence

from meta_backend.runtime.ray.reservation import bundles_for, card_id
from meta_backend.service.config import ModelConfig

Cards = tuple[str, ...]
"""One replica's cards, as CUDA_VISIBLE_DEVICES names them."""


def _cards_wanted(model: ModelConfig) -> int:
    return sum("GPU" in bundle for bundle in bundles_for(model.devices))


def assign_cards(models: Sequence[ModelConfig], cards: int) -> list[list[Cards]]:
    """For each model, the cards of each replica that it may come to have. They are empty if Ray's choice is right."""
    wanted = list(map(_cards_wanted, models))
    assigned: list[list[Cards]] = [[] for _ in models]
    if not any(count > 1 and model.gpu_share <= 0.5 for model, count in zip(models, wanted, strict=True)):
        return assigned

    def urgency(replica: tuple[int, int]) -> tuple[bool, float, int]:
        """Those that always run come first, and of them the ones that are hardest to fit."""
        index, rank = replica
        return rank >= models[index].min_replicas, -models[index].gpu_share, -wanted[index]

    load = [0.0] * cards
    replicas = [(index, rank) for index, model in enumerate(models) for rank in range(model.max_replicas)]
    for index, _ in sorted(replicas, key=urgency):
        emptiest = sorted(range(cards), key=load.__getitem__)[: wanted[index]]
        assigned[index].append(tuple(map(card_id, sorted(emptiest))))
        for card in emptiest:
            load[card] += models[index].gpu_share
    return assigned
