"""meta-backend comfyui install"""

import argparse
import sys
from pathlib import Path

from meta_backend.integrations.comfyui.install import install


def run(arguments: argparse.Namespace) -> None:
    print(f"wrote {install(Path(arguments.path))}")
    print(f"Restart ComfyUI. Its Python needs this package too, if that is not {sys.executable}.")
