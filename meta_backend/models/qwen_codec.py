"""The Qwen3-TTS 12 Hz codec. Each direction is two graphs: the transformer looks much further back than the rest."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import pydantic
from pydantic import PositiveFloat, PositiveInt

from meta_backend.errors import ModelFileError
from meta_backend.formats.checkpoint import Checkpoint
from meta_backend.formats.derived_tensor import DerivedTensor
from meta_backend.graph import head_ops, ops, signal_ops
from meta_backend.graph.tracing import Tensor
from meta_backend.models import rotary
from meta_backend.formats.settings import keys
from meta_backend.models.signal_layers import Layer, Layers, Weights, in_turn, plain, residual

_DILATIONS = (1, 3, 9)


class TransformerSettings(pydantic.BaseModel):
    head_dim: PositiveInt = 64
    theta: PositiveFloat = keys("rope_theta", default=1e4)
    eps: float = keys("rms_norm_eps", "norm_eps", default=1e-5, ge=0)
    window: PositiveInt = keys("sliding_window")
    books: PositiveInt = keys("num_quantizers", default=16)


def _settings(checkpoint: Checkpoint, part: str, window: int) -> TransformerSettings:
    nested = checkpoint.settings.get(f"{part}_config", checkpoint.settings if part == "decoder" else {})
    given = {
        key.removeprefix(f"{checkpoint.declared}."): value for key, value in dict(nested).items() if value is not None
    }
    try:
        return TransformerSettings.model_validate({"sliding_window": window} | given)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise ModelFileError(f"{checkpoint.source} has the bad setting {fault['loc'][0]!r}: {fault['msg']}") from None


def _averaged(sums: np.ndarray, usage: np.ndarray | None = None) -> np.ndarray:
    return sums if usage is None else sums / np.maximum(usage, np.float32(1e-5))[:, None]


def _codebook(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> DerivedTensor:
    """qwen3-tts.cpp has divided it by its usage already."""
    usage = f"{name.rpartition('.')[0]}.cluster_usage"
    divisors = [] if checkpoint.declared == "qwen3-tts-tokenizer" else [checkpoint.require(usage, shape[:1])]
    return DerivedTensor(shape, _averaged, (checkpoint.require(name, shape), *divisors))


def _transformer(
    layers: Layers,
    name: str,
    width: int,
    s: TransformerSettings,
    norm: Callable[[str], Layer],
    mlp: Callable[[str], Layer],
) -> Layer:
    inner = layers.outputs_of(f"{name}.0.self_attn.q_proj")
    if inner % s.head_dim or s.head_dim % 2:
        raise ModelFileError(f"{layers.checkpoint.source} is mislabelled: {name} has no heads of {s.head_dim}")
    speeds, blocks = rotary.Rotation(rope_theta=s.theta).frequencies(s.head_dim), []
    for block in (f"{name}.{index}" for index in range(layers.count(f"{name}.{{}}.input_layernorm.weight"))):
        projections = [layers.conv(f"{block}.self_attn.{part}_proj", width, inner, biased=False) for part in "qkv"]
        output = layers.conv(f"{block}.self_attn.o_proj", inner, width, biased=False)
        after = in_turn(output, layers.scale(f"{block}.self_attn_layer_scale.scale", width))
        scale = layers.scale(f"{block}.mlp_layer_scale.scale", width)
        rest = residual(norm(f"{block}.post_attention_layernorm"), mlp(f"{block}.mlp"), scale)
        blocks.append((norm(f"{block}.input_layernorm"), projections, after, rest))

    def run(w: Weights, x: Tensor) -> Tensor:
        length = x.shape[0]
        turns, mask = ops.constant(rotary.turns(np.arange(length), speeds), x), ops.constant(np.zeros(length), x)
        bias = head_ops.causal_bias(x, [length], inner // s.head_dim, s.window)
        options: dict[str, Any] = {"lengths": [length], "scale": s.head_dim**-0.5, "causal": True, "window": s.window}
        for before, projections, after, rest in blocks:
            h = before(w, x)
            q, k, v = (projection(w, h) for projection in projections)
            h = head_ops.attention(
                head_ops.rope(q, turns, False), head_ops.rope(k, turns, False), v, bias, mask, **options
            )
            x = rest(w, x + after(w, h))
        return x

    return run


class CodecDecoder:
    """`latent` takes the codes of each book as an input of its own, and `sound` gives `hop` samples for each frame."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._layers = layers = Layers(checkpoint)
        s, groups = (
            _settings(checkpoint, "decoder", window=72),
            ("decoder.quantizer.rvq_first", "decoder.quantizer.rvq_rest"),
        )
        book = "{}.vq.layers.{}._codebook.embedding_sum"
        self.books, (self.book_size, book_width) = s.books, checkpoint.shape(book.format(groups[0], 0), 2)
        self._groups = []
        for group, count in zip(groups, (1, s.books - 1), strict=True):
            names = []
            for index in range(count):
                names.append(book.format(group, index))
                layers.weights[names[-1]] = _codebook(checkpoint, names[-1], (self.book_size, book_width))
            self._groups.append((names, layers.conv(f"{group}.output_proj", book_width, biased=False)))

        name, self.width = "decoder.pre_transformer", layers.outputs_of("decoder.pre_conv.conv")
        hidden = layers.outputs_of(f"{name}.input_proj")
        norm = functools.partial(layers.rms_norm, channels=hidden, eps=s.eps)
        self._transform = in_turn(
            layers.conv("decoder.pre_conv.conv", layers.outputs_of(f"{groups[0]}.output_proj"), causal=True),
            layers.conv(f"{name}.input_proj", self.width),
            _transformer(layers, f"{name}.layers", hidden, s, norm, functools.partial(self._gated, width=hidden)),
            norm(f"{name}.norm"),
            layers.conv(f"{name}.output_proj", hidden, self.width),
        )

        self.hop, channels = 1, layers.outputs_of("decoder.decoder.0.conv")
        stages = [
            self._widening(f"decoder.upsample.{i}") for i in range(layers.count("decoder.upsample.{}.0.conv.weight"))
        ]
        stages.append(layers.conv("decoder.decoder.0.conv", self.width, causal=True))
        count = layers.count("decoder.decoder.{}.block.0.alpha", first=1)
        stages += [self._block(f"decoder.decoder.{1 + index}.block", channels >> index) for index in range(count)]
        stages.append(layers.snake(f"decoder.decoder.{count + 1}", channels >> count))
        stages.append(layers.conv(f"decoder.decoder.{count + 2}.conv", channels >> count, 1, causal=True))
        self._sound, self.weights = in_turn(*stages), layers.weights

    def latent(self, w: Weights, **books: Tensor) -> Tensor:
        codes, sums = iter(books.values()), []
        for names, project in self._groups:
            found = [ops.embedding(next(codes), w[name]) for name in names]
            sums += [project(w, functools.reduce(operator.add, found))] if found else []
        return self._transform(w, functools.reduce(operator.add, sums))

    def sound(self, w: Weights, latent: Tensor) -> Tensor:
        return self._sound(w, latent)

    def _gated(self, name: str, width: int) -> Layer:
        hidden = self._layers.outputs_of(f"{name}.gate_proj")
        gate, up = (self._layers.conv(f"{name}.{part}_proj", width, hidden, biased=False) for part in ("gate", "up"))
        down = self._layers.conv(f"{name}.down_proj", hidden, width, biased=False)
        return lambda w, x: down(w, ops.silu(gate(w, x)) * up(w, x))

    def _upsampling(self, name: str, channels: int, out: int, taps: int) -> Layer:
        rate = self._layers.checkpoint.shape(f"{name}.weight", 3)[2] // taps
        self.hop *= rate
        return self._layers.transposed(name, channels, out, rate, causal=True)

    def _widening(self, name: str) -> Layer:
        layers, width, hidden = self._layers, self.width, self._layers.outputs_of(f"{name}.1.pwconv1")
        convnext = residual(
            layers.depthwise(f"{name}.1.dwconv.conv", width, causal=True),
            layers.layer_norm(f"{name}.1.norm", width, 1e-6),
            layers.conv(f"{name}.1.pwconv1", width),
            plain(ops.gelu),
            layers.conv(f"{name}.1.pwconv2", hidden, width),
            layers.scale(f"{name}.1.gamma", width),
        )
        return in_turn(self._upsampling(f"{name}.0.conv", width, width, taps=1), convnext)

    def _block(self, name: str, channels: int) -> Layer:
        layers, out = self._layers, channels // 2
        units = (
            residual(
                layers.snake(f"{name}.{index}.act1", out),
                layers.conv(f"{name}.{index}.conv1.conv", out, out, dilation=dilation, causal=True),
                layers.snake(f"{name}.{index}.act2", out),
                layers.conv(f"{name}.{index}.conv2.conv", out, out, causal=True),
            )
            for index, dilation in enumerate(_DILATIONS, 2)
        )
        return in_turn(
            layers.snake(f"{name}.0", channels), self._upsampling(f"{name}.1.conv", channels, out, taps=2), *units
        )


class CodecEncoder:
    """Mimi's front half. `features` has a row for each `hop` samples, and `points` for each `stride` of those."""

    def __init__(self, checkpoint: Checkpoint, books: int) -> None:
        self._layers = layers = Layers(checkpoint)
        name, s, elu = "encoder.encoder.layers", _settings(checkpoint, "encoder", window=250), plain(signal_ops.elu)
        channels, count = layers.outputs_of(f"{name}.0.conv"), layers.count(f"{name}.{{}}.block.1.conv.weight", 1, 3)
        self.hop, stages = 1, [layers.conv(f"{name}.0.conv", 1, causal=True)]
        for index in range(1, 3 * count, 3):
            first, second = (f"{name}.{index}.block.{place}.conv" for place in (1, 3))
            narrow = layers.conv(first, channels, causal=True)
            down, stride = layers.strided(f"{name}.{index + 2}.conv", channels, 2 * channels)
            stages += [
                residual(elu, narrow, elu, layers.conv(second, layers.outputs_of(first), channels, causal=True)),
                elu,
                down,
            ]
            self.hop, channels = self.hop * stride, 2 * channels
        self.width = width = layers.outputs_of(f"{name}.{3 * count + 2}.conv")
        self._features = in_turn(*stages, elu, layers.conv(f"{name}.{3 * count + 2}.conv", channels, causal=True))

        norm = functools.partial(layers.layer_norm, channels=width, eps=s.eps)
        down, self.stride = layers.strided("encoder.downsample.conv", width, width, biased=False, repeat_edges=True)
        self._points = in_turn(
            _transformer(layers, "encoder.encoder_transformer.layers", width, s, norm, self._mlp), down
        )
        self._projections, self._books = [], []
        for group, size in (("semantic", 1), ("acoustic", books - 1)):
            name = f"encoder.quantizer.{group}_residual_vector_quantizer"
            shape = (
                checkpoint.shape(f"{name}.layers.0.codebook.embed_sum", 2)[0],
                layers.outputs_of(f"{name}.input_proj"),
            )
            self._projections.append(layers.conv(f"{name}.input_proj", width, biased=False))
            self._books.append(
                [_codebook(checkpoint, f"{name}.layers.{i}.codebook.embed_sum", shape) for i in range(size)]
            )
        self.weights = layers.weights

    def features(self, w: Weights, audio: Tensor) -> Tensor:
        return self._features(w, audio)

    def points(self, w: Weights, features: Tensor) -> tuple[Tensor, ...]:
        x = self._points(w, features)
        return tuple(project(w, x) for project in self._projections)

    def quantize(self, points: list[np.ndarray]) -> np.ndarray:
        """In each group, every book takes the nearest row to what those before it left over."""
        codes = []
        for rest, books in zip(points, self._books, strict=True):
            for book in map(DerivedTensor.array, books):
                codes.append(np.argmin((book * book).sum(1) - 2 * rest @ book.T, 1))
                rest = rest - book[codes[-1]]
        return np.stack(codes, 1)

    def _mlp(self, name: str) -> Layer:
        up, hidden = self._layers.conv(f"{name}.fc1", self.width, biased=False), self._layers.outputs_of(f"{name}.fc1")
        return in_turn(up, plain(ops.gelu), self._layers.conv(f"{name}.fc2", hidden, self.width, biased=False))
