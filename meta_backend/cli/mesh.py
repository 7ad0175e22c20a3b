"""The mesh that a command's flags ask for."""

import argparse

from meta_backend.cluster.mesh import Mesh


def start_mesh(arguments: argparse.Namespace) -> Mesh:
    return Mesh(arguments.devices, threads=arguments.threads, ratios=arguments.ratios, memory=arguments.memory)
