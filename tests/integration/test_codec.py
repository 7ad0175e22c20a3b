"""The Qwen3-TTS codec through real actors, against qwen-tts with seeded weights."""

import functools
import json
import re
import shutil

import numpy as np
import pytest
import soundfile
import soxr
import torch
import transformers
from file_forms import renamed, save_gguf
from safetensors.torch import load_file, save_file
from support import peak_above_idle, relative_error, worst_window_db

import meta_backend as mb
from meta_backend.cli.main import main
from meta_backend.io.audio_file import mono
from meta_backend.tasks import codec as codec_module
from meta_backend.tasks.registry import open_model
from testbed import codec_reference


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


def mimi_codes(folder, audio):
    """qwen-tts's transformers applies the encoder's window only under flash attention, so this asks a newer one."""
    config = transformers.MimiConfig(**config_of(folder)["encoder_config"])
    tensors = {n.removeprefix("encoder."): x for n, x in load_file(folder / "model.safetensors").items() if n[0] == "e"}
    model = transformers.MimiModel.from_pretrained(None, config=config, state_dict=tensors)
    with torch.no_grad():
        return model.eval().encode(torch.tensor(audio[None, None]), num_quantizers=16).audio_codes[0].T.numpy()


def test_long_audio_keeps_the_encoders_window(meshes, made, monkeypatch):
    monkeypatch.setattr(codec_module, "_POINT_FRAMES", 40)
    folder, audio = made("small")[0], np.random.default_rng(0).normal(size=24000 * 25).astype(np.float32) / 3
    assert (mb.load(folder, meshes(2)).encode(audio) == mimi_codes(folder, audio)).mean() >= 0.99


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def with_setting(folder, into, key, value):
    """A copy of the model in `folder` with another value for `key`, which may be "outer.inner"."""
    config, (outer, _, inner) = config_of(folder), key.rpartition(".")
    (config[outer] if outer else config)[inner] = value
    into.mkdir()
    (into / "config.json").write_text(json.dumps(config))
    (into / "model.safetensors").symlink_to((folder / "model.safetensors").resolve())
    return into


EFFECTIVE_FIELDS = [
    *(f"decoder_config.{name}" for name in ("rms_norm_eps", "rope_theta", "sliding_window")),
    *(f"encoder_config.{name}" for name in ("norm_eps", "rope_theta", "sliding_window")),
]
OTHER_VALUES = {
    "_frame_rate": 25.0,
    "architectures": ["Other"],
    "attention_dropout": 0.5,
    "dtype": "bfloat16",
    "hidden_act": "relu",
    "model_type": "other",
    "norm_eps": 0.5,
    "pad_mode": "reflect",
    "rms_norm_eps": 0.5,
    "rope_theta": 2.0,
    "sliding_window": 3,
    "transformers_version": "4.0.0",
}
# What qwen-tts reads but does not save, what the published config adds, and rates that would cut a result short.
FURTHER_CHANGES = [
    ("decoder_config.rope_scaling", {"rope_type": "linear", "factor": 4.0}),
    ("encoder_config.rope_scaling", {"type": "linear", "factor": 4.0}),
    ("encoder_config.frame_rate", 25.0),
    ("encoder_config.num_quantizers", 8),
    ("encoder_config.sliding_window", None),
    ("decoder_config.num_semantic_quantizers", 2),
    ("decoder_config.semantic_codebook_size", 4096),
    ("decoder_config.vector_quantization_hidden_dimension", 512),
    ("decode_upsample_rate", 48),
    ("encode_downsample_rate", 3840),
]


def each_field_changed(config, outer=""):
    for name, value in config.items():
        if isinstance(value, dict):
            yield from each_field_changed(value, f"{name}.")
        elif name in OTHER_VALUES:
            yield outer + name, OTHER_VALUES[name]
        elif isinstance(value, bool):
            yield outer + name, not value
        elif isinstance(value, list):
            yield outer + name, [value[0] * 2, *value[1:]]
        else:
            yield outer + name, type(value)(value / 2) or 2


@pytest.mark.filterwarnings("error:.*unknown setting")
def test_each_field_of_the_config_is_followed_or_refused(meshes, made, tmp_path):
    folder, base = made("small")
    codes, audio = base["codes"][:12], base["audio"][: 8 * 1920]
    # The changes that should make no difference are run together, which is far quicker than one by one.
    followed = {"all the others": folder}
    for index, (key, value) in enumerate([*each_field_changed(config_of(folder)), *FURTHER_CHANGES]):
        variant = with_setting(folder, tmp_path / f"alone {index}", key, value)
        try:
            open_model(variant)
        except mb.ModelFileError as error:
            assert (repr(value) if key == "model_type" else key.rpartition(".")[2]) in str(error), key
            continue
        if key in EFFECTIVE_FIELDS:
            followed[key] = variant
        else:
            followed["all the others"] = with_setting(followed["all the others"], tmp_path / str(index), key, value)
    assert followed.keys() == {"all the others", *EFFECTIVE_FIELDS}

    (asked := tmp_path / "asked").mkdir()
    for key, variant in followed.items():
        (asked / key).symlink_to(variant)
    np.savez(asked / "inputs.npz", codes=codes, audio=audio)
    expected = codec_reference.run(str(base["site"]), asked, "variants")
    for key, variant in followed.items():
        codec = mb.load(variant, meshes(1))
        decoded, encoded = expected[f"{key} decoded"], expected[f"{key} encoded"]
        if key == "encoder_config.sliding_window":
            encoded = mimi_codes(variant, audio)
        assert worst_window_db(codec.decode(codes), decoded) >= 60, key
        assert (codec.encode(audio) == encoded).mean() >= 0.99, key
        same_audio = worst_window_db(decoded, base["whole"][: len(decoded)]) >= 60
        same_codes = (encoded == base["encoded"][:8]).mean() >= 0.99
        assert (same_audio and same_codes) == (key not in EFFECTIVE_FIELDS), key


@pytest.mark.parametrize(
    "name",
    [
        "decoder.pre_transformer.layers.0.self_attn.q_proj.bias",
        "decoder.decoder.1.block.5.act1.alpha",
        "encoder.encoder.layers.1.shortcut.conv.weight",
        "speaker.weight",
    ],
)
def test_an_unknown_tensor_is_refused_by_name(made, tmp_path, name):
    folder = made("small")[0]
    shutil.copy(folder / "config.json", tmp_path)
    save_file(load_file(folder / "model.safetensors") | {name: torch.ones(128)}, tmp_path / "model.safetensors")
    with pytest.raises(mb.ModelFileError, match=f"unexpected tensor '{name}'"):
        open_model(tmp_path)


def test_an_unknown_setting_is_named(made, tmp_path):
    with pytest.warns(UserWarning, match="the decoder of .* unknown setting 'gain'"):
        open_model(with_setting(made("small")[0], tmp_path / "model", "decoder_config.gain", 2))


def test_torch_tensors_and_the_repr(meshes, made):
    folder, expected = made("small")
    codec, codes = mb.load(folder, meshes(1)), expected["codes"][:12]
    audio = torch.tensor(expected["audio"][: 8 * 1920]).bfloat16().requires_grad_()
    np.testing.assert_array_equal(codec.encode(audio), codec.encode(audio.detach().float().numpy()))
    np.testing.assert_array_equal(codec.decode(list(torch.tensor(codes))), codec.decode(codes))
    assert re.fullmatch(r"<Codec '.*small.*': 24000 Hz, 16 codes for 96 samples, on cpu.*>", repr(codec))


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


def cpp_tensors(folder):
    """As qwen3-tts.cpp's converter writes them."""
    tensors = load_file(folder / "model.safetensors")
    divided = {name: x for name, x in tensors.items() if not name.endswith(("cluster_usage", "initialized"))}
    for name in [name for name in divided if name.endswith("_sum")]:
        divided[name] = divided[name] / tensors[re.sub(r"\w+$", "cluster_usage", name)][:, None]
    return renamed(divided, TO_QWEN3_TTS_CPP)


def save_cpp_gguf(tensors, path, metadata):
    kind = "qwen3-tts-tokenizer"
    save_gguf(tensors, path, architecture=kind, metadata={f"{kind}.{key}": value for key, value in metadata.items()})
    return path


def test_qwen3_tts_cpps_gguf_warns_when_it_encodes(meshes, made, tmp_path, recwarn):
    folder, expected = made("small")
    metadata = {"num_codebooks": 16, "codebook_size": 64, "sample_rate": 24000, "frame_rate": 12.5}
    metadata |= {"upsample_rates": [3, 2, 2, 2], "decoder.latent_dim": 40, "decoder.semantic_codebook_size": 4096}
    metadata |= {"encoder.num_quantizers": 32, "encoder.valid_quantizers": 16}
    for key, sizes in {
        "hidden_size": (64, 24),
        "num_layers": (2, 3),
        "num_heads": (1, 2),
        "codebook_dim": (16, 32),
    }.items():
        metadata |= {f"encoder.{key}": sizes[0], f"decoder.{key}": sizes[1]}
    tensors = cpp_tensors(folder) | {"tok_enc.vq_semantic.0.initialized": torch.ones(1)}
    codec = mb.load(save_cpp_gguf(tensors, tmp_path / "a.gguf", metadata), meshes(2))
    assert worst_window_db(codec.decode(expected["codes"][:40]), expected["whole"][: 40 * 96]) >= 60
    assert not [each for each in recwarn if "a.gguf" in str(each.message)]
    with pytest.warns(UserWarning, match="may give wrong codes.*do not divide the encoder's codebooks"):
        assert (codec.encode(expected["audio"]) == expected["encoded"]).mean() >= 0.99


@pytest.mark.filterwarnings("error:.*gguf")
def test_qwentts_cpps_gguf_and_its_metadata(meshes, made, tmp_path):
    folder, expected = made("small")
    tensors = {
        re.sub(r"(?<=\d\.res\.)\d", lambda unit: str(int(unit[0]) - 2), name): tensor
        for name, tensor in cpp_tensors(folder).items()
        if not re.search(r"vq_(first|rest)\.input_proj|vq_acoustic\.(1[5-9]|[23]\d)", name)
    }
    config = config_of(folder)
    metadata = {key: value for key, value in config.items() if isinstance(value, int)}
    for half in ("decoder", "encoder"):
        settings = config[f"{half}_config"].items()
        metadata |= {f"{half}.{key.removesuffix('ension')}": value for key, value in settings if value}
    metadata["decoder.codebook_dim_internal"] = 256
    codec = mb.load(save_cpp_gguf(tensors, tmp_path / "a.gguf", metadata), meshes(2))
    codes, audio = expected["codes"][:40], expected["whole"][: 40 * 96]
    assert worst_window_db(codec.decode(codes), audio) >= 60
    assert (codec.encode(expected["audio"]) == expected["encoded"]).mean() >= 0.99

    narrow = save_cpp_gguf(tensors, tmp_path / "b.gguf", metadata | {"decoder.sliding_window": 3})
    same = with_setting(folder, tmp_path / "same", "decoder_config.sliding_window", 3)
    found = mb.load(narrow, meshes(2)).decode(codes)
    assert worst_window_db(found, mb.load(same, meshes(2)).decode(codes)) >= 60 > worst_window_db(found, audio)
    for key, value in {"output_sample_rate": 16000, "encoder.num_hidden_layers": 8, "decoder.gain": 2}.items():
        with pytest.raises(mb.ModelFileError, match=key.rpartition(".")[2]):
            open_model(save_cpp_gguf(tensors, tmp_path / f"{key}.gguf", metadata | {key: value}))


def test_a_gguf_of_the_decoder_alone(meshes, made, tmp_path):
    folder, expected = made("small")
    tensors = load_file(folder / "model.safetensors")
    codes, audio = expected["codes"][:40], expected["whole"][: 40 * 96]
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


def test_a_stream_ten_times_as_long_needs_no_more_memory(running_ray, made, monkeypatch):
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


def test_the_commands(meshes, made, tmp_path, capsys):
    (folder, expected), clip, codes, out = (
        made("small"),
        *(str(tmp_path / name) for name in ("i.wav", "c.npy", "o.wav")),
    )
    soundfile.write(clip, soxr.resample(expected["audio"], 24000, 44100), 44100, "FLOAT")
    codec = mb.load(folder, meshes(1))
    assert main(["encode-audio", str(folder), clip, "-o", codes]) == 0
    np.testing.assert_array_equal(np.load(codes), codec.encode(clip))
    assert main(["decode-audio", str(folder), codes, "-o", out]) == 0
    assert "decoding" in capsys.readouterr().err
    np.testing.assert_allclose(soundfile.read(out)[0], codec.decode(np.load(codes)), atol=1e-4)
    assert main(["decode-audio", str(folder), clip, "-o", out]) == 2
    assert main(["decode-audio", "en_US-john-medium", codes, "-o", out]) == 2
    assert "use `meta-backend speak`" in capsys.readouterr().err
