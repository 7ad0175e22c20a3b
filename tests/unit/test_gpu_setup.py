"""What can be checked about GPUs on a machine that has none."""

import os
import subprocess

import pytest
from support import run_python

import meta_backend as mb
from meta_backend.runtime.devices import parse_device_specs, parse_devices
from meta_backend.runtime.ray.reservation import reserve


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
