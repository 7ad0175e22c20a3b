"""meta-backend devices --check. Its meshes are inline here, so that a test can spoil their sums."""

import functools
import re

import pytest

import meta_backend as mb
from meta_backend.backends.cpu.shared_memory import SharedMemoryCommunicator
from meta_backend.cli import device_pairs
from meta_backend.cli.main import main


@pytest.fixture(autouse=True)
def inline(monkeypatch):
    monkeypatch.setattr(device_pairs, "Mesh", functools.partial(mb.Mesh, executor="inline"))


def test_each_pair_is_proved_and_timed(capsys):
    assert main(["devices", "--check", "--devices", "3xcpu", "--threads", "1"]) == 0
    rows = re.findall(r"(\d) \(cpu\) and (\d) \(cpu\) +shared memory +right .* us .*B/s", capsys.readouterr().out)
    assert rows == [("0", "1"), ("0", "2"), ("1", "2")]


def test_a_wrong_result_is_named_and_fails_the_command(monkeypatch, capsys):
    slots = SharedMemoryCommunicator._slots

    def one_slot_for_sums(self, step, turn):
        found = slots(self, step, turn)
        return found[:1] * len(found) if step.kind == "all_reduce" else found

    monkeypatch.setattr(SharedMemoryCommunicator, "_slots", one_slot_for_sums)
    assert main(["devices", "--check", "--devices", "2xcpu", "--threads", "1"]) == 1
    output, errors = capsys.readouterr()
    assert "WRONG: all_reduce " in output
    assert "0 (cpu) and 1 (cpu) got wrong results from all_reduce through shared memory" in errors


@pytest.mark.parametrize(
    ("flags", "message"), [("--check --devices cpu", "needs two devices or more"), ("--devices 2xcpu", "add --check")]
)
def test_flags_that_leave_nothing_to_check(capsys, flags, message):
    assert main(["devices", *flags.split()]) == 2
    assert message in capsys.readouterr().err
