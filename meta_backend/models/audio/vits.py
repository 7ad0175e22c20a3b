"""VITS, as Piper trains it. Its parts are separate graphs, because the durations decide the length between them."""

import functools
import operator
from collections import ChainMap
from collections.abc import Callable

import numpy as np

from meta_backend import ops
from meta_backend.errors import ModelFileError
from meta_backend.io.checkpoints.piper_onnx import PHONEME_TABLE
from meta_backend.io.checkpoints.piper_voice import VoiceFile
from meta_backend.ir.tracing import Tensor
from meta_backend.models.attention import attend, split_heads
from meta_backend.models.audio.signal_layers import Layer, Layers, Weights, in_turn, plain, residual

SPEAKER_INPUTS = ("duration_voice", "flow_voice", "decoder_voice")
_NORM_PARTS = ("gamma", "beta")
_FORWARDS, _BACKWARDS = slice(None), slice(None, None, -1)
_SLOPE, _LAST_SLOPE = 0.1, 0.01

Voiced = Callable[[Weights, Tensor, Tensor | None], Tensor]
"""A layer that also takes its share of the speaker's vector, if there is one."""


class Vits:
    def __init__(self, file: VoiceFile) -> None:
        self._file, self._layers = file, (layers := Layers(file.checkpoint))
        found = file.checkpoint
        self.symbols, self.width = found.shape(PHONEME_TABLE, 2)
        self.channels = layers.outputs_of("enc_p.proj") // 2
        self.speakers = found.shape("emb_g.weight", 2)[0] if "emb_g.weight" in found else 1

        self._table = layers.stored(PHONEME_TABLE, self.symbols, self.width)
        blocks = range(layers.count("enc_p.encoder.attn_layers.{}.emb_rel_k"))
        self._encoder = in_turn(*map(self._encoder_layer, blocks))
        self._statistics = layers.conv("enc_p.proj", self.width, 2 * self.channels)

        self.duration_width = inner = layers.outputs_of("dp.pre")
        self._duration_in = layers.conv("dp.pre", self.width)
        self._duration_out = in_turn(self._separable("dp.convs"), layers.conv("dp.proj", inner, inner))
        # The first spline is never used when speaking.
        numbers = [3 + 2 * index for index in reversed(range(layers.count("dp.flows.{}.pre.weight", 3, 2)))]
        self.splines = [self._spline(f"dp.flows.{number}") for number in numbers]
        self.duration_mean, self.duration_log_scale = (
            found.floats(f"dp.flows.0.{p}", (2, 1))[0] for p in ("m", "logs")
        )

        couplings = range(layers.count("flow.flows.{}.pre.weight", 0, 2))
        if len(couplings) % 2 or not couplings or not blocks or not self.splines:
            raise ModelFileError(
                f"{found.source} lacks some of a Piper voice's layers; it is damaged or of another kind"
            )
        self._flows = [f"flow.flows.{2 * index}" for index in reversed(couplings)]
        self._couplings = [self._coupling(name, flipped=index % 2 == 0) for index, name in enumerate(self._flows)]
        half = self.channels // 2
        self._decoder_in = [
            layers.conv("dec.conv_pre", self.channels, inputs=slice(half), part=".0"),
            layers.conv("dec.conv_pre", self.channels, inputs=slice(half, None), part=".1", biased=False),
        ]
        self._decoder, self.hop = self._upsampler()
        self.weights = layers.weights

    def speaker_vectors(self, speaker: int) -> dict[str, np.ndarray]:
        """What the speaker adds to each part. A voice with one has none."""
        found = self._file.checkpoint
        if "emb_g.weight" not in found:
            return {}
        vector = found.floats("emb_g.weight", found.shape("emb_g.weight", 2))[speaker]

        def projected(name: str) -> np.ndarray:
            out = self._layers.outputs_of(name)
            return found.floats(f"{name}.weight", (out, len(vector), 1))[..., 0] @ vector + found.floats(
                f"{name}.bias", (out,)
            )

        flow = np.stack([projected(f"{name}.enc.cond_layer") for name in self._flows]).reshape(-1, self._flow_width)
        return dict(zip(SPEAKER_INPUTS, (projected("dp.cond"), flow, projected("dec.cond")), strict=True))

    def describe(
        self, w: Weights, ids: Tensor, key_mask: Tensor, mask: Tensor, duration_voice: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """For each phoneme: the means and log scales of its sound, and what its duration is drawn from."""
        w = _with_masks(w, mask=mask, key_mask=key_mask)
        x = self._encoder(w, ops.embedding(ids, w[self._table]) * self.width**0.5)
        h = self._duration_in(w, x)
        return self._statistics(w, x), self._duration_out(w, h if duration_voice is None else h + duration_voice)

    def flow(
        self, w: Weights, low: Tensor, high: Tensor, mask: Tensor, flow_voice: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """From the two halves of each frame's channels as they were drawn, to those that `sound` takes."""
        w = _with_masks(w, mask=mask)
        each = 0 if flow_voice is None else flow_voice.shape[0] // len(self._couplings)
        for index, coupling in enumerate(self._couplings):
            voice = None if flow_voice is None else flow_voice[index * each : (index + 1) * each]
            if index % 2:
                high -= coupling(w, low, voice)
            else:
                low -= coupling(w, high, voice)
        return low, high

    def sound(self, w: Weights, low: Tensor, high: Tensor, decoder_voice: Tensor | None = None) -> Tensor:
        """`hop` samples for each frame, before their tanh."""
        x = self._decoder_in[0](w, low) + self._decoder_in[1](w, high)
        return self._decoder(w, x if decoder_voice is None else x + decoder_voice)

    def _encoder_layer(self, index: int) -> Layer:
        layers, width, name = self._layers, self.width, f"enc_p.encoder.attn_layers.{index}"
        _, offsets, head_dim = shape = self._file.checkpoint.shape(f"{name}.emb_rel_k", 3)
        tables = [
            layers.derived(
                f"{name}.{part}",
                shape[1:],
                np.asarray,
                layers.checkpoint.require(f"{name}.{part}", (1, offsets, head_dim)),
            )
            for part in ("emb_rel_k", "emb_rel_v")
        ]
        q, k, v, out = (layers.conv(f"{name}.conv_{part}", width, width) for part in "qkvo")

        def attention(w: Weights, x: Tensor) -> Tensor:
            query, key, value = (split_heads(project(w, x), head_dim) for project in (q, k, v))
            return attend(query, key, value, w["key_mask"], relative_embeddings=(w[tables[0]], w[tables[1]]))

        ffn, norm = f"enc_p.encoder.ffn_layers.{index}.conv_", f"enc_p.encoder.norm_layers_{{}}.{index}"
        hidden = layers.outputs_of(f"{ffn}1")
        return in_turn(
            residual(attention, out),
            layers.layer_norm(norm.format(1), width, parts=_NORM_PARTS),
            residual(
                _masked,
                layers.conv(f"{ffn}1", width),
                _masked,
                plain(ops.leaky_relu, 0),
                layers.conv(f"{ffn}2", hidden, width),
            ),
            layers.layer_norm(norm.format(2), width, parts=_NORM_PARTS),
        )

    def _separable(self, name: str) -> Layer:
        layers, width = self._layers, self.duration_width
        return in_turn(
            *(
                residual(
                    _masked,
                    layers.depthwise(
                        f"{name}.convs_sep.{index}", width, dilation=self._step(f"{name}.convs_sep.{index}")
                    ),
                    layers.layer_norm(f"{name}.norms_1.{index}", width, parts=_NORM_PARTS),
                    plain(ops.gelu),
                    layers.conv(f"{name}.convs_1x1.{index}", width, width),
                    layers.layer_norm(f"{name}.norms_2.{index}", width, parts=_NORM_PARTS),
                    plain(ops.gelu),
                )
                for index in range(layers.count(f"{name}.convs_sep.{{}}.weight"))
            )
        )

    def _spline(self, name: str) -> Callable[..., Tensor]:
        """A graph for the knots of one spline, from the channel that it leaves alone."""
        before = self._layers.conv(f"{name}.pre", 1, self.duration_width)
        after = in_turn(self._separable(f"{name}.convs"), self._layers.conv(f"{name}.proj", self.duration_width))
        return lambda w, kept, condition, mask: after(_with_masks(w, mask=mask), before(w, kept) + condition)

    def _coupling(self, name: str, flipped: bool) -> Voiced:
        """What to take from one half of the channels, given the other. Their reversal is folded into its filters."""
        layers, half, order = self._layers, self.channels // 2, _BACKWARDS if flipped else _FORWARDS
        self._flow_width = width = layers.outputs_of(f"{name}.pre")
        before = layers.conv(f"{name}.pre", half, inputs=order)
        after = layers.conv(f"{name}.post", width, half, outputs=order)
        count, halves = layers.count(f"{name}.enc.in_layers.{{}}.weight"), (slice(width), slice(-width, None))

        def both(conv: str, out: int) -> list[Layer]:
            parts = halves if out > width else halves[:1]
            return [
                layers.conv(conv, width, out, dilation=self._step(conv), outputs=p, part=f".{i}")
                for i, p in enumerate(parts)
            ]

        gates = [both(f"{name}.enc.in_layers.{index}", 2 * width) for index in range(count)]
        mixers = [both(f"{name}.enc.res_skip_layers.{i}", width if i == count - 1 else 2 * width) for i in range(count)]

        def coupling(w: Weights, given: Tensor, voice: Tensor | None) -> Tensor:
            x, skips = before(w, given), []
            for index, (gate, (*back, skip)) in enumerate(zip(gates, mixers, strict=True)):
                x = _masked(w, x)
                sides = [conv(w, x) for conv in gate]
                if voice is not None:
                    sides = [side + voice[2 * index + i : 2 * index + i + 1] for i, side in enumerate(sides)]
                h = ops.tanh(sides[0]) * ops.sigmoid(sides[1])
                skips.append(skip(w, h))
                x = back[0](w, h) + x if back else x
            return after(w, functools.reduce(operator.add, skips))

        return coupling

    def _upsampler(self) -> tuple[Layer, int]:
        """A stage is the mean of its blocks. The division passes through the leaky ReLU into the next filters."""
        layers, stages, hop = self._layers, [], 1
        channels, count = layers.outputs_of("dec.conv_pre"), layers.count("dec.ups.{}.weight")
        each = (
            layers.count("dec.resblocks.{}.convs.0.weight") or layers.count("dec.resblocks.{}.convs1.0.weight")
        ) // max(count, 1)
        if not each:
            raise ModelFileError(
                f"{layers.checkpoint.source} lacks the decoder of a Piper voice; it is damaged or of another kind"
            )
        for index in range(count):
            stride, channels, hop = self._step(f"dec.ups.{index}"), channels // 2, hop * self._step(f"dec.ups.{index}")
            blocks = [self._block(f"dec.resblocks.{index * each + block}", channels) for block in range(each)]
            stages += [
                plain(ops.leaky_relu, _SLOPE),
                layers.transposed(f"dec.ups.{index}", 2 * channels, channels, stride, gain=1 / each if index else 1),
            ]
            stages.append(functools.partial(_sum_of, blocks))
        last = layers.conv("dec.conv_post", channels, 1, biased=False, gain=1 / each)
        return in_turn(*stages, plain(ops.leaky_relu, _LAST_SLOPE), last), hop

    def _block(self, name: str, channels: int) -> Layer:
        def activated(conv: str) -> Layer:
            return in_turn(
                plain(ops.leaky_relu, _SLOPE),
                self._layers.conv(conv, channels, channels, dilation=self._step(conv)),
            )

        lists = ["convs"] if f"{name}.convs.0.weight" in self._file.checkpoint else ["convs1", "convs2"]
        units = range(self._layers.count(f"{name}.{lists[0]}.{{}}.weight"))
        return in_turn(*(residual(*(activated(f"{name}.{each}.{unit}") for each in lists)) for unit in units))

    def _step(self, conv: str) -> int:
        return self._file.steps.get(f"{conv}.weight", 1)


def _sum_of(blocks: list[Layer], w: Weights, x: Tensor) -> Tensor:
    return functools.reduce(operator.add, (block(w, x) for block in blocks))


def _with_masks(w: Weights, **masks: Tensor) -> Weights:
    """Puts the masks where the layers find them."""
    return ChainMap(masks, w)  # type: ignore[arg-type]


def _masked(w: Weights, x: Tensor) -> Tensor:
    return x * w["mask"]
