"""A real ComfyUI, headless on loopback, with a base directory of its own so that its checkout is left as it is."""

import asyncio
import contextlib
import io
import socket
import subprocess
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import aiohttp
import numpy as np
import psutil
import urllib3
from PIL import Image

from meta_backend.integrations.comfyui.install import install

_START_SECONDS, _RUN_SECONDS = 180, 3600
_ENDS = ("execution_success", "execution_error", "execution_interrupted")


def node(kind, **inputs):
    """In the form of the HTTP API."""
    return {"class_type": kind, "inputs": inputs}


class Run(NamedTuple):
    """What ComfyUI told its client about one workflow."""

    events: list[tuple[float, str, dict]]
    """Each with its time and its type. A preview's type is "preview"."""

    def of_type(self, kind):
        return [data for _, each, data in self.events if each == kind]

    def outputs(self, kind):
        """Such as "images" or "text"."""
        assert self.of_type("execution_success"), self.events[-1]
        return [each for data in self.of_type("executed") for each in (data["output"] or {}).get(kind, ())]


class ComfyUI:
    def __init__(self, process, url, log):
        self.process, self.url, self.log = process, url, log

    def get(self, path, **fields):
        answer = urllib3.request("GET", self.url + path, fields=fields, timeout=60, retries=False)
        assert answer.status == 200, answer.data
        return answer

    def post(self, path, **body):
        answer = urllib3.request("POST", self.url + path, json=body, timeout=60, retries=False)
        assert answer.status == 200, answer.data
        return answer

    def run(self, prompt, on_event=lambda kind, data: None):
        """`prompt` is a workflow in the form of the HTTP API."""
        return asyncio.run(asyncio.wait_for(self._run(prompt, on_event), _RUN_SECONDS))

    async def _run(self, prompt, on_event):
        client, events = uuid.uuid4().hex, []
        async with aiohttp.ClientSession() as session, session.ws_connect(f"{self.url}/ws?clientId={client}") as ws:
            self.post("/prompt", prompt=prompt, client_id=client)
            async for message in ws:
                event = message.json() if message.type is aiohttp.WSMsgType.TEXT else {"type": "preview", "data": {}}
                events.append((time.monotonic(), event["type"], event["data"]))
                on_event(event["type"], event["data"])
                if event["type"] in _ENDS:
                    return Run(events)
        raise RuntimeError(f"ComfyUI has ended: {self.log.read_text()[-3000:]}")

    def picture(self, run):
        (image,) = run.outputs("images")
        return np.asarray(Image.open(io.BytesIO(self.get("/view", **image).data)), float)

    def actors(self):
        """The processes of its meshes' devices."""
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [process] * "".join(process.cmdline()[:1]).startswith("ray::DeviceActor")
        return found


@contextlib.contextmanager
def started(checkout, base, *flags):
    """It runs on the Python of `checkout`/venv, which must have this package too. Our nodes are installed first."""
    (base / "custom_nodes").mkdir(parents=True, exist_ok=True)
    install(base)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(checkout, "venv/bin/python"), "main.py", "--cpu", "--listen", "127.0.0.1", "--port", port]
    command += ["--base-directory", base, "--database-url", "sqlite:///:memory:", "--disable-api-nodes", *flags]
    log = base / "comfyui.log"
    with (
        log.open("w") as output,
        subprocess.Popen(list(map(str, command)), cwd=checkout, stdout=output, stderr=output) as process,
    ):
        try:
            yield _once_it_answers(ComfyUI(process, f"http://127.0.0.1:{port}", log))
        finally:
            with contextlib.suppress(psutil.Error):
                family = psutil.Process(process.pid).children(recursive=True)
                process.kill()
                psutil.wait_procs(family, 20)  # Ray ends with its driver


def _once_it_answers(comfyui):
    deadline = time.monotonic() + _START_SECONDS
    while comfyui.process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(urllib3.exceptions.HTTPError):
            comfyui.get("/system_stats")
            return comfyui
        time.sleep(0.2)
    raise RuntimeError(f"ComfyUI did not start: {comfyui.log.read_text()[-3000:]}")
