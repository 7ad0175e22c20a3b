"""The service config that a command's flags ask for."""

import argparse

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
    if arguments.config:
        return read_config(arguments.config)
    share = max(1, 100 // len(arguments.models)) / 100  # they are all on the same devices
    models = [{"source": source, "gpu_share": share, **given} for source in arguments.models]
    models = [model if named else model | {"name": str(index)} for index, model in enumerate(models)]
    return parse_config({"version": FORMAT_VERSION, "models": models}, "the command")
