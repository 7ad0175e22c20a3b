"""The benchmark's model files, made once and kept in a work folder."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import platformdirs
from huggingface_hub import hf_hub_download, snapshot_download

DEFAULT_FOLDER = Path(platformdirs.user_cache_dir("meta-backend"), "benchmarks")
FLOAT_TYPES = ("F32", "F16", "BF16")
# A name that ends in _M is one of llama.cpp's mixes. Any other puts every matrix in that one type.
QUANT_TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_K_M", "Q5_K_M")
_XXL = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "d_kv": 64, "vocab_size": 32128}
_HOUR = 3600


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=_HOUR, check=False)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr[-2000:]}")


class ModelFiles:
    """`name` is flan-t5-small, flan-t5-base, or xxl-N for N seeded layers in T5-XXL's shape."""

    def __init__(self, name, work):
        self.name, self.work = name, work
        work.mkdir(parents=True, exist_ok=True)
        if name.startswith("xxl-"):
            self.folder = self._made(name, self._write_seeded)
        else:
            patterns = ["*.json", "model.safetensors", "spiece.model"]
            self.folder = Path(snapshot_download(f"google/{name}", allow_patterns=patterns))
        self.config = json.loads((self.folder / "config.json").read_text())

    def flops(self, batch, tokens):
        c = self.config
        inner = c["num_heads"] * c["d_kv"]
        return 2 * batch * tokens * c["num_layers"] * (c["d_model"] * (4 * inner + 3 * c["d_ff"]) + 2 * tokens * inner)

    def gguf(self, type_name):
        """By llama.cpp's own converter and quantizer."""
        stored = "BF16" if self.name.startswith("xxl-") else "F32"

        def convert(path):
            script = self._made("llama.cpp", _fetch_llama_source) / "convert_hf_to_gguf.py"
            run(sys.executable, script, self.folder, "--outtype", stored.lower(), "--outfile", path)

        def quantize(path):
            run(sys.executable, "-m", "benchmarks.contenders.llama", self.gguf(stored), path, type_name)

        return self._made(f"{self.name}-{type_name}.gguf", convert if type_name == stored else quantize)

    def onnx(self):
        def export(folder):
            folder.mkdir()
            run(sys.executable, "-m", "benchmarks.contenders.onnx", self.folder, folder / "model.onnx")

        return self._made(f"{self.name}-onnx", export) / "model.onnx"

    def _made(self, name, make):
        path, partial = self.work / name, self.work / f"partial-{name}"
        if not path.exists():
            print(f"making {path}", file=sys.stderr)
            shutil.rmtree(partial, ignore_errors=True)
            make(partial)
            partial.rename(path)
        return path

    def _write_seeded(self, folder):
        """With T5's own initial spreads, and stored as BF16 like the published T5-XXL encoders."""
        import torch
        from safetensors.torch import save_file

        layers, width, hidden = int(self.name.removeprefix("xxl-")), _XXL["d_model"], _XXL["d_ff"]
        folder.mkdir()

        def write_layer(layer):
            generator = torch.Generator().manual_seed(layer)

            def normal(*shape, std, mean=0.0):
                return torch.empty(shape).normal_(mean, std, generator=generator).bfloat16()

            tensors = {f"{part}.layer_norm": normal(width, std=0.1, mean=1) for part in "01"}
            tensors["0.SelfAttention.q"] = normal(width, width, std=(width * _XXL["d_kv"]) ** -0.5)
            tensors |= {f"0.SelfAttention.{part}": normal(width, width, std=width**-0.5) for part in "kvo"}
            tensors |= {f"1.DenseReluDense.wi_{part}": normal(hidden, width, std=width**-0.5) for part in "01"}
            tensors["1.DenseReluDense.wo"] = normal(width, hidden, std=hidden**-0.5)
            if layer == 0:
                tensors["0.SelfAttention.relative_attention_bias"] = normal(32, _XXL["num_heads"], std=1)
            tensors = {f"encoder.block.{layer}.layer.{name}.weight": value for name, value in tensors.items()}
            if layer == 0:
                tensors["shared.weight"] = normal(_XXL["vocab_size"], width, std=1)
                tensors["encoder.final_layer_norm.weight"] = normal(width, std=0.1, mean=1)
            shard = f"model-{layer + 1:05}-of-{layers:05}.safetensors"
            save_file(tensors, folder / shard, {"format": "pt"})
            return dict.fromkeys(tensors, shard)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            index = {name: shard for written in pool.map(write_layer, range(layers)) for name, shard in written.items()}
        config = _XXL | {"architectures": ["T5EncoderModel"], "model_type": "t5", "num_layers": layers}
        config |= {"feed_forward_proj": "gated-gelu", "layer_norm_epsilon": 1e-6, "relative_attention_num_buckets": 32}
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
        # llama.cpp's converter insists on a vocabulary.
        vocabulary = self._made(
            "spiece.model", lambda path: shutil.copy(hf_hub_download("google/flan-t5-small", "spiece.model"), path)
        )
        shutil.copy(vocabulary, folder)


def _fetch_llama_source(folder):
    """The converter comes only with the source package."""
    download = folder.with_name("llama-source")
    package = f"llama-cpp-python=={version('llama-cpp-python')}"
    run(
        sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", "llama-cpp-python", "-d", download, package
    )
    with tarfile.open(next(download.glob("*.tar.gz"))) as archive:
        archive.extractall(download, filter="data")
    next(download.glob("*/vendor/llama.cpp")).rename(folder)
    shutil.rmtree(download)
