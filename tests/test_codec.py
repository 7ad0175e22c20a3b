"""The Qwen3-TTS codec through real actors, against qwen-tts with seeded weights."""

import functools
import json
import re

import numpy as np
import pytest
import soundfile
import soxr
import torch
import transformers
from file_forms import renamed, save_gguf
from safetensors.torch import load_file
from support import peak_above_idle, relative_error, worst_window_db

import meta_backend as mb
from meta_backend.cli.main import main
from meta_backend.formats.audio_file import mono
from meta_backend.tasks import codec as codec_module


@pytest.fixture(scope="module")
def made(seeded_codec):
    return seeded_codec


@pytest.mark.parametrize("devices", [1, 2, 3])
@pytest.mark.parametrize("size", ["real", "small"])
def test_equals_qwen_tts(meshes, made, size, devices):
    folder, expected = made(size)
    codec = mb.load(folder, meshes(devices))
    assert 0.01 < expected["whole"].std() < 0.7  # neither silent nor clipped
    assert worst_window_db(codec.decode(expected["codes"]), expected["whole"]) >= 60
    codes = codec.encode(expected["audio"])
    assert codes.shape == expected["encoded"].shape
    assert len(np.unique(codes)) > 30
    assert (codes == expected["encoded"]).mean() >= 0.99


def test_chunking_streaming_and_one_frame(meshes, made):
    folder, expected = made("small")
    codec, codes = mb.load(folder, meshes(3)), expected["codes"]
    assert worst_window_db(expected["chunked"], expected["whole"]) < 50
    assert worst_window_db(codec.decode(codes, chunked=True), expected["chunked"]) >= 60
    assert worst_window_db(np.concatenate(list(codec.stream(codes))), expected["whole"]) >= 60
    assert worst_window_db(codec.decode(codes[:1]), expected["whole"][:96]) >= 60


def test_long_audio_keeps_the_encoders_window(meshes, made, monkeypatch):
    """qwen-tts's transformers applies that window only under flash attention, so a newer one is the reference."""
    monkeypatch.setattr(codec_module, "_POINT_FRAMES", 40)
    folder, audio = made("small")[0], np.random.default_rng(0).normal(size=24000 * 25).astype(np.float32) / 3
    config = transformers.MimiConfig(**json.loads((folder / "config.json").read_text())["encoder_config"])
    tensors = {n.removeprefix("encoder."): x for n, x in load_file(folder / "model.safetensors").items() if n[0] == "e"}
    model = transformers.MimiModel.from_pretrained(None, config=config, state_dict=tensors)
    with torch.no_grad():
        expected = model.eval().encode(torch.tensor(audio[None, None]), num_quantizers=16).audio_codes[0].T.numpy()
    assert (mb.load(folder, meshes(2)).encode(audio) == expected).mean() >= 0.99


TO_QWEN3_TTS_CPP = {
    r"^encoder\.encoder\.layers\.(\d+)\.block\.(\d+)\.conv": r"tok_enc.res.\1.blk.\2",
    r"^encoder\.encoder\.layers\.(\d+)\.conv": r"tok_enc.conv.\1",
    r"^encoder\.encoder_transformer\.layers": "tok_enc.blk",
    r"^encoder\.downsample\.conv": "tok_enc.downsample",
    r"^encoder\.quantizer\.(\w+?)_residual_vector_quantizer(\.layers)?": r"tok_enc.vq_\1",
    r"^decoder\.quantizer\.rvq_(\w+)(\.vq\.layers)?": r"tok_dec.vq_\1",
    r"_?codebook\.embed\w*_sum": "codebook",
    r"^decoder\.pre_conv\.conv": "tok_dec.pre_conv",
    r"^decoder\.pre_transformer": "tok_dec.pre_tfm",
    r"pre_tfm\.layers": "pre_tfm.blk",
    r"^decoder\.upsample\.(\d)\.\d": r"tok_dec.upsample.\1",
    r"^decoder\.decoder\.5": "tok_dec.dec.5.snake",
    r"^decoder\.decoder": "tok_dec.dec",
    r"block\.0": "snake",
    r"block\.1\.conv": "conv_t",
    r"\.block\.": ".res.",
    r"(conv\d|dwconv)\.conv": r"\1",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.(\w)_proj": r"attn_\1",
    r"self_attn_layer_scale\.scale": "attn_scale",
    r"mlp_layer_scale\.scale": "ffn_scale",
    r"mlp\.(\w+)_proj": r"ffn_\1",
    r"mlp\.fc1": "ffn_up",
    r"mlp\.fc2": "ffn_down",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
}


def test_both_kinds_of_gguf(meshes, made, tmp_path):
    folder, expected = made("small")
    tensors, codes, audio = (
        load_file(folder / "model.safetensors"),
        expected["codes"][:40],
        expected["whole"][: 40 * 96],
    )
    divided = {name: x for name, x in tensors.items() if not name.endswith(("cluster_usage", "initialized"))}
    for name in [name for name in divided if name.endswith("_sum")]:
        divided[name] = divided[name] / tensors[re.sub(r"\w+$", "cluster_usage", name)][:, None]
    save_gguf(renamed(divided, TO_QWEN3_TTS_CPP), tmp_path / "a.gguf", architecture="qwen3-tts-tokenizer")
    codec = mb.load(tmp_path / "a.gguf", meshes(2))
    assert worst_window_db(codec.decode(codes), audio) >= 60
    assert (codec.encode(expected["audio"]) == expected["encoded"]).mean() >= 0.99

    kind, decoder = "qwen3-tts-decoder-12hz", {n.removeprefix("decoder."): x for n, x in tensors.items() if n[0] == "d"}
    save_gguf(decoder, tmp_path / "b.gguf", architecture=kind, metadata={f"{kind}.head_dim": 64})
    codec = mb.load(tmp_path / "b.gguf", meshes(2))
    assert worst_window_db(codec.decode(codes), audio) >= 60
    with pytest.raises(mb.ModelFileError, match="has only the decoder"):
        codec.encode(expected["audio"])
    save_gguf(renamed(decoder, {"^pre_conv": "stem"}), tmp_path / "c.gguf", architecture=kind)
    with pytest.raises(
        mb.ModelFileError, match=r"lacks the tensor 'decoder\.pre_conv.*no known name.*stem\.conv\.weight"
    ):
        mb.load(tmp_path / "c.gguf", meshes(2))


def test_a_stream_ten_times_as_long_needs_no_more_memory(made, monkeypatch):
    monkeypatch.setattr(codec_module, "SOUND_FRAMES", 7)  # so that the short stream fills its windows too
    folder, expected = made("real")
    with mb.Mesh("cpu") as mesh:
        codec, codes = mb.load(folder, mesh), expected["codes"]
        short, long = peak_above_idle(mesh, [functools.partial(codec.decode, np.tile(codes, (n, 1))) for n in (2, 20)])
    assert long <= 1.2 * short


@pytest.mark.parametrize(
    ("rate", "channels", "kind", "subtype"),
    [(8000, 1, "WAV", "PCM_U8"), (44100, 2, "WAV", "PCM_24"), (48000, 6, "WAV", "FLOAT"), (16000, 2, "FLAC", "PCM_16")],
)
def test_audio_in_any_form(tmp_path, rate, channels, kind, subtype):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate) * np.hanning(rate) / 2

    samples = tone(rate)[:, None] * np.linspace(0.5, 1.5, channels + 2)[1:-1]
    soundfile.write(tmp_path / "clip", samples, rate, subtype, format=kind)
    assert relative_error(mono(tmp_path / "clip", None, 24000), tone(24000)) < (0.03 if "8" in subtype else 1e-3)
    assert relative_error(mono(np.int16(samples * 32768), rate, 24000), tone(24000)) < 1e-3


def test_bad_requests(meshes, made):
    codec = mb.load(made("small")[0], meshes(1))
    for codes, message in (
        (np.full((2, 16), 64), "holds 64.*0 to 63"),
        (np.full((2, 16), -1), "holds -1"),
        (np.zeros((16, 2), int), r"\[frames, 16\]"),
        (np.zeros((2, 16)), "must be integers"),
    ):
        with pytest.raises(mb.InputError, match=message):
            codec.stream(codes)
    for audio, message in (
        ([], "give some samples"),
        ([np.nan], "finite floats"),
        (np.zeros((2, 999)), r"\[time, channels\]"),
        (__file__, "convert it to WAV"),
    ):
        with pytest.raises(mb.InputError, match=message):
            codec.encode(audio)


def test_plan(made, capsys):
    command = ["plan", str(made("small")[0]), "--devices", "2xcpu"]
    assert main(command) == 0
    assert re.search(r"policy: time.*sound: latent +F32 +64 x 40 +overlapping", capsys.readouterr().out, re.DOTALL)
    assert main([*command, "--tokens", "9"]) == 2
    assert "--tokens is for text encoders" in capsys.readouterr().err


def test_the_commands(meshes, made, tmp_path):
    (folder, expected), clip, codes, out = (
        made("small"),
        *(str(tmp_path / name) for name in ("i.wav", "c.npy", "o.wav")),
    )
    soundfile.write(clip, soxr.resample(expected["audio"], 24000, 44100), 44100, "FLOAT")
    codec = mb.load(folder, meshes(1))
    assert main(["encode-audio", str(folder), clip, "-o", codes]) == 0
    np.testing.assert_array_equal(np.load(codes), codec.encode(clip))
    assert main(["decode-audio", str(folder), codes, "-o", out]) == 0
    np.testing.assert_allclose(soundfile.read(out)[0], codec.decode(np.load(codes)), atol=1e-4)
    assert main(["decode-audio", str(folder), clip, "-o", out]) == 2
