"""Damaged and unsupported model files. No device is needed to refuse a bad file."""

import json
import shutil
import struct

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from seeded_models import seeded
from support import run_python, save_seeded_t5, write_gguf

import meta_backend as mb
from meta_backend.tasks.encoder_spec import EncoderSpec


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = save_seeded_t5(tmp_path_factory.mktemp("tiny"), d_ff=64)
    write_gguf(folder, folder / "model.gguf", "Q8_0")
    return folder


@pytest.fixture
def folder(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "model")


def refused(source, message):
    with pytest.raises(mb.ModelFileError, match=message):
        EncoderSpec(source)


@pytest.mark.parametrize("name", ["model.gguf", "model.safetensors"])
@pytest.mark.parametrize("kept", [12, 200, 5000, -100])
def test_truncated(folder, name, kept):
    (folder / name).write_bytes((folder / name).read_bytes()[:kept])
    refused(folder / name, f"{name} is truncated")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html>", "a web page"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"PK\x03\x04...", "a pickle file"),
    ],
)
def test_mislabelled(folder, content, message):
    for name, source in (("model.gguf", folder / "model.gguf"), ("model.safetensors", folder)):
        (folder / name).write_bytes(content)
        refused(source, f"{name} is mislabelled.*{message}")


def test_files_are_known_by_their_content(folder):
    (folder / "model.gguf").rename(folder / "renamed.bin")
    assert "token_embd.weight" in EncoderSpec(folder / "renamed.bin").types


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mpnet"}, "unsupported architecture 'mpnet'"),
        ({"d_ff": 100}, r"wo.weight' has shape \(32, 64\).*\(32, 100\)"),
        ({"num_layers": 10**9}, "lacks the tensor 'encoder.block.2"),
        ({"num_layers": 1}, "more layers than the 1"),
        ({"num_heads": "many"}, "bad or unsupported setting 'num_heads'"),
        ({"feed_forward_proj": "gated-silu", "dense_act_fn": "silu"}, "unsupported activation 'silu'"),
    ],
)
def test_config_that_does_not_fit(folder, change, message):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    refused(folder, message)


def test_unsupported_types_and_architectures(folder):
    refused(write_gguf(folder, folder / "other.gguf", "F32", "llama"), "unsupported architecture 'llama'")
    refused(write_gguf(folder, folder / "other.gguf", "MXFP4"), "unsupported type MXFP4")
    tensors = load_file(folder / "model.safetensors")
    save_file({name: array.astype(np.int8) for name, array in tensors.items()}, folder / "model.safetensors")
    refused(folder, "unsupported type I8")


def test_missing_things(folder, tmp_path):
    refused(tmp_path / "nothing.gguf", "no file or folder")
    refused(tmp_path, "has no config.json")
    refused("not a/hub/name", "not a file or folder here")
    for source in (folder, folder / "model.gguf"):
        with pytest.raises(mb.ModelFileError, match=r"tokenizer.*input_ids"):
            EncoderSpec(source).batch("text")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    refused(folder, "pickle files can run code")
    save_seeded_t5(tmp_path / "shards", shard_size="10KB")
    next((tmp_path / "shards").glob("model-00002*")).unlink()
    refused(tmp_path / "shards", "cannot read .*model-00002")


def gguf_start(tensors=0, keys=0):
    return struct.pack("<4sIQQ", b"GGUF", 3, tensors, keys)


def text(name):
    return struct.pack("<Q", len(name)) + name.encode()


def gguf_tensor(name, ne, offset):
    return text(name) + struct.pack(f"<I{len(ne)}QIQ", len(ne), *ne, 0, offset)


def safetensors_start(**tensors):
    entries = {name: {"dtype": "F32", "shape": shape, "data_offsets": span} for name, (shape, span) in tensors.items()}
    return text(json.dumps(entries))


# Each is followed by a gigabyte of zeros, so that mere size does not give it away.
ABSURD_HEADERS = {
    "tensor count": gguf_start(tensors=2**60),
    "many tensors": gguf_start(tensors=10**7),
    "key count": gguf_start(keys=2**60),
    "key length": gguf_start(keys=1) + struct.pack("<Q", 10**9),
    "many strings": gguf_start(keys=1) + text("k") + struct.pack("<IIQ", 9, 8, 10**8),
    "some strings": gguf_start(keys=3) + text("k") + struct.pack("<IIQ", 9, 8, 10**6),
    "many numbers": gguf_start(keys=1) + text("k") + struct.pack("<IIQ", 9, 0, 10**9),
    "nested arrays": gguf_start(keys=1) + text("k") + struct.pack("<IIQ", 9, 9, 10**7),
    "many dimensions": gguf_start(tensors=1) + text("t") + struct.pack("<I", 10**6) + b"\xff" * (8 * 10**6),
    "huge tensor": gguf_start(tensors=1) + gguf_tensor("t", [2**62, 2**62], 0),
    "far offset": gguf_start(tensors=1) + gguf_tensor("t", [8], 2**63),
    "overlap": gguf_start(tensors=2) + gguf_tensor("a", [64], 0) + gguf_tensor("b", [64], 32),
    "header length": struct.pack("<Q", 2**62) + b'{"',
    "large header": struct.pack("<Q", 90 << 20) + b'{"',
    "huge shape": safetensors_start(a=([2**40, 2**40], [0, 4])),
    "far span": safetensors_start(a=([2**40], [0, 2**42])),
    "overlapping spans": safetensors_start(a=([2], [0, 8]), b=([2], [4, 12])),
}


def test_absurd_headers_are_refused_within_a_second_and_200_mb(tmp_path):
    for name, start in ABSURD_HEADERS.items():
        with open(tmp_path / name, "wb") as file:
            file.write(start)
            file.truncate(1 << 30)
    # Limits on CPU time and on memory, which a busy machine does not affect.
    script = """
import re, signal, sys
from meta_backend import ModelFileError
from meta_backend.tasks.encoder_spec import EncoderSpec
for path in sys.argv[1:]:
    print(path, flush=True)
    signal.setitimer(signal.ITIMER_PROF, 1)
    try:
        EncoderSpec(path)
        sys.exit("accepted")
    except ModelFileError as error:
        assert re.search("damaged|truncated", str(error)), error
    assert int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) < 200_000
"""
    done = run_python("-c", script, *ABSURD_HEADERS, cwd=tmp_path)
    assert (done.returncode, done.stdout.splitlines()) == (0, list(ABSURD_HEADERS)), done.stderr


@pytest.mark.parametrize("name", ["model.gguf", "model.safetensors"])
def test_random_damage_to_a_header_is_refused_or_harmless(folder, name):
    original, rng, refusals = (folder / name).read_bytes(), np.random.default_rng(0), 0
    header_bytes = gguf.GGUFReader(folder / "model.gguf").data_offset
    for _ in range(400):
        damaged = bytearray(original)
        damaged[rng.integers(header_bytes)] = rng.choice([0, 1, 9, 127, 255])
        (folder / name).write_bytes(damaged)
        try:
            for weight in EncoderSpec(folder / name).architecture.weights.values():
                assert sum(map(len, weight.chunks(4096))) == weight.type.dtype.nbytes(weight.type.shape)
        except mb.ModelFileError:
            refusals += 1
    assert refusals > 200


@pytest.mark.parametrize("name", ["t5", "clip-g", "llama", "gemma3"])
def test_random_settings_are_refused_or_harmless(tmp_path, name):
    seeded(name).save_pretrained(tmp_path)
    original, rng, refusals = (tmp_path / "config.json").read_text(), np.random.default_rng(0), 0
    oddities = [None, 0, -1, 3, 10**12, 0.5, 1e400, "x", True, [], [1], {}, {"full_attention": 1}, {"type": []}]
    for _ in range(300):
        config = json.loads(original)
        part = config.get("text_config", config)
        part[str(rng.choice(list(part)))] = oddities[rng.integers(len(oddities))]
        (tmp_path / "config.json").write_text(json.dumps(config))
        try:
            EncoderSpec(tmp_path).trace([3])
        except mb.ModelFileError:
            refusals += 1
    assert refusals > 50


def test_a_file_that_changes_after_it_was_opened(folder):
    weight = EncoderSpec(folder / "model.gguf").architecture.weights["token_embd.weight"]
    write_gguf(folder, folder / "model.gguf", "Q4_0")
    with pytest.raises(mb.ModelFileError, match="changed after it was opened"):
        list(weight.chunks(4096))
