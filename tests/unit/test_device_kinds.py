"""A kind of device is one description in one registry."""

import ast
import dataclasses
import json
import pickle
import re

import pytest
from support import ROOT, run_python

import meta_backend as mb
from meta_backend.backends.kinds import KINDS
from meta_backend.cli.main import main
from meta_backend.sharding.hardware import Speed
from meta_backend.sharding.hardware_file import read_hardware_file

PACKAGE = ROOT / "meta_backend"
KIND_OR_DEVICE = re.compile(rf"({'|'.join(KINDS)})(:\d*)?")
OTHER_MEANINGS = {
    "compat/cuda_libraries.py": {"cuda"},  # the name of a library
    "compat/ggml.py": {"cuda"},  # the name of a library
    "compat/torch.py": {"cpu"},  # torch's device
    "compat/torch_export.py": {"cpu", "cuda"},  # torch's devices
    "integrations/torch_encoder.py": {"cpu"},  # torch's device
    "runtime/cgroups.py": {"cpu"},  # a cgroup controller
    "runtime/cores.py": {"cpu"},  # a folder in /sys
}


def kinds_named_in(source):
    strings = (node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant))
    return {text for text in strings if isinstance(text, str) and KIND_OR_DEVICE.fullmatch(text)}


@pytest.mark.parametrize("line", ['name == "cpu"', 'name.startswith("cuda:")', 'f"vulkan:{n}"', 'names - {"cuda:0"}'])
def test_the_check_sees_each_way_to_name_a_kind(line):
    assert kinds_named_in(line)


def test_only_the_backends_name_a_kind_of_device():
    sources = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    named = {
        name: kinds
        for name, path in sources.items()
        if not name.startswith("backends/") and (kinds := kinds_named_in(path.read_text("utf-8")))
    }
    assert named == OTHER_MEANINGS, "ask backends.kinds.kind_of(name) instead"


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_description_is_picklable(kind):
    assert pickle.loads(pickle.dumps(kind)) == kind


def test_the_registry_loads_neither_native_code_nor_ray():
    script = (
        "import re, sys, meta_backend.backends.kinds;"
        "print({'ray', 'ggml'} & sys.modules.keys(),"
        r"re.findall(r'libggml|libcuda|meta_backend/\S*\.so', open('/proc/self/maps').read()))"
    )
    done = run_python("-c", script)
    assert (done.stdout, done.stderr) == ("set() []\n", "")


def test_a_kind_in_the_registry_can_be_planned_for(small, monkeypatch, capsys):
    npu = dataclasses.replace(KINDS["vulkan"], name="npu", assumed_speed=Speed(300e9, 300e9, 15e9, 15e9))
    monkeypatch.setitem(KINDS, "npu", npu)
    assert main(["plan", str(small), "--devices", "npu:1,cpu", "--policy", "tensor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [device["name"] for device in report["devices"]] == ["npu:1", "cpu"]
    assert report["prediction"]["gflops"] == [300, 100]


def test_a_hardware_file_numbers_the_accelerators_of_each_kind(tmp_path):
    path = tmp_path / "hardware.toml"
    devices = "{ kind = 'cuda', gflops = 10 }, { kind = 'cpu', gflops = 1 }"
    path.write_text(f"version = 1\n[[hosts]]\ncount = 2\ndevices = [{devices}]")
    hardware, _ = read_hardware_file(path, KINDS)
    assert hardware.names == ["cuda:0", "cpu", "cuda:1", "cpu"]
    assert hardware.is_accelerator == [True, False, True, False]

    path.write_text(path.read_text().replace("cuda", "tpu"))
    with pytest.raises(mb.InputError, match=r"hosts\.0\.devices\.0\.kind: Input should be 'cpu', 'cuda', .* or '"):
        read_hardware_file(path, KINDS)
