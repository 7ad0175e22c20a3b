"""The kernels of one CUDA card in 16 and 8 bits, against NumPy and PyTorch in F64."""

import sys

import gguf
import numpy as np
import pytest
import torch
from packed_weights import quantized
from random_loops import RandomLoops
from support import relative_error
from test_gpu import needing

import meta_backend as mb
from meta_backend.backends.autotune.workloads import weight_rows
from meta_backend.backends.cuda import architecture, cudnn, loop_body, workspace
from meta_backend.io.tensors.lazy_tensor import ArrayTensor
from meta_backend.ir.dtypes import WEIGHT_TYPES

pytestmark = [pytest.mark.gpu, needing("cuda")]
ops, functional = mb.ops, torch.nn.functional


@pytest.fixture(scope="module")
def card():
    with mb.Mesh("cuda:0", executor="inline") as mesh:
        yield mesh


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def sixteen_bits(type_name):
    return "cublas-bf16" if architecture.current().has_bf16 and type_name != "F16" else "cublas-f16"


def thrice(run, *inputs):
    """Launched piece by piece, captured, and replayed, always with the same result."""
    first, *later = (run(*inputs) for _ in range(3))
    for each in later:
        np.testing.assert_equal(each, first)
    return first


def attend_in_16_bits(card, query, key, value, mask=None):
    """Only a model that has 16-bit weights gets that kernel, so this has one."""

    def model(w, query, key, value):
        return ops.attention(query, key, value, mask=mask), ops.linear(query[0, 0, :, :1], w["w"])

    weights = {"w": quantized(noise(8, 1), "BF16")[0]}
    found, _ = thrice(card.compile(model, weights, kernel=sixteen_bits("BF16")), query, key, value)
    tensors = [None if x is None else torch.from_numpy(x).double() for x in (query, key, value, mask)]
    error = relative_error(found, functional.scaled_dot_product_attention(*tensors, enable_gqa=True).numpy())
    assert 1e-4 < error < 5e-3


@pytest.mark.parametrize(
    ("width", "value_width"), [(20, 20), (40, 40), (80, 80), (160, 160), (192, 128), (256, 256), (512, 512)]
)
def test_attention_of_every_head_width(card, width, value_width):
    attend_in_16_bits(card, noise(2, 4, 70, width), noise(2, 2, 150, width), noise(2, 2, 150, value_width, seed=1))


@pytest.mark.parametrize("mask_shape", [(2, 1, 1, 150), (1, 4, 70, 150)])
def test_attention_with_a_mask(card, mask_shape):
    mask = np.where(noise(*mask_shape) > 1, -np.inf, noise(*mask_shape, seed=1))
    attend_in_16_bits(card, noise(2, 4, 70, 64), noise(2, 4, 150, 64), noise(2, 4, 150, 64, seed=1), mask)


@pytest.mark.parametrize("width", [40, 128, 256])
def test_long_attention(card, width):
    attend_in_16_bits(card, noise(2, 4, 1100, width), noise(2, 2, 1030, width), noise(2, 2, 1030, width, seed=1))


def convolutions():
    """Odd channels, a stride after uneven padding, a dilation, a pointwise one, and a video's."""

    class Convolutions(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.down = torch.nn.Conv2d(3, 32, 3, padding=1), torch.nn.Conv2d(32, 40, 3, stride=2)
            self.wide, self.mix = torch.nn.Conv2d(40, 16, (3, 5), padding=2, dilation=2), torch.nn.Conv2d(16, 24, 1)
            self.video = torch.nn.Conv3d(24, 3, 3, padding=1)

        def forward(self, x):
            x = self.down(functional.pad(functional.silu(self.first(x)), (0, 1, 0, 1)))
            return self.video(self.mix(self.wide(x)).transpose(0, 1)[None])

    torch.manual_seed(0)
    return Convolutions().eval()


def check_convolutions(mesh, dtype, bound):
    module, x = convolutions().to(dtype), torch.from_numpy(noise(2, 3, 30, 26))
    x[0] *= 1e5  # past F16's range
    with torch.no_grad():
        run = mesh.compile_torch(torch.nn.Sequential(module))
        found = thrice(lambda: run(x.to(dtype if dtype is torch.bfloat16 else torch.float32)).double().numpy())
        assert relative_error(found, convolutions().to(dtype).double()(x.double()).numpy()) < bound


@pytest.mark.filterwarnings("error:cuDNN")
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_convolutions(card, dtype, bound):
    check_convolutions(card, dtype, bound)


@pytest.mark.parametrize("size", [6e4, 1, 0.01])
def test_f16_products_take_the_largest_sums_and_keep_the_small_ones(card, size):
    """The first token meets the first row with all their signs alike, and the last row is 10,000 times smaller."""
    first, second, x = noise(24, 1003).clip(-1, 1), noise(8, 24), noise(5, 1003)
    first[0] = x[0] = np.sign(first[0])
    first[-1] *= 1e-4
    weights = {"first": (size * first).astype(np.float16), "second": second.astype(np.float16)}
    balance = 1 / np.abs(weights["first"].astype(float)).mean(1)

    def model(w, x, balance):
        return ops.linear(ops.linear(x, w["first"]) * balance, w["second"])

    found = thrice(card.compile(model, weights, kernel="cublas-f16"), x, balance)
    expected = (x @ weights["first"].astype(float).T * balance) @ weights["second"].astype(float).T
    assert max(map(relative_error, found, expected)) < 1e-3


def test_f16_filters_take_images_beyond_their_range(card):
    filters, x = noise(16, 8, 3, 3).astype(np.float16), 1e6 * noise(2, 8, 20, 21)
    run = card.compile(lambda w, x: ops.conv2d(x, w["filters"], padding=1), {"filters": filters})
    expected = functional.conv2d(torch.from_numpy(x).double(), torch.from_numpy(filters).double(), padding=1)
    assert 1e-5 < relative_error(thrice(run, x), expected.numpy()) < 1e-3


def test_without_cudnn_there_is_a_warning_and_the_same_result(monkeypatch):
    monkeypatch.setitem(sys.modules, "cudnn", None)
    monkeypatch.setattr(workspace, "MOST_PATCH_BYTES", 1)
    with pytest.warns(match=r"cuDNN cannot be used.*\[cuda\]"), mb.Mesh("cuda:0", executor="inline") as mesh:
        check_convolutions(mesh, torch.bfloat16, 1e-2)


def test_cudnn_takes_what_it_is_faster_at(card, monkeypatch):
    if not architecture.current().has_bf16:
        pytest.skip("needs a GPU that has BF16")
    ran, run = [], cudnn.Plan.run
    monkeypatch.setattr(
        cudnn.Plan, "run", lambda plan, *arguments: ran.append(len(plan.tensors)) or run(plan, *arguments)
    )
    attend_in_16_bits(card, *(noise(1, 2, 1024, 128, seed=seed) for seed in range(3)))
    check_convolutions(card, torch.bfloat16, 1e-2)
    assert set(ran) == {3, 4}


@pytest.mark.parametrize("type_name", WEIGHT_TYPES)
def test_every_type_is_decoded_in_pieces_for_every_arithmetic(card, monkeypatch, type_name):
    monkeypatch.setattr(workspace, "MOST_DECODED_BYTES", 1)
    dtype, rng = WEIGHT_TYPES[type_name], np.random.default_rng(0)
    data = weight_rows(rng, dtype, 512)[rng.integers(64, size=528)]
    weights, values = {"w": ArrayTensor.from_bytes(data, (528, 512), dtype)}, gguf.dequantize(data, dtype.ggml_type)
    x = noise(37, 512)
    x[0] *= 1e6
    x[1] *= 1e-9
    bounds = {"cublas-f32": (0, 1e-5)}
    bounds |= {"cublas-fp8": (1e-2, 7e-2)} if architecture.current().has_fp8 else {"cublas-int8": (2e-3, 2e-2)}
    if type_name != "F32":
        bounds[sixteen_bits(type_name)] = (1e-5, 4e-3 if sixteen_bits(type_name) == "cublas-bf16" else 1e-3)
    for kernel, (least, most) in bounds.items():
        run = card.compile(lambda w, x: ops.linear(x, w["w"]), weights, precision="fast", kernel=kernel)
        assert least <= max(map(relative_error, thrice(run, x), np.float64(x) @ values.T)) < most, kernel
    rows = card.compile(lambda w, ids: ops.embedding(ids, w["w"]), weights)([527, 0, 5])
    np.testing.assert_allclose(rows, values[[527, 0, 5]], 1e-6, 1e-6)


def test_only_fast_rounds_to_8_bits_and_it_keeps_nan_and_zeros(card):
    (up, ups), (down, downs) = quantized(noise(9216, 512) / 22, "BF16"), quantized(noise(512, 9216) / 96, "Q4_K")
    x = noise(20, 512)
    x[3], x[4, 7] = 0, np.nan

    def mlp(w, x):
        return ops.linear(ops.relu(ops.linear(x, w["up"])), w["down"])

    default, fast = (thrice(card.compile(mlp, {"up": up, "down": down}, precision=p), x) for p in ("default", "fast"))
    expected = np.maximum(np.float64(x[5:]) @ ups.T, 0) @ downs.T
    assert relative_error(default[5:], expected) < 1.2e-2 < relative_error(fast[5:], expected) < 7e-2
    assert not fast[3].any() and np.isnan(fast[4]).all()


@pytest.mark.parametrize("width", [1, 7, 24, 264, 1000, 1031, 3072, 8192, 8200])
def test_norms_and_reductions_of_every_width(card, width):
    def model(w, x, y):
        stream = x + y
        sums = ops.sum(stream * x, 0), ops.sum(stream, 2), ops.max(x, 1), ops.max(y, 2)
        return stream, ops.layer_norm(stream, w["gain"], w["bias"]), ops.rms_norm(x, w["gain"], 1e-5), *sums

    x, y, gain, bias = noise(3, 5, width), noise(3, 5, width, seed=1) + 3, noise(width), noise(width, seed=1)
    stream = np.float64(x) + y
    centred = stream - stream.mean(-1, keepdims=True)
    normed = (each / np.sqrt((each * each).mean(-1, keepdims=True) + 1e-5) * gain for each in (centred, x))
    expected = stream, next(normed) + bias, next(normed), (stream * x).sum(0), stream.sum(2), x.max(1), y.max(2)
    for found, wanted in zip(card.compile(model, {"gain": gain, "bias": bias})(x, y), expected, strict=True):
        assert relative_error(found, wanted) < 1e-5


@pytest.mark.parametrize("shape", [(2, 40_000, 8), (3, 5001, 3), (1, 200_000, 1)])
def test_long_sums_are_taken_in_pieces(card, shape):
    x = noise(*shape) + 1
    assert relative_error(card.compile(lambda w, x: ops.sum(x * x, 1), {})(x), (np.float64(x) ** 2).sum(1)) < 1e-6


@pytest.mark.parametrize(("first_seed", "index_bits"), [(0, 32), (10, 32), (20, 64)])
def test_random_loops(card, monkeypatch, first_seed, index_bits):
    if index_bits == 64:
        monkeypatch.setattr(loop_body, "_MOST_SHORT_INDEX", 0)
    for seed in range(first_seed, first_seed + 10):
        model = RandomLoops(seed)
        for found, expected in zip(card.compile(model, {})(model.x), model.expected, strict=True):
            np.testing.assert_allclose(found, expected, 1e-4, 1e-4, err_msg=f"seed {seed}")
