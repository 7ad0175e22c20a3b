"""A program that stands in for one of the two agents that a raylet must have. It imports only the standard library.

    idle_agent.py
    idle_agent.py ADDRESS PORT_FILE COMMAND...

The first stands in for the dashboard agent, and does nothing until its parent ends.
The second stands in for the runtime environment agent, and becomes COMMAND when the raylet first calls it.
"""

import os
import select
import socket
import sys


def _wait_for_a_caller(listeners: list[socket.socket]) -> bool:
    """Returns False if the parent ends first."""
    parent = os.getppid()
    while os.getppid() == parent:
        callers, _, _ = select.select(listeners, [], [], 1)
        if callers:
            return True
    return False


def _bound_socket(address: str, port: int) -> socket.socket:
    family, kind, protocol, _, endpoint = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
    bound = socket.socket(family, kind, protocol)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound.bind(endpoint)
    return bound


def _start_on_demand(address: str, port_file: str, command: list[str]) -> None:
    # This socket never listens. It keeps the port from being given away while the real agent starts.
    reservation = _bound_socket(address, 0)
    reservation.set_inheritable(True)
    port = reservation.getsockname()[1]
    with _bound_socket(address, port) as listener:
        listener.listen()
        with open(f"{port_file}.new", "w") as file:
            file.write(str(port))
        os.replace(file.name, port_file)  # the raylet reads it as soon as it exists
        if not _wait_for_a_caller([listener]):
            return
    # Closing the listener has dropped the raylet's call, which it repeats until the agent answers.
    os.execv(command[0], [*command, f"--runtime-env-agent-port={port}"])


if __name__ == "__main__":
    if sys.argv[1:]:
        _start_on_demand(sys.argv[1], sys.argv[2], sys.argv[3:])
    else:
        _wait_for_a_caller([])
