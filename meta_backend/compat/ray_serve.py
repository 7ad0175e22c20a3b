"""Every patch of Ray Serve. It is apart from Ray Core's, because Serve is an optional extra."""

import ipaddress

import ray
from ray.serve._private import replica as serve_replica


def bind_grpc_like_ray() -> None:
    """Serve opens a replica's gRPC port on every interface after its constructor, even if Ray is on loopback."""
    if ipaddress.ip_address(address := ray.util.get_node_ip_address()).is_loopback:
        bind, host = serve_replica.add_port_to_grpc_server, f"[{address}]" if ":" in address else address
        serve_replica.add_port_to_grpc_server = lambda server, _: bind(server, f"{host}:0")
