"""Model files and tokenizers. No device is needed to refuse a bad file."""

import json
import shutil
import struct

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import save_seeded_t5, write_gguf

import meta_backend as mb
from meta_backend.formats.prompts import read_prompts
from meta_backend.tasks.recipe import EncoderRecipe

TEXTS = [
    "café naïve Ångström, cafe\u0301",
    "雪の中の赤い狐 雪地里的红狐狸 여우",
    "a fox 🦊🦊 and 👩‍👩‍👧 emoji",
    "  repeated    spaces \t and\n\nlines\u00a0 ",
    "",
    " ",
    "\uff26\uff55\uff4c\uff4c width ﬁ ½ ™",
    "fill <extra_id_0> and<extra_id_99></s> <pad> [PAD32100]",
]


@pytest.mark.parametrize("source", ["tokenizer.json", "spiece.model", "gguf"])
def test_token_ids_equal_transformers(small, small_gguf, tmp_path, source):
    from transformers import AutoTokenizer

    for name in ("config.json", "model.safetensors", source):
        (tmp_path / name).symlink_to(small / name)
    ids, mask = EncoderRecipe(small_gguf if source == "gguf" else tmp_path).batch(TEXTS)
    expected = AutoTokenizer.from_pretrained(small)(TEXTS, padding=True)
    assert (ids.tolist(), mask.tolist()) == (expected.input_ids, expected.attention_mask)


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
        EncoderRecipe(source)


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
    assert "token_embd.weight" in EncoderRecipe(folder / "renamed.bin").types


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "bert"}, "unsupported architecture 'bert'"),
        ({"d_ff": 100}, r"wo.weight' has shape \(32, 64\).*\(32, 100\)"),
        ({"num_layers": 10**9}, "lacks the tensor 'encoder.block.2"),
        ({"num_layers": 1}, "more layers than the 1"),
        ({"num_heads": "many"}, "bad setting 'num_heads'"),
        ({"feed_forward_proj": "gated-silu", "dense_act_fn": "silu"}, "unsupported activation 'silu'"),
    ],
)
def test_config_that_does_not_fit(folder, change, message):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    refused(folder, message)


def test_unsupported_types_and_architectures(folder):
    refused(write_gguf(folder, folder / "other.gguf", "F32", "llama"), "unsupported architecture 'llama'")
    refused(write_gguf(folder, folder / "other.gguf", "IQ4_NL"), "unsupported type IQ4_NL")
    tensors = load_file(folder / "model.safetensors")
    save_file({name: array.astype(np.int8) for name, array in tensors.items()}, folder / "model.safetensors")
    refused(folder, "unsupported type I8")


def test_missing_things(folder, tmp_path):
    refused(tmp_path / "nothing.gguf", "no file or folder")
    refused(tmp_path, "has no config.json")
    refused("not a/hub/name", "not a file or folder here")
    for source in (folder, folder / "model.gguf"):
        with pytest.raises(mb.ModelFileError, match=r"tokenizer.*input_ids"):
            EncoderRecipe(source).batch("text")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    refused(folder, "pickle files can run code")
    save_seeded_t5(tmp_path / "shards", shard_size="10KB")
    next((tmp_path / "shards").glob("model-00002*")).unlink()
    refused(tmp_path / "shards", "cannot read .*model-00002")


@pytest.mark.parametrize("counts", [(2**60, 0), (0, 2**60)])
def test_gguf_header_with_absurd_counts(tmp_path, counts):
    (tmp_path / "x.gguf").write_bytes(struct.pack("<4sIQQ", b"GGUF", 3, *counts) + bytes(1 << 20))
    refused(tmp_path / "x.gguf", "damaged")


@pytest.mark.parametrize("name", ["model.gguf", "model.safetensors"])
def test_random_damage_to_a_header_is_refused_or_harmless(folder, name):
    original, rng, refusals = (folder / name).read_bytes(), np.random.default_rng(0), 0
    header_bytes = gguf.GGUFReader(folder / "model.gguf").data_offset
    for _ in range(400):
        damaged = bytearray(original)
        damaged[rng.integers(header_bytes)] = rng.choice([0, 1, 9, 127, 255])
        (folder / name).write_bytes(damaged)
        try:
            for weight in EncoderRecipe(folder / name).architecture.weights.values():
                assert sum(map(len, weight.chunks(4096))) == weight.type.dtype.nbytes(weight.type.shape)
        except mb.ModelFileError:
            refusals += 1
    assert refusals > 200


def test_a_file_that_changes_after_it_was_opened(folder):
    weight = EncoderRecipe(folder / "model.gguf").architecture.weights["token_embd.weight"]
    write_gguf(folder, folder / "model.gguf", "Q4_0")
    with pytest.raises(mb.ModelFileError, match="changed after it was opened"):
        list(weight.chunks(4096))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_prompt_files(tmp_path, encoding, newline):
    (tmp_path / "p.txt").write_text("café, one\n\n  two\u2028halves \n", encoding=encoding, newline=newline)
    assert read_prompts(str(tmp_path / "p.txt")) == ["café, one", "two\u2028halves"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_prompt_files_in_an_unmarked_encoding_are_refused(tmp_path, encoding):
    (tmp_path / "p.txt").write_text("café one", encoding=encoding)
    with pytest.raises(mb.InputError, match="save it as UTF-8"):
        read_prompts(str(tmp_path / "p.txt"))
