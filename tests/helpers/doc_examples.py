"""The documents' Python examples."""

import re

from support import ROOT

EXAMPLES = {
    f"{page.name}-{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}
WITH_STAND_INS = ("diffusers.md-0", "service.md-0", "service.md-1")
"""They need FLUX.1 or a server, so the tests that have a small one run them."""


def run_with_stand_ins(name, replacements):
    """Returns the example's variables."""
    code, variables = EXAMPLES[name], {}
    for old, new in replacements.items():
        assert old in code
        code = code.replace(old, str(new))
    exec(code, variables)
    return variables
