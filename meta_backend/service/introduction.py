"""What a replica tells the gateway about its model, once it has loaded."""

from collections.abc import Sequence
from typing import NamedTuple

from meta_backend.io.outputs.model_card import Card
from meta_backend.service.config import ModelConfig
from meta_backend.sharding.explain.explanation import Explanation
from meta_backend.sharding.layout import Layout
from meta_backend.tasks.model_spec import Capabilities, ModelSpec


class Introduction(NamedTuple):
    card: Card
    plan: str
    """An SVG picture of the plan, as `meta-backend plan` draws it."""
    capabilities: Capabilities


def introduce(spec: ModelSpec, layout: Layout, devices: Sequence[str], config: ModelConfig) -> Introduction:
    capabilities = spec.capabilities()
    if reason := capabilities.no_embeddings:  # callers should not learn paths
        capabilities = capabilities._replace(no_embeddings=reason.replace(config.source, config.name))
    plan = spec.workload(devices).plan(layout)
    picture = Explanation(plan, devices, layout.preset, layout.reason).svg()
    return Introduction(spec.card(), picture, capabilities)
