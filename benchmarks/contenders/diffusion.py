"""The cases and engines of `benchmarks.diffusion`. Each engine gives a function that makes one step or one decode."""

import contextlib
import functools
import re
import signal
import subprocess
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import diffusers
import torch

from benchmarks.diffusion_files import LORAS, PARTS, DiffusionFiles, empty_module

_STEP_DONE = re.compile(rb"\d+/\d+ - [\d.]+(s/it|it/s)")
_DECODE_DONE = re.compile(rb"latent \d+ decoded")


@dataclass(frozen=True)
class Case:
    part: str
    type_name: str = "BF16"
    """Of FLUX's file."""

    def path(self, files):
        return files.flux(self.type_name) if self.part == "flux" else files.sd15()


CASES = {
    **{f"flux-{name.lower()}": Case("flux", name) for name in ("Q4_K", "Q4_0", "Q8_0", "BF16")},
    "sd15": Case("unet"),
    "vae": Case("vae"),
}


@dataclass(frozen=True)
class Setting:
    case: Case
    files: DiffusionFiles
    threads: int
    calls: int
    """How many there will be."""
    sd_cli: Path | None


def inputs_of(part):
    """For 512 x 512 pixels, and in FLUX 512 tokens of text."""
    normal = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    if part == "vae":
        return (normal(1, 4, 64, 64),)
    if part == "unet":
        return normal(1, 4, 64, 64), torch.tensor([500.0]), normal(1, 77, 768)
    places = torch.cartesian_prod(torch.zeros(1), torch.arange(32.0), torch.arange(32.0))
    embeddings = normal(1, 1024, 64), normal(1, 512, 4096), normal(1, 768)
    return *embeddings, torch.tensor([0.5]), places, torch.zeros(512, 3), torch.tensor([3.5])


class Step(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        run = getattr(self.model, "decode", self.model)
        return run(*inputs, return_dict=False)[0]


def _loaded(setting, dtype):
    """From the floats that a quantized case was made of. diffusers would decode a GGUF at every step."""
    diffusers.logging.set_verbosity_error()
    part, files = setting.case.part, setting.files
    path, config = Case(part).path(files), files.config(part)
    return Step(PARTS[part][0].from_single_file(str(path), config=str(config), dtype=dtype)).eval()


@contextlib.contextmanager
def pytorch(setting, dtype=torch.float32, channels_last=False):
    torch.set_num_threads(setting.threads)
    step, inputs = _loaded(setting, dtype), [each.to(dtype) for each in inputs_of(setting.case.part)]
    if channels_last:
        step.to(memory_format=torch.channels_last)
    with torch.inference_mode():
        yield lambda: step(*inputs).float()


def empty_pipeline(part):
    """It has that part's config, and no weights."""
    if part == "flux":
        others = dict.fromkeys(("vae", "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"))
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        return diffusers.FluxPipeline(scheduler, transformer=empty_module(part), **others)
    others = dict.fromkeys(("text_encoder", "tokenizer", "safety_checker", "feature_extractor"))
    models = {name: empty_module(name) for name in ("unet", "vae")}
    scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1)
    return diffusers.StableDiffusionPipeline(scheduler=scheduler, requires_safety_checker=False, **models, **others)


@contextlib.contextmanager
def ours(setting, devices, loras=0):
    import meta_backend as mb

    part, path = setting.case.part, setting.case.path(setting.files)
    torch.set_num_threads(1)  # its idle threads would spin on the devices' cores
    pipe, inputs = empty_pipeline(part), inputs_of(part)
    with mb.Mesh(f"{devices}xcpu", threads=setting.threads // devices) as mesh, torch.no_grad():
        mb.shard_pipeline(pipe, mesh, encoders=(), **{"vae" if part == "vae" else "denoiser": path})
        names = [f"lora{index}" for index in range(loras)]
        for index, name in enumerate(names):
            pipe.load_lora_weights(setting.files.lora(index), adapter_name=name)
        if names:
            pipe.set_adapters(names)
        step = Step(pipe.transformer if part == "flux" else getattr(pipe, part))
        yield lambda: step(*inputs)


def _import_openvino():
    sys.modules["openvino_telemetry"] = None  # or importing it would report that to Intel
    import openvino

    return openvino


def _openvino_model(setting):
    def write(folder):
        openvino, inputs = _import_openvino(), inputs_of(setting.case.part)
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            traced = torch.jit.trace(_loaded(setting, torch.float32), inputs, check_trace=False)
            model = openvino.convert_model(traced, example_input=inputs, input=[each.shape for each in inputs])
        openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)

    return setting.files.made(f"{setting.case.part}-openvino", write) / "model.xml"


@contextlib.contextmanager
def openvino(setting):
    # By default it would use BF16 where the CPU has that, and only one thread of each core.
    options = {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_HYPER_THREADING": True}
    options["INFERENCE_NUM_THREADS"] = setting.threads
    compiled = _import_openvino().Core().compile_model(_openvino_model(setting), "CPU", options)
    request, inputs = compiled.create_infer_request(), [each.numpy() for each in inputs_of(setting.case.part)]
    yield lambda: request.infer(inputs)[0]


def _sd_cpp_arguments(setting):
    case, files = setting.case, setting.files
    if case.part == "flux":
        # Without T5 it has 256 tokens of text. With 256 more of the picture, every matmul does the same work.
        models = ["--diffusion-model", case.path(files), "--clip_l", files.clip(), "--vae", files.flux_vae()]
        return [*models, "-W", 640, "-H", 512, "--steps", setting.calls + 1]
    if case.part == "unet":
        return ["-m", files.sd15(), "--steps", setting.calls + 1]
    # With one noise level there are no steps, so the noise itself is decoded.
    return ["-m", files.sd15(), "--sigmas", 1, "--batch-count", setting.calls]


@contextlib.contextmanager
def sd_cpp(setting, flags=()):
    """Its own command, which is paused whenever it reports a step or a decode. It gives no result to compare."""
    is_vae = setting.case.part == "vae"
    ready, done = (rb"decoding \d+ latents", _DECODE_DONE) if is_vae else (rb"generating image", _STEP_DONE)
    with tempfile.TemporaryDirectory() as folder:
        command = [setting.sd_cli, *_sd_cpp_arguments(setting), *flags, "-t", setting.threads, "-p", "a red fox"]
        command += ["--cfg-scale", 1, "--sampling-method", "euler", "-o", Path(folder, "out.png")]
        process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

        def run_until(pattern):
            process.send_signal(signal.SIGCONT)
            output = b""
            while not re.search(pattern, output):
                if not (more := process.stdout.read1()):
                    raise RuntimeError(f"sd-cli ended early: {output[-1500:].decode(errors='replace')}")
                output += more
            process.send_signal(signal.SIGSTOP)

        try:
            run_until(ready)
            yield functools.partial(run_until, done)
        finally:
            process.kill()
            process.wait()


_DIRECT = ("--diffusion-conv-direct", "--vae-conv-direct")
ENGINES = {
    "diffusers": pytorch,
    "diffusers-channels-last": functools.partial(pytorch, channels_last=True),
    "diffusers-bf16": functools.partial(pytorch, dtype=torch.bfloat16, channels_last=True),
    "openvino": openvino,
    "sd.cpp": sd_cpp,
    "sd.cpp-flash": functools.partial(sd_cpp, flags=("--fa",)),
    "sd.cpp-direct": functools.partial(sd_cpp, flags=_DIRECT),
    "sd.cpp-flash-direct": functools.partial(sd_cpp, flags=("--fa", *_DIRECT)),
    "ours-1x2": functools.partial(ours, devices=1),
    "ours-2x1": functools.partial(ours, devices=2),
    "ours-1x2-loras": functools.partial(ours, devices=1, loras=LORAS),
    "ours-2x1-loras": functools.partial(ours, devices=2, loras=LORAS),
}


def applies(engine, case):
    """FLUX has no convolutions, and only it has LoRAs."""
    if case.part != "flux":
        return "loras" not in engine
    return "direct" not in engine and "channels" not in engine


def prepare(engine, setting):
    """Make the files that the engine will ask for."""
    setting.case.path(setting.files)
    setting.files.config(setting.case.part)
    if engine == "openvino":
        _openvino_model(setting)
    if engine.startswith("sd.cpp"):
        _sd_cpp_arguments(setting)
    if "loras" in engine:
        for index in range(LORAS):
            setting.files.lora(index)
