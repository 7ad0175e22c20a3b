"""What `serve` and `fetch` do before Ray starts."""

import re
import socket

import pytest
import yaml
from support import ROOT, run_python

import meta_backend as mb
from meta_backend.cli.main import main
from meta_backend.service.config import parse_config, read_config

MODEL = 'version = 1\n[[models]]\nsource = "a/b"\n'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("models = []", "has no version"),
        ("version = 2", "has version 2, but this release reads version 1"),
        ("version = ", "as UTF-8 TOML"),
        (MODEL + "replicas = 2", "models[0].replicas: Extra inputs"),
        (MODEL + 'devices = "2xtpu"', "models[0].devices: '2xtpu' is not a supported device"),
        (MODEL + 'devices = "cpu@each"', "set `spread`"),
        (MODEL + "min_replicas = 3\nmax_replicas = 2", "models[0]: max_replicas is 2"),
        (MODEL + 'min_replicas = "3"', "models[0].min_replicas: Input should be a valid integer"),
        (MODEL + "[limits]\nqueue = 0", "limits.queue: Input should be greater than 0"),
        (MODEL + '[[models]]\nsource = "a/b@main"', "two are called 'a/b'"),
    ],
)
def test_a_bad_config_is_refused_by_its_field(tmp_path, text, cause):
    (tmp_path / "service.toml").write_text(text)
    with pytest.raises(mb.InputError, match=re.escape(cause)):
        read_config(str(tmp_path / "service.toml"))


def test_bad_flags_are_refused(capsys, monkeypatch):
    monkeypatch.delenv("META_BACKEND_API_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, cause in (
            ([], "either models, or --config"),
            (["--config", "x.toml", "--devices", "cpu"], "--devices does not go with --config"),
            (["./none", "--host", "0.0.0.0"], "set META_BACKEND_API_KEY, or give --allow-no-key"),
            (["./none", "--port", str(taken.getsockname()[1])], "Address already in use"),
            (["./none", "--port", "0"], "there is no file or folder"),
        ):
            assert main(["serve", *arguments]) == 2
            assert cause in capsys.readouterr().err


def test_the_shipped_configs_are_valid():
    manifest = next(yaml.safe_load_all((ROOT / "services/kuberay.yaml").read_text()))["spec"]
    (model,) = parse_config(yaml.safe_load(manifest["serveConfigV2"])["applications"][0]["args"], "kuberay").models
    (workers,) = manifest["rayClusterConfig"]["workerGroupSpecs"]
    assert workers["template"]["spec"]["initContainers"][0]["args"] == ["fetch", model.source]
    assert read_config(str(ROOT / "docker/service.toml")).models[0].spread


def test_a_fetched_revision_loads_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    names = ["google/flan-t5-small", "en_US-john-medium"]
    pinned = run_python("-m", "meta_backend", "fetch", *names).stdout.split()
    assert [re.fullmatch(r"(.+)@[0-9a-f]{40}", name)[1] for name in pinned] == names
    assert list(tmp_path.glob("*flan-t5-small/snapshots/*/tokenizer.json"))

    for branch in tmp_path.glob("*/refs/main"):  # so that only the commit can find them
        branch.unlink()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    offline = run_python("-m", "meta_backend", "fetch", *pinned, f"{names[0]}@{'0' * 40}")
    assert offline.stdout.split() == pinned
    assert f"@{'0' * 40}' is not a file or folder here" in offline.stderr
