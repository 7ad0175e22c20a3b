"""Some of the GPU's tests, with its kernels compiled for the CPU. See tests/helpers/cuda_on_cpu."""

import platform
import re

import pytest
from support import ROOT, run_python

_CHOSEN = {
    89: (
        "test_gpu.py::test_fluxs_block_in_bf16[300]",
        "test_gpu_kernels.py::test_convolutions[dtype1-0.01]",
        "test_gpu_kernels.py::test_every_type_is_decoded_in_pieces_for_every_arithmetic[IQ2_XS]",
        "test_gpu_kernels.py::test_norms_and_reductions_of_every_width[264]",
        "test_gpu_kernels.py::test_long_sums_are_taken_in_pieces[shape1]",
    ),
    75: (
        "test_gpu_kernels.py::test_attention_of_every_head_width[20-20]",
        "test_gpu_kernels.py::test_f16_products_take_the_largest_sums_and_keep_the_small_ones[60000.0]",
        "test_gpu_kernels.py::test_every_type_is_decoded_in_pieces_for_every_arithmetic[Q4_K]",
    ),
}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64 hardware")
@pytest.mark.parametrize("capability", _CHOSEN)
def test_the_kernels_of_a_generation(capability):
    tests = [f"tests/gpu/{name}" for name in _CHOSEN[capability]]
    done = run_python("-m", "pytest", "-q", "-p", "cuda_on_cpu", "--capability", capability, *tests, cwd=ROOT)
    assert re.search(rf"^{len(tests)} passed in", done.stdout, re.MULTILINE), done.stdout + done.stderr
