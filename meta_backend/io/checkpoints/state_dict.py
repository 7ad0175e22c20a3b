"""The weights of a user's own model, in files that name them as the model does."""

import warnings
from collections import Counter
from collections.abc import Collection, Mapping

from meta_backend.errors import ModelFileError
from meta_backend.io.checkpoints import signature
from meta_backend.io.checkpoints.checkpoint import Checkpoint, is_a_note
from meta_backend.io.checkpoints.model_folder import CONFIG, PIPELINE_INDEX, add_weights, refuse_adapter
from meta_backend.io.checkpoints.model_source import Source, locate, open_file
from meta_backend.io.checkpoints.settings import named

# As transformers and diffusers name their files.
_STEMS = ("model", "diffusion_pytorch_model")
_MARKERS = (CONFIG, PIPELINE_INDEX, *(f"{stem}.safetensors" for stem in _STEMS))


def open_state_dict(source: Source) -> Checkpoint:
    """Read the headers of a safetensors or GGUF file, of a folder, or of a hub model."""
    folder, name = locate(source, _MARKERS)
    checkpoint = open_file(folder, name) if name else Checkpoint(str(folder))
    if not name:
        refuse_adapter(folder)
        if not any(add_weights(checkpoint, folder, stem) for stem in _STEMS):
            advice = f"name the file itself. If it is a .bin or a .pt: {signature.PICKLE_ADVICE}"
            if folder.get(PIPELINE_INDEX):
                advice = f"it is a pipeline, so name one of its parts, such as {source}/unet"
            raise ModelFileError(f"{folder} has no {_STEMS[0]}.safetensors or {_STEMS[1]}.safetensors; {advice}")
    if not checkpoint.names():
        raise ModelFileError(f"{checkpoint.source} holds no tensors")
    return checkpoint


def match_names(
    checkpoint: Checkpoint, renamed: Mapping[str, str], wanted: Collection[str], known: Collection[str]
) -> dict[str, str]:
    """For each of the `wanted` names that the file has, its name there.

    `renamed` leads from the file's names to those of today. One side may have a prefix that the other lacks, as when a
    model is part of a larger one. It warns of the tensors under that prefix that are none of the `known` names.
    """
    stored = {new: old for old, new in renamed.items()}
    in_file, in_model = _best_prefixes(stored.keys(), set(wanted), checkpoint.source)
    inside = {in_model + name.removeprefix(in_file): old for name, old in stored.items() if name.startswith(in_file)}
    matched = {name: inside[name] for name in wanted if name in inside}
    unused = [old for name, old in inside.items() if name not in known and not is_a_note(name)]
    if matched and unused:
        warnings.warn(f"{checkpoint.source} has {named(unused)}, which the module has no place for", stacklevel=5)
    return matched


def _cuts(name: str) -> list[tuple[str, str]]:
    """Each way to take whole parts off the front of a name."""
    return [(name[: at + 1], name[at + 1 :]) for at, letter in enumerate(name) if letter == "."]


def _best_prefixes(stored: Collection[str], wanted: Collection[str], source: str) -> tuple[str, str]:
    """The prefix in the file and the one in the model with which the most names agree."""
    votes = Counter({("", ""): sum(name in wanted for name in stored)})
    votes.update((prefix, "") for name in stored for prefix, rest in _cuts(name) if rest in wanted)
    votes.update(("", prefix) for name in wanted for prefix, rest in _cuts(name) if rest in stored)
    (best, count), *others = votes.most_common(2)
    if others and others[0][1] == count and best != ("", ""):
        first, second = ("".join(each) for each in (best, others[0][0]))
        raise ModelFileError(
            f"{source} fits the module equally well under {first!r} and under {second!r}; save the right part in a "
            "file of its own, or give the module that holds both"
        )
    return best
