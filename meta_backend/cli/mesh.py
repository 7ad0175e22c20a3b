"""The mesh that a command's flags ask for."""

import argparse
from typing import Literal

from meta_backend.api.mesh import Mesh
from meta_backend.cli.address import names_a_cluster
from meta_backend.runtime.devices import inline_refusal, parse_device_specs


def start_mesh(arguments: argparse.Namespace) -> Mesh:
    options = {name: getattr(arguments, name) for name in ("address", "wait", "grid", "threads", "ratios", "memory")}
    return Mesh(arguments.devices, **options, executor=executor_for(arguments.devices, arguments.address))


def executor_for(devices: str, address: str | None) -> Literal["ray", "inline"]:
    """One device on this host needs no Ray, which takes longer to start than most commands take to run."""
    if names_a_cluster(address):
        return "ray"
    specs = parse_device_specs(devices)
    return "inline" if len(specs) == 1 and not inline_refusal(specs) else "ray"
