"""meta-backend devices --check"""

import contextlib
from collections.abc import Sequence

from meta_backend.api.mesh import Mesh
from meta_backend.cli.display import print_table, size
from meta_backend.errors import DeviceError, InputError
from meta_backend.runtime.devices import EACH, is_auto, parse_device_specs
from meta_backend.runtime.executor import WorkersLost
from meta_backend.runtime.pair_check import PairReport, check_pairs

# A pair takes a second or two. Nobody would wait for a hung one as long as for a model's call.
_TIMEOUT_SECONDS = 60


def check(devices: str, address: str | None, threads: int | None) -> tuple[list[PairReport], list[str]]:
    """A report on each pair, and the mesh's warnings."""
    specs = parse_device_specs(devices)
    if is_auto(devices) and len(specs) == 1 and not address:
        devices = f"{specs[0].name},{specs[0].name}"  # which still proves the libraries
    elif not is_auto(devices) and len(specs) == 1 and specs[0].host != EACH:
        raise _only_one(devices)

    with Mesh(devices, address=address, threads=threads, timeout=_TIMEOUT_SECONDS) as mesh:
        if len(mesh.devices) == 1:
            raise _only_one(devices)
        dispatcher = mesh._dispatcher

        def job() -> tuple[list[PairReport], list[str]]:
            executor = dispatcher.executor()
            return check_pairs(executor), executor.warnings

        with contextlib.suppress(WorkersLost):  # as when NCCL fails for one pair, and new workers go without it
            return dispatcher.call(job)
        return dispatcher.call(job)


def _only_one(devices: str) -> InputError:
    return InputError(f"--check needs two devices or more, and {devices!r} is one; give a list such as 2xcpu or 2xcuda")


def _label(pair: PairReport) -> str:
    return " and ".join(f"{rank} ({name})" for rank, name in zip(pair.ranks, pair.names, strict=True))


def print_pairs(pairs: Sequence[PairReport]) -> None:
    def row(pair: PairReport) -> tuple[str, ...]:
        first, second = pair.card_uuids
        transport = f"{pair.transport}, on one card" if first and first == second else pair.transport
        results = f"WRONG: {', '.join(pair.wrong)}" if pair.wrong else "right"
        latency = f"{pair.latency_seconds * 1e6:,.0f} us"
        return _label(pair), transport, results, latency, f"{size(pair.bytes_per_second)}/s"

    print_table(("devices", "transport", "results", ">latency", ">all-reduce"), map(row, pairs))


def require_right(pairs: Sequence[PairReport]) -> None:
    for pair in pairs:
        if pair.wrong:
            raise DeviceError(
                f"devices {_label(pair)} got wrong results from {', '.join(pair.wrong)} through {pair.transport}; "
                "do not split a model between them, and check their driver, memory and links"
            )
