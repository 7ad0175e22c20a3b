"""What the processes really hold, mapped pages included."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from support import download, eventually, quantize, repeated_rows, write_gguf

import meta_backend as mb
from meta_backend.cli.main import main
from meta_backend.io.tensors.lazy_tensor import ArrayTensor
from meta_backend.ir.dtypes import WEIGHT_TYPES


def memory(pid, field="VmRSS"):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


def restart_peak(pid):
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return memory(pid)


def bytes_read(pid):
    return int(re.search(r"rchar: (\d+)", Path(f"/proc/{pid}/io").read_text())[1])


@pytest.mark.parametrize(("type_name", "devices"), [(None, 2), ("Q4_K", 3)])
def test_an_actor_reads_and_holds_what_the_plan_says(running_ray, tmp_path, capsys, type_name, devices):
    source = download("google/flan-t5-base")
    if type_name:
        source = write_gguf(source, tmp_path / "base.gguf", type_name, quantizer=repeated_rows)
    assert main(["plan", str(source), "--devices", f"{devices}xcpu", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    planned = np.array([device["weight_bytes"] for device in report["devices"]])
    np.testing.assert_allclose(planned, report["weight_bytes"] / devices, rtol=0.01)

    with mb.Mesh(f"{devices}xcpu", threads=1) as mesh:
        mb.load(source, mesh, "tensor").unload()  # so that the probe and first imports are not counted
        pids = mesh._pids()
        idle, read = (np.array([measure(pid) for pid in pids]) for measure in (restart_peak, bytes_read))
        driver = restart_peak("self")
        encoder = mb.load(source, mesh, "tensor")
        np.testing.assert_allclose([memory(pid) for pid in pids] - idle, planned, rtol=0.1)
        np.testing.assert_allclose([bytes_read(pid) for pid in pids] - read, planned, rtol=0.05)
        assert all([memory(pid, "VmHWM") for pid in pids] - idle < planned + 200e6)
        assert memory("self", "VmHWM") - driver < 20e6
        del encoder
        assert eventually(lambda: all([memory(pid) for pid in pids] - idle < planned / 10))


def test_only_the_rows_looked_up_are_dequantized(ray_meshes):
    rows, ids = 256_384, np.array([0, 256_383, 128_192, 77])
    data, values = quantize(np.random.default_rng(0).normal(size=(64, 256)), "Q4_K")
    table = ArrayTensor.from_bytes(np.tile(data, (rows // 64, 1)), (rows, 256), WEIGHT_TYPES["Q4_K"])
    pid = ray_meshes(2)._pids()[0]
    idle = restart_peak(pid)
    run = ray_meshes(2).compile(lambda w, ids: mb.ops.embedding(ids, w["table"]), {"table": table}, "tensor")
    np.testing.assert_allclose(run(ids), values[ids % 64], atol=1e-6)
    assert memory(pid, "VmHWM") - idle < rows // 2 * 256 * 4 / 2
