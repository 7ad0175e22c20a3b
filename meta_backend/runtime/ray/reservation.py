"""What a mesh asks Ray to set aside, and on which hosts. Importing this does not import Ray."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import NamedTuple

from meta_backend.backends.device_kind import ordinal_of
from meta_backend.backends.kinds import RAY_GPU_KIND
from meta_backend.errors import DeviceError
from meta_backend.runtime.devices import DeviceSpec, parse_device_specs

# A token share: on one machine, devices may outnumber cores, and meshes divide the real ones among themselves.
CPU_SHARE = 0.001
Bundle = dict[str, float]
CHOSEN_CARDS: ContextVar[Sequence[str]] = ContextVar("chosen_cards", default=())


class Claim(NamedTuple):
    bundle: int
    gpus: float
    card: str | None
    """The GPU that the device's process is to see, or None to keep what Ray sets."""


class Reservation(NamedTuple):
    bundles: list[Bundle]
    claims: list[Claim]


def reserve(
    specs: Sequence[DeviceSpec], ray_is_ours: bool, cpus: float = CPU_SHARE, gpu_share: float = 1
) -> Reservation:
    """On the user's Ray, each distinct `cuda:N` of a host is a GPU of Ray's choosing.

    Our own has no other tenants, so there `cuda:N` is exactly the Nth visible card, and meshes may share it.
    Other kinds of GPU are not reserved: Ray does not detect all of them.
    """
    sharers = Counter(specs)
    bundles: list[Bundle] = []
    claims, bundle_of = [], {}
    for spec in specs:
        if spec.kind.ray_resource != "GPU" or ray_is_ours:
            claims.append(Claim(len(bundles), 0, _visible_card(spec)))
            bundles.append({"CPU": CPU_SHARE if spec.kind.is_accelerator else cpus})
            continue
        if spec not in bundle_of:
            bundle_of[spec] = len(bundles)
            bundles.append({"CPU": CPU_SHARE, "GPU": gpu_share})
        claims.append(Claim(bundle_of[spec], int(1000 * gpu_share) // sharers[spec] / 1000, None))
    return Reservation(bundles, claims)


def _visible_card(spec: DeviceSpec) -> str | None:
    """A CPU device is to see none. Another kind of GPU keeps them all, because HIP obeys CUDA's variable too."""
    if spec.kind.ray_resource == "GPU":
        return card_id(ordinal_of(spec.name))
    return None if spec.kind.is_accelerator else ""


def card_id(ordinal: int) -> str:
    """What makes another process see the card that has this ordinal among those that this process sees."""
    visible = os.environ.get(RAY_GPU_KIND.visibility_variable or "")
    return visible.split(",")[ordinal].strip() if visible else str(ordinal)


@contextlib.contextmanager
def on_cards(cards: Sequence[str]) -> Iterator[None]:
    """A mesh that is made meanwhile in a placement group uses these cards, and not the ones that Ray picks."""
    token = CHOSEN_CARDS.set(cards)
    try:
        yield
    finally:
        CHOSEN_CARDS.reset(token)


def bundles_for(devices: str, gpu_share: float = 1.0, cpus: float = CPU_SHARE) -> list[Bundle]:
    """For a placement group in which a mesh of `devices` is to run. `cpus` is for each CPU device."""
    return reserve(parse_device_specs(devices), False, cpus, gpu_share).bundles


def claims_in(bundles: Sequence[Bundle], specs: Sequence[DeviceSpec], chosen: Sequence[str] = ()) -> list[Claim]:
    """Within someone else's placement group. CPU devices take its last bundles, because the first is its owner's.

    If cards are `chosen`, the distinct GPUs get them in the order of their ordinals.
    """
    cards = [
        (at, min(b["GPU"], 1)) for at, b in enumerate(bundles) if b.get("GPU") for _ in range(max(int(b["GPU"]), 1))
    ]
    wanted = Counter(spec for spec in specs if spec.kind.ray_resource == "GPU")
    if len(wanted) > len(cards):
        raise DeviceError(f"the devices need {len(wanted)} GPUs, but the placement group has {len(cards)}; add bundles")
    card_of, others = dict(zip(wanted, cards[-len(wanted) :], strict=False)), len(specs) - wanted.total()
    plain = [at for at, bundle in enumerate(bundles) if not bundle.get("GPU")] or list(range(len(bundles)))
    chosen_for = dict(zip(sorted(wanted, key=lambda spec: ordinal_of(spec.name)), chosen, strict=False))
    turns = iter(sorted((plain[-others:] * others)[:others]))
    return [
        Claim(card_of[w][0], int(1000 * card_of[w][1]) // wanted[w] / 1000, chosen_for.get(w))
        if w in card_of
        else Claim(next(turns), 0, _visible_card(w))
        for w in specs
    ]


def pack(bundles: Sequence[Bundle], allowed: Sequence[Sequence[str]], free: Mapping[str, Bundle]) -> dict[int, str]:
    """A host for as many bundles as there is room for, on few hosts. Of equally good ones, the earlier in `free`."""
    placed: dict[int, str] = {}

    def filling(host: str) -> list[int]:
        room, taken = Counter(free[host]), []
        # Those that can go nowhere else first.
        for at in sorted(range(len(bundles)), key=lambda at: len(allowed[at])):
            if at not in placed and host in allowed[at] and all(room[k] >= v - 1e-6 for k, v in bundles[at].items()):
                room.subtract(bundles[at])
                taken.append(at)
        return taken

    unused = list(free)
    while unused and len(placed) < len(bundles):
        needed = [hosts[0] for at, hosts in enumerate(allowed) if len(hosts) == 1 and at not in placed]
        host = max(unused, key=lambda host: (host in needed, len(filling(host))))
        placed |= dict.fromkeys(filling(host), host)
        unused.remove(host)
    return placed
