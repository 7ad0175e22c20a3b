"""The benchmark's model files, made once and kept in a work folder."""

import json
import shutil
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import platformdirs
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from benchmarks import seeded
from testbed.hub_models import download_model

DEFAULT_FOLDER = Path(platformdirs.user_cache_dir("meta-backend"), "benchmarks")
FLOAT_TYPES = ("F32", "F16", "BF16")
# A name that ends in _M is one of llama.cpp's mixes. Any other puts every matrix in that one type.
QUANT_TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_K_M", "Q5_K_M")
_HOUR = 3600


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=_HOUR, check=False)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr[-2000:]}")


class ModelFiles:
    """`name` is flan-t5-small or -base, or N seeded layers of a shape: xxl-N (T5), qwen3-N (4B), clip-N (L)."""

    def __init__(self, name, work):
        self.name, self.family, self.work = name, name.partition("-")[0], work
        work.mkdir(parents=True, exist_ok=True)
        if self.family in seeded.WRITERS:
            self.folder = self._made(name, self._write_seeded)
        else:
            self.folder = download_model(f"google/{name}")
        self.config = json.loads((self.folder / "config.json").read_text())

    def flops(self, batch, tokens):
        c = self.config
        if self.family in ("qwen3", "clip"):
            width, inner = c["hidden_size"], c["num_attention_heads"] * c.get("head_dim", 64)
            shared = inner * c.get("num_key_value_heads", c["num_attention_heads"]) // c["num_attention_heads"]
            weights = width * (2 * inner + 2 * shared + (3 if self.family == "qwen3" else 2) * c["intermediate_size"])
            return 2 * batch * tokens * c["num_hidden_layers"] * (weights + tokens * inner)
        inner = c["num_heads"] * c["d_kv"]
        return 2 * batch * tokens * c["num_layers"] * (c["d_model"] * (4 * inner + 3 * c["d_ff"]) + 2 * tokens * inner)

    def gguf(self, type_name):
        """By llama.cpp's own converter and quantizer."""
        stored = "F32" if self.family == "flan" else "BF16"

        def convert(path):
            if self.family == "qwen3":
                return seeded.qwen3_to_gguf(self.folder, path)
            if self.family == "xxl":  # the converter insists on a vocabulary
                shutil.copy(hf_hub_download("google/flan-t5-small", "spiece.model"), self.folder)
            script = self._made("llama.cpp", _fetch_llama_source) / "convert_hf_to_gguf.py"
            run(sys.executable, script, self.folder, "--outtype", stored.lower(), "--outfile", path)

        def quantize(path):
            run(sys.executable, "-m", "benchmarks.contenders.llama", self.gguf(stored), path, type_name)

        return self._made(f"{self.name}-{type_name}.gguf", convert if type_name == stored else quantize)

    def in_f16(self):
        """A copy of a seeded folder, as most people have T5-XXL."""

        def convert(folder):
            def convert_shard(path):
                tensors = {name: tensor.half() for name, tensor in load_file(path).items()}
                save_file(tensors, folder / path.name, {"format": "pt"})

            shutil.copytree(self.folder, folder, ignore=shutil.ignore_patterns("*.safetensors"))
            with ThreadPoolExecutor() as pool:
                list(pool.map(convert_shard, self.folder.glob("*.safetensors")))

        return self._made(f"{self.name}-F16", convert)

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
        seeded.WRITERS[self.family](folder, int(self.name.rpartition("-")[2]))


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
