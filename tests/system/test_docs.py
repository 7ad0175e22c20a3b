"""The documents' Python examples run as written."""

import pytest
from doc_examples import EXAMPLES, WITH_STAND_INS
from support import run_python


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name not in WITH_STAND_INS])
def test_example(name, tmp_path):
    done = run_python("-c", EXAMPLES[name], cwd=tmp_path)
    assert done.returncode == 0, done.stderr
