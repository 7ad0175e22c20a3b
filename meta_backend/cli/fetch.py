"""meta-backend fetch"""

import argparse

from meta_backend.cli.pipeline import means_pipeline, open_pipeline, pipeline_flag
from meta_backend.cli.service_config import service_config
from meta_backend.errors import InputError
from meta_backend.service.files import fetch_model


def run(arguments: argparse.Namespace) -> None:
    flag = pipeline_flag(arguments)
    replaces_parts = arguments.denoiser or arguments.text_encoder or arguments.vae or arguments.lora
    if flag and replaces_parts and len(arguments.models) > 1:
        raise InputError("files that replace a pipeline's parts are for one pipeline; fetch each model by itself")
    for model in service_config(arguments, named=False).models:
        if means_pipeline(arguments, model.source):
            print(*open_pipeline(arguments, model.source).fetch(), sep="\n", flush=True)
        else:
            print(fetch_model(model), flush=True)
