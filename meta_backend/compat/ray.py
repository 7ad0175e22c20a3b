"""Every patch of Ray Core, and every use of its private names. Check each of them when Ray's version changes."""

import atexit
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from ray._common.utils import get_default_ray_temp_dir
from ray._private import node, ray_constants, services, state, utils, worker
from ray._raylet import (  # type: ignore[attr-defined]
    DASHBOARD_AGENT_LISTEN_PORT_NAME,
    METRICS_AGENT_PORT_NAME,
    METRICS_EXPORT_PORT_NAME,
    RUNTIME_ENV_AGENT_PORT_NAME,
    AuthenticationTokenLoader,
    Config,
    get_port_filename,
    persist_port,
)
from ray.core.generated.gcs_pb2 import ActorTableData  # type: ignore[attr-defined]
from ray.experimental import internal_kv

from meta_backend.compat import idle_agent
from meta_backend.compat.patching import patched

_NAMESPACE = "meta-backend"
_DASHBOARD_AGENT_FLAG = "--dashboard_agent_command"
_RUNTIME_ENV_AGENT_FLAG = "--runtime_env_agent_command"


def _skip(*arguments: Any, **options: Any) -> None:
    pass


@contextlib.contextmanager
def quiet_driver(own_address: str | None = None) -> Iterator[None]:
    """For `ray.init`. Without `own_address`, Ray finds this host's by looking for a route to the internet."""
    with contextlib.ExitStack() as patches:
        # It prints to standard output about things that we raise as errors, or mean to do.
        patches.enter_context(patched(worker, "listen_error_messages", _skip))
        if own_address:
            patches.enter_context(patched(services, "node_ip_address_from_perspective", lambda *_, **__: own_address))
        yield


@contextlib.contextmanager
def quiet_local_node(loopback: bool) -> Iterator[None]:
    """For the `ray.init` that starts a private Ray."""
    with (
        # Ray read these two when it was imported.
        patched(ray_constants, "ENABLE_RAY_CLUSTER", not loopback),
        without_uv_packaging(),
        # Even with the dashboard off, its process would start and look for cloud metadata addresses.
        patched(node.Node, "start_api_server", _skip),
        # Nothing uses these three, which would take half of the CPU time of a start.
        patched(node.Node, "start_monitor", _skip),  # the autoscaler
        patched(node.Node, "start_log_monitor", _skip),  # it forwards the workers' logs to drivers
        idle_agents(),
        quiet_driver(),
    ):
        yield


@contextlib.contextmanager
def idle_agents(runtime_env: bool = True) -> Iterator[None]:
    """A node that starts meanwhile has no metrics, as when Ray is installed without its `default` extra.

    With `runtime_env`, its agent for runtime environments starts only when a task or an actor asks for one.
    """
    start_process = services.start_ray_process

    def start(command: list[str], process_type: str, *arguments: Any, **options: Any) -> Any:
        if process_type == ray_constants.PROCESS_TYPE_RAYLET:
            command = _with_idle_agents(command, runtime_env)
        return start_process(command, process_type, *arguments, **options)

    with (
        patched(services, "start_ray_process", start),
        # This only chooses the agent's flags, and imports all of the dashboard's dependencies to do so.
        patched(utils, "get_dashboard_dependency_error", ImportError),
    ):
        yield


def _with_idle_agents(raylet_command: list[str], runtime_env: bool) -> list[str]:
    flags = dict(argument.split("=", 1) for argument in raylet_command if "=" in argument)
    folder, node_id = flags["--session_dir"], flags["--node_id"]
    # The raylet waits for its agents to write their ports in files. -1 means that the port is not in use.
    for port in (DASHBOARD_AGENT_LISTEN_PORT_NAME, METRICS_AGENT_PORT_NAME, METRICS_EXPORT_PORT_NAME):
        persist_port(folder, node_id, port, -1)
    port_file = os.path.join(folder, get_port_filename(node_id, RUNTIME_ENV_AGENT_PORT_NAME))
    idle = [sys.executable, "-I", "-S", idle_agent.__file__]
    on_demand = subprocess.list2cmdline([*idle, flags["--node_ip_address"], port_file])
    replacements = {_DASHBOARD_AGENT_FLAG: subprocess.list2cmdline(idle)}
    if runtime_env:
        replacements[_RUNTIME_ENV_AGENT_FLAG] = f"{on_demand} {flags[_RUNTIME_ENV_AGENT_FLAG]}"
    command = list(raylet_command)
    for flag, replacement in replacements.items():
        command[command.index(f"{flag}={flags[flag]}")] = f"{flag}={replacement}"
    return command


def without_uv_packaging() -> contextlib.AbstractContextManager[None]:
    """For `ray.init`. Under `uv run`, Ray would send the whole project to every host, and install it there."""
    return patched(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)


def without_crash_handler() -> contextlib.AbstractContextManager[None]:
    """For `ray.init`. Ray would take SIGTERM for a crash, and print a trace."""
    return patched(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True)


def reread_auth_settings() -> None:
    """Ray reads its authentication variables only once."""
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def default_temporary_folder() -> str:
    return get_default_ray_temp_dir()


def raylet_pid() -> int:
    """Of the Ray that this process started."""
    assert worker._global_node
    (raylet,) = worker._global_node.all_processes[ray_constants.PROCESS_TYPE_RAYLET]
    return raylet.process.pid


def free_resources_by_node() -> dict[str, dict[str, float]]:
    return state.available_resources_per_node()


def is_known_dead(actor: Any) -> bool:
    """It asks nobody, and so never waits."""
    return actor._get_local_state() == ActorTableData.DEAD


def store_put(key: str, value: bytes) -> None:
    internal_kv._internal_kv_put(key, value, namespace=_NAMESPACE)


def store_get(key: str) -> bytes | None:
    return internal_kv._internal_kv_get(key, namespace=_NAMESPACE)


def store_clear(prefix: str) -> None:
    internal_kv._internal_kv_del(prefix, del_by_prefix=True, namespace=_NAMESPACE)


def disown_ray() -> None:
    """Call this in a new child. However it then ends, it neither waits for Ray's threads nor stops the parent's Ray."""
    driver = worker.global_worker
    # Their destructors would join threads that do not exist here, so they must outlive the interpreter.
    for kept in (driver, driver.node, worker._global_node, state.state, internal_kv.global_gcs_client):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
    # Ray's handles and its exception hook do nothing in a process that is not connected.
    driver.node = None
    driver.mode = None
    atexit.unregister(worker.shutdown)
    # Ray's own handler would print a stack trace when a Pool ends its workers.
    if (handler := signal.getsignal(signal.SIGTERM)) is not None:
        signal.signal(signal.SIGTERM, handler)
    skip_native_destructors()


def skip_native_destructors() -> None:
    """Once Python has finished, leave with its exit status. Ray's C++ globals would hang in their destructors."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)
