"""The package as users get it: built by pip."""

import importlib.metadata
import os
import subprocess
import sys
import sysconfig
import zipfile

import pytest
from support import ROOT, run_python

import meta_backend as mb


def pip(*arguments):
    done = run_python("-m", "pip", *arguments)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]


@pytest.fixture(scope="module")
def object_cache(tmp_path_factory):
    """.ci/run has filled one already, by installing the same sources."""
    return os.environ.get("OBJECT_CACHE") or str(tmp_path_factory.mktemp("objects"))


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_installs_and_encodes_without_torch(tmp_path, monkeypatch, object_cache, route):
    """The wheel runs outside the checkout, and the git install inside one, where Ray's workers find the sources."""
    monkeypatch.setenv("CMAKE_C_COMPILER_LAUNCHER", str(ROOT / ".ci/compile-once"))
    monkeypatch.setenv("OBJECT_CACHE", object_cache)
    # Optimising the kernels would take most of the time, and every other test runs the optimised ones.
    monkeypatch.setenv("FLAGS_IF_UNCACHED", "-Og")
    source = f"git+{ROOT.as_uri()}"
    if route == "wheel":
        pip("wheel", "--no-deps", "-w", tmp_path, ROOT)
        (source,) = tmp_path.glob("*.whl")
        names = zipfile.ZipFile(source).namelist()
        assert {name.split("/")[0].split("-")[0] for name in names} == {"meta_backend"}
        assert {"plan.js", "FLUX.1.json", "SDXL.json"} <= {name.rpartition("/")[2] for name in names}
        (metadata,) = importlib.metadata.distributions(path=[str(source)])
        assert metadata.version == mb.__version__
        assert "Typing :: Typed" in metadata.metadata.get_all("Classifier")
        assert metadata.metadata["Description"].startswith("# meta-backend")

    # A new environment that borrows this one's dependencies, but neither its copy of the package nor torch.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True, timeout=60)
    pip("--python", tmp_path / "env/bin/python", "install", "--no-deps", source)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (site / "torch.py").write_text("raise ImportError('the core must not need torch')")

    if route == "git":
        subprocess.run(["git", "clone", "-q", ROOT, tmp_path / "checkout"], check=True, timeout=60)
    folder = tmp_path / "checkout" if route == "git" else tmp_path
    command = [tmp_path / "env/bin/meta-backend", "encode", "google/flan-t5-small", "fox", "--devices", "2xcpu"]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        [*command, "-o", "fox.npy"], cwd=folder, env=environment, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    assert "hidden states of shape (1, 3, 512)" in done.stdout
