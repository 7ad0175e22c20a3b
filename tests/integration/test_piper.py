"""Piper voices through real actors, against onnxruntime and piper-tts."""

import functools
import io
import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import piper_reference
import pytest
import soundfile
import soxr
from real_voices import JOHN, SENTENCE, expected_audio, voice_path
from support import peak_above_idle, relative_error, worst_window_db

import meta_backend as mb
from meta_backend.cli.audio import check_audio_output, write_audio
from meta_backend.cli.main import main
from meta_backend.io.checkpoints.piper_voice import read_voice
from meta_backend.tasks import voice as voice_module
from meta_backend.tasks.voice_spec import VoiceSpec

VOICES = ["en_US-ljspeech-medium", JOHN, "en_GB-cori-high"]

# Texts for which we give the ids that Piper gives, each with its changes to John's config.
CLUSTERS = {"vowel_clusters": [["a", "\u026a"], ["a", "\u026a", "ə"], ["e", "\u026a"]], "phoneme_id_map.a\u026a": [200]}
CLUSTERS |= {"phoneme_id_map.a\u026aə": [201], "phoneme_id_map.e\u026a": [202, 203]}
ARABIC = "مرحبا بكم في العالم، كيف حالكم؟ ذهب الولد."
TEXTS = {
    "punctuation": ({}, "He paid $3.50, twice; really? Yes: café naïve!\nA new line (in brackets). Wait..."),
    "dots that end sentences": ({}, "So am I. Bob took vitamin C. Ann lives on Elm St. Then we chose Plan B. It won."),
    "raw phonemes": ({}, "Say [[ həlˈoʊ ]] now."),  # noqa: RUF001
    "raw phonemes at the ends": ({}, "[[wʌn]][[ tu ]], three. Four. [[ θɹi ]] More. The end [[ ɛnd ]]"),
    "Arabic": ({"espeak.voice": "ar"}, ARABIC),
    "Arabic around raw phonemes": ({"espeak.voice": "ar"}, "مرحبا [[ salam ]] بكم"),
    "a foreign word": ({"espeak.voice": "fr"}, "Bonjour Smith, ça va ?"),
    "vowel clusters": (CLUSTERS, "I say the fire is high. Why [[ a\u026a ]] wait"),
    "text": ({"phoneme_type": "text"}, "a garçon... is here. [[ and ]] more"),
    "hebrew": ({"phoneme_type": "hebrew"}, "שלום עולם"),
}
# Texts that Piper reads badly, each with one that it reads as we read the first.
MENDED_TEXTS = {
    "I know... we go.": "I know [[]]we go.",
    "I know… we go.": "I know [[]]we go.",
    'I know..." we said.': "I know [[]]we said.",
    "He said ¿what now?": "He said [[]]what now?",
    "Dr. Smith is here. Mr. Jones too.": "Dr Smith is here. Mr Jones too.",
    "Ask Prof.\nLee in St. Louis.": "Ask Prof Lee in St Louis.",
    "J. K. Rowling met John F. Kennedy.": "J K Rowling met John F Kennedy.",
    "Dr. Who met Mr. He.": "Dr Who met Mr He.",
    "See Fig. 5 now.": "See Fig 5 now.",
}
# Another value for each key of a voice's config.
CONFIG_CHANGES = {
    "audio.quality": "low",
    "audio.sample_rate": 16000,
    "dataset": "other",
    "default_speaker_id": 2,
    "espeak.voice": "de",
    "hop_length": 512,
    "inference.length_scale": 1.7,
    "inference.noise_scale": 0.5,
    "inference.noise_w": 0.5,
    "language": {"code": "de_DE"},
    "num_speakers": 1,
    "num_symbols": 300,
    "phoneme_id_map.h": [21, 22],
    "phoneme_map": {"h": ["k"]},
    "phoneme_type": "text",
    "piper_version": "9.0.0",
    "speaker_id_map": {"cy": 1},
    "vowel_clusters": [["ə", "l"]],
}


def config_of(name):
    return json.loads(Path(voice_path(name) + ".json").read_bytes())


def changed(config, changes):
    """A copy of `config`. A key of `changes` may be "outer.inner"."""
    config = json.loads(json.dumps(config))
    for key, value in changes.items():
        outer, _, inner = key.rpartition(".")
        (config[outer] if outer else config)[inner] = value
    return config


def tiny_config():
    own = {"num_speakers": 3, "speaker_id_map": {"ann": 0, "bo": 2}, "phoneme_id_map.əl": [200]}
    return changed(config_of(JOHN), own | {"inference.noise_scale": 0, "inference.noise_w": 0})


def saved(model, folder, changes=()):
    """The path of a voice with the tiny one's config, and `changes` to it. `model` is a path or an ONNX model."""
    path = folder / "v.onnx"
    path.write_bytes(Path(model).read_bytes() if isinstance(model, str) else model.SerializeToString())
    (folder / "v.onnx.json").write_text(json.dumps(changed(tiny_config(), dict(changes))))
    return str(path)


def ids_of(path, text):
    return [tuple(ids.tolist()) for ids in VoiceSpec(read_voice(path)).phoneme_ids(text)]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """The path of a seeded voice with three speakers, exported from Piper's training code."""
    import torch
    from piper.train.vits.models import SynthesizerTrn

    torch.manual_seed(0)
    blocks = {"resblock": "2", "resblock_kernel_sizes": (3, 5), "resblock_dilation_sizes": ((1, 2), (2, 6))}
    ups = {"upsample_rates": (4, 2), "upsample_initial_channel": 32, "upsample_kernel_sizes": (8, 4)}
    model = SynthesizerTrn(256, 9, 8, 16, 24, 32, 2, 2, 3, 0.0, **blocks, **ups, n_speakers=3, gin_channels=12).eval()
    model.dec.remove_weight_norm()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.05
    model.forward = lambda ids, lengths, scales, sid: model.infer(ids, lengths, sid, *scales)[0]
    folder, names = tmp_path_factory.mktemp("tiny"), ["input", "input_lengths", "scales", "sid"]
    example = (torch.arange(3, 33)[None], torch.tensor([30]), torch.tensor([0.0, 1, 0]), torch.tensor([0]))
    options = {"input_names": names, "dynamic_axes": {"input": {1: "phonemes"}}, "opset_version": 15, "dynamo": False}
    torch.onnx.export(model, example, str(folder / "v.onnx"), **options)
    return saved(str(folder / "v.onnx"), folder)


@pytest.fixture(scope="module")
def piper(tiny, tmp_path_factory):
    """What piper-tts answers, by a voice's name, a key of TEXTS or MENDED_TEXTS, or ("config", the changed key)."""
    questions = {name: (config_of(name), SENTENCE, None) for name in VOICES}
    questions |= {key: (changed(tiny_config(), changes), text, None) for key, (changes, text) in TEXTS.items()}
    questions |= {text: (tiny_config(), plain, None) for text, plain in MENDED_TEXTS.items()}
    for key, value in CONFIG_CHANGES.items():
        questions["config", key] = (changed(tiny_config(), {key: value}), "hello there", tiny)
    return piper_reference.ask(questions, tmp_path_factory.mktemp("piper"))


@pytest.fixture(scope="module")
def john(meshes):
    return mb.load(JOHN, meshes(2))


@pytest.mark.parametrize("devices", [1, 2, 3])
@pytest.mark.parametrize("name", VOICES)
def test_equals_onnxruntime(meshes, piper, monkeypatch, name, devices):
    for constant in ("SOUND_FRAMES", "FLOW_FRAMES"):  # so that windows meet, as well as shares
        monkeypatch.setattr(voice_module, constant, 50)
    (ids,), voice = piper[name]["ids"], mb.load(name, meshes(devices))
    assert worst_window_db(voice.synthesize(ids, noise_scale=0, noise_w=0), expected_audio(voice_path(name), ids)) >= 60


@pytest.mark.parametrize(("policy", "ids"), [("time", (1,)), ("time", (1, 0, 2)), ("tensor", (1, 0, 38, 0, 120, 0, 2))])
def test_short_inputs_and_split_channels(meshes, policy, ids):
    found = mb.load(voice_path(JOHN), meshes(3), policy).synthesize(ids, noise_scale=0, noise_w=0, speed=2)
    assert worst_window_db(found, expected_audio(voice_path(JOHN), ids, 0.5)) >= 60


def test_a_voice_with_several_speakers(meshes, tiny):
    import torch

    voice, ids = mb.load(tiny, meshes(2)), tuple(range(3, 33))
    for speaker, number in ((None, 0), (1, 1), ("bo", 2)):
        found = voice.synthesize(torch.tensor(ids), noise_scale=0, noise_w=0, speaker=speaker)
        assert worst_window_db(found, expected_audio(tiny, ids, sid=number)) >= 60
    with pytest.raises(mb.InputError, match="no speaker 'cy'; this voice has 0 to 2, or ann, bo"):
        voice.synthesize(ids, speaker="cy")
    assert re.fullmatch(r"<Voice 'v\.onnx': 22050 Hz, 3 speakers, on cpu.*,cpu.*>", repr(voice))


@pytest.mark.parametrize("case", TEXTS)
def test_text_gives_the_ids_that_piper_gives(tiny, piper, tmp_path, case):
    changes, text = TEXTS[case]
    assert ids_of(saved(tiny, tmp_path, changes), text) == piper[case]["ids"]


@pytest.mark.parametrize("text", MENDED_TEXTS)
def test_clauses_have_gaps_and_titles_end_no_sentence(tiny, piper, text):
    assert ids_of(tiny, text) == piper[text]["ids"]


def test_long_texts_are_cut(tiny, tmp_path):
    endless = ids_of(tiny, "and so it goes " * 500)
    assert len(endless) > 3
    assert max(map(len, endless)) <= 2051
    # espeak-ng cuts such a text into clauses too, and every word still has a space after it.
    (space,) = config_of(JOHN)["phoneme_id_map"][" "]
    assert sum(ids.count(space) + 1 for ids in endless) == 2000
    # More than piper-tts gives vowel marks to at once.
    assert len(ids_of(saved(tiny, tmp_path, {"espeak.voice": "ar"}), ("مرحبا. " + "\t" * 500) * 25)) == 25


def test_what_a_voice_cannot_read_is_named(tiny, tmp_path, monkeypatch):
    with pytest.raises(mb.ModelFileError, match=r"phoneme_type 'pinyin'.*synthesize"):
        ids_of(saved(tiny, tmp_path, {"phoneme_type": "pinyin"}), "你好")
    monkeypatch.setitem(sys.modules, "pyopenjtalk", None)
    with pytest.raises(mb.MetaBackendError, match=r"needs pyopenjtalk.*piper-tts\[ja\]"):
        ids_of(saved(tiny, tmp_path, {"phoneme_type": "japanese"}), "こんにちは")
    letters = saved(tiny, tmp_path, {"phoneme_type": "text"})
    with pytest.warns(UserWarning, match="no phoneme for H"):
        assert ids_of(letters, "Hello") == ids_of(letters, "ello")
    with pytest.raises(mb.InputError, match="nothing that can be spoken"):
        ids_of(letters, "你好")


def test_the_changes_cover_every_key_of_a_voices_config(piper):
    for config in (config_of(JOHN), piper["config", "vowel_clusters"]["config"]):
        sections = ("audio", "espeak", "inference")
        keys = {f"{name}.{key}" for name in sections for key in config[name]} | config.keys() - {*sections}
        assert keys <= {*CONFIG_CHANGES, "phoneme_id_map"}


@pytest.mark.parametrize("key", CONFIG_CHANGES)
def test_each_key_of_a_voices_config_is_followed_or_refused(meshes, tiny, piper, tmp_path, recwarn, key):
    path, expected = saved(tiny, tmp_path, {key: CONFIG_CHANGES[key]}), piper["config", key]
    if expected is None:
        with pytest.raises(mb.ModelFileError, match=key):
            mb.load(path, meshes(1))
        return
    voice, config = mb.load(path, meshes(1)), expected["config"]
    assert (voice.sample_rate, voice.speakers) == (config["audio"]["sample_rate"], config["speaker_id_map"])
    found = voice.speak("hello there", seed=0)
    if "noise" in key:  # Piper's noise cannot be seeded
        noise = {name: config["inference"][name] for name in ("noise_scale", "noise_w")}
        np.testing.assert_array_equal(found, voice.synthesize(expected["ids"], seed=0, **noise))
        assert not np.array_equal(found, voice.speak("hello there", seed=1))
    else:
        assert worst_window_db(found, expected["audio"]) >= 60
    unused = [each for each in recwarn if "not used" in str(each.message)]
    assert [repr(key) in str(each.message) for each in unused] == ([True] if key == "phoneme_map" else [])


def test_unknown_settings_of_a_voice_are_named(tiny, tmp_path):
    with pytest.warns(UserWarning, match=r"'inference\.phoneme_silence', 'pitch'"):
        read_voice(saved(tiny, tmp_path, {"inference.phoneme_silence": {",": 0.2}, "pitch": 2}))
    with pytest.raises(mb.ModelFileError, match=r"'default_speaker_id'.*0 to 2"):
        VoiceSpec(read_voice(saved(tiny, tmp_path, {"default_speaker_id": 3})))
    model = onnx.load(tiny)
    onnx.helper.set_model_props(model, {"comment": "piper", "sample_rate": "22050", "add_blank": "0"})
    with pytest.warns(UserWarning, match="setting 'add_blank', which"):
        read_voice(saved(model, tmp_path))


def with_gain(model):
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([2]), "dec.gain"))
    model.graph.node.append(onnx.helper.make_node("Mul", [model.graph.output[0].name, "dec.gain"], ["louder"]))
    model.graph.output[0].name = "louder"


def with_last_bias(model):
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([2]), "dec.conv_post.bias"))
    next(node for node in model.graph.node if "dec.conv_post.weight" in node.input).input.append("dec.conv_post.bias")


def with_language_input(model):
    model.graph.input.append(onnx.helper.make_tensor_value_info("lid", onnx.TensorProto.INT64, [1]))


def with_other_slope(model):
    next(node for node in model.graph.node if node.op_type == "LeakyRelu").attribute[0].f = 0.2


def in_float16(model):
    for tensor in model.graph.initializer:
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.float16(onnx.numpy_helper.to_array(tensor)), tensor.name))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_gain, r"unexpected tensor 'dec\.gain'"),
        (with_last_bias, r"unexpected tensor 'dec\.conv_post\.bias'"),
        (with_language_input, "input 'lid'"),
        (with_other_slope, r"LeakyRelu with the alpha 0\.2"),
        (in_float16, "Piper voice with FLOAT16 weights"),
    ],
)
def test_what_a_fork_adds_to_a_voice_is_refused_by_name(meshes, tiny, tmp_path, change, message):
    change(model := onnx.load(tiny))
    with pytest.raises(mb.ModelFileError, match=message):
        mb.load(saved(model, tmp_path), meshes(1))


@pytest.mark.parametrize(
    ("inputs", "output", "kind"),
    [
        (["input_ids", "attention_mask"], "last_hidden_state", "a text model"),
        (["input_ids", "style", "speed"], "waveform", "a Kokoro"),
        (["input", "input_lengths", "scales"], "output", "a speech model of another kind"),
        (["input"], "logits", "a model of another kind"),
    ],
)
def test_an_onnx_file_that_is_no_voice_says_what_it_is(tmp_path, capsys, inputs, output, kind):
    *taken, given = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in (*inputs, output)
    )
    graph = onnx.helper.make_graph([onnx.helper.make_node("Sum", inputs, [output])], "other", taken, [given])
    onnx.save(onnx.helper.make_model(graph), tmp_path / "model.onnx")
    assert main(["speak", str(tmp_path / "model.onnx"), "hi", "-o", str(tmp_path / "o.wav")]) == 2
    error = capsys.readouterr().err
    assert re.search(f"not a Piper voice.*It is {kind}.*'{inputs[0]}'.*'{output}'", error)
    assert not re.search(r"\.json|damaged", error)


def test_pauses(meshes, tiny, tmp_path):
    def joined(voice, *parts):
        """Texts, and seconds of silence. The tiny voice has no noise."""
        rate = voice.sample_rate
        return np.concatenate([voice.speak(x) if isinstance(x, str) else np.zeros(round(x * rate)) for x in parts])

    voice, wrapped = mb.load(tiny, meshes(1)), "This line is so long that an editor had to wrap it at"
    text = f"Title\r\n\r\nOne. Dr. Two\n* milk\n- eggs\n\n...\n{wrapped}\nParis\n"
    expected = joined(voice, "Title", 0.5, "One.", 0.1, "Dr. Two", 0.5, "milk", 0.5, "eggs", 0.5, f"{wrapped} Paris")
    np.testing.assert_array_equal(voice.speak(text, sentence_pause=0.1, line_pause=0.5), expected)
    streamed = np.concatenate(list(voice.stream(text, sentence_pause=0.1, line_pause=0.5)))
    np.testing.assert_allclose(streamed, expected, atol=1e-5)
    np.testing.assert_array_equal(
        voice.speak("One\ntwo. Three", sentence_pause=1), joined(voice, "One two.", 1, "Three")
    )

    letters = mb.load(saved(tiny, tmp_path, {"phoneme_type": "text"}), meshes(1))
    np.testing.assert_array_equal(letters.speak("one. two", sentence_pause=1), joined(letters, "one.", 1, "two"))


def test_whisper_understands_it_and_a_seed_fixes_it(meshes, john):
    from transformers import pipeline

    audio = john.speak(SENTENCE, seed=1)
    heard = pipeline("automatic-speech-recognition", "openai/whisper-tiny")(
        soxr.resample(audio, john.sample_rate, 16000)
    )
    assert re.findall(r"\w+", heard["text"].lower()) == re.findall(r"\w+", SENTENCE.lower())
    pieces = list(mb.load(JOHN, meshes(3)).stream(SENTENCE, seed=1))
    assert len(pieces[0]) < john.sample_rate
    assert worst_window_db(np.concatenate(pieces), audio) >= 80
    assert not np.array_equal(john.speak(SENTENCE, seed=2), audio)


def test_devices_share_a_long_sentences_encoding_and_change_no_bit_of_it(meshes, john):
    def encoded(voice, phonemes):
        """All that decides the durations, and the number of devices that ran the text encoder."""
        ids = np.random.default_rng(0).integers(1, 100, phonemes, np.int32)
        padded = voice_module._padded(ids)
        statistics, condition = voice._run(voice._vits.describe, padded)
        working = np.count_nonzero(voice._model.last_compiled.plan.flops)
        given = {"kept": statistics[:, :1], "condition": condition, "mask": padded["mask"]}
        return np.concatenate([statistics, condition, *voice._run(voice._vits.splines[0], given)], 1), working

    alone = mb.load(JOHN, meshes(1))
    with mb.Mesh("4xcpu", threads=1, ratios=[9, 0.1, 4, 3], executor="inline") as uneven:
        # Two devices take a head each. More take the queries of their own rows, and one of these gets no rows.
        for voice, working in ((john, 2), (mb.load(JOHN, uneven, "time"), 3)):
            for phonemes, expected_working in ((30, 1), (211, working)):
                results, found_working = encoded(voice, phonemes)
                np.testing.assert_array_equal(results, encoded(alone, phonemes)[0])
                assert found_working == expected_working


def test_a_stream_ten_times_as_long_needs_no_more_memory(running_ray, piper, monkeypatch):
    monkeypatch.setattr(voice_module, "FLOW_FRAMES", 96)
    (ids,) = piper[JOHN]["ids"]
    with mb.Mesh("cpu") as mesh:
        voice = mb.load(JOHN, mesh)
        short, long = peak_above_idle(
            mesh, [functools.partial(voice.synthesize, ids, speed=speed, seed=0) for speed in (1, 0.1)]
        )
    assert long <= 1.2 * short


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda voice: voice.stream(" \n"), "text is empty"),
        (lambda voice: voice.speak("... ,"), "nothing that can be spoken"),
        (lambda voice: voice.speak("a\0b"), "not valid Unicode"),
        (lambda voice: voice.stream("hi", speaker=1), "no speaker 1; this voice has only one"),
        (lambda voice: voice.stream("hi", speed=0), "speed is 0"),
        (lambda voice: voice.speak("hi", seed=-1), "seed is -1"),
        (lambda voice: voice.stream("hi", sentence_pause=11), "sentence_pause is 11; it must be from 0 to 10"),
        (lambda voice: voice.stream("hi", line_pause=float("nan")), "line_pause is nan"),
        (lambda voice: voice.synthesize([1, 256]), "holds 256.*0 to 255"),
        (lambda voice: voice.synthesize([-1]), "holds -1"),
        (lambda voice: voice.synthesize([]), "one list of 1 to"),
        (lambda voice: voice.synthesize([1], noise_w=float("nan")), "must be from 0"),
    ],
)
def test_bad_requests(john, call, message):
    with pytest.raises(mb.InputError, match=message):
        call(john)


@pytest.mark.parametrize("policy", ["time", "tensor"])
def test_plan_tells_what_the_devices_then_hold(meshes, capsys, policy):
    assert main(["plan", JOHN, "--devices", "2xcpu", "--policy", policy, "--json"]) == 0
    report, model = json.loads(capsys.readouterr().out), mb.load(JOHN, meshes(2), policy)._model
    assert [d["weight_bytes"] for d in report["devices"]] == meshes(2)._dispatcher.executor().held[
        model.weight_store.number
    ]
    if policy == "time":
        sizes = {tensor["name"]: tensor.get("sizes", tensor.get("devices")) for tensor in report["tensors"]}
        assert (sizes["text: ids"], sizes["durations 0: kept"]) == ([128, 128], [128 + 13, 128 + 13])
        assert sizes["flow: high"] == [512 + 32, 512 + 32]
        # Only the text stage exchanges anything: 4 all-to-alls for each of its 6 attentions, and its halos.
        assert Counter(each["kind"] for each in report["collectives"]) == {"all_to_all": 24, "halo_exchange": 21}
    assert any(each["kind"] == "all_reduce" for each in report["collectives"]) == (policy == "tensor")


def test_bad_files(meshes, tmp_path):
    path = shutil.copy(voice_path(JOHN), tmp_path / "v.onnx")
    with pytest.raises(mb.ModelFileError, match=r"needs v\.onnx\.json beside it"):
        mb.load(path, meshes(1))
    shutil.copy(voice_path(JOHN) + ".json", tmp_path / "v.onnx.json")
    for content, message in (
        (path.read_bytes()[:5000], "truncated"),
        (b"\x08\x07", "not a Piper voice"),
        (b"<html>", "web page"),
    ):
        path.write_bytes(content)
        with pytest.raises(mb.ModelFileError, match=message):
            mb.load(path, meshes(1))


def test_the_command_with_files_and_with_pipes(running_ray, john, tmp_path, capsys):
    text = "Hello there. Hi\nBye"
    expected = john.speak(text, seed=3, speed=1.5, sentence_pause=0.2, line_pause=0.4)
    options = ["--seed", "3", "--speed", "1.5", "--devices", "2xcpu", "--sentence-pause", "0.2", "--line-pause", "0.4"]
    assert main(["speak", JOHN, *text.split(" "), *options, "-o", str(tmp_path / "o.flac")]) == 0
    printed = capsys.readouterr()
    assert re.search("starting devices.*speaking", printed.err, re.DOTALL)
    assert f"{len(expected) / 22050:.2f} s at 22050 Hz" in printed.out
    assert soundfile.info(tmp_path / "o.flac").format == "FLAC"
    script = (
        "import sys; from meta_backend.cli.main import main; assert main() == 0 and 'onnxruntime' not in sys.modules"
    )
    command = [sys.executable, "-c", script, "speak", JOHN, *options, "-o", "-"]
    piped = subprocess.run(command, input=f"{text}\n".encode(), capture_output=True, timeout=200, check=True).stdout
    for file in (tmp_path / "o.flac", io.BytesIO(piped)):
        audio, rate = soundfile.read(file)
        assert rate == 22050
        np.testing.assert_allclose(audio, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "stored_rate"),
    [
        ("a.WAV", 22050, "PCM_16", 22050),
        ("a.flac", 22050, "PCM_16", 22050),
        ("a.ogg", 22050, "VORBIS", 22050),
        ("a.mp3", 22050, "MPEG_LAYER_III", 22050),
        ("a.mp3", 20000, "MPEG_LAYER_III", 22050),
        ("a.opus", 22050, "OPUS", 24000),
    ],
)
def test_each_output_format_holds_the_audio(tmp_path, name, rate, subtype, stored_rate):
    def tone(rate):
        return np.float32(np.sin(2 * np.pi * 440 * np.arange(4 * rate) / rate) * np.hanning(4 * rate) / 2)

    check_audio_output(path := str(tmp_path / name))
    write_audio(path, np.split(tone(rate), [100, 5000]), rate)
    audio, found_rate = soundfile.read(path)
    assert (soundfile.info(path).subtype, found_rate) == (subtype, stored_rate)
    assert relative_error(audio, tone(stored_rate)) < (1e-3 if subtype == "PCM_16" else 0.05)
