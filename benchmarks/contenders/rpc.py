"""llama.cpp and stable-diffusion.cpp on the nodes of a `testbed.nodes.Network`, through ggml's RPC.

Each takes the folder with its command and a `ggml-rpc-server` of the same ggml. One host runs without RPC.
"""

import contextlib
import json
import re
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

_PORT, _START_SECONDS, _MOST_SECONDS = 50052, 30, 3600
_FIRST_STEP = re.compile(rb" 1/\d+ - ([\d.]+)(s/it|it/s)")


@contextlib.contextmanager
def _running(command, **streams):
    with subprocess.Popen(list(map(str, command)), **streams) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(process.pid).children():
                    child.kill()
            process.kill()


@contextlib.contextmanager
def _servers(network, hosts, folder):
    """Gives their addresses."""
    used = network.nodes[:hosts] if hosts > 1 else []
    with contextlib.ExitStack() as servers:
        for node in used:
            options = "-H", node.address, "-p", _PORT, "-t", network.cores_each
            command = node.inside(*network.pinned(node.number, folder / "ggml-rpc-server", *options))
            servers.enter_context(_running(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
        for node in used:
            _wait_for(node.address)
        yield [f"{node.address}:{_PORT}" for node in used]


def _wait_for(address):
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(ConnectionRefusedError), socket.create_connection((address, _PORT), _START_SECONDS):
            return
        time.sleep(0.05)
    raise TimeoutError(f"the RPC server on {address} did not start")


def llama_seconds(network, hosts, folder, workloads):
    """For one prompt of T5."""
    command = [folder / "llama-bench", "-m", workloads.t5_file_for_llama(), "-t", network.cores_each]
    command += ["-p", 512, "-n", 0, "-embd", 1, "-r", 1, "-o", "json", "--no-warmup"]
    with _servers(network, hosts, folder) as addresses:
        command += ["-ngl", 99, "-rpc", ",".join(addresses)] if addresses else []
        done = subprocess.run(list(map(str, command)), capture_output=True, timeout=_MOST_SECONDS, check=True)
    return json.loads(done.stdout)[0]["avg_ns"] / 1e9


def sd_cpp_seconds(network, hosts, folder, workloads, flags=()):
    """For the first step of FLUX, by its own clock."""
    files, side = workloads.files, workloads.side
    models = ["--diffusion-model", workloads.flux_file(), "--clip_l", files.clip(), "--vae", files.flux_vae()]
    # Without T5 it has 256 tokens of text. With 256 more of the picture, every matmul does the same work.
    size = ["-W", side + 256 * 16 * 16 // side, "-H", side]
    with _servers(network, hosts, folder) as addresses, tempfile.TemporaryDirectory() as scratch:
        command = ["timeout", _MOST_SECONDS, folder / "sd-cli", *models, *size, *flags, "-t", network.cores_each]
        command += ["-p", "a red fox", "--cfg-scale", 1, "--steps", 2, "--eager-load", "-o", Path(scratch, "out.png")]
        if addresses:
            devices = "&".join(f"RPC{index}" for index in range(hosts))
            command += ["--rpc-servers", ",".join(addresses), "--backend", f"diffusion={devices},te=cpu,vae=cpu"]
        with _running(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            output = b""
            while not (step := _FIRST_STEP.search(output.partition(b"generating image")[2])):
                if not (more := process.stdout.read1()):
                    raise RuntimeError(f"sd-cli ended early: {output[-1500:].decode(errors='replace')}")
                output += more
    return float(step[1]) if step[2] == b"s/it" else 1 / float(step[1])
