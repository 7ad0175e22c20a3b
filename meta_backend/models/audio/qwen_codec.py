"""The Qwen3-TTS 12 Hz codec. Each direction is two graphs: the transformer looks much further back than the rest."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from meta_backend import ops
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.checkpoints.settings import bad_setting
from meta_backend.io.tensors.derived_tensor import DerivedTensor
from meta_backend.ir.tracing import Tensor
from meta_backend.models import rotary
from meta_backend.models.attention import attend, split_heads
from meta_backend.models.audio.codec_settings import (
    CPP_ARCHITECTURE,
    SAMPLE_RATE,
    CodecDecoderSettings,
    CodecEncoderSettings,
    TransformerSettings,
    check_sizes,
)
from meta_backend.models.audio.signal_layers import Layer, Layers, Weights, in_turn, plain, residual

_DILATIONS = (1, 3, 9)
_USUAL_HEAD_DIM = 64


def _averaged(sums: np.ndarray, usage: np.ndarray | None = None) -> np.ndarray:
    return sums if usage is None else sums / np.maximum(usage, np.float32(1e-5))[:, None]


def _codebook(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> DerivedTensor:
    """A checkpoint holds sums of vectors, and how often each was used. The C++ ports store the quotients."""
    usage = f"{name.rpartition('.')[0]}.cluster_usage"
    divisors = [] if checkpoint.declared == CPP_ARCHITECTURE else [checkpoint.require(usage, shape[:1])]
    return DerivedTensor(shape, _averaged, (checkpoint.require(name, shape), *divisors))


def _head_dim(settings: TransformerSettings, source: str, inner: int) -> int:
    """The width of a head, for attention whose heads are `inner` wide together."""
    heads = settings.num_attention_heads
    head_dim = settings.head_dim or (inner // heads if heads else _USUAL_HEAD_DIM)
    if not head_dim or inner % head_dim or head_dim % 2 or heads not in (None, inner // head_dim):
        raise bad_setting(
            source, "head_dim or num_attention_heads", f"head_dim must be even, and their product must be {inner}"
        )
    return head_dim


def _transformer(
    layers: Layers,
    name: str,
    width: int,
    settings: TransformerSettings,
    source: str,
    norm: Callable[[str], Layer],
    mlp: Callable[[str], Layer],
) -> Layer:
    inner = layers.outputs_of(f"{name}.0.self_attn.q_proj")
    head_dim = _head_dim(settings, source, inner)
    heads = inner // head_dim
    depth = layers.count(f"{name}.{{}}.input_layernorm.weight")
    check_sizes(settings, source, hidden_size=width, num_hidden_layers=depth, num_key_value_heads=heads)
    if (window := settings.sliding_window) is None:
        raise bad_setting(source, "sliding_window", "attention must have a limit")
    frequencies = rotary.Rotation(rope_theta=settings.rope_theta).frequencies(head_dim)
    blocks = []
    for block in (f"{name}.{index}" for index in range(depth)):
        projections = [layers.conv(f"{block}.self_attn.{part}_proj", width, inner, biased=False) for part in "qkv"]
        output = layers.conv(f"{block}.self_attn.o_proj", inner, width, biased=False)
        after = in_turn(output, layers.scale(f"{block}.self_attn_layer_scale.scale", width))
        scale = layers.scale(f"{block}.mlp_layer_scale.scale", width)
        rest = residual(norm(f"{block}.post_attention_layernorm"), mlp(f"{block}.mlp"), scale)
        blocks.append((norm(f"{block}.input_layernorm"), projections, after, rest))

    def run(w: Weights, x: Tensor) -> Tensor:
        cos, sin = rotary.tables(np.arange(len(x)), frequencies, like=x)
        for before, projections, after, rest in blocks:
            h = before(w, x)
            q, k, v = (split_heads(projection(w, h), head_dim) for projection in projections)
            h = attend(ops.rope(q, cos, sin), ops.rope(k, cos, sin), v, causal=True, window=window)
            x = rest(w, x + after(w, h))
        return x

    return run


class CodecDecoder:
    """`latent` takes the codes of each book as an input of its own, and `sound` gives `hop` samples for each frame."""

    def __init__(self, checkpoint: Checkpoint, settings: CodecDecoderSettings) -> None:
        self._layers = layers = Layers(checkpoint)
        source = f"the decoder of {checkpoint.source}"
        groups = ("decoder.quantizer.rvq_first", "decoder.quantizer.rvq_rest")
        book = "{}.vq.layers.{}._codebook.embedding_sum"
        self.book_size, book_width = checkpoint.shape(book.format(groups[0], 0), 2)
        self.books = 1 + layers.count(book.format(groups[1], "{}"))
        self._groups = []
        for group, count in zip(groups, (1, self.books - 1), strict=True):
            names = []
            for index in range(count):
                names.append(book.format(group, index))
                layers.weights[names[-1]] = _codebook(checkpoint, names[-1], (self.book_size, book_width))
            self._groups.append((names, layers.conv(f"{group}.output_proj", book_width, biased=False)))

        name, self.width = "decoder.pre_transformer", layers.outputs_of("decoder.pre_conv.conv")
        hidden = layers.outputs_of(f"{name}.input_proj")
        norm = functools.partial(layers.rms_norm, channels=hidden, eps=settings.eps)
        mlp = functools.partial(self._gated, width=hidden)
        self._transform = in_turn(
            layers.conv("decoder.pre_conv.conv", layers.outputs_of(f"{groups[0]}.output_proj"), causal=True),
            layers.conv(f"{name}.input_proj", self.width),
            _transformer(layers, f"{name}.layers", hidden, settings, source, norm, mlp),
            norm(f"{name}.norm"),
            layers.conv(f"{name}.output_proj", hidden, self.width),
        )

        self._rates: list[int] = []
        channels = layers.outputs_of("decoder.decoder.0.conv")
        stages = [
            self._widening(f"decoder.upsample.{i}") for i in range(layers.count("decoder.upsample.{}.0.conv.weight"))
        ]
        widenings = len(stages)
        stages.append(layers.conv("decoder.decoder.0.conv", self.width, causal=True))
        count = layers.count("decoder.decoder.{}.block.0.alpha", first=1)
        stages += [self._block(f"decoder.decoder.{1 + index}.block", channels >> index) for index in range(count)]
        stages.append(layers.snake(f"decoder.decoder.{count + 1}", channels >> count))
        stages.append(layers.conv(f"decoder.decoder.{count + 2}.conv", channels >> count, 1, causal=True))
        self._sound, self.weights = in_turn(*stages), layers.weights
        self.hop = math.prod(self._rates)
        check_sizes(
            settings,
            source,
            codebook_dim=2 * book_width,
            codebook_size=self.book_size,
            decoder_dim=channels,
            intermediate_size=layers.outputs_of(f"{name}.layers.0.mlp.gate_proj"),
            latent_dim=self.width,
            num_quantizers=self.books,
            upsample_rates=self._rates[widenings:],
            upsampling_ratios=self._rates[:widenings],
        )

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
        self._rates.append(rate)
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

    def __init__(self, checkpoint: Checkpoint, settings: CodecEncoderSettings, books: int) -> None:
        self._layers = layers = Layers(checkpoint)
        source = f"the encoder of {checkpoint.source}"
        name, elu = "encoder.encoder.layers", plain(ops.elu)
        channels = filters = layers.outputs_of(f"{name}.0.conv")
        count = layers.count(f"{name}.{{}}.block.1.conv.weight", 1, 3)
        strides, stages = [], [layers.conv(f"{name}.0.conv", 1, causal=True)]
        for index in range(1, 3 * count, 3):
            first, second = (f"{name}.{index}.block.{place}.conv" for place in (1, 3))
            narrow = layers.conv(first, channels, causal=True)
            down, stride = layers.strided(f"{name}.{index + 2}.conv", channels, 2 * channels)
            stages += [
                residual(elu, narrow, elu, layers.conv(second, layers.outputs_of(first), channels, causal=True)),
                elu,
                down,
            ]
            strides.append(stride)
            channels *= 2
        self.hop = math.prod(strides)
        self.width = width = layers.outputs_of(f"{name}.{3 * count + 2}.conv")
        self._features = in_turn(*stages, elu, layers.conv(f"{name}.{3 * count + 2}.conv", channels, causal=True))
        check_sizes(
            settings,
            source,
            compress=filters // layers.outputs_of(f"{name}.1.block.1.conv"),
            kernel_size=checkpoint.shape(f"{name}.0.conv.weight", 3)[2],
            last_kernel_size=checkpoint.shape(f"{name}.{3 * count + 2}.conv.weight", 3)[2],
            num_filters=filters,
            residual_kernel_size=checkpoint.shape(f"{name}.1.block.1.conv.weight", 3)[2],
            upsampling_ratios=strides[::-1],
        )

        norm = functools.partial(layers.layer_norm, channels=width, eps=settings.eps)
        down, self.stride = layers.strided("encoder.downsample.conv", width, width, biased=False, repeat_edges=True)
        self._points = in_turn(
            _transformer(layers, "encoder.encoder_transformer.layers", width, settings, source, norm, self._mlp), down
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
        check_sizes(
            settings,
            source,
            codebook_dim=shape[1],
            codebook_size=shape[0],
            frame_rate=SAMPLE_RATE / (self.hop * self.stride),
            intermediate_size=layers.outputs_of("encoder.encoder_transformer.layers.0.mlp.fc1"),
            valid_quantizers=books,
            vector_quantization_hidden_dimension=shape[1],
        )
        if (settings.num_quantizers or books) < books:
            raise bad_setting(source, "num_quantizers", f"the decoder needs {books} codebooks")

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
