"""What can be checked about GPUs on a machine that has none."""

import os
import re
import subprocess

import pytest
from support import run_python

import meta_backend as mb
from meta_backend.backends.cuda import versions
from meta_backend.backends.kinds import KINDS
from meta_backend.runtime.devices import parse_device_specs, parse_devices
from meta_backend.runtime.ray.history import History
from meta_backend.runtime.ray.reservation import bundles_for, claims_in, reserve
from meta_backend.service.cards import assign_cards
from meta_backend.service.config import ModelConfig


def test_device_lists():
    assert parse_devices("2xcuda, 2xCPU,vulkan:1,2xcuda:3") == [
        *("cuda:0", "cuda:1", "cpu", "cpu"),
        *("vulkan:1", "cuda:3", "cuda:3"),
    ]


def test_a_gpu_that_ggml_was_not_built_for_gives_the_install_command():
    with pytest.raises(mb.DeviceError, match=r'rocm:0 was asked for.*CMAKE_ARGS="-DGGML_HIP=ON" pip install'):
        mb.Mesh("cpu,rocm:0")


def test_ordinals_count_within_the_visible_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    assert [claim.card for claim in reserve(parse_device_specs("cuda:1,cpu,cuda:0"), ray_is_ours=True).claims] == [
        "3",
        "",
        "2",
    ]


def test_on_the_users_ray_each_distinct_gpu_is_reserved_whole():
    bundles, claims = reserve(parse_device_specs("2xcuda,cuda:0,cpu"), ray_is_ours=False)
    assert [bundle.get("GPU") for bundle in bundles] == [1, 1, None]
    assert claims == [(0, 0.5, None), (1, 1, None), (0, 0.5, None), (2, 0, "")]


@pytest.mark.parametrize("folders", [("cu13", "cu13"), ("cuda_runtime", "cublas")], ids=["CUDA 13", "CUDA 12"])
def test_pips_libraries_are_preloaded_in_dependency_order(tmp_path, folders):
    runtime, blas = (tmp_path / "nvidia" / folder / "lib" for folder in folders)
    sources = (
        (runtime / "libcudart.so.99", "int base(void) { return 40; }", []),
        (
            blas / "libcublasLt.so.99",
            "int base(void); int lt(void) { return base() + 1; }",
            [runtime / "libcudart.so.99"],
        ),
        (blas / "libcublas.so.99", "int lt(void); int top(void) { return lt() + 1; }", [blas / "libcublasLt.so.99"]),
    )
    for path, source, needs in sources:
        path.parent.mkdir(parents=True, exist_ok=True)
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-xc", "-", "-xnone", *needs]
        subprocess.run(command, input=source, text=True, check=True, timeout=60)
    (blas / "libnccl.so.99").write_text("not a library")

    script = (
        "import ctypes; from meta_backend.compat.cuda_libraries import preload;"
        "assert preload() == preload(); print(ctypes.CDLL('libcublas.so.99').top())"
    )
    done = run_python("-c", script, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert (done.stdout, done.stderr) == ("42\n", "")


def test_another_kind_of_gpu_is_not_hidden_from_its_actor():
    specs = parse_device_specs("rocm:0,cpu")
    for claims in (reserve(specs, True).claims, reserve(specs, False).claims, claims_in([{"CPU": 1}] * 2, specs)):
        assert [claim.card for claim in claims] == [None, ""]


def test_chosen_cards_go_to_the_gpus_in_the_order_of_their_ordinals():
    claims = claims_in(bundles_for("2xcuda", 0.5), parse_device_specs("cuda:1,cuda:0,cuda:1"), ["4", "7"])
    assert [claim.card for claim in claims] == ["7", "4", "7"]


@pytest.mark.parametrize(
    ("cards", "models", "expected"),
    [
        (2, [("2xcuda", 0.5, 1)] * 2, ["01", "01"]),
        (3, [("2xcuda", 0.5, 1)] * 3, ["01", "02", "12"]),
        (3, [("2xcuda", 0.5, 2), ("cuda", 1, 1), ("cpu", 1, 1)], ["12 12", "0", ""]),
        (4, [("2xcuda", 1, 1), ("cuda", 0.5, 2)], ["", ""]),
    ],
)
def test_served_models_span_as_many_cards_as_they_name(monkeypatch, cards, models, expected):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    configs = [ModelConfig(source="a", devices=d, gpu_share=share, min_replicas=n) for d, share, n in models]
    assert [" ".join(map("".join, replicas)) for replicas in assign_cards(configs, cards)] == expected


def test_the_switch_for_nccl_takes_only_what_it_understands(monkeypatch):
    monkeypatch.setenv("META_BACKEND_NCCL", "off")
    with pytest.raises(mb.InputError, match="META_BACKEND_NCCL is 'off'; set it to 0"):
        History().allows(KINDS["cuda"].group_transport)


def test_the_libraries_are_those_of_the_cuda_that_ggml_links(tmp_path):
    def build(path, source, *needs):
        path.parent.mkdir(parents=True, exist_ok=True)
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-xc", "-", "-xnone", *needs]
        subprocess.run(command, input=source, text=True, check=True, timeout=60)
        return path

    build(tmp_path / "nvidia/cu13/lib/libcublas.so.13", "int major(void) { return 13; }")
    linked = build(tmp_path / "nvidia/cublas/lib/libcublas.so.12", "int major(void) { return 12; }")
    build(tmp_path / "ggml/lib/libggml-cuda.so", "int major(void); int use(void) { return major(); }", linked)
    (tmp_path / "ggml/__init__.py").touch()
    script = (
        "import ctypes, sys; from meta_backend.compat.cuda_libraries import *;"
        "ctypes.CDLL(sys.argv[1]); print(open_library('cublas').major(), how_to_install('nvrtc'))"
    )
    torchs = tmp_path / "nvidia/cu13/lib/libcublas.so.13"
    done = run_python("-c", script, torchs, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert done.stdout == "12 install the CUDA 12 toolkit, or run `pip install nvidia-cuda-nvrtc-cu12`\n", done.stderr


@pytest.mark.parametrize(
    ("toolkit", "driver", "nvrtc", "capability", "expected"),
    [
        (12, (12, 4), (12, 9), 61, None),
        (13, (12, 4), (13, 0), 86, "built with CUDA 13, and the driver runs only up to CUDA 12.4"),
        (13, (13, 0), (13, 0), 61, "compute capability 6.1, which CUDA 13 dropped"),
        (12, (12, 4), (13, 0), 86, "NVRTC that was found is from CUDA 13.0, and the driver runs only up to CUDA 12.4"),
        (12, (13, 0), (13, 0), 70, "compute capability 7.0, .* from CUDA 13.0, which dropped it"),
        (12, (13, 0), (12, 4), 120, "compute capability 12.0, .* from CUDA 12.4, which does not know it"),
    ],
)
def test_a_mismatch_of_versions_is_named(monkeypatch, toolkit, driver, nvrtc, capability, expected):
    monkeypatch.setattr(versions, "linked_toolkit", lambda: toolkit)
    monkeypatch.setattr(versions, "_driver", lambda: driver)
    monkeypatch.setattr(versions, "_nvrtc", lambda: nvrtc)
    monkeypatch.setattr(versions, "_nvrtc_targets", lambda: [61, 70, 86] if nvrtc[0] == 12 else [75, 86, 120])
    mismatch = versions.driver_mismatch() or versions.card_mismatch(capability)
    assert mismatch is None if expected is None else re.search(expected, mismatch)
