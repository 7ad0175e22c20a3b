"""The service config that a command's flags ask for."""

import argparse
from typing import Any

from meta_backend.cli.pipeline import pipeline_flag
from meta_backend.errors import InputError
from meta_backend.service.config import FORMAT_VERSION, ServiceConfig, parse_config, read_config

_MODEL_FLAGS = ("devices", "policy", "threads", "component", "layers", "quantize")


def service_config(arguments: argparse.Namespace, named: bool = True) -> ServiceConfig:
    """Without `named`, the models are numbered, so that two revisions of one do not clash."""
    given = {flag: value for flag in _MODEL_FLAGS if (value := getattr(arguments, flag, None)) not in (None, "auto")}
    if bool(arguments.models) == bool(arguments.config):
        raise InputError("give either models, or --config FILE")
    if arguments.config and given:
        raise InputError(f"--{next(iter(given))} does not go with --config; set it for each model in the file")
    if pipeline_flag(arguments):
        given |= _pipeline_keys(arguments)
    if arguments.config:
        return read_config(arguments.config)
    share = max(1, 100 // len(arguments.models)) / 100  # they are all on the same devices
    models = [{"source": source, "gpu_share": share, **given} for source in arguments.models]
    models = [model if named else model | {"name": str(index)} for index, model in enumerate(models)]
    return parse_config({"version": FORMAT_VERSION, "models": models}, "the command")


def _pipeline_keys(arguments: argparse.Namespace) -> dict[str, Any]:
    encoders = [each if isinstance(each, tuple) else (None, each) for each in arguments.text_encoder or ()]
    files = {
        "denoiser": arguments.denoiser,
        "vae": arguments.vae,
        "text_encoders": [{"source": source, "component": name} for name, source in encoders],
        "loras": [{"source": source, "scale": scale} for source, scale in arguments.lora or ()],
    }
    if any(files.values()) and len(arguments.models) > 1:
        raise InputError("files that replace a pipeline's parts are for one pipeline; serve several with --config")
    defaults = {name: getattr(arguments, name, None) for name in ("steps", "guidance")}
    if size := getattr(arguments, "size", None):
        defaults["size"] = f"{size[0]}x{size[1]}"
    return {"kind": "pipeline", **files, **defaults}
