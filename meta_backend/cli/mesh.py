"""The mesh that a command's flags ask for."""

import argparse

from meta_backend.api.mesh import Mesh


def start_mesh(arguments: argparse.Namespace) -> Mesh:
    options = ("address", "wait", "grid", "threads", "ratios", "memory")
    return Mesh(arguments.devices, **{name: getattr(arguments, name) for name in options})
