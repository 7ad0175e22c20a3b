"""Runs on_nodes/ as the head of real Ray nodes, in namespaces with no route outside."""

import os
import subprocess
import sys

import pytest
from support import ROOT

from meta_backend.tasks.registry import open_model
from testbed import nodes


@pytest.mark.timeout(600)
def test_on_several_nodes(small):
    if not nodes.can_isolate():
        pytest.skip("needs the privileges to make network namespaces")
    open_model("en_US-john-medium")  # fetched while the hub can be reached
    command = [*nodes.ISOLATED, sys.executable, "-m", "pytest", "-q", "--durations=0", "tests/system/on_nodes/cases.py"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    done = subprocess.run(
        command, cwd=ROOT, env=environment | {"SMALL": str(small)}, capture_output=True, text=True, timeout=590
    )
    print(done.stdout, done.stderr)
    assert done.returncode == 0
