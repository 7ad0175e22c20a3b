"""The worked example and the smoke programs."""

import re

import numpy as np
import pytest
from support import ROOT, kinds, run_python

import meta_backend as mb

RESNET = re.search(r"```python\n(.*?)```", (ROOT / "docs/own-models.md").read_text(), re.DOTALL)[1]


def test_resnet_split_by_rows_equals_transformers(meshes):
    import torch
    from transformers import ResNetForImageClassification

    assert len(RESNET.splitlines()) < 80
    exec(RESNET, example := {"__name__": "example"})
    coarse = torch.randn((2, 3, 14, 14), generator=torch.Generator().manual_seed(0))
    images = torch.nn.functional.interpolate(coarse, (224, 224), mode="bicubic")
    with torch.inference_mode():
        expected = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")(images).logits.numpy()
    for grid, policy in [(2, {"images": mb.split(2)}), (3, "rows"), ((2, 2), ("batch", "rows"))]:
        run = meshes(grid).compile(example["resnet"], example["weights"], policy)
        assert np.abs(run(images.numpy()) - expected).max() < 1e-4
        plan = run._model.last_compiled.plan
        assert kinds(plan)["all_reduce"] == 1
        assert max(step.whole.nbytes for step in plan.collectives) < 300_000


@pytest.mark.parametrize("command", ["sgemm.py", "cnn.py", "encoder_stack.py 8xcpu"])
def test_smoke(command):
    program, *arguments = command.split()
    done = run_python(ROOT / "smoke" / program, *arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"GFLOPS: \S+, numpy \S+\n  absolute error: \S+ to \S+\n  relative error: \S+ to", done.stdout)


@pytest.mark.parametrize("wrong", ["x + 1e-3", "x * np.nan", "x[1:]"])
def test_a_smoke_program_fails_on_a_mismatch(wrong):
    code = f"x = np.ones(3); sys.exit(exit_status([compare('', 1, lambda: {wrong}, lambda: x)]))"
    done = run_python("-c", f"import sys; from report import *; {code}", cwd=ROOT / "smoke")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "RESULT: FAIL")
