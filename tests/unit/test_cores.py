"""Sharing out the cores of a large host, described by files laid out like the kernel's."""

import math
import os
import tempfile

import pytest

from meta_backend.runtime import cgroups, cores


@pytest.fixture(autouse=True)
def host(tmp_path, monkeypatch):
    """Eight cores, each with two hardware threads that are numbered side by side."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cores, "_TOPOLOGY", tmp_path)
    for cpu in range(16):
        (tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(f"{cpu & ~1}-{cpu | 1}\n")
    return tmp_path


def test_devices_get_physical_cores_within_the_mask():
    assert cores.share_cores(range(8), 2, None).cores == [[0, 2], [4, 6]]
    assert cores.share_cores([10, 12], 2, None).cores == [[10], [12]]


def test_held_cores_are_not_pinned_again_until_released():
    first = cores.share_cores([0, 2, 4], 1, 2)
    assert cores.share_cores([0, 2, 4], 2, 1).cores == [[0, 2, 4]] * 2
    assert cores.share_cores([0, 2, 4], 1, 1).cores == [[4]]
    for lock in first.locks:
        os.close(lock)
    assert cores.share_cores([0, 2, 4], 2, 1).cores == [[0], [2]]


@pytest.mark.parametrize(
    ("files", "threads", "pinned"),
    [
        ({"cpu.max": "200000 100000\n"}, 1, False),
        ({"cpu/cpu.cfs_quota_us": "450000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2, False),
        ({"cpu.max": "max 100000\n"}, 4, True),
    ],
)
def test_a_quota_limits_the_threads(host, files, threads, pinned):
    (host / "cpu").mkdir()
    for name, text in files.items():
        (host / name).write_text(text)
    shares = cores.share_cores(range(16), 2, None)
    assert (shares.threads, bool(shares.locks)) == (threads, pinned)


@pytest.mark.parametrize(
    ("folder", "files", "left"),
    [
        ("", {"max": "1000", "current": "900", "stat": "anon 600\nactive_file 100\ninactive_file 200"}, 400),
        ("", {"max": "max", "current": "900", "stat": "anon 900"}, math.inf),
        ("memory", {"limit_in_bytes": "1000", "usage_in_bytes": "900", "stat": "total_inactive_file 50"}, 150),
        ("", {}, math.inf),
    ],
    ids=["version 2", "no limit", "version 1", "no files"],
)
def test_cached_files_do_not_count_against_a_memory_limit(host, folder, files, left):
    (host / folder).mkdir(exist_ok=True)
    for name, text in files.items():
        (host / folder / f"memory.{name}").write_text(f"{text}\n")
    assert cgroups.memory_left() == left
