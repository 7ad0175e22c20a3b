"""The program that `cluster start` and `cluster join` leave running. It is the parent of this host's Ray node."""

import contextlib
import ctypes
import os
import signal
import sys
import threading

import psutil

from meta_backend.backends.kinds import RAY_GPU_KIND, kind_of
from meta_backend.compat import listeners, ray_node
from meta_backend.compat.ray import reread_auth_settings
from meta_backend.runtime.cluster.control_server import Control, serving
from meta_backend.runtime.cluster.host_devices import gpu_devices
from meta_backend.runtime.cluster.lifecycle import WARNING_PREFIX
from meta_backend.runtime.cluster.membership import Membership, ProcessId, forget_membership, read_membership
from meta_backend.runtime.cores import allowed_cores, usable_cores
from meta_backend.runtime.ray import environment
from meta_backend.runtime.slice_cache import LIMIT_VARIABLE

_POLL_SECONDS = 0.5
_PR_SET_CHILD_SUBREAPER = 36


def _set_variables(membership: Membership) -> None:
    """All of Ray's processes inherit them."""
    collectives = membership.ports.collectives
    for name in ("RAY_ADDRESS", "RAY_AUTH_TOKEN_PATH"):
        os.environ.pop(name, None)
    os.environ.update(environment.cluster_variables(membership.token) | environment.proxy_exemption())
    os.environ.update(ray_node.variables(listeners.confine_worker))
    for name, value in environment.FULL_PRIORITY.items():
        os.environ.setdefault(name, value)
    os.environ[listeners.INTERFACE_VARIABLE] = membership.interface.name
    os.environ[listeners.PORTS_VARIABLE] = f"{collectives[0]}-{collectives[-1]}"
    os.environ[LIMIT_VARIABLE] = str(membership.cache_bytes)
    reread_auth_settings()


def _start_ray(membership: Membership, gpus: int, folder: str | None) -> ray_node.RayNode:
    ports = membership.ports
    node = ray_node.RayNode(
        membership.interface.address,
        folder,
        **({"gcs_server_port": ports.first} if membership.is_head else {"gcs_address": membership.address}),
        node_manager_port=ports.raylet,
        object_manager_port=ports.objects,
        runtime_env_agent_port=ports.runtime_env_agent,
        min_worker_port=ports.workers[0],
        max_worker_port=ports.workers[-1],
        num_cpus=usable_cores(allowed_cores()),
        num_gpus=gpus,  # Ray would also count cards that this build of ggml cannot use
        object_store_memory=environment.object_store_bytes(),
    )
    try:
        for pid in node.server_pids():
            listeners.confine(pid, membership.interface.name)
    except OSError as error:
        print(
            f"{WARNING_PREFIX}Ray's ports {ports.first}, {ports.raylet} and {ports.objects} are open on every "
            f"interface, guarded by the token, because this process may not reach its children's sockets "
            f"({error.strerror}); in a container, add the capability SYS_PTRACE",
            flush=True,
        )
    return node


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _reap_orphans() -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _run(membership: Membership) -> None:
    # What a crashed raylet leaves behind then stays among our descendants, and is ended with them.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    _set_variables(membership)
    gpus = [gpu["name"] for gpu in gpu_devices()]
    with environment.temporary_folder() as folder:
        node = _start_ray(membership, sum(kind_of(name) is RAY_GPU_KIND for name in gpus), folder)
        control = Control(membership, bool(gpus), node.hosts)
        terminated = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: terminated.set())
        try:
            with serving(control):
                while not (control.asked_to_stop.wait(_POLL_SECONDS) or terminated.is_set()):
                    if ended := node.ended_processes():
                        sys.exit(f"Ray's {' and '.join(ended)} ended; the reason is in {node.log_folder}")
                    _reap_orphans()
        finally:
            descendants = psutil.Process().children(recursive=True)
            node.stop()
            _kill(descendants)
    if control.asked_to_stop.is_set():
        forget_membership()


if __name__ == "__main__":
    sys.stdin.read()  # the command closes it once it has recorded this process
    recorded = read_membership()
    if recorded is None or recorded.process != ProcessId.of(os.getpid()):
        sys.exit("this program is started by `meta-backend cluster`")
    _run(recorded)
