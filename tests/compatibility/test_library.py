"""Programs that use the library as the release had it."""

import warnings
from pathlib import Path
from xml.etree import ElementTree

import gguf
import numpy as np
import pytest
import soundfile

import meta_backend as mb
from meta_backend import ops

from . import release
from .release import AUDIO, CODES, PROMPTS, SENTENCE, assert_close, assert_encoding, assert_result

RANDOM = np.random.RandomState(0)
X = RANDOM.normal(size=(6, 32)).astype(np.float32)
WEIGHTS = {
    name: RANDOM.normal(size=shape).astype(np.float32)
    for name, shape in {"up": (64, 32), "down": (32, 64), "bias": (32,)}.items()
}
MLP_OF_X = np.maximum(X @ WEIGHTS["up"].T, 0) @ WEIGHTS["down"].T + WEIGHTS["bias"]


def mlp(w, x):
    return ops.linear(ops.relu(ops.linear(x, w["up"])), w["down"], w["bias"])


def test_the_public_names():
    stored = release.document("names.json")
    assert set(stored["meta_backend"]) <= set(mb.__all__) & set(dir(mb))
    assert set(stored["ops"]) <= set(ops.__all__)
    assert mb.ops is ops
    for name in stored["meta_backend"]:
        assert getattr(mb, name) is not None
    release.assert_signatures("meta_backend", mb)
    release.assert_signatures("ops", ops)


def test_the_errors_keep_their_bases(mesh):
    for error, base, mistake in [
        (mb.InputError, ValueError, lambda: mb.Mesh("2xcpu", threads=0)),
        (mb.PolicyError, ValueError, lambda: mesh.compile(mlp, WEIGHTS, {"no such weight": mb.split(0)})(X)),
        (mb.ModelFileError, ValueError, lambda: mb.load("./no-such-model", mesh)),
        (mb.DeviceError, RuntimeError, lambda: mb.Mesh("cuda:99")),
    ]:
        with pytest.raises(error) as caught:
            mistake()
        assert isinstance(caught.value, base) and isinstance(caught.value, mb.MetaBackendError)


def test_a_mesh_with_every_argument(mesh):
    assert (mesh.devices, mesh.grid) == (("cpu", "cpu"), (2,))
    release.assert_signatures("Mesh", mesh)
    options = {"address": None, "threads": 1, "memory": ["1GB", None], "timeout": 600, "wait": 5, "retries": 0}
    other = mb.Mesh(devices="cpu,cpu", grid=(1, 2), **options)
    try:
        assert (other.devices, other.grid) == (("cpu", "cpu"), (1, 2))
        for policy in (("batch", "tensor"), {"up": (mb.MIRRORED, mb.split(0))}):
            assert_close(other.compile(mlp, WEIGHTS, policy)(X), MLP_OF_X)
    finally:
        other.close()
    with pytest.raises(mb.MetaBackendError):
        other.compile(mlp, WEIGHTS)(X)


@pytest.mark.parametrize(
    "policy",
    [
        *["auto", "auto:throughput", "tensor", "heads", "batch", "layers", "mirrored"],
        mb.MIRRORED,
        mb.split(0),
        {"u*": mb.split(0, ratios=[3, 1]), "down": mb.split(dim=1, sizes=[48, 16]), "bias": mb.MIRRORED},
        {"x": mb.split(0, [6, 0])},
    ],
    ids=str,
)
def test_every_form_of_policy(mesh, policy):
    assert_close(mesh.compile(mlp, WEIGHTS, policy)(X), MLP_OF_X)


def test_a_split_function(mesh):
    asked = {}

    def split_fn(tensor_info, n_devs):
        asked[tensor_info.name] = (tensor_info, n_devs)
        if tensor_info.name == "up":
            return mb.SplitState(axis=1, ne=[24, 8], n_segments=1, nr=[2])
        return {"axis": 0, "ne": [40, 24]} if tensor_info.name == "down" else mb.SplitState(axis=10)

    assert_close(mesh.compile(mlp, WEIGHTS, split_fn)(X), MLP_OF_X)
    info, devices = asked["up"]
    assert isinstance(info, mb.TensorInfo)
    assert (info.type, tuple(info.ne), info.op, info.flags, devices) == (0, (32, 64, 1, 1), 0, 0, 2)
    assert asked["x"][0].flags == 1
    assert info == mb.TensorInfo(name="up", type=info.type, ne=(32, 64, 1, 1), op=0, flags=0)
    state = mb.SplitState(axis=1, ne=[3, 1])
    assert (state.axis, state.ne, state.n_segments, state.nr) == (1, [3, 1], 1, None)


def test_a_compiled_function(mesh):
    run = mesh.compile(function=mlp, weights=WEIGHTS, policy="tensor", precision="exact", kernel="blas")
    release.assert_signatures("compiled", run)
    assert_close(run(x=X.astype(np.float64)), MLP_OF_X)
    assert_close(run(X[:1].tolist()), MLP_OF_X[:1])
    for explanation in (run.explain(), run.explain(X)):
        assert "up" in str(explanation)
        assert ElementTree.fromstring(explanation.svg()).tag.endswith("svg")
        assert explanation._repr_svg_() == explanation.svg()
    run.sleep()
    assert_close(run(X), MLP_OF_X)
    run.unload()
    with pytest.raises(mb.MetaBackendError):
        run(X)


@pytest.mark.parametrize("container", [tuple, list])
def test_a_function_returns_its_own_container(mesh, container):
    results = mesh.compile(lambda w, x: container([x + 1, x * 2]), {})(X)
    assert type(results) is container
    assert_close(np.stack(results), np.stack([X + 1, X * 2]))


def every_op(w, x, image, ids):
    row, positive, heads = w["bias"], x * x + 1, x.reshape(1, 4, 6, 8)
    of_one_tensor = (
        "abs cos elu erf exp gelu gelu_tanh layer_norm leaky_relu max mean min negative quick_gelu relu rms_norm "
        "sigmoid silu sin softmax softplus square sum tanh transpose var"
    )
    results = {name: getattr(ops, name)(x) for name in of_one_tensor.split()}
    for name in ("add", "subtract", "multiply", "divide", "power", "maximum", "minimum"):
        results[name] = getattr(ops, name)(a=positive, b=row)
    for name in ("sum", "mean", "var", "max", "min"):
        results[f"{name} with dim"] = getattr(ops, name)(x, dim=0, keepdims=True)
        results[f"{name} with axis"] = getattr(ops, name)(heads, axis=(1, 3))
    for mode in ("constant", "edge", "reflect", "symmetric", "wrap"):
        results[f"pad {mode}"] = ops.pad(x, pad_width=((1, 2), (0, 1)), mode=mode)
    hidden_keys = np.where(np.arange(6) < 4, 0, -np.inf).astype(np.float32)
    return results | {
        "sqrt": ops.sqrt(positive),
        "log": ops.log(positive),
        "clip": ops.clip(x, low=-0.5, high=0.25),
        "where": ops.where(condition=x > 0, a=x, b=row),
        "leaky_relu with slope": ops.leaky_relu(x, slope=0.2),
        "softmax with axis": ops.softmax(x, axis=0),
        "layer_norm with all": ops.layer_norm(x, weight=row, bias=row, eps=0.1),
        "rms_norm with all": ops.rms_norm(x, weight=row, eps=0.1),
        "linear": ops.linear(x, weight=w["up"][:32], bias=row),
        "matmul": ops.matmul(a=x, b=w["down"]),
        "embedding": ops.embedding(ids=ids, table=w["up"]),
        "take": ops.take(x, indices=[3, 0], dim=1),
        "take from all": ops.take(x, [40, 3]),
        "attention": ops.attention(query=heads, key=heads[:, :2], value=heads[:, 2:]),
        "attention with mask": ops.attention(heads, heads, heads, mask=hidden_keys, scale=0.1),
        "attention causal": ops.attention(heads, heads, heads, causal=True),
        "reshape": ops.reshape(x, shape=(-1, 8)),
        "transpose with dims": ops.transpose(heads, dims=(0, 2, 3, 1)),
        "transpose with axes": ops.transpose(heads, axes=(0, 3, 1, 2)),
        "swapaxes": ops.swapaxes(heads, first=1, second=2),
        "split": ops.split(x, sections=2)[1],
        "split at places": ops.split(x, [3, 9], axis=1)[1],
        "concatenate": ops.concatenate(tensors=[x, positive], dim=1),
        "stack": ops.stack([x, positive]),
        "pad": ops.pad(x, 1, constant_values=2.0),
        "repeat": ops.repeat(x, repeats=2, dim=0),
        "broadcast_to": ops.broadcast_to(row, shape=(2, 32)),
        "conv2d": ops.conv2d(image, w["filters"], bias=row[:2], stride=(1, 2), padding=1, dilation=2, groups=2),
        "conv2d plain": ops.conv2d(image[:, :2], w["filters"]),
        "max_pool2d": ops.max_pool2d(image, kernel_size=3, stride=2, padding=1, ceil_mode=True),
        "avg_pool2d": ops.avg_pool2d(image, 2),
        "avg_pool2d with all": ops.avg_pool2d(image, 3, stride=1, padding=1, count_include_pad=False),
        "upsample": ops.upsample(image, scale_factor=2),
        "upsample to a size": ops.upsample(image, size=(7, 9), mode="bilinear"),
        "group_norm": ops.group_norm(image, groups=2, weight=row[:4], bias=row[4:8], eps=0.1),
        "operators": (2 - x) * x / positive + abs(-x) ** 2 + 1 / positive + 2**x + np.ones(32) * x,
        "comparisons": (x > 0) + 2 * (x < 1) + 4 * (x >= row) + 8 * (x <= row) + 16 * (x == x[0]) + 32 * (x != x[0]),
        "a comparison": x > 0,
        "products": x @ w["up"].T,
        "slices": x[1:5:2, None, ::-1],
        "lookup": w["up"][ids],
        "methods": x.sum(0) + x.mean(axis=0) + x.T.max(1) + x.transpose(1, 0).swapaxes(0, 1).min(dim=0),
        "sizes": x * (x.shape[0] + x.ndim + x.size + len(x)),
    }


def test_every_op(mesh):
    weights = WEIGHTS | {"filters": X[:, :6].reshape(2, 2, 3, 3)}
    run = mesh.compile(every_op, weights, {"x": mb.split(0)})
    results = run(X, X.reshape(1, 4, 6, 8), ids=np.array([5, 0, 63]))
    assert set(release.document("names.json")["ops"]) <= set(results)
    for name, result in results.items():
        assert_result(f"ops.{name}", result)


@pytest.mark.parametrize("policy", ["time", "rows"])
def test_the_presets_for_convolutions(mesh, policy):
    filters = {"filters": X[:, :6].reshape(2, 2, 3, 3)}
    run = mesh.compile(lambda w, image: ops.conv2d(image, w["filters"]), filters, policy)
    assert_result("ops.conv2d plain", run(X.reshape(1, 4, 6, 8)[:, :2]))


def test_a_quantized_tensor(mesh):
    tensor = mb.QuantTensor.quantize(array=WEIGHTS["up"], format="q4_1")
    release.assert_signatures("QuantTensor", tensor)
    assert (tensor.format, tensor.shape, tensor.numel, tensor.nbytes) == ("q4_1", (64, 32), 2048, 1280)
    blocks = np.frombuffer(tensor.tobytes(), np.uint8).reshape(64, 1, 20)
    assert_close(tensor.d, blocks[..., :2].copy().view(np.float16)[..., 0], 0)
    assert_close(tensor.m, blocks[..., 2:4].copy().view(np.float16)[..., 0], 0)
    assert_close(tensor.qs, blocks[..., 4:])
    values = gguf.dequantize(blocks[:, 0], gguf.GGMLQuantizationType.Q4_1)
    assert_close(values, WEIGHTS["up"], 0.1)
    assert_close(mb.QuantTensor(data=tensor.tobytes(), format="q4_1", shape=(64, 32)).dequantize(), values)
    assert tensor.dequantize(dtype=np.float16).dtype == np.float16

    placed = tensor.to(mesh=mesh, placement=mb.split(0))
    assert isinstance(placed, mb.QuantTensor)
    for weight in (tensor, placed, tensor.to(mesh)):
        run = mesh.compile(lambda w, x: x @ w["up"].T, {"up": weight}, precision="exact")
        assert_close(run(X), X @ values.T)


def test_a_ggml_graph(mesh, tmp_path):
    import ggml  # a CUDA build imports only once the package has loaded it

    writer = gguf.GGUFWriter(tmp_path / "up.gguf", "mlp")
    writer.add_tensor("up", WEIGHTS["up"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    context = ggml.ggml_init(ggml.ggml_init_params(mem_size=1 << 20, mem_buffer=None, no_alloc=True))
    up = ggml.ggml_set_name(ggml.ggml_new_tensor_2d(context, ggml.GGML_TYPE_F32, 32, 64), b"up")
    x = ggml.ggml_set_name(ggml.ggml_new_tensor_2d(context, ggml.GGML_TYPE_F32, 32, 6), b"x")
    y = ggml.ggml_relu(context, ggml.ggml_mul_mat(context, up, x))
    graph = ggml.ggml_new_graph(context)
    ggml.ggml_build_forward_expand(graph, y)

    def split_fn(tensor_info, n_devs):
        return mb.SplitState(axis=1, ne=[40, 24]) if tensor_info.name == "up" else mb.SplitState(axis=10)

    run = mesh.compile_ggml(cgraph=graph, split_fn=split_fn, gguf=tmp_path / "up.gguf", precision="exact", kernel=None)
    release.assert_signatures("ggml", run)
    run.set(tensor="x", data=X)
    run.compute()
    assert_close(run.get(tensor=y), np.maximum(X @ WEIGHTS["up"].T, 0))
    run.set(up, (-WEIGHTS["up"]).tobytes())
    run.compute()
    assert_close(run.get(y), np.maximum(-X @ WEIGHTS["up"].T, 0))
    ggml.ggml_free(context)


def test_t5(mesh):
    encoder = mb.load("pipeline", mesh, "tensor", component="text_encoder_2")
    release.assert_signatures("encoder", encoder)
    out = encoder.encode(PROMPTS)
    assert isinstance(out, mb.Encoding)
    assert_encoding("t5", out)
    assert_encoding("t5", encoder.encode(input_ids=out.input_ids))
    assert_encoding("t5", encoder.encode(input_ids=out.input_ids.tolist(), attention_mask=out.attention_mask))
    assert_encoding("t5 unmasked", encoder.encode(prompts=iter(PROMPTS), pad_to=8, mask_padding=False))
    assert_encoding("t5 layers", encoder.encode(PROMPTS, zero_padding=True, layers=[-1, 1]))
    with pytest.warns(UserWarning, match="truncated"):
        assert_encoding("t5 truncated", encoder.encode(PROMPTS[0], pad_to=3))
    assert "shared.weight" in str(encoder.explain())
    encoder.sleep()
    assert_encoding("t5", encoder.encode(PROMPTS))
    encoder.unload()
    assert_encoding("t5", mb.Encoding(**{field: getattr(out, field) for field in release.ENCODING_FIELDS}))


def test_loading_with_every_argument(mesh):
    options = {"tokenizer": "pipeline/tokenizer_2", "layers": [-2], "quantize": "q8_0", "precision": "exact"}
    model = Path("t5-without-tokenizer")
    encoder = mb.load(model=model, mesh=mesh, policy=Path("policy.toml"), kernel="tile-f32", **options)
    assert_encoding("t5 quantized", encoder.encode(PROMPTS))


def test_clip(mesh):
    encoder = mb.load("pipeline/text_encoder/model.safetensors", mesh)
    assert_encoding("clip", encoder.encode(PROMPTS))


def test_chat(mesh):
    encoder = mb.load("llama", mesh, "heads")
    assert_encoding("llama", encoder.encode(PROMPTS))
    assert_encoding("llama chat", encoder.encode(PROMPTS, chat=True))
    assert_encoding("llama system", encoder.encode(PROMPTS, chat={"system": "at dusk", "enable_thinking": False}))


def test_a_voice(voice):
    release.assert_signatures("voice", voice)
    assert (voice.sample_rate, voice.speakers) == (22050, {})
    ids = release.document("phonemes.json")[SENTENCE]
    plain = voice.synthesize(phoneme_ids=ids, noise_scale=0, noise_w=0, speed=2.0, speaker=0)
    assert_close(plain[::4], release.results()["voice"], 1e-3)
    spoken = voice.speak(text=SENTENCE, speed=2.0, speaker=0, seed=1)
    assert_close(spoken, voice.synthesize(ids, speed=2.0, seed=1))
    assert_close(np.concatenate(list(voice.stream(text=SENTENCE, speed=2.0, speaker=None, seed=1))), spoken, 1e-3)
    assert not np.array_equal(voice.speak(SENTENCE, speed=2.0, seed=2), spoken)


def test_the_codec(mesh, tmp_path):
    codec = mb.load("codec", mesh)
    release.assert_signatures("codec", codec)
    assert codec.sample_rate == 24000
    assert_result("codec audio", codec.decode(CODES))
    assert_result("codec audio", codec.decode(codes=CODES.tolist(), chunked=True))
    assert_result("codec audio", np.concatenate(list(codec.stream(codes=CODES, chunked=False))))
    soundfile.write(tmp_path / "clip.wav", AUDIO, 24000, "FLOAT")
    assert_result("codec codes", codec.encode(AUDIO))
    assert_result("codec codes", codec.encode(tmp_path / "clip.wav"))
    assert_result("codec codes", codec.encode(audio=np.stack([AUDIO, AUDIO], 1), sample_rate=24000))
    assert codec.encode(AUDIO, 12000).shape == (6, 16)


def test_a_diffusers_pipeline(mesh):
    import diffusers
    import torch
    import transformers

    def flux():
        return diffusers.FluxPipeline(
            scheduler=None,
            vae=None,
            transformer=None,
            text_encoder=transformers.CLIPTextModel.from_pretrained("pipeline/text_encoder"),
            text_encoder_2=transformers.T5EncoderModel.from_pretrained("pipeline/text_encoder_2"),
            tokenizer=transformers.PreTrainedTokenizerFast.from_pretrained("pipeline/tokenizer"),
            tokenizer_2=transformers.PreTrainedTokenizerFast.from_pretrained("pipeline/tokenizer_2"),
        )

    @torch.no_grad()
    def embeddings(pipeline):
        with warnings.catch_warnings(action="ignore"):
            return [each.numpy() for each in pipeline.encode_prompt(PROMPTS, max_sequence_length=8)[:2]]

    release.assert_signatures("diffusers", mb)
    expected = embeddings(flux())
    options = {"policy": "tensor", "layers": None, "quantize": None, "precision": "exact", "kernel": "blas"}
    for encoders, replaced in [
        (None, ["text_encoder_2"]),
        ("all", ["text_encoder", "text_encoder_2"]),
        ("text_encoder", ["text_encoder"]),
        (["text_encoder"], ["text_encoder"]),
        ({"text_encoder_2": "t5-without-tokenizer"}, ["text_encoder_2"]),
        ({"text_encoder_2": mb.load("t5-without-tokenizer", mesh)}, ["text_encoder_2"]),
    ]:
        pipeline = flux()
        before = pipeline.components
        assert mb.shard_pipeline(pipeline=pipeline, mesh=mesh, encoders=encoders, **options) is pipeline
        assert sorted(name for name, part in before.items() if getattr(pipeline, name) is not part) == replaced
        for ours, theirs in zip(embeddings(pipeline), expected, strict=True):
            assert_close(ours, theirs)
