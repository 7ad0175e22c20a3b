"""The cost model's time for a call beside the measured one, on the devices of this host."""

import argparse
import statistics
from pathlib import Path

import numpy as np

import meta_backend as mb
from benchmarks.cluster import seconds
from benchmarks.files import DEFAULT_FOLDER, ModelFiles
from meta_backend.backends.autotune.probe import work_of
from meta_backend.runtime.profiling import profile_hardware
from meta_backend.sharding.cost import predict


def predict_last_call(model):
    last, dispatcher = next(reversed(model._compiled.values())), model._dispatcher
    work = work_of(last.graph, model.types)
    hardware = dispatcher.call(lambda: profile_hardware(dispatcher.executor(), work, model.weight_store.options))
    return predict(last.plan, hardware)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--models", nargs="+", default=["xxl-8"], help="xxl-N is N seeded layers")
    add("--devices", nargs="+", default=["cuda:0"], help="meshes")
    add("--types", nargs="+", default=["BF16", "Q8_0"], help="of the weights")
    add("--shapes", nargs="+", default=["1x77", "1x512", "8x512"], help="batch x tokens, 4,096 tokens at most")
    add("--work", type=Path, default=DEFAULT_FOLDER, help="where model files are made and kept")
    arguments = parser.parse_args()
    print("| Devices | Model | Input | Predicted ms | Measured | Predicted, on the device | Measured |")
    for devices in arguments.devices:
        with mb.Mesh(devices) as mesh:
            for name, kind in ((name, kind) for name in arguments.models for kind in arguments.types):
                folder = ModelFiles(name, arguments.work).folder
                encoder = mb.load(folder, mesh, quantize=None if kind == "BF16" else kind)
                for shape in arguments.shapes:
                    ids = np.random.default_rng(0).integers(3, 250, list(map(int, shape.split("x"))))
                    samples = [
                        (seconds(lambda e=encoder, ids=ids: e.encode(input_ids=ids)), encoder._model.device_seconds)
                        for _ in range(12)
                    ]
                    call, on_device = map(statistics.median, zip(*samples[3:], strict=True))
                    predicted = predict_last_call(encoder._model)
                    cells = (f"{each * 1e3:.1f}" for each in (predicted.seconds, call, predicted.compute, on_device))
                    print(f"| {devices} | {name} {kind} | {shape} | {' | '.join(cells)} |", flush=True)
                encoder.unload()


if __name__ == "__main__":
    main()
