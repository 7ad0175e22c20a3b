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


class EncoderFiles(NamedTuple):
    """One text encoder, as its headers describe it."""

    source: Source | None
    """None for the pipeline's own."""
    checkpoint: Checkpoint
    card: EncoderCard
    projects: bool
    layers: Sequence[int] | None
    """The hidden states that the pipeline reads."""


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
        name, files = _placed(source, candidates)
        if name in found:
            raise InputError(f"both {found[name].source} and {source} are for {name}; give only one")
        found[name] = files
    for name in slots.keys() - found.keys():
        checkpoint = read_folder(folder.part(name), check_declared, headers_only=True)
        found[name] = _described(slots[name], None, checkpoint)
    return dict(sorted(found.items()))


def named_sources(given: EncoderSources) -> Iterator[tuple[str | None, Source]]:
    if isinstance(given, Mapping):
        yield from given.items()
        return
    for each in [given] if isinstance(given, str | os.PathLike) else given:
        yield each if isinstance(each, tuple) else (None, each)


def _placed(source: Source, slots: Sequence[Slot]) -> tuple[str, EncoderFiles]:
    checkpoint = open_checkpoint(source, None, check_declared, headers_only=True)
    fitting, reasons = {}, []
    for slot in slots:
        try:
            fitting[slot.name] = _described(slot, source, checkpoint)
        except InputError as error:
            reasons.append(str(error).partition("; ")[0])
    if not fitting:
        raise InputError(f"{'; '.join(dict.fromkeys(reasons))}; give a text encoder of this pipeline")
    if len(fitting) > 1:
        raise InputError(f"{source} fits {' and '.join(fitting)}; say which, as in {next(iter(fitting))}={source}")
    return fitting.popitem()


def _described(slot: Slot, source: Source | None, checkpoint: Checkpoint) -> EncoderFiles:
    depth = recognise(checkpoint, None, [0]).settings.layers
    layers = slot.profile(depth, None).layers
    spec = EncoderSpec(checkpoint, layers=layers)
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
    return EncoderFiles(source, checkpoint, card, slot.projects, layers)
