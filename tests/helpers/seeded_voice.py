"""A Piper voice with a medium one's layers and seeded weights, for a host that can download none."""

import numpy as np

from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.checkpoints.piper_voice import VoiceFile, VoiceSettings
from meta_backend.io.tensors.lazy_tensor import ArrayTensor


def seeded_voice():
    rng, tensors, steps, width = np.random.default_rng(0), {}, {}, 192

    def add(name, shape, spread, mean=0):
        tensors[name] = ArrayTensor.copy_of(name, np.float32(rng.normal(mean, spread, shape)))

    def conv(name, out, channels, taps=1, step=1, gain=0.7):
        add(f"{name}.weight", (out, channels, taps), gain * (channels * taps) ** -0.5)
        add(f"{name}.bias", out, 0.05)
        steps[f"{name}.weight"] = step

    def norm(name):
        add(f"{name}.gamma", width, 0.1, 1)
        add(f"{name}.beta", width, 0.1)

    add("enc_p.emb.weight", (256, width), width**-0.5)
    add("emb_g.weight", (2, 16), 1)
    for i in range(6):
        for part in "qkvo":
            conv(f"enc_p.encoder.attn_layers.{i}.conv_{part}", width, width)
        for part in "kv":
            add(f"enc_p.encoder.attn_layers.{i}.emb_rel_{part}", (1, 9, width // 2), 0.1)
        for part, shape in ((1, (4 * width, width)), (2, (width, 4 * width))):
            conv(f"enc_p.encoder.ffn_layers.{i}.conv_{part}", *shape, 3)
            norm(f"enc_p.encoder.norm_layers_{part}.{i}")
    conv("enc_p.proj", 2 * width, width)

    for name, inputs, outputs in (("dp", width, width), *((f"dp.flows.{i}", 1, 29) for i in (3, 5, 7))):
        conv(f"{name}.pre", width, inputs)
        conv(f"{name}.proj", outputs, width)
        for i in range(3):
            conv(f"{name}.convs.convs_sep.{i}", width, 1, 3, 3**i)
            conv(f"{name}.convs.convs_1x1.{i}", width, width)
            for part in (1, 2):
                norm(f"{name}.convs.norms_{part}.{i}")
    add("dp.flows.0.m", (2, 1), 0.1, -0.5)
    add("dp.flows.0.logs", (2, 1), 0.1, 0.5)
    conv("dp.cond", width, 16)

    for name in (f"flow.flows.{i}" for i in (0, 2, 4, 6)):
        conv(f"{name}.pre", width, width // 2)
        conv(f"{name}.post", width // 2, width)
        conv(f"{name}.enc.cond_layer", 8 * width, 16)
        for i in range(4):
            conv(f"{name}.enc.in_layers.{i}", 2 * width, width, 5)
            conv(f"{name}.enc.res_skip_layers.{i}", width * (1 + (i < 3)), width)

    conv("dec.conv_pre", 256, width, 7)
    conv("dec.cond", 256, 16)
    for i, (channels, stride) in enumerate(((128, 8), (64, 8), (32, 4))):
        add(f"dec.ups.{i}.weight", (2 * channels, channels, 2 * stride), (4 * channels) ** -0.5)
        add(f"dec.ups.{i}.bias", channels, 0.05)
        steps[f"dec.ups.{i}.weight"] = stride
        for block, (taps, dilations) in enumerate(((3, (1, 2)), (5, (2, 6)), (7, (3, 12)))):
            for unit, dilation in enumerate(dilations):
                conv(f"dec.resblocks.{3 * i + block}.convs.{unit}", channels, channels, taps, dilation)
    conv("dec.conv_post", 1, 32, 7, gain=0.3)
    del tensors["dec.conv_post.bias"]
    settings = VoiceSettings.model_validate({"audio": {"sample_rate": 22050}, "phoneme_id_map": {}})
    return VoiceFile(Checkpoint("seeded", tensors=tensors), steps, settings)
