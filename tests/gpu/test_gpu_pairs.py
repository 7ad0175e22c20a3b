"""Real NCCL, between two cards if there are two, and otherwise between actors that share one."""

import json
import os
import re
import uuid

import pytest
import two_card_checks as checks
from support import run_python
from test_gpu import CARDS, needing

import meta_backend as mb
from meta_backend.backends.cuda import cuda, interop, versions
from meta_backend.backends.kinds import KINDS
from meta_backend.compat.cuda_libraries import linked_toolkit

pytestmark = [pytest.mark.gpu, needing("cuda")]
PAIR = "cuda:0,cuda:1" if "cuda:1" in CARDS else "cuda:0,cuda:0"


@pytest.fixture(scope="module")
def mesh():
    with mb.Mesh(PAIR, ratios=[1, 1]) as started:
        assert checks.transports(started) == {"NCCL"}, started._dispatcher.executor().warnings
        yield started


def test_cards_are_known_by_uuid(mesh):
    executor = mesh._dispatcher.executor()
    assert executor.card_uuids[0] == f"GPU-{uuid.UUID(bytes=interop.uuid_of(0))}"
    assert executor.representatives == [0, int("cuda:1" in CARDS)]


@pytest.mark.parametrize("shape", [(3, 5, 7), (3, 37, 40_001), (2, 3, 1_400_001)], ids=["small", "in parts", "by rows"])
def test_gathers_along_every_dimension(mesh, shape):
    checks.check_gathers(mesh, shape)


def test_sums_that_overlap_with_compute(mesh):
    checks.check_overlapping_sums(mesh, 1024, 256)


def test_stages(mesh):
    checks.check_stages(mesh)
    assert checks.transports(mesh) == {"NCCL"}


def test_the_check_proves_a_pair():
    done = run_python("-m", "meta_backend", "devices", "--check", "--devices", PAIR)
    assert done.returncode == 0, done.stderr
    assert re.search(r"NCCL.* right .*B/s", done.stdout), done.stdout


def test_a_real_failure_of_nccl_gives_its_reason_and_right_results():
    script = (
        "import sys, json, meta_backend as mb, two_card_checks as checks\n"
        "with mb.Mesh(sys.argv[1]) as mesh:\n"
        "    checks.check_overlapping_sums(mesh, 8, 32)\n"
        "    print(json.dumps(sorted(checks.transports(mesh))))"
    )
    path = os.pathsep.join([os.path.dirname(checks.__file__), os.environ.get("PYTHONPATH", "")])
    done = run_python("-c", script, PAIR, env=os.environ | {"NCCL_NET": "no-such-network", "PYTHONPATH": path})
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == ["shared memory"]
    assert re.search(r"NCCL cannot be used.*ncclCommInitRank failed: .*(NET plugin|network)", done.stderr), done.stderr


def test_the_versions_suit_each_other_and_are_in_the_probes_key():
    key = KINDS["cuda"].probe_key("cuda:0")
    assert all(re.fullmatch(r"\d+(\.\d+)+", key[name]) for name in ("cuda-driver", "nvrtc", "cublas")), key
    assert key["cublas"].startswith(f"{linked_toolkit()}.")
    assert versions.driver_mismatch() is None
    assert versions.card_mismatch(cuda.compute_capability()) is None
    assert "compute capability 3.0" in versions.card_mismatch(30)
