"""Which cluster a command's flags ask for."""

import os

from meta_backend.runtime.cluster.membership import running_membership
from meta_backend.runtime.devices import is_all


def names_a_cluster(address: str | None) -> bool:
    return bool(address) or os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


def address_for(devices: str, address: str | None) -> str | None:
    """`all` stands for the cluster that this host is in, unless another is named."""
    if is_all(devices) and not names_a_cluster(address):
        return running_membership().address
    return address
