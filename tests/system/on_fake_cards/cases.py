"""Meshes on two of Ray's logical GPUs. test_two_cards.py runs these in a process whose Ray has the fake cards."""

import json
import os
import time
from pathlib import Path

import fake_cards
import pytest
import ray
import two_card_checks as checks

import meta_backend as mb
from meta_backend.cli.main import main
from meta_backend.runtime.ray import ray_executor
from meta_backend.runtime.ray.reservation import bundles_for
from meta_backend.runtime.ray.session import ray_session

CARDS = [f"GPU-00000000-0000-0000-0000-00000000000{number}" for number in (4, 7)]


@pytest.fixture(scope="module", autouse=True)
def own_ray():
    fake_cards.install()
    with ray_session(4):
        yield


@pytest.fixture
def fault():
    path = Path(os.environ["FAKE_CARDS"], "fault")
    yield path.write_text
    path.unlink()


@pytest.mark.filterwarnings("error::UserWarning")
def test_nccl_is_used_until_it_refuses_a_further_group(fault):
    with mb.Mesh("auto") as mesh:
        executor = mesh._dispatcher.executor()
        assert (executor.card_uuids, executor.representatives) == (CARDS, [0, 1])
        checks.check_overlapping_sums(mesh, 8, 32)
        checks.check_gathers(mesh, (3, 5, 4099))  # its rows are larger than the scratch memory, or a third of it
        assert checks.transports(mesh) == {"NCCL"}

        fault("refuses")
        with pytest.warns(UserWarning) as caught:
            checks.check_stages(mesh)
        assert checks.transports(mesh) == {"shared memory"}
    reason, restart = (str(warning.message) for warning in caught)
    assert f"ncclCommInitRank failed: unhandled system error: {fake_cards.REFUSAL}" in reason
    assert restart == "NCCL failed; starting the devices again"


def test_nccl_that_hangs_is_given_up_at_the_deadline(fault, monkeypatch):
    monkeypatch.setattr(ray_executor, "DEVICE_GROUP_SECONDS", 1)
    fault("hangs")
    began = time.monotonic()
    with pytest.warns(UserWarning, match="host memory.*within 1 s.*NCCL_P2P_DISABLE") as caught, mb.Mesh() as mesh:
        checks.check_overlapping_sums(mesh, 8, 32)
        assert checks.transports(mesh) == {"shared memory"}
    assert len(caught) == 1
    assert time.monotonic() - began < 60


def test_the_check_shows_that_nccl_summed_wrongly_and_proves_host_memory(fault, capsys):
    fault("sums wrongly")
    assert main(["devices", "--check", "--json", "--threads", "1"]) == 0
    output, errors = capsys.readouterr()
    (pair,), (warning,) = (json.loads(output)[key] for key in ("pairs", "warnings"))
    assert (pair["card_uuids"], pair["transport"], pair["wrong"]) == (CARDS, "shared memory", [])
    assert pair["bytes_per_second"] > 0
    assert "got wrong results from all_reduce, reduce_scatter;" in warning
    assert errors == f"warning: {warning}\n"


def test_two_halves_of_one_card_are_known_as_one_and_nccl_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("META_BACKEND_NCCL", "0")
    group = ray.util.placement_group(bundles_for("2xcuda", gpu_share=0.5))
    assert group.wait(30)
    monkeypatch.setattr(ray.util, "get_current_placement_group", lambda: group)
    with pytest.warns(UserWarning, match="Ray gave cuda:0 and cuda:1 the same card") as caught, mb.Mesh() as mesh:
        assert mesh._dispatcher.executor().representatives == [0, 0]
        assert checks.transports(mesh) == {"shared memory"}
    assert len(caught) == 1
