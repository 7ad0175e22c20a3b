"""NVRTC compiles every CUDA source for every generation of cards. That needs no GPU."""

import numpy as np
import pytest
from traced import graph_of

import meta_backend as mb
from meta_backend.backends.cuda import cuda_kernels, loop_kernels, lower_attention, quantized_matmul
from meta_backend.backends.cuda.architecture import HOPPER, Architecture
from meta_backend.backends.cuda.attention_tiles import MOST_HEAD_WIDTH, choose_tiles
from meta_backend.backends.cuda.cuda_kernels import Module, compile_image, weight_kernels
from meta_backend.backends.cuda.expressions import EXPRESSIONS
from meta_backend.backends.cuda.lowering import CUDA_LOWERING
from meta_backend.backends.matmul_kernels import KERNELS
from meta_backend.errors import DeviceError
from meta_backend.ir.dtypes import BF16, F8, I8, WEIGHT_TYPES
from meta_backend.ir.primitives.fused import Fusion

CAPABILITIES = (75, 80, 86, 89, 90, 100, 120)
ops = mb.ops


def generated(card):
    """One module with a kernel of each layout of threads, and with every expression."""

    def model(w, x, angles):
        heads = ops.rope(ops.layer_norm(x).reshape(6, 8, 64), angles, angles)
        return ops.linear(ops.rms_norm(x), w["w"]), ops.sum(ops.pad(heads.swapaxes(0, 1), ((1, 2), (0, 0), (0, 0))), 1)

    graph = graph_of(model, {"w": (512, 512)}, {"x": (6, 512), "angles": (6, 1, 32)})
    kernels = dict.fromkeys(graph.weights.values(), KERNELS["cublas-fp8" if card.has_fp8 else "cublas-int8"])
    fusions = [node.op for node in CUDA_LOWERING.prepare(graph, kernels).nodes if isinstance(node.op, Fusion)]
    sources = [loop_kernels.write_kernel(op).source for op in fusions]
    assert all(word in "".join(sources) for word in ("fold_row", "fold_down", "index_in", "inverse"))
    terms = (each.format("x[0]", "x[1]", "x[2]", parameter=0.1) for each in EXPRESSIONS.values())
    steps = "".join(f"x[{at + 3}] = {term};" for at, term in enumerate(terms))
    return Module(loop_kernels.FILES, generated="\n".join([*sources, f"KERNEL each(float *x) {{ {steps} }}"]))


def modules_for(card):
    tiles, into = choose_tiles(40, 16, card.shared_bytes), F8 if card.has_fp8 else I8
    modules = [cuda_kernels.GENERAL, cuda_kernels.CONV, generated(card)]
    modules += [lower_attention.bf16_module(tiles, has_row_mask=True), lower_attention.f32_module(64, False)]
    modules += [weight_kernels(WEIGHT_TYPES["Q4_K"], into), weight_kernels(WEIGHT_TYPES["IQ3_S"], BF16)]
    return modules + [quantized_matmul.module_for(WEIGHT_TYPES["Q8_0"])] * card.has_wgmma


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_every_source_compiles(capability):
    card = Architecture(capability)
    for module in modules_for(card):
        assert compile_image(card, module).raw.startswith(b"\x7fELF"), module.files


def test_those_modules_have_every_source():
    files = {file for module in modules_for(Architecture(HOPPER)) for file in module.files}
    assert files == {path.stem for path in cuda_kernels.FOLDER.glob("*.cu")}


def test_a_forced_architecture_gets_ptx_with_its_own_instructions():
    module = lower_attention.bf16_module(choose_tiles(32, 16, 1 << 16), has_row_mask=False)
    turing, ampere = (compile_image(Architecture(each, is_forced=True), module).value.decode() for each in (75, 86))
    assert "m16n8k8" in turing and "cp.async" not in turing
    assert "m16n8k16" in ampere and "cp.async" in ampere


def test_an_error_has_the_compilers_words():
    with pytest.raises(DeviceError, match=r'identifier "absent" is undefined'):
        compile_image(Architecture(75), Module(("ptx",), generated="KERNEL broken() { absent(); }"))


@pytest.mark.parametrize("capability", [75, 86])
def test_attention_of_any_width_fits_the_shared_memory(capability):
    most = Architecture(capability).shared_bytes
    for width in range(8, MOST_HEAD_WIDTH + 1, 8):
        tiles = choose_tiles(width, width, most)
        assert tiles.depth >= width and tiles.shared_bytes < most
        assert np.ceil(width / tiles.columns) == np.ceil(width / 128)
