import os

from support import ROOT, run_python

TESTS = """
import pytest

@pytest.fixture
def network():
    pytest.skip("needs root")

def test_service(network): ...

@pytest.mark.skipif(True, reason="needs a GPU")
def test_gpu(): ...
"""


def test_in_ci_only_hardware_excuses_a_skip(tmp_path):
    assert "pytest -n 2 --no-skips" in (ROOT / ".ci/run").read_text()
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_whole_file.py").write_text("import pytest; pytest.importorskip('no_such_package')")
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests/helpers"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = ["-m", "pytest", "-p", "no_skips", "--no-skips", "--continue-on-collection-errors"]
    done = run_python(*command, cwd=tmp_path, env=environment)
    assert done.returncode == 1
    assert "1 skipped, 2 errors" in done.stdout
