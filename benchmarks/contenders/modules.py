"""The models and engines of `benchmarks.torch_modules`. Each engine gives a function that makes one whole call."""

import contextlib
import datetime
import functools
import os
import sys
import warnings

import torch

from benchmarks.machine import has_vnni

THREADS = 2
MODELS = {
    "bert": "google-bert/bert-base-uncased",
    "vit": "google/vit-base-patch16-224",
    "ddpm": "google/ddpm-cifar10-32",
    "resnet": "microsoft/resnet-50",
}
TRANSFORMERS = ("bert", "vit")
EAGER = ("eager", "eager, channels last")


class FirstResult(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(*inputs)[0]


def load(model, threads=THREADS):
    """The module and its inputs."""
    import transformers

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    seeded = {"generator": torch.Generator().manual_seed(0)}
    if model == "bert":
        kind = transformers.AutoModel
        inputs = torch.randint(1000, 30000, (8, 128), **seeded), torch.ones(8, 128, dtype=torch.int64)
    elif model == "ddpm":
        from diffusers import UNet2DModel as kind

        inputs = torch.randn(8, 3, 32, 32, **seeded), torch.tensor([500])
    else:
        kind, inputs = transformers.AutoModelForImageClassification, (torch.randn(1, 3, 224, 224, **seeded),)
    return FirstResult(kind.from_pretrained(MODELS[model])).eval().requires_grad_(False), inputs


def applies(contender, model):
    """Nobody quantizes or shards by columns a network of convolutions, and a transformer has no channels."""
    if "channels last" in contender:
        return model not in TRANSFORMERS
    return model in TRANSFORMERS or not any(word in contender for word in ("Q8_0", "int8", "DTensor"))


@contextlib.contextmanager
def pytorch(model, folder, channels_last=False, dtype=torch.float32, compiled=False):
    module, inputs = load(model)
    if channels_last or (model not in TRANSFORMERS and (compiled or dtype is not torch.float32)):
        module.to(memory_format=torch.channels_last)
    module.to(dtype)
    if compiled:
        module = torch.compile(module, options={"freezing": True})
    with torch.inference_mode():
        yield lambda: module(*(each.to(dtype) if each.is_floating_point() else each for each in inputs)).float()


@contextlib.contextmanager
def ours(model, folder, devices, quantize=None):
    import meta_backend as mb

    module, inputs = load(model)
    with mb.Mesh(f"{devices}xcpu", threads=THREADS // devices) as mesh:
        yield functools.partial(mesh.compile_torch(module, quantize=quantize), *inputs)


def _exported(model, folder):
    """The path of its ONNX file, and its inputs by name."""
    (module, inputs), path = load(model), folder / "model.onnx"
    feeds = {f"input{index}": each.numpy() for index, each in enumerate(inputs)}
    if not path.exists():
        torch.onnx.export(module, inputs, path, input_names=list(feeds), dynamo=False)
    return path, feeds


@contextlib.contextmanager
def onnx_runtime(model, folder, int8=False):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    path, feeds = _exported(model, folder)
    if int8:
        # Without VNNI, its sums saturate unless the weights have 7 bits.
        settings = {"op_types_to_quantize": ["MatMul"], "per_channel": True, "reduce_range": not has_vnni()}
        quantized = folder / "int8.onnx"
        quantize_dynamic(path, quantized, **settings)
        path = quantized
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    yield lambda: session.run(None, feeds)[0]


@contextlib.contextmanager
def openvino(model, folder):
    sys.modules["openvino_telemetry"] = None  # or importing it would report that to Intel
    import openvino

    path, feeds = _exported(model, folder)
    # By default it would use BF16 where the CPU has that, and only one thread of each core.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": THREADS, "ENABLE_HYPER_THREADING": True}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    yield lambda: request.infer(feeds)[0]


def _dtensor_rank(rank, model, store, cores):
    """Returns a function that runs one call on all ranks, or if it is given False, ends the others."""
    from torch import distributed
    from torch.distributed.tensor import parallel

    os.sched_setaffinity(0, cores[rank : rank + 1])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    module, inputs = load(model, threads=1)
    distributed.init_process_group("gloo", f"file://{store}", datetime.timedelta(hours=1), len(cores), rank)
    columns = (".query", ".key", ".value", ".intermediate.dense", ".q_proj", ".k_proj", ".v_proj", ".fc1")
    names = [name for name, _ in module.named_modules()]
    plan = {name: parallel.ColwiseParallel() for name in names if name.endswith(columns)}
    plan |= {name: parallel.RowwiseParallel() for name in names if name.endswith((".output.dense", ".o_proj", ".fc2"))}
    parallel.parallelize_module(module, distributed.init_device_mesh("cpu", (len(cores),)), plan, src_data_rank=None)

    @torch.no_grad()  # DTensor's views do not work under inference_mode
    def call(goes_on=True):
        distributed.broadcast(flag := torch.tensor(goes_on), 0)
        return module(*inputs) if flag else distributed.destroy_process_group()

    return call


def _follow(index, *arguments):
    call = _dtensor_rank(index + 1, *arguments)
    while call() is not None:
        pass


@contextlib.contextmanager
def dtensor(model, folder):
    arguments = model, folder / "store", sorted(os.sched_getaffinity(0))
    followers = torch.multiprocessing.spawn(_follow, arguments, THREADS - 1, join=False)
    call = _dtensor_rank(0, *arguments)
    yield call
    call(False)
    followers.join(60)


CONTENDERS = {
    "eager": pytorch,
    "eager, channels last": functools.partial(pytorch, channels_last=True),
    "ours, 1x2": functools.partial(ours, devices=1),
    "ours, 2x1": functools.partial(ours, devices=2),
    "torch.compile": functools.partial(pytorch, compiled=True),
    "ONNX Runtime": onnx_runtime,
    "OpenVINO": openvino,
    "DTensor": dtensor,
    "ours, Q8_0, 1x2": functools.partial(ours, devices=1, quantize="q8_0"),
    "ours, Q8_0, 2x1": functools.partial(ours, devices=2, quantize="q8_0"),
    "ONNX Runtime, int8": functools.partial(onnx_runtime, int8=True),
    "eager, BF16": functools.partial(pytorch, dtype=torch.bfloat16),
}
