"""Arguments and exit codes. Each command's module is imported only when it runs."""

import argparse
import contextlib
import importlib
import importlib.metadata
import json
import os
import re
import sys
import warnings
from collections.abc import Sequence

from meta_backend.errors import DeviceError, MetaBackendError


def _numbers(text: str) -> list[float]:
    return [float(item) for item in text.split(",")]


def _indices(text: str) -> list[int]:
    return [int(item) for item in text.split(",")]


def _option(text: str) -> tuple[str, object]:
    key, value = text.split("=", 1)
    with contextlib.suppress(ValueError):
        return key, json.loads(value.lower() if value in ("True", "False") else value)
    return key, value


def _sizes(text: str) -> str | list[str | None]:
    return [item.strip() or None for item in text.split(",")] if "," in text else text


def _grid(text: str) -> list[int]:
    return [int(size) for size in text.lower().replace(",", "x").split("x")]


def _policy(text: str) -> str | list[str]:
    return text.split(",") if "," in text and not os.path.exists(text) else text


def _size(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"([0-9]{1,9})(?:[x\u00d7]([0-9]{1,9}))?", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size; give WIDTHxHEIGHT, such as 1024x768")
    return int(found[1]), int(found[2] or found[1])


def _named_encoder(text: str) -> str | tuple[str, str]:
    found = re.fullmatch(r"(text_encoder\w*)=(.*)", text)
    return (found[1], found[2]) if found and not os.path.exists(text) else text


def _scaled_lora(text: str) -> tuple[str, float]:
    source, _, scale = text.rpartition(":")
    if source and not os.path.exists(text):
        with contextlib.suppress(ValueError):
            return source, float(scale)
    return text, 1.0


_SPLITTING = ("--devices", "--address", "--wait", "--grid", "--policy", "--ratios", "--memory")
_LOADING = ("--component", "--layers", "--quantize")
_PARTS = ("--denoiser", "--text-encoder", "--vae")
_PICTURE = ("--size", "--frames", "--steps", "--guidance")
_MODEL_HELP = "a hub name, a Hugging Face folder, or a GGUF or safetensors file"
_AUDIO_OUTPUT_HELP = "a .wav, .flac, .mp3, .ogg or .opus file, or - for WAV on stdout"
_EXAMPLES = {
    "generate": 'black-forest-labs/FLUX.1-dev "a red fox in snow" --denoiser flux1-dev-Q4_K_S.gguf -o fox.png',
    "encode": 'google/flan-t5-small "a red fox in snow" --devices 2xcpu -o fox.npy',
    "speak": 'en_US-john-medium "Hello there." -o hello.wav',
    "encode-audio": "Qwen/Qwen3-TTS-Tokenizer-12Hz hello.wav -o codes.npy",
    "decode-audio": "Qwen/Qwen3-TTS-Tokenizer-12Hz codes.npy -o hello.wav",
    "serve": "google/flan-t5-small en_US-john-medium --port 8000",
    "fetch": "google/flan-t5-small en_US-john-medium",
    "plan": "google/flan-t5-small --devices 4xcpu --policy tensor",
    "devices": "--check",
    "cluster": "start --interface eth0",
    "comfyui": "install ~/ComfyUI",
}
_OPTIONS: dict[str, dict] = {
    "--devices": {
        "default": "auto",
        "metavar": "D",
        "help": "such as 2xcpu or cuda:0,cpu, or all for a whole cluster (default: auto)",
    },
    "--address": {"metavar": "HOST:PORT", "help": "join this Ray cluster, where devices may be cpu@each or cuda@HOST"},
    "--wait": {"type": float, "default": 60.0, "metavar": "S", "help": "for room on the cluster (default: 60)"},
    "--grid": {"type": _grid, "metavar": "AxB", "help": "arrange the devices in a grid, such as 2x3"},
    "--threads": {"type": int, "metavar": "N", "help": "per CPU device (default: share out the allowed cores)"},
    "--policy": {
        "default": "auto",
        "type": _policy,
        "metavar": "P",
        "help": "auto (default), auto:throughput, tensor, heads, sequence, batch, time, layers, a TOML file, "
        "or one per axis",
    },
    "--ratios": {"type": _numbers, "metavar": "R,R", "help": "each device's share (default: by speed and memory)"},
    "--memory": {"type": _sizes, "metavar": "M[,M]", "help": "a budget such as 6GB, for all devices or for each"},
    "--component": {
        "metavar": "NAME",
        "help": "one encoder of a pipeline or an all-in-one file, such as text_encoder_2",
    },
    "--layers": {"type": _indices, "metavar": "K,K", "help": "these hidden states, such as -2; no later layer runs"},
    "--quantize": {"metavar": "TYPE", "help": "quantize a file of floats as it loads, such as to q8_0 or q4_k"},
    "--precision": {
        "choices": ("default", "exact", "fast"),
        "default": "default",
        "help": "exact: F32 arithmetic; fast: 8-bit matmuls on CUDA",
    },
    "--pipeline": {"action": "store_true", "help": "the whole of a diffusers pipeline, and not its text encoder"},
    "--denoiser": {"metavar": "FILE", "help": "a GGUF or safetensors file in place of the transformer or the UNet"},
    "--text-encoder": {
        "type": _named_encoder,
        "action": "append",
        "metavar": "[NAME=]FILE",
        "help": "in place of the encoder that it fits, or of NAME, such as text_encoder_2; may be repeated",
    },
    "--vae": {"metavar": "FILE", "help": "in place of the VAE"},
    "--lora": {
        "type": _scaled_lora,
        "action": "append",
        "metavar": "FILE[:SCALE]",
        "help": "a LoRA, such as ink.safetensors:0.8; may be repeated",
    },
    "--size": {"type": _size, "metavar": "WxH", "help": "such as 1024x768 (default: the pipeline's)"},
    "--frames": {"type": int, "metavar": "N", "help": "of a video (default: the pipeline's)"},
    "--steps": {"type": int, "metavar": "N", "help": "of denoising (default: the pipeline's)"},
    "--guidance": {"type": float, "metavar": "G", "help": "how closely to follow the prompt (default: the pipeline's)"},
    "--json": {"action": "store_true", "help": "print JSON instead of tables"},
}


def _commands() -> dict[str, argparse.ArgumentParser]:
    def command(name: str, description: str, *shared: str) -> argparse.ArgumentParser:
        parser = argparse.ArgumentParser(
            f"meta-backend {name}",
            description=description,
            epilog=f"example:\n  meta-backend {name} {_EXAMPLES[name]}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        for option in shared:
            parser.add_argument(option, **_OPTIONS[option])
        return parser

    generate = command("generate", "Make pictures with a diffusers pipeline.", *_PARTS, "--lora", *_PICTURE)
    generate.add_argument("model", metavar="MODEL", help="a diffusers pipeline: a hub name or a folder")
    generate.add_argument("prompt", metavar="PROMPT", nargs="?", help="what to show")
    generate.add_argument("-o", "--output", required=True, metavar="FILE", help="a .png file")
    generate.add_argument("--negative-prompt", metavar="TEXT", help="what not to show")
    generate.add_argument("--seed", type=int, metavar="N", help="of the first picture (default: a random one)")
    generate.add_argument("--count", type=int, default=1, metavar="N", help="pictures, as FILE-1.png and on")
    generate.add_argument("--image", metavar="FILE", help="a PNG, JPEG or WebP file to start from")
    generate.add_argument("--strength", type=float, metavar="X", help="how much of that image to change, up to 1")
    for option in ("--quantize", "--precision", *_SPLITTING, "--threads"):
        generate.add_argument(option, **_OPTIONS[option])

    encode = command("encode", "Encode prompts and save their hidden states.", *_LOADING, *_SPLITTING, "--threads")
    encode.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    encode.add_argument("text", metavar="TEXT", nargs="*", default=[], help="a prompt")
    encode.add_argument("--prompts", metavar="FILE", help="a prompt on each line, JSON Lines or CSV; - for stdin")
    encode.add_argument("--column", metavar="NAME", help="the CSV column or JSON key that holds the prompts")
    encode.add_argument("--encoding", metavar="NAME", help="of the prompts' file, such as cp1252 (default: UTF-8)")
    encode.add_argument("--tokenizer", metavar="T", help="a hub name, a folder or a file, for a model that has none")
    encode.add_argument("--chat", action="store_true", help="put each prompt in the model's chat template")
    encode.add_argument(
        "--chat-option", type=_option, action="append", default=[], metavar="KEY=VALUE",
        help="the same, with system=TEXT or a variable such as enable_thinking=false",
    )  # fmt: skip
    encode.add_argument(
        "-o", "--output", required=True, metavar="FILE", help=".npy, or .safetensors to keep every result"
    )
    encode.add_argument("--embed", action="store_true", help="save one vector for each prompt, as the model pools it")
    encode.add_argument("--pad-to", type=int, metavar="N", help="pad or truncate to N tokens (default: the longest)")
    encode.add_argument("--no-mask-padding", action="store_true", help="attend to padding, as FLUX and SD3 do")
    encode.add_argument("--zero-padding", action="store_true", help="give padding zero hidden states, as Wan does")
    encode.add_argument("--precision", **_OPTIONS["--precision"])
    encode.add_argument("--kernel", metavar="NAME", help="pin a matmul kernel; `meta-backend devices` lists them")
    encode.add_argument(
        "--check", action="store_true", help="also run one batch on one device, and print the difference"
    )
    encode.add_argument(
        "--profile", action="store_true", help="print the time of each op, and write a Perfetto trace beside the output"
    )

    plan = command(
        "plan", "Show how a model would be split. Reads no weights.", *_LOADING, *_SPLITTING, "--threads", "--json"
    )
    plan.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    plan.add_argument("--measure", action="store_true", help="start the devices and time them, as --address does")
    plan.add_argument("--hardware", metavar="FILE", help="predict for the hardware that a TOML file describes")
    plan.add_argument("--svg", metavar="FILE", help="also draw the plan")
    plan.add_argument("--tokens", type=int, metavar="N", help="tokens in each prompt (default: 256, or CLIP's 77)")
    plan.add_argument(
        "--batch", type=int, metavar="N", help="prompts in each call (default: 1, or many for throughput)"
    )

    for option in ("--pipeline", *_PARTS, *_PICTURE):
        plan.add_argument(option, **_OPTIONS[option])
    plan.add_argument("--count", type=int, metavar="N", help="pictures, of which several may be in flight at once")

    devices = command("devices", "Show the hardware, and the kernels that the probe chose.", "--threads", "--json")
    devices.add_argument("--check", action="store_true", help="prove each pair of devices, and time its exchanges")
    for option in ("--devices", "--address"):
        devices.add_argument(option, **_OPTIONS[option])

    speak = command("speak", "Speak text with a Piper voice.", *_SPLITTING, "--threads")
    speak.add_argument("voice", metavar="VOICE", help="an .onnx file, or a voice's name such as en_US-john-medium")
    speak.add_argument("text", metavar="TEXT", nargs="*", default=[], help="what to say (default: standard input)")
    speak.add_argument("--speed", type=float, default=1.0, metavar="X", help="2 is twice as fast (default: 1)")
    speak.add_argument("--speaker", metavar="NAME", help="a name or number, for a voice with several")
    speak.add_argument("--seed", type=int, metavar="N", help="makes the audio repeatable")
    speak.add_argument("--sentence-pause", type=float, default=0.0, metavar="S", help="seconds between sentences")
    speak.add_argument(
        "--line-pause", type=float, metavar="S", help="end a sentence at each paragraph or list item, and pause there"
    )

    to_codes = command("encode-audio", "Turn audio into Qwen3-TTS codes.", *_SPLITTING, "--threads")
    to_audio = command("decode-audio", "Turn Qwen3-TTS codes into audio.", *_SPLITTING, "--threads")
    for parser in (to_codes, to_audio):
        parser.add_argument("model", metavar="MODEL", help="the 12 Hz codec: a hub name, a folder or a GGUF file")
    to_codes.add_argument("audio", metavar="AUDIO", help="a WAV, FLAC, Ogg or MP3 file")
    to_codes.add_argument("-o", "--output", required=True, metavar="FILE", help="a .npy file")
    to_audio.add_argument("codes", metavar="CODES", help="a .npy file of [frames, 16] integers")
    to_audio.add_argument("--chunked", action="store_true", help="start afresh every 300 frames, like the original")
    for parser in (speak, to_audio):
        parser.add_argument("-o", "--output", required=True, metavar="FILE", help=_AUDIO_OUTPUT_HELP)

    serve = command("serve", "Serve models over HTTP.", *_LOADING, "--devices", "--policy", "--threads")
    fetch = command("fetch", "Download models ahead of time, and print their pinned names.", "--component")
    for option in ("--pipeline", *_PARTS, "--lora"):
        fetch.add_argument(option, **_OPTIONS[option])
    for parser in (serve, fetch):
        parser.add_argument(
            "models", metavar="MODEL", nargs="*", help="a pipeline, an encoder, a voice or the codec; NAME@REVISION"
        )
        parser.add_argument("--config", metavar="FILE", help="a TOML file of models and limits, instead of MODEL")
    for option in ("--pipeline", *_PARTS, "--lora", "--size", "--steps", "--guidance"):
        serve.add_argument(option, **_OPTIONS[option])
    serve.add_argument("--host", default="127.0.0.1", metavar="H", help="beyond loopback, set META_BACKEND_API_KEY")
    serve.add_argument("--port", type=int, default=8000, metavar="P", help="0 for any free one (default: 8000)")
    serve.add_argument("--allow-no-key", action="store_true", help="answer anyone who can reach the port")
    serve.add_argument("--address", metavar="HOST:PORT", help="join this Ray cluster (default: start one on loopback)")

    cluster = command("cluster", "Put several hosts together, for --devices all.")
    _add_cluster_actions(cluster)

    comfyui = command("comfyui", "Add the nodes to a ComfyUI.")
    comfyui.add_argument("action", choices=["install"])
    comfyui.add_argument("path", metavar="PATH", help="ComfyUI's folder, which has custom_nodes")
    parsers = (generate, encode, speak, to_codes, to_audio, serve, fetch, plan, devices, cluster, comfyui)
    return {parser.prog.split()[1]: parser for parser in parsers}


def _add_cluster_actions(cluster: argparse.ArgumentParser) -> None:
    actions = cluster.add_subparsers(dest="action", required=True)

    def action(name: str, description: str) -> argparse.ArgumentParser:
        return actions.add_parser(name, help=description, description=description, allow_abbrev=False)

    start = action("start", "Make this host the head, and print the command that adds another.")
    start.add_argument("--interface", metavar="NAME", help="the one to listen on, such as eth0, or its address")
    start.add_argument("--port", type=int, metavar="P", help="the first of 100 ports on every host (default: 7400)")
    join = action("join", "Add this host to a cluster.")
    join.add_argument("head", metavar="HOST:PORT", help="as `cluster start` printed it")
    join.add_argument("--interface", metavar="NAME", help="the one to listen on (default: the one towards the head)")
    for parser in (start, join):
        parser.add_argument("--token-file", metavar="FILE", help="in place of META_BACKEND_TOKEN; - for stdin")
        parser.add_argument(
            "--cache-size",
            default="20GB",
            metavar="SIZE",
            help="of disk, for weights that are sent here (default: 20GB)",
        )
    action("status", "Show the hosts, their devices and versions, and time the links.").add_argument(
        "--json", **_OPTIONS["--json"]
    )
    action("stop", "Take this host out of its cluster. On the head, stop every host.")


def _run(command: str, arguments: argparse.Namespace) -> None:
    if hasattr(arguments, "devices"):
        from meta_backend.cli.address import address_for  # only now, so that --help stays quick

        arguments.address = address_for(arguments.devices, arguments.address)
    importlib.import_module(f"meta_backend.cli.{command.replace('-', '_')}").run(arguments)


def _with_layers_attached(argv: Sequence[str]) -> list[str]:
    """Rewrite `--layers -2,-1` as `--layers=-2,-1`, because argparse would take that value for an option."""
    words: list[str] = []
    for word in argv:
        if words[-1:] == ["--layers"] and re.match(r"-\d", word):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def _parse(command: str, parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    if command == "cluster":  # its actions are subparsers, which cannot be intermixed
        return parser.parse_args(words)
    return parser.parse_intermixed_args(_with_layers_attached(words))


def _with_notes(message: str, error: BaseException) -> str:
    return "; ".join([message, *getattr(error, "__notes__", ())])


def main(argv: Sequence[str] | None = None) -> int:
    commands = _commands()
    # Not subparsers: they cannot take prompts that come after an option.
    listing = "\n".join(f"  {name:14}{command.description}" for name, command in commands.items())
    parser = argparse.ArgumentParser(
        "meta-backend",
        description="Run one model across several devices.",
        epilog=f"{listing}\n\nexample:\n  meta-backend encode {_EXAMPLES['encode']}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    parser.add_argument("command", nargs="?", choices=commands)
    argv = sys.argv[1:] if argv is None else argv
    chosen = parser.parse_args(argv[:1])
    if chosen.version:
        print(f"meta-backend {importlib.metadata.version('meta-backend')}")
        return 0
    if chosen.command is None:
        parser.print_help(sys.stderr)
        return 2
    arguments = _parse(chosen.command, commands[chosen.command], argv[1:])

    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            _run(chosen.command, arguments)
    except MetaBackendError as error:
        print(f"error: {_with_notes(str(error), error)}", file=sys.stderr)
        return 1 if isinstance(error, DeviceError) else 2
    except KeyboardInterrupt as interrupt:
        print(_with_notes("interrupted", interrupt), file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        return 141
    return 0
