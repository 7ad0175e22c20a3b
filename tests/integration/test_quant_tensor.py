import gguf
import numpy as np
import psutil
import pytest
from support import relative_error

import meta_backend as mb
from meta_backend.ir.dtypes import WEIGHT_TYPES

NEED_IMPORTANCE = ("IQ2_XS", "IQ2_XXS", "IQ1_S")
ARRAY = np.random.default_rng(0).standard_normal((6, 512), np.float32)


def product(w, x):
    return x @ w["w"].T


@pytest.mark.parametrize("format", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "bf16", "f16"])
def test_the_bytes_are_those_of_the_gguf_packages_quantizer(format):
    tensor = mb.QuantTensor.quantize(ARRAY, format)
    assert tensor.tobytes() == gguf.quantize(ARRAY, gguf.GGMLQuantizationType[format.upper()]).tobytes()
    assert (tensor.format, tensor.shape, tensor.numel, tensor.nbytes) == (format, (6, 512), 3072, len(tensor.tobytes()))


def test_q4_1_shows_its_fields():
    tensor = mb.QuantTensor.quantize(ARRAY.reshape(2, 3, 512).astype(np.float64), "Q4_1")
    assert (tensor.qs.shape, tensor.d.shape, tensor.m.dtype, tensor.nbytes) == ((2, 3, 16, 16), (2, 3, 16), "f2", 1920)
    codes = np.concatenate([tensor.qs & 15, tensor.qs >> 4], -1)
    values = (np.float32(tensor.d)[..., None] * codes + tensor.m[..., None]).reshape(2, 3, 512)
    np.testing.assert_array_equal(tensor.dequantize(), values, strict=True)
    np.testing.assert_array_equal(tensor.dequantize("float16"), np.float16(values), strict=True)
    with pytest.raises(ValueError, match="read-only"):
        tensor.d[0] = 0
    assert not hasattr(mb.QuantTensor.quantize(ARRAY, "q8_0"), "qs")


def test_every_format_is_a_weight(meshes):
    x = np.random.default_rng(1).normal(size=(3, 512))
    for format in [
        name for name in WEIGHT_TYPES if name not in NEED_IMPORTANCE and name[:3] not in ("IQ1", "IQ2", "IQ3")
    ]:
        tensor = mb.QuantTensor.quantize(ARRAY, format)
        assert relative_error(tensor.dequantize(), ARRAY) < 0.5, format
        run = meshes(2).compile(lambda w, x: x @ w["w"].reshape(6, 2, 256).sum(1).T, {"w": tensor}, mb.split(1))
        assert relative_error(run(x[:, :256]), x[:, :256] @ tensor.dequantize().reshape(6, 2, 256).sum(1).T) < 1e-5


@pytest.mark.parametrize(
    ("grid", "placement"),
    [(2, None), (2, mb.split(0, [1, 5])), (3, mb.split(1)), ((2, 2), (mb.split(1), mb.split(0)))],
    ids=str,
)
def test_a_placed_tensor_keeps_its_placement_as_a_weight(meshes, grid, placement):
    tensor, x = mb.QuantTensor.quantize(ARRAY, "q4_1"), np.random.default_rng(1).normal(size=(3, 512))
    placed = tensor.to(meshes(grid), placement)
    assert placed.tobytes() == tensor.tobytes()
    run = meshes(grid).compile(product, {"w": placed}, "tensor", precision="exact")
    assert relative_error(run(x), x @ tensor.dequantize().T) < 1e-5
    assert str(run.explain()).splitlines()[1] == str(placed.explain()).splitlines()[1]
    with pytest.raises(mb.InputError, match="on another mesh"):
        meshes(1).compile(product, {"w": placed})


def test_functions_share_the_one_copy_on_the_devices(ray_meshes):
    def resident():
        return sum(psutil.Process(pid).memory_full_info().uss for pid in ray_meshes(2)._pids())

    row = mb.QuantTensor.quantize(np.tile(ARRAY[0], 8), "q4_1")
    tensor, x = mb.QuantTensor(row.tobytes() * 16384, "q4_1", (16384, 4096)), row.dequantize()[None]
    before = resident()
    placed = tensor.to(ray_meshes(2), mb.split(0))
    loaded = resident()
    runs = [ray_meshes(2).compile(product, {"w": placed}) for _ in range(3)]
    for run in runs:
        assert relative_error(run(x), np.full((1, 16384), (x**2).sum())) < 0.01
    assert loaded - before > 0.9 * tensor.nbytes > 3 * (resident() - loaded)
    placed.unload()
    runs[0].sleep()
    np.testing.assert_array_equal(runs[0](x), runs[1](x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mb.QuantTensor.quantize(ARRAY, "q4_2"), "unknown; choose from .*q4_1"),
        (lambda: mb.QuantTensor.quantize(ARRAY[:, :40], "q4_1"), "pad it to 64"),
        (lambda: mb.QuantTensor.quantize(ARRAY, "iq2_xxs"), "importance matrix"),
        (lambda: mb.QuantTensor.quantize(ARRAY * np.nan, "q4_k"), "holds nan"),
        (lambda: mb.QuantTensor.quantize(ARRAY * 1e6, "q4_1"), "scale it down"),
        (lambda: mb.QuantTensor.quantize(1.0, "q4_1"), "1 to 4 dimensions"),
        (lambda: mb.QuantTensor.quantize(["a"] * 32, "q4_1"), "array of numbers"),
        (lambda: mb.QuantTensor(b"12", "q4_1", [32]), "takes 20 bytes, not 2"),
        (lambda: mb.QuantTensor.quantize(ARRAY, "q4_1").dequantize(int), "gives floats"),
        (lambda: mb.QuantTensor.quantize(ARRAY, "q4_1").to("cuda"), "takes a Mesh"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(mb.InputError, match=message):
        call()
