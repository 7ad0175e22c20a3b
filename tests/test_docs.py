"""The documents' Python examples run as written."""

import re

import pytest
from support import ROOT, run_python

EXAMPLES = {
    f"{page.name}-{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path):
    done = run_python("-c", EXAMPLES[name], cwd=tmp_path)
    assert done.returncode == 0, done.stderr
