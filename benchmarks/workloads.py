"""One call of FLUX.1, its VAE or T5-XXL on a mesh, with seeded weights, and the time that the cost model gives it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

import meta_backend as mb
from benchmarks.diffusion_files import DiffusionFiles, empty_module
from benchmarks.quick_files import Encoder, Flux, empty_pipeline
from meta_backend.backends.autotune.probe import work_of
from meta_backend.runtime.model import ShardedModel
from meta_backend.runtime.profiling import profile_hardware
from meta_backend.sharding.cost import predict

CASES = ("flux", "t5", "vae")


class Loaded(NamedTuple):
    call: Callable[[], np.ndarray]
    model: ShardedModel

    def timed(self):
        """The call's seconds and its result."""
        start = time.perf_counter()
        result = self.call()
        return time.perf_counter() - start, result

    def prediction(self):
        """For the last call, on the devices as they are measured now."""
        model, dispatcher = self.model, self.model._dispatcher
        last = model.last_compiled
        work = work_of(last.graph, model.types)
        hardware = dispatcher.call(lambda: profile_hardware(dispatcher.executor(), work, model.weight_store.options))
        return predict(last.plan, hardware)


@dataclass(frozen=True)
class Workloads:
    files: DiffusionFiles
    side: int
    """Of the square picture."""
    blocks: tuple[int, int]
    """FLUX's double and single ones."""
    layers: int
    """T5's. It gets 512 tokens."""
    type_name: str = "Q4_K"
    kernel: str | None = None

    def flux_file(self):
        name = "flux-{}-{}-{}.gguf".format(*self.blocks, self.type_name)
        return self.files.made(name, lambda path: Flux(*self.blocks).write(path, self.type_name))

    def t5_file(self):
        name = f"t5-xxl-{self.layers}-{self.type_name}"
        return self.files.made(name, lambda path: self._t5().write(path, self.type_name)) / "model.gguf"

    def t5_file_for_llama(self):
        name = f"t5-xxl-{self.layers}-{self.type_name}-llama.gguf"
        return self.files.made(name, lambda path: self._t5().write_for_llama(path, self.type_name))

    def _t5(self):
        return Encoder("T5-XXL", self.layers)

    def load(self, case, mesh, policy="auto"):
        """It has been called once."""
        call, model = {"flux": self._flux, "t5": self._encoder, "vae": self._vae}[case](mesh, policy)
        call()
        return Loaded(call, model())

    def _encoder(self, mesh, policy):
        encoder, ids = mb.load(self.t5_file(), mesh, policy, kernel=self.kernel), Encoder.input_ids(512)
        return lambda: encoder.encode(input_ids=ids).last_hidden_state, lambda: encoder._model

    def _flux(self, mesh, policy):
        options = {"denoiser": self.flux_file(), "policy": policy, "kernel": self.kernel}
        step = mb.shard_pipeline(empty_pipeline(), mesh, (), **options).transformer
        inputs = {name: x.float() for name, x in Flux.inputs(self.side, "cpu").items()}
        return lambda: step(**inputs).sample.numpy(), lambda: step.forward.runner().model

    def _vae(self, mesh, policy):
        pipe = empty_pipeline(vae=empty_module("flux-vae"))
        vae = mb.shard_pipeline(pipe, mesh, (), vae=self.files.flux_vae(), policy=policy).vae
        latents = torch.randn(1, 16, self.side // 8, self.side // 8, generator=torch.Generator().manual_seed(0))
        return lambda: vae.decode(latents).sample.numpy(), lambda: vae.decoder.forward.runner().model
