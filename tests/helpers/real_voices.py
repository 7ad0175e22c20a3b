"""Published Piper voices, and what ONNX Runtime makes of them."""

import functools

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

JOHN = "en_US-john-medium"
SENTENCE = "The quick brown fox jumps over the lazy dog."


@functools.cache
def voice_path(name):
    region, speaker, quality = name.split("-")
    path = f"en/{region}/{speaker}/{quality}/{name}.onnx"
    return [hf_hub_download("rhasspy/piper-voices", path + end) for end in ("", ".json")][0]  # noqa: RUF015


@functools.lru_cache(maxsize=2)
def _session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # more would spin on the cores of other tests
    options.enable_cpu_mem_arena = False  # it would keep the memory of the longest sentence
    return onnxruntime.InferenceSession(path, options)


@functools.cache
def expected_audio(path, ids, length_scale=1.0, **speaker):
    inputs = {
        "input": np.array([ids]),
        "input_lengths": np.array([len(ids)]),
        "scales": np.float32([0, length_scale, 0]),
    }
    inputs |= {name: np.array([value]) for name, value in speaker.items()}
    return _session(path).run(None, inputs)[0].ravel()
