"""Every patch of Ray Serve. It is apart from Ray Core's, because Serve is an optional extra."""

import ipaddress
import socket
from typing import Any

import ray
from ray.serve._private import replica as serve_replica

from meta_backend.compat.listeners import assigned_ports
from meta_backend.errors import DeviceError

_claims: list[socket.socket] = []


def bind_grpc_like_ray() -> None:
    """Serve opens a replica's gRPC port on every interface after its constructor, even if Ray keeps to one."""
    address, bind = ray.util.get_node_ip_address(), serve_replica.add_port_to_grpc_server
    if ipaddress.ip_address(address).is_loopback:
        host = f"[{address}]" if ":" in address else address
        serve_replica.add_port_to_grpc_server = lambda server, _: bind(server, f"{host}:0")
    elif assigned_ports():
        serve_replica.add_port_to_grpc_server = lambda server, _: _bind_assigned_port(bind, server, address)


def _bind_assigned_port(bind: Any, server: Any, address: str) -> int:
    """gRPC would let two replicas share a port, so each first claims its number in UDP, until it ends."""
    ports = assigned_ports()
    for port in reversed(ports):  # collectives start from the other end
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind((address, port))
            bound = int(bind(server, f"{address}:{port}"))
        except (OSError, RuntimeError):
            claim.close()
        else:
            _claims.append(claim)
            return bound
    raise DeviceError(f"the ports {ports[0]}-{ports[-1]} of {address} are all taken; serve fewer replicas")
