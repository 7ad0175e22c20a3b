"""What a mesh asks Ray to set aside."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

# A token share: devices may outnumber cores, and meshes divide the real ones among themselves.
CPU_SHARE = 0.001


class Claim(NamedTuple):
    bundle: int
    gpus: float
    card: str | None
    """For CUDA_VISIBLE_DEVICES, or None to keep what Ray sets."""


class Reservation(NamedTuple):
    bundles: list[dict[str, float]]
    claims: list[Claim]


def reserve(names: Sequence[str], ray_is_ours: bool) -> Reservation:
    """On the user's Ray, each distinct `cuda:N` is a whole GPU of Ray's choosing.

    Our own has no other tenants, so there `cuda:N` is exactly the Nth visible card, and meshes may share it.
    Other kinds of GPU are not reserved: Ray does not detect all of them.
    """
    visible, sharers = os.environ.get("CUDA_VISIBLE_DEVICES"), Counter(names)
    bundles: list[dict[str, float]] = []
    claims, bundle_of = [], {}
    for name in names:
        ordinal = int(name.removeprefix("cuda:")) if name.startswith("cuda:") else None
        if ordinal is None or ray_is_ours:
            card = "" if ordinal is None else visible.split(",")[ordinal].strip() if visible else str(ordinal)
            claims.append(Claim(len(bundles), 0, card))
            bundles.append({"CPU": CPU_SHARE})
            continue
        if name not in bundle_of:
            bundle_of[name] = len(bundles)
            bundles.append({"CPU": CPU_SHARE * (sharers[name] + 1), "GPU": 1})
        claims.append(Claim(bundle_of[name], 1000 // sharers[name] / 1000, None))
    return Reservation(bundles, claims)
