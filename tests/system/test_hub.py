"""What the commands say when the hub fails. The hub is a small server on loopback, reached through HF_ENDPOINT."""

import contextlib
import hashlib
import http.server
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from typing import NamedTuple

import numpy as np
import pytest
from compatibility.models import write_json, write_llama
from safetensors.numpy import save_file

COMMIT = "a" * 40
GATED, NO_REPOSITORY, NO_FILE = (401, "GatedRepo"), (401, "RepoNotFound"), (404, "EntryNotFound")
DROPPED, CUT_SHORT = "dropped", "cut short"
# The library reads its settings on import, so the commands run in a process of their own: one for all the tests.
COMMANDS = """
import contextlib, io, json, sys, time, traceback
time.sleep = lambda seconds: None  # the library waits between its retries
from meta_backend.cli.main import main
for line in sys.stdin:
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            code = main(json.loads(line))
        except Exception:
            code = traceback.print_exc()
    print(json.dumps([code, output.getvalue(), errors.getvalue()]), flush=True)
"""


class Outcome(NamedTuple):
    code: int
    output: str
    errors: str

    @property
    def error(self):
        assert (self.code, self.output) == (2, ""), self.errors
        return re.search("^error: (.*)", self.errors, re.MULTILINE)[1]


class Repository:
    """`faults` maps a file's name, or "*", to the answer that it gets instead of the file."""

    def __init__(self, name, folder, cache):
        self.name, self.folder, self.faults, self.asked = name, folder, {}, []
        self.cache = cache / f"models--{name.replace('/', '--')}"

    def cached(self):
        snapshot = self.cache / "snapshots" / COMMIT
        return {file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file()}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        name, file = re.fullmatch("/(.+?)/resolve/.+?/(.+)", self.path).groups()
        repository = self.server.repositories[name]
        repository.asked.append(file)
        path, fault = repository.folder / file, repository.faults.get(file, repository.faults.get("*"))
        if fault == DROPPED:
            return
        status, code = fault if isinstance(fault, tuple) else (200, None) if path.is_file() else NO_FILE
        data = path.read_bytes() if status == 200 else b""
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Error-Code": code}
        if status == 200 and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            status, data = 206, data[int(span[1]) : int(span[2]) + 1]
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(data))}).items():
            if value:
                self.send_header(key, value)
        self.end_headers()
        if self.command == "GET" and fault != CUT_SHORT:
            self.wfile.write(data)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repositories, server.numbers, server.home = {}, itertools.count(), tmp_path_factory.mktemp("hub")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@contextlib.contextmanager
def commands(hub, **settings):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(hub.home)}
    environment |= {"NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1", **settings}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", COMMANDS], env=environment, **pipes) as process:

        def run(*arguments):
            print(json.dumps(arguments), file=process.stdin, flush=True)
            return Outcome(*json.loads(process.stdout.readline()))

        yield run


@pytest.fixture(scope="module")
def run(hub):
    with commands(hub) as run:
        yield run


@pytest.fixture(scope="module")
def run_offline(hub):
    with commands(hub, HF_HUB_OFFLINE="1") as run:
        yield run


@pytest.fixture
def model(hub, tmp_path):
    write_llama(tmp_path)
    name = f"us/model-{next(hub.numbers)}"
    hub.repositories[name] = Repository(name, tmp_path, hub.home / "hub")
    return hub.repositories[name]


def forget_absent_files(model):
    """As in a cache that an earlier version or `hf download` filled: it was never asked for the optional files."""
    shutil.rmtree(model.cache / ".no_exist")


@pytest.mark.parametrize("command", ["fetch", "plan"])
@pytest.mark.parametrize("file", ["*", "model.safetensors"])
@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_repository_says_to_accept_its_terms(run, model, command, file, status):
    model.faults[file] = (status, "GatedRepo")
    assert re.search(
        rf"is gated; accept its terms at http://\S+/{model.name}, then log in", run(command, model.name).error
    )


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ((429, None), r"limiting requests \(429\)"),
        ((500, None), "error 500"),
        ((403, None), r"refused access \(403\)"),
        (DROPPED, "the connection to .* failed"),
        (CUT_SHORT, "the connection to .* failed"),
    ],
    ids=str,
)
@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"])
def test_a_failure_is_named_and_a_later_fetch_mends_it(run, model, file, fault, message):
    model.faults[file] = fault
    for _ in range(2):  # the second time, the other files are in the cache
        error = run("fetch", model.name).error
        assert re.search(message, error)
        assert file in error or file == "config.json"
    model.faults.clear()
    assert run("fetch", model.name).output == f"{model.name}@{COMMIT}\n"
    assert file in model.cached()


def test_a_failure_is_named_for_a_file_that_may_not_exist(run, model):
    assert run("fetch", model.name).code == 0
    absent = set(model.asked) - model.cached()
    assert {"special_tokens_map.json", "modules.json"} <= absent
    for file in absent:
        shutil.rmtree(model.cache)
        model.faults = {file: (503, None)}
        assert f"{file}: the hub answered with error 503" in run("fetch", model.name).error


def test_plan_names_a_failure_to_read_a_header(run, model):
    assert run("plan", model.name).code == 0
    assert "model.safetensors" not in model.cached()
    model.faults["model.safetensors"] = (500, None)
    assert "model.safetensors: the hub answered with error 500" in run("plan", model.name).error


@pytest.mark.parametrize("fault", [NO_FILE, (404, None)], ids=["hub", "mirror"])
def test_only_a_404_is_a_missing_file(run, model, fault):
    model.faults = {"model.safetensors": fault}
    assert "has no model.safetensors" in run("fetch", model.name).error
    shutil.rmtree(model.cache)
    model.faults = {"tokenizer_config.json": fault}
    assert run("fetch", model.name).code == 0


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (NO_REPOSITORY, "no public repository us/model.*if it is private, log in"),
        ((404, "RevisionNotFound"), "has no such revision"),
        (NO_FILE, "it has no config.json or model_index.json"),
    ],
    ids=["repository", "revision", "model"],
)
def test_a_wrong_name(run, model, fault, message):
    model.faults["*"] = fault
    assert re.search(message, run("fetch", f"{model.name}@v2").error)


@pytest.mark.parametrize("fault", [DROPPED, (500, None), GATED], ids=str)
@pytest.mark.parametrize("revision", ["", f"@{COMMIT}"], ids=["main", "pinned"])
def test_a_cached_model_loads_while_the_hub_is_away(run, model, fault, revision):
    pinned = run("fetch", model.name).output
    model.faults["*"] = fault
    assert run("fetch", model.name + revision) == (0, pinned, "")

    forget_absent_files(model)
    model.asked.clear()
    outcome = run("fetch", model.name + revision)
    assert outcome[:2] == (0, pinned)
    assert outcome.errors.count("may lack optional files") == 1
    assert set(model.asked) == {"config.json"}, "it must not retry for each optional file"


def test_a_cached_pipeline_loads_offline(run, run_offline, model):
    write_llama(model.folder / "text_encoder")
    write_json(model.folder / "model_index.json", {"text_encoder": ["transformers", "LlamaModel"]})
    (model.folder / "config.json").unlink()
    pinned = run("fetch", model.name).output
    model.asked.clear()
    assert run_offline("fetch", model.name) == (0, pinned, "")
    forget_absent_files(model)
    assert run_offline("fetch", model.name)[:2] == (0, pinned)
    assert not model.asked


def test_what_the_cache_lacks_offline_is_not_called_missing(run, run_offline, model):
    assert "HF_HUB_OFFLINE is set" in run_offline("fetch", model.name).error
    assert run("plan", model.name).code == 0
    assert re.search(
        "safetensors is not in the hub's cache, and HF_HUB_OFFLINE", run_offline("fetch", model.name).error
    )
    model.faults["*"] = DROPPED
    assert re.search("safetensors is not in the hub's cache, and the connection", run("fetch", model.name).error)


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json"])
def test_a_fetch_that_was_cut_off_does_not_succeed_while_the_hub_is_away(run, model, file):
    model.faults = {file: DROPPED}
    assert run("fetch", model.name).code == 2
    model.faults = {"*": DROPPED}
    assert f"{file} is not in the hub's cache, and the connection" in run("fetch", model.name).error


def add_sentence_modules(folder, last="Normalize"):
    """Returns the names of the files."""
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", last: "3_Last"}
    documents = {
        "modules.json": [
            {"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in paths.items()
        ],
        "sentence_bert_config.json": {"max_seq_length": 16},
        "config_sentence_transformers.json": {"prompts": {}},
        "1_Pooling/config.json": {"word_embedding_dimension": 32, "pooling_mode_lasttoken": True},
        "2_Dense/config.json": {"in_features": 32, "out_features": 8, "bias": False},
    }
    for name, document in documents.items():
        write_json(folder / name, document)
    save_file({"linear.weight": np.ones((8, 32), np.float32)}, folder / "2_Dense/model.safetensors")
    return {*documents, "2_Dense/model.safetensors"}


def test_fetch_brings_the_modules_of_sentence_transformers(run, run_offline, model):
    files = add_sentence_modules(model.folder)
    for file in sorted(files):
        shutil.rmtree(model.cache, ignore_errors=True)
        model.faults = {file: (429, None)}
        assert f"{file}: the hub is limiting requests" in run("fetch", model.name).error
    model.faults.clear()
    outcome = run("fetch", model.name)
    assert files <= model.cached()
    assert run_offline("fetch", model.name) == (0, outcome.output, "")


def test_fetch_warns_of_modules_that_cannot_run(run, model):
    add_sentence_modules(model.folder, last="Router")
    outcome = run("fetch", model.name)
    assert outcome.code == 0
    assert re.search("warning: .* gives no embeddings: .*'Router'", outcome.errors)
