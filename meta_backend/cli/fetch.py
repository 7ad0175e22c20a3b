"""meta-backend fetch"""

import argparse

from meta_backend.cli.service_config import service_config
from meta_backend.service.files import fetch_model


def run(arguments: argparse.Namespace) -> None:
    for model in service_config(arguments, named=False).models:
        print(fetch_model(model), flush=True)
