"""One node of a Ray cluster, through Ray's private names. Check each of them when Ray's version changes.

`ray start` cannot be used: it starts the dashboard's process, which looks for cloud metadata addresses, and it
leaves processes that only `ray stop` finds again, by their names.
"""

from collections.abc import Callable
from typing import Any

from ray._private import node, parameter, ray_constants
from ray.core.generated.common_pb2 import NodeDeathInfo  # type: ignore[attr-defined]
from ray.core.generated.gcs_pb2 import GcsNodeInfo  # type: ignore[attr-defined]

from meta_backend.compat.patching import patched
from meta_backend.compat.ray import default_temporary_folder, idle_agents, quiet_driver
from meta_backend.errors import DeviceError

_ANSWER_SECONDS = 5
_SERVERS = (ray_constants.PROCESS_TYPE_GCS_SERVER, ray_constants.PROCESS_TYPE_RAYLET)


def variables(worker_hook: Callable[[], None]) -> dict[str, str]:
    """For a node whose workers each call `worker_hook` as they start."""
    return {
        ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR: f"{worker_hook.__module__}.{worker_hook.__name__}",
        # Ray would start a worker for each core ahead of time, and each takes one of the few ports.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_num_workers_soft_limit": "4",
    }


class RayNode:
    """It is a head unless the `options`, which are those of `RayParams`, have a `gcs_address`.

    Linux kills its processes when the thread that made it ends.
    """

    def __init__(self, address: str, folder: str | None, **options: Any) -> None:
        parameters = parameter.RayParams(
            node_ip_address=address,
            temp_dir=folder or default_temporary_folder(),  # or else the head's, which may not exist here
            include_dashboard=False,
            include_log_monitor=False,  # type: ignore[arg-type]
            no_monitor=True,
            **options,
        )
        with (
            patched(node.Node, "start_api_server", lambda *_, **__: None),
            idle_agents(runtime_env=False),  # its stand-in cannot be given a port
            quiet_driver(address),
        ):
            self._node = node.Node(parameters, head="gcs_address" not in options, shutdown_at_exit=False)
        self.log_folder: str = self._node.get_logs_dir_path()

    def server_pids(self) -> list[int]:
        return [each.process.pid for kind in _SERVERS for each in self._node.all_processes.get(kind, ())]

    def ended_processes(self) -> list[str]:
        return [kind for kind, _ in self._node.dead_processes()]

    def hosts(self) -> dict[str, bool]:
        """Whether each host is alive, by its address. Those that last left on purpose are not listed."""
        try:
            nodes = self._node.get_gcs_client().get_all_node_info(timeout=_ANSWER_SECONDS).values()
        except Exception as error:  # the type depends on how gRPC failed
            raise DeviceError(f"Ray's head does not answer ({error}); stop the cluster and start it again") from None
        by_age = sorted(nodes, key=lambda each: (each.state == GcsNodeInfo.ALIVE, each.start_time_ms))
        latest = {each.node_manager_address: each for each in by_age}
        return {
            address: each.state == GcsNodeInfo.ALIVE
            for address, each in latest.items()
            if each.death_info.reason != NodeDeathInfo.EXPECTED_TERMINATION
        }

    def stop(self) -> None:
        """The raylet first tells the head that it is leaving, so that no mesh waits for it."""
        self._node.kill_all_processes(check_alive=False, allow_graceful=True, wait=True)
