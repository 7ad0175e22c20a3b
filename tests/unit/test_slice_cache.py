"""The slices that a host keeps on its disk."""

import dataclasses
import os

import numpy as np
import pytest

from meta_backend.io.tensors.converted_tensor import ConvertedTensor, read_bytes
from meta_backend.io.tensors.file_copies import fingerprint
from meta_backend.io.tensors.lazy_tensor import FileTensor, file_stamp
from meta_backend.ir.dtypes import F16, F32, TensorType
from meta_backend.runtime import slice_cache
from meta_backend.runtime.slice_cache import SentSlice

TYPE = TensorType((4, 64), F32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The limit has room for two slices."""
    monkeypatch.setenv("META_BACKEND_CACHE", str(tmp_path))
    monkeypatch.setenv(slice_cache.LIMIT_VARIABLE, "2500")
    monkeypatch.setattr(slice_cache, "_SPARE_DISK_BYTES", 0)
    return tmp_path / "slices"


def sent(key):
    return SentSlice(TYPE, np.random.default_rng(ord(key)).integers(256, size=(4, 256), dtype=np.uint8), key)


def test_a_slice_is_read_back_as_it_was_sent():
    assert slice_cache.find("a", TYPE) is None
    slice_cache.keep([sent("a")])
    found = slice_cache.find("a", TYPE)
    slice_cache.find("a", TYPE)  # another device's look must not make the file seem changed
    assert read_bytes(found) == sent("a").data.tobytes()


def test_the_idlest_slice_makes_room_but_none_that_is_in_use(folder):
    slice_cache.keep([sent(key) for key in "abc"])
    assert sorted(os.listdir(folder)) == ["a", "b"]
    for key, used in (("a", 1), ("b", 2)):
        os.utime(folder / key, (used, used))
    assert slice_cache.find("a", TYPE)
    slice_cache.keep([sent("c"), sent("d")])
    assert sorted(os.listdir(folder)) == ["a", "c"]


@pytest.mark.parametrize("at", [8, 500, None], ids=["version", "data", "length"])
def test_a_damaged_slice_is_dropped(folder, at):
    slice_cache.keep([sent("a")])
    data = bytearray((folder / "a").read_bytes())
    if at is None:
        data.pop()
    else:
        data[at] ^= 2
    (folder / "a").write_bytes(data)
    assert slice_cache.find("a", TYPE) is None
    assert not os.listdir(folder)


def test_a_cache_that_cannot_be_written_is_only_empty(folder):
    folder.write_text("in the way")
    slice_cache.keep([sent("a")])
    assert slice_cache.find("a", TYPE) is None


def test_the_key_follows_the_file_the_part_and_the_conversion(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(bytes(2048))
    whole = FileTensor(path, file_stamp(path), 0, TYPE)
    weights = [whole, whole.part(0, ((0, 2),)), whole.part(0, ((2, 4),)), whole.rows(1, 3), ConvertedTensor(whole, F16)]
    keys = set(map(fingerprint, weights))
    assert len(keys) == len(weights)
    assert fingerprint(FileTensor(path, file_stamp(path), 0, TensorType((4, 64), F32))) in keys

    path.write_bytes(bytes([1] * 2048))
    os.utime(path, (1, 1))
    assert fingerprint(dataclasses.replace(whole, stamp=file_stamp(path))) not in keys
