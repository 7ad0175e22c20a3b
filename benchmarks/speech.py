"""Piper voices beside ONNX Runtime, and the Qwen3-TTS codec's decoder beside PyTorch, in turn on the same cores."""

import argparse
import json
import os
import statistics
import time
from pathlib import Path

import numpy as np

import meta_backend as mb
from benchmarks import machine
from benchmarks.files import DEFAULT_FOLDER
from meta_backend.io.checkpoints.piper_voice import read_voice
from meta_backend.tasks.voice_spec import VoiceSpec
from testbed import codec_reference

TEXT = (
    "the lighthouse keeper climbed the narrow stairs each evening and lit the lamp so that the fishing boats "
    "could find their way home through the fog and past the rocks"
)
_REST_SECONDS = 0.2  # ONNX Runtime's threads spin for a while after a call


def timed(call, rest=_REST_SECONDS):
    time.sleep(rest)
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def piper_rows(name, meshes, cores, rounds):
    import onnxruntime

    file, options = read_voice(name), onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores
    session, spec = onnxruntime.InferenceSession(file.checkpoint.source, options), VoiceSpec(file)
    voices = {layout: mb.load(name, mesh) for layout, mesh in meshes.items()}

    def theirs(ids):
        inputs = {"input": np.int64([ids]), "input_lengths": np.int64([len(ids)]), "scales": np.float32([0, 1, 0])}
        return session.run(None, inputs)[0].ravel()

    # Another sentence in every round, as in real use, so that we pay for planning the lengths that are new.
    words = TEXT.split()
    sentences = [spec.phoneme_ids(" ".join(np.roll(words, -turn)[:20]))[0] for turn in range(rounds + 1)]
    contenders = {"onnxruntime": theirs}
    for layout, voice in voices.items():
        contenders[layout] = lambda ids, voice=voice: voice.synthesize(ids, noise_scale=0, noise_w=0)
    seconds = {engine: [] for engine in contenders}
    for ids in sentences:
        for engine, call in contenders.items():
            seconds[engine].append(timed(lambda call=call, ids=ids: call(ids)))
    length = len(theirs(sentences[1])) / spec.settings.sample_rate
    yield f"{name}, {length:.1f} s of speech", {engine: times[1:] for engine, times in seconds.items()}

    endless = " ".join((words * 9)[: round(20 * 30 / length)])
    (ids,), seconds = spec.phoneme_ids(endless), {engine: [] for engine in contenders}
    start = time.perf_counter()
    length = len(theirs(ids)) / spec.settings.sample_rate
    seconds["onnxruntime"].append(time.perf_counter() - start)
    for layout, voice in voices.items():
        seconds[layout].append(timed(lambda voice=voice: next(voice.stream(endless))))
    yield f"{name}, first audio of a {length:.0f} s sentence", seconds


def codec_rows(work, meshes, frames, rounds, device):
    site, folder = codec_reference.install(work / "qwen-tts"), work / "codec"
    expected = codec_reference.run(site, folder, "real", frames, 2000, rounds, device)
    seconds = {}
    for layout, mesh in meshes.items():
        codec = mb.load(folder, mesh)
        error = np.linalg.norm(codec.decode(expected["codes"]) - expected["whole"]) / np.linalg.norm(expected["whole"])
        print(f"codec on {layout}: {-20 * np.log10(error):.0f} dB against PyTorch")
        # With no rest, as PyTorch was timed.
        seconds[layout] = [timed(lambda codec=codec: codec.decode(expected["codes"]), 0) for _ in range(rounds)]
        codec.unload()
    peers = (", PyTorch in TF32", ", PyTorch in F32") if device == "cuda" else ("",)
    for peer, times in zip(peers, expected["seconds"].tolist(), strict=True):
        yield f"codec decoder, {frames} frames{peer}", {"pytorch": times} | seconds


def main():
    cores = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--voices", nargs="*", default=["en_US-ljspeech-medium", "en_GB-cori-high"], help="names or files")
    add("--frames", type=int, default=50, help="for the codec, at 12.5 a second; 0 leaves it out")
    add("--layouts", nargs="+", default=["1x1", f"1x{len(cores)}", f"2x{len(cores) // 2}"], help="DxT, or cuda:0")
    add("--rounds", type=int, default=7, help="timed calls of each")
    add("--work", type=Path, default=DEFAULT_FOLDER, help="where model files are made and kept")
    add("--out", type=Path, default=Path("benchmark-results"), help="the folder for the results")
    arguments = parser.parse_args()

    meshes, rows = {}, {}
    for layout in arguments.layouts:
        count, _, threads = layout.partition("x")
        meshes[layout] = mb.Mesh(f"{count}xcpu", threads=int(threads)) if threads else mb.Mesh(layout)
    for name in arguments.voices:
        rows |= piper_rows(name, meshes, len(cores), arguments.rounds)
    if arguments.frames:
        device = "cuda" if "cuda" in arguments.layouts[0] else "cpu"
        rows |= codec_rows(arguments.work, meshes, arguments.frames, arguments.rounds, device)
    for mesh in meshes.values():
        mesh.close()

    print(
        f"\n| work | peer, ms | {' | '.join(f'{layout}, ms (ratio)' for layout in meshes)} |"
        f"\n|---|{'--:|' * (1 + len(meshes))}"
    )
    for work, seconds in rows.items():
        peer, *ours = seconds.values()
        ratios = [statistics.median(np.divide(peer, times)) for times in ours]
        cells = [
            f"{statistics.median(times) * 1e3:.0f} ({ratio:.2f})" for times, ratio in zip(ours, ratios, strict=True)
        ]
        print(f"| {work} | {statistics.median(peer) * 1e3:.0f} | {' | '.join(cells)} |")
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "speech.json").write_text(
        json.dumps({"version": 1, "cpu": machine.cpu_name(), "seconds": rows}, indent=1)
    )


if __name__ == "__main__":
    main()
