"""These fixtures depend on no other test's."""

import shutil

import pytest

import meta_backend as mb

from . import models
from .release import STORED


@pytest.fixture(scope="package")
def workplace(tmp_path_factory):
    """A folder with the models and a copy of the stored files. The probe cache is in it too."""
    folder = tmp_path_factory.mktemp("release")
    shutil.copytree(STORED, folder, dirs_exist_ok=True)
    models.write_all(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("META_BACKEND_CACHE", str(folder / "cache"))
        patch.delenv("META_BACKEND_API_KEY", raising=False)
        yield folder


@pytest.fixture(scope="package")
def mesh(workplace):
    """While it is open, other meshes and commands in this process need not start Ray."""
    with mb.Mesh("2xcpu", threads=1) as opened:
        yield opened


@pytest.fixture(scope="package")
def voice(mesh):
    return mb.load(models.VOICE, mesh)


@pytest.fixture(autouse=True)
def in_the_workplace(workplace, monkeypatch):
    monkeypatch.chdir(workplace)
