"""Models that do not fit a GPU's budget, and so stream weights from host memory."""

import numpy as np
import pytest
from packed_weights import quantized
from seeded_pipelines import lora_for, picture, pipeline
from support import relative_error
from test_gpu import needing

import meta_backend as mb
from meta_backend.backends.cuda.kind import CUDA
from meta_backend.ir.dtypes import WEIGHT_TYPES, TensorType

pytestmark = [pytest.mark.gpu, needing("cuda")]
WIDTH, LAYERS = 2048, 64
STREAMS = r"device 0 \(cuda:0\) streams [\d.]+ MB"


def chain(weights, x):
    for name in weights:
        x = mb.ops.tanh(x @ weights[name].T)
    return x


def free_bytes(mesh):
    return mesh._dispatcher.call(lambda: mesh._dispatcher.executor().rpc(0, "free_bytes"))


def three_calls(weights, inputs, memory):
    """The first run, the one that is captured and a replay; and what the card gets back when the model sleeps."""
    with mb.Mesh("cuda:0", executor="inline", memory=memory) as mesh:
        run = mesh.compile(chain, weights)
        results = [run(x) for x in inputs]
        loaded = free_bytes(mesh)
        run.sleep()
        held = free_bytes(mesh) - loaded
        return [*results, run(inputs[0])], held


@pytest.mark.parametrize(("type_name", "tokens"), [("Q4_K", 64), ("Q8_0", 1024), ("BF16", 1024)])
def test_a_streamed_model_gives_the_same_results_and_holds_less(type_name, tokens):
    rng, matrix = np.random.default_rng(0), TensorType((WIDTH, WIDTH), WEIGHT_TYPES[type_name])
    # Five matrices take turns, so a staging buffer that still has an earlier one changes the result.
    distinct = [quantized(rng.normal(0, WIDTH**-0.5, matrix.shape), type_name)[0] for _ in range(5)]
    weights = {f"layer {index}": distinct[rng.integers(5)] for index in range(LAYERS)}
    inputs = [rng.normal(size=(tokens, WIDTH)).astype(np.float32) for _ in range(3)]
    weight_bytes = LAYERS * matrix.dtype.nbytes(matrix.shape)
    budget = weight_bytes // 2 + CUDA.scratch_bytes([matrix], [matrix]) + 2 * inputs[0].nbytes

    wanted, held_resident = three_calls(weights, inputs, None)
    with pytest.warns(UserWarning, match=STREAMS):
        found, held_streaming = three_calls(weights, inputs, budget)
    for streamed, resident in zip(found, wanted, strict=True):
        assert resident.std() > 0.01
        np.testing.assert_array_equal(streamed, resident)
    assert held_streaming < held_resident - weight_bytes / 3


def test_a_streamed_denoiser_with_a_lora_equals_diffusers():
    ours, theirs = pipeline("FLUX.1"), pipeline("FLUX.1")
    lora, options = lora_for(theirs.transformer, "transformer"), {"output_type": "latent", "num_inference_steps": 3}
    matrices = [TensorType(tuple(each.shape), WEIGHT_TYPES["F32"]) for each in ours.transformer.parameters()]
    budget = sum(each.nbytes for each in ours.transformer.parameters()) + CUDA.scratch_bytes(matrices)
    with mb.Mesh("cuda:0", executor="inline", memory=budget) as mesh, pytest.warns(UserWarning, match=STREAMS):
        mb.shard_pipeline(ours, mesh, (), denoiser=True, precision="exact")
        for change in (lambda pipe: None, lambda pipe: pipe.load_lora_weights(lora)):
            change(ours)
            change(theirs)
            assert relative_error(*(picture(pipe, "FLUX.1", **options).numpy() for pipe in (ours, theirs))) < 1e-4
