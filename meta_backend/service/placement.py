"""The hosts of a replica's devices, where that is not left to Serve."""

import contextlib
from typing import NamedTuple

from meta_backend.errors import DeviceError
from meta_backend.runtime.devices import is_all, parse_devices
from meta_backend.runtime.ray.hosts import Host, NodeAgents, drivers_host, live_hosts
from meta_backend.runtime.ray.reservation import CPU_SHARE, Bundle, bundles_for
from meta_backend.runtime.ray.scheduler import all_devices, hosts_with_devices
from meta_backend.runtime.ray.session import is_our_cluster, uses_users_ray
from meta_backend.service.config import ModelConfig


class Placement(NamedTuple):
    """A replica runs in the first bundle, and reads the model's files there."""

    devices: str
    bundles: list[Bundle]


def anywhere(model: ModelConfig) -> Placement:
    """The devices are spelt out, so that "auto" means to the replica what it meant to its bundles."""
    devices = ",".join(parse_devices(model.devices))
    cpus = model.threads if model.threads and uses_users_ray() else CPU_SHARE
    return Placement(devices, bundles_for(devices, model.gpu_share, cpus))


def for_command(model: ModelConfig) -> Placement:
    """With `all`, or on a cluster that we started, replicas run beside the command, whose host has the files."""
    if not (is_all(model.devices) or is_our_cluster()):
        return anywhere(model)
    hosts = live_hosts()
    devices, bundles = _on_every_host(model) if is_all(model.devices) else anywhere(model)
    if (here := hosts.get(drivers_host() or "")) is None or _on(here).keys() <= bundles[0].keys():
        return Placement(devices, bundles)
    if model.spread and not is_all(model.devices) and bundles[0].keys() <= here.resources.keys():
        return Placement(devices, [bundles[0] | _on(here), *bundles[1:]])  # a further bundle would need a further host
    return Placement(devices, [_on(here), *bundles])


def _answering_hosts() -> dict[str, Host]:
    with contextlib.closing(NodeAgents()) as agents:
        return agents.answering(hosts_with_devices(), lambda: False)


def _on_every_host(model: ModelConfig) -> Placement:
    hosts = _answering_hosts()
    specs = all_devices(hosts)
    if not specs:
        raise DeviceError("no host of the cluster has a CPU or a GPU for `all`; add one")
    # Within a placement group, GPUs are told apart only by their ordinals.
    names = [spec.kind.device_name(sum(each.kind is spec.kind for each in specs[:at])) for at, spec in enumerate(specs)]
    devices, bundles = anywhere(model.model_copy(update={"devices": ",".join(names)}))
    return Placement(
        devices, [bundle | _on(hosts[spec.host or ""]) for bundle, spec in zip(bundles, specs, strict=True)]
    )


def _on(host: Host) -> Bundle:
    """By Ray's resource for its address, which, unlike its node id, is the same after the host has joined again."""
    return {f"node:{host.address}": CPU_SHARE}
