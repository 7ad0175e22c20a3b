"""Finds the files of each text encoder of a pipeline, and the place of each file that the user gives."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from meta_backend.errors import InputError, ModelFileError
from meta_backend.integrations.pipeline_folder import PipelineFolder
from meta_backend.integrations.slots import Slot
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.checkpoints.model_folder import read_folder
from meta_backend.io.checkpoints.model_source import Source, open_checkpoint
from meta_backend.io.outputs.model_card import EncoderCard
from meta_backend.models.text.recognition import check_declared, recognise
from meta_backend.tasks.encoder_spec import EncoderSpec

EncoderSources = Mapping[str, Source] | Sequence[Source | tuple[str, Source]]
"""Files by the name of their place. One that has no name goes to the only place that it fits."""
_SDXL_LABELS = {"conditioner.embedders.0.": "clip_l", "conditioner.embedders.1.": "clip_g"}


class EncoderFiles(NamedTuple):
    """One text encoder, as its headers describe it."""

    source: Source | None
    """None for the pipeline's own."""
    checkpoint: Checkpoint
    component: str | None
    """Which encoder it is of an all-in-one file."""
    card: EncoderCard
    projects: bool
    layers: Sequence[int] | None
    """The hidden states that the pipeline reads."""

    def spec(self, quantize: str | None, precision: str = "default") -> EncoderSpec:
        return EncoderSpec(
            self.checkpoint, component=self.component, layers=self.layers, quantize=quantize, precision=precision
        )


def find_encoders(folder: PipelineFolder, pipeline: Any, given: EncoderSources) -> dict[str, EncoderFiles]:
    """`pipeline` has None for its encoders. Nothing is downloaded but configs and headers."""
    slots = {name: Slot(pipeline, name) for name in folder.encoders}
    for name, slot in slots.items():
        slot.check_takes_only_text()
        folder.config(name)  # the slot compares a file with this

    found: dict[str, EncoderFiles] = {}
    for wanted, source in named_sources(given):
        if not slots or (wanted and wanted not in slots):
            has = ", ".join(slots) or "none"
            raise InputError(f"{folder.source} has no {wanted or 'text encoder'} for {source} to replace; it has {has}")
        candidates = [slots[wanted]] if wanted else list(slots.values())
        for name, files in _placed(source, candidates).items():
            if name in found:
                raise InputError(f"both {found[name].source} and {source} are for {name}; give only one")
            found[name] = files
    for name in slots.keys() - found.keys():
        checkpoint = read_folder(folder.part(name), check_declared, headers_only=True)
        found[name] = _described(slots[name], None, checkpoint, None)
    return dict(sorted(found.items()))


def named_sources(given: EncoderSources) -> Iterator[tuple[str | None, Source]]:
    if isinstance(given, Mapping):
        yield from given.items()
        return
    for each in [given] if isinstance(given, str | os.PathLike) else given:
        yield each if isinstance(each, tuple) else (None, each)


def _placed(source: Source, slots: Sequence[Slot]) -> dict[str, EncoderFiles]:
    """Each encoder in the file that fits one of the slots, by that slot's name."""
    checkpoint = open_checkpoint(source, None, check_declared, headers_only=True)
    choices: list[dict[str, EncoderFiles]] = []
    reasons = []
    for component in _components(checkpoint):
        choices.append({})
        for slot in slots:
            try:
                choices[-1][slot.name] = _described(slot, source, checkpoint, component)
            except InputError as error:
                reasons.append(str(error).partition("; ")[0])

    placed: dict[str, EncoderFiles] = {}
    for fitting in sorted(choices, key=len):  # an encoder with only one place takes it first
        free = [name for name in fitting if name not in placed]
        if len(free) > 1:
            raise InputError(f"{source} fits {' and '.join(free)}; say which, as in {free[0]}={source}")
        placed |= {name: fitting[name] for name in free}
    if not placed:
        raise InputError(f"{'; '.join(dict.fromkeys(reasons))}; give a text encoder of this pipeline")
    return placed


def _components(checkpoint: Checkpoint) -> Sequence[str | None]:
    """The labels of an all-in-one file's encoders, as ComfyUI and SDXL store them. A single encoder needs none."""
    names = checkpoint.names()
    labels = {name.split(".")[1] for name in names if name.startswith("text_encoders.")}
    labels |= {label for start, label in _SDXL_LABELS.items() if any(name.startswith(start) for name in names)}
    return sorted(labels) if len(labels) > 1 else [None]


def _described(slot: Slot, source: Source | None, checkpoint: Checkpoint, component: str | None) -> EncoderFiles:
    depth = recognise(checkpoint, component, [0]).settings.layers
    layers = slot.profile(depth, None).layers
    spec = EncoderSpec(checkpoint, component=component, layers=layers)
    results = spec.trace([1])[1]
    # The spec's own card would read a norm's weights, which may not have been downloaded.
    card = EncoderCard(
        architecture=spec.architecture.NAME,
        width=spec.architecture.settings.width,
        depth=depth,
        layers=spec.layers,
        projection=results["text_embeds"].shape[1] if "text_embeds" in results else None,
        max_tokens=spec.architecture.max_tokens,
    )
    if source is not None:
        slot.check_fits(card, spec.architecture.vocabulary, str(source))
    if slot.projects and not card.projection:
        problem = f"{slot.name} needs 'text_projection.weight', which {checkpoint.source} lacks"
        raise ModelFileError(problem) if source is None else InputError(problem)
    return EncoderFiles(source, checkpoint, component, card, slot.projects, layers)
