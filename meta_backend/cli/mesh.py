"""The mesh that a command's flags ask for."""

import argparse

from meta_backend.cluster.mesh import Mesh


def start_mesh(arguments: argparse.Namespace) -> Mesh:
    return Mesh(
        arguments.devices,
        grid=arguments.grid,
        threads=arguments.threads,
        ratios=arguments.ratios,
        memory=arguments.memory,
    )
