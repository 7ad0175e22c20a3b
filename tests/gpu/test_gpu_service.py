"""Real servers whose models share one GPU. Seeded weights, so that a host with no network can run them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import eventually, relative_error, save_seeded_t5, transformers_encoder, transformers_states
from test_gpu import needing

import meta_backend as mb
from testbed.servers import fetch, serve, status_of

pytestmark = [pytest.mark.gpu, needing("cuda")]
IDS = [np.random.default_rng(n).integers(1, 96, size=(1 + n % 3, 5 + 7 * n)) for n in range(24)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each folder, with transformers' answer to each of IDS."""
    found = {}
    for layers in (2, 3):
        folder = save_seeded_t5(tmp_path_factory.mktemp("t5"), d_model=256, d_kv=64, num_heads=4, num_layers=layers)
        model = transformers_encoder(folder)
        found[folder] = [transformers_states(model, ids, np.ones_like(ids)) for ids in IDS]
    return found


def assert_right(url, name, expected):
    encoder = mb.connect(url, name, timeout=120)
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda ids: encoder.encode(input_ids=ids).last_hidden_state, IDS)
        assert max(map(relative_error, answers, expected)) < 1e-4


def devices_of(url):
    lines = fetch(f"{url}/metrics").data.decode().splitlines()
    return [line for line in lines if line.startswith("meta_backend_device_memory_bytes") and 'device="cuda:0"' in line]


def test_models_on_the_command_line_share_the_gpu_and_survive_a_kill(models):
    with serve(*models) as program:
        url = program.says(r"ready at (\S+)")
        for _ in range(2):
            for folder, expected in models.items():
                assert_right(url, folder.name, expected)
            assert eventually(lambda: len(devices_of(url)) == 2)
            for device in program.family("ray::DeviceActor"):
                device.kill()
        assert eventually(lambda: status_of(f"{url}/readyz") == 503)
        assert eventually(lambda: status_of(f"{url}/readyz") == 200, 60)
        program.process.terminate()
        assert program.process.wait(60) == 0


def test_replicas_of_a_split_mesh_take_a_part_of_the_gpu_each(models, tmp_path):
    folder, expected = next(iter(models.items()))
    model = f'source = "{folder}", devices = "cuda:0,cuda:0", policy = "tensor", gpu_share = 0.5, min_replicas = 2'
    (tmp_path / "service.toml").write_text(f"version = 1\nmodels = [{{ {model} }}]")
    with serve("--config", tmp_path / "service.toml") as program:
        url = program.says(r"ready at (\S+)")
        assert eventually(lambda: len(devices_of(url)) == 4, 60)
        assert_right(url, None, expected)


def test_more_gpus_than_there_are_is_refused_at_once(models, tmp_path):
    model = f'source = "{next(iter(models))}", devices = "cuda", min_replicas = 100'
    (tmp_path / "service.toml").write_text(f"version = 1\nmodels = [{{ {model} }}]")
    with serve("--config", tmp_path / "service.toml") as program:
        assert program.process.wait(60) == 1
        assert "gpu_share" in program.output
