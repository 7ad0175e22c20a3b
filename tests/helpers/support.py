"""References and model files for the tests. Nothing here uses the package."""

import ctypes
import functools
import json
import pickle
import re
import struct
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import ClassVar

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from safetensors import safe_open
from sentencepiece import sentencepiece_model_pb2

from meta_backend.ir.dtypes import F32, I32, TensorType
from meta_backend.ir.tracing import trace
from meta_backend.sharding.layout import Layout
from meta_backend.sharding.planning import partition
from testbed.hub_models import download_model

QUANT_TYPES = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
CODEBOOK_TYPES = ["IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"]
WEIGHT_TYPES = ["F32", "F16", "BF16", *QUANT_TYPES]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ROOT = Path(__file__).parents[2]


def plan_of(function, weights, inputs, policy, grid):
    def types(arrays):
        return {name: TensorType(x.shape, I32 if x.dtype.kind == "i" else F32) for name, x in arrays.items()}

    graph, _ = trace(function, types(weights), types(inputs))
    return partition(graph, Layout.of(policy, types(weights), inputs, grid))


def kinds(plan):
    return Counter(step.kind for step in plan.collectives)


def relative_error(found, expected):
    assert np.shape(found) == np.shape(expected)
    return np.linalg.norm(np.float64(found) - expected) / np.linalg.norm(np.float64(expected))


@functools.cache
def download(name):
    return download_model(name)


def quantize(array, type_name):
    """The bytes of `array` in a ggml type, a row for each row, and the values that they stand for."""
    data = quantized_bytes(array, type_name)
    return data, gguf.dequantize(data, Type[type_name])


def quantized_bytes(array, type_name):
    import ggml  # after conftest.py: a CUDA build imports only once the package has loaded it

    kind, array = Type[type_name], np.ascontiguousarray(array, np.float32)
    data = np.empty(gguf.quant_shape_to_byte_shape(array.shape, kind), np.uint8)
    floats, importance = ggml.ggml_quantize_chunk.argtypes[1], np.ones(array.shape[1], np.float32)
    given = importance.ctypes.data_as(floats) if type_name in CODEBOOK_TYPES else None
    ggml.ggml_quantize_chunk(kind, array.ctypes.data_as(floats), data.ctypes.data, 0, *array.shape, given)
    return data


def repeated_rows(array, type_name):
    """As `quantized_bytes`, for rows whose values do not matter. The first 61 stand for all, which is far quicker."""
    first = quantized_bytes(array[:61], type_name)
    return first[np.arange(len(array)) % len(first)]


def transformers_states(model, input_ids, attention_mask=None):
    import torch

    with torch.inference_mode():
        mask = None if attention_mask is None else torch.tensor(attention_mask)
        return model(input_ids=torch.tensor(input_ids), attention_mask=mask).last_hidden_state.float().numpy()


def transformers_encoder(folder):
    import torch
    from transformers import AutoModelForTextEncoding

    return AutoModelForTextEncoding.from_pretrained(folder, dtype=torch.float32).eval()


def save_seeded_t5(folder, family="T5", dtype="float32", shard_size="1GB", **settings):
    """A small encoder that transformers saves itself, with every norm and bias table randomised."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    config = getattr(transformers, f"{family}Config")(**sizes | {"feed_forward_proj": "gated-gelu"} | settings)
    model = getattr(transformers, f"{family}EncoderModel")(config)
    for name, parameter in model.named_parameters():
        if "layer_norm" in name or "relative_attention_bias" in name:
            parameter.data.normal_(1, 0.5)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def gguf_names(layers):
    return gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5ENCODER, layers)


def finish_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class _RememberingWriter(gguf.GGUFWriter):
    """Packs each of the header's arrays once. The base class takes half a second for a vocabulary."""

    _packed: ClassVar = {}

    def _pack_val(self, value, kind, add_vtype, sub_type=None):
        if kind != gguf.GGUFValueType.ARRAY:
            return super()._pack_val(value, kind, add_vtype, sub_type)
        key = pickle.dumps((self.endianess, value, add_vtype, sub_type))
        if key not in self._packed:
            self._packed[key] = super()._pack_val(value, kind, add_vtype, sub_type)
        return self._packed[key]


def write_gguf(folder, path, type_name, architecture="t5encoder", quantizer=quantized_bytes):
    """The encoder in `folder` with llama.cpp's names and keys. Rows that fit no K-quant block get Q8_0."""
    config = json.loads((folder / "config.json").read_text())
    writer = _RememberingWriter(path, architecture)
    writer.add_embedding_length(config["d_model"])
    writer.add_feed_forward_length(config["d_ff"])
    writer.add_block_count(config["num_layers"])
    writer.add_head_count(config["num_heads"])
    writer.add_key_length(config["d_kv"])
    writer.add_layer_norm_rms_eps(config["layer_norm_epsilon"])
    writer.add_relative_attn_buckets_count(config["relative_attention_num_buckets"])
    if (folder / "spiece.model").exists():
        model = sentencepiece_model_pb2.ModelProto.FromString((folder / "spiece.model").read_bytes())
        spare = range(len(model.pieces), config["vocab_size"])
        writer.add_tokenizer_model("t5")
        writer.add_token_list([piece.piece for piece in model.pieces] + [f"[PAD{i}]" for i in spare])
        writer.add_token_scores([piece.score for piece in model.pieces] + [-10000.0] * len(spare))
        writer.add_token_types([piece.type for piece in model.pieces] + [gguf.TokenType.UNUSED] * len(spare))
        writer.add_precompiled_charsmap(model.normalizer_spec.precompiled_charsmap)

    names, written = gguf_names(config["num_layers"]), set()
    tensors = safe_open(folder / "model.safetensors", "numpy")
    for name in tensors.keys():  # noqa: SIM118
        new_name = names.get_name(name, try_suffixes=(".weight",))
        if not name.startswith(("encoder.block", "encoder.final", "shared")) or new_name in written:
            continue
        written.add(new_name)
        array = tensors.get_tensor(name)
        if array.ndim == 1 or "relative_attention_bias" in name:
            writer.add_tensor(new_name, array)
        else:
            fitting = "Q8_0" if array.shape[1] % gguf.GGML_QUANT_SIZES[Type[type_name]][0] else type_name
            writer.add_tensor(new_name, quantizer(array, fitting), raw_dtype=Type[fitting])
    finish_gguf(writer)
    return path


class TensorReader(gguf.GGUFReader):
    """Steps over the header's arrays. The base class takes seconds to make objects of a vocabulary."""

    def _get_field_parts(self, start, raw_type):
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(start, raw_type)
        header = memoryview(self.data)
        kind, count = struct.unpack_from("<IQ", header, start)
        end = start + 12
        if kind == gguf.GGUFValueType.STRING:
            for _ in range(count):
                end += 8 + struct.unpack_from("<Q", header, end)[0]
        else:
            end += count * np.dtype(self.gguf_scalar_to_np[kind]).itemsize
        return end - start, [self.data[start:end]], [0], [gguf.GGUFValueType.ARRAY]


def transformers_with_gguf_weights(folder, path):
    import torch

    model = transformers_encoder(folder)
    names = gguf_names(model.config.num_layers)
    tensors = {tensor.name: tensor for tensor in TensorReader(path).tensors}
    for name, parameter in model.named_parameters():
        tensor = tensors[names.get_name(name, try_suffixes=(".weight",))]
        parameter.data = torch.tensor(gguf.dequantize(np.asarray(tensor.data), tensor.tensor_type))
    return model


def run_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, check=False, **options)


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return outcome


def worst_window_db(found, expected, size=1024):
    """The least ratio of signal to error among the windows that are not silent (below -60 dB of full scale)."""
    assert found.shape == expected.shape
    starts = np.arange(0, len(expected), size)
    signal, error = (np.add.reduceat(np.float64(x) ** 2, starts) for x in (expected, found - expected))
    heard = signal > 1e-6 * np.diff([*starts, len(expected)])
    return (10 * np.log10(signal / np.maximum(error, 1e-30)))[heard if heard.any() else ...].min()


def peak_above_idle(mesh, calls):
    """For each call, the most memory that a one-device mesh's actor held, beyond what it did before the first."""
    folder = Path(f"/proc/{mesh._pids()[0]}")
    # With huge pages, memory would grow by 2 MB at a time, and by one page more or less as the addresses fall.
    (actor,) = mesh._dispatcher.call(mesh._dispatcher.executor).actors
    set_thp_disable = 41
    call = actor.__ray_call__.remote(lambda _: ctypes.CDLL(None).prctl(set_thp_disable, 1, 0, 0, 0))
    assert call.future().result(60) == 0

    def kilobytes(field):
        return int(re.search(rf"{field}:\s+(\d+)", (folder / "status").read_text())[1])

    idle, peaks = kilobytes("VmRSS"), []
    for call in calls:
        (folder / "clear_refs").write_text("5")  # resets the peak
        call()
        peaks.append(kilobytes("VmHWM") - idle)
    return peaks
