"""A cluster's interface and ports, and whether they can be used."""

import contextlib
import ipaddress
import socket
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil

from meta_backend.errors import DeviceError, InputError

DEFAULT_PORT, PORT_COUNT = 7400, 100
CONNECT_SECONDS = 3.0


class Ports(NamedTuple):
    """Every host of a cluster uses the same range, which starts at the port of Ray's head."""

    first: int

    @property
    def control(self) -> int:
        return self.first + 1

    @property
    def raylet(self) -> int:
        return self.first + 2

    @property
    def objects(self) -> int:
        return self.first + 3

    @property
    def runtime_env_agent(self) -> int:
        return self.first + 4

    @property
    def workers(self) -> range:
        return range(self.first + 5, self.first + 65)

    @property
    def collectives(self) -> range:
        return range(self.workers.stop, self.first + PORT_COUNT)

    @property
    def every(self) -> range:
        return range(self.first, self.first + PORT_COUNT)

    def __str__(self) -> str:
        return describe_ports(self.every)


class Interface(NamedTuple):
    name: str
    address: str


def checked_ports(first: int) -> Ports:
    if not 1024 <= first <= 65536 - PORT_COUNT:
        raise InputError(f"the port is {first}; give the first of {PORT_COUNT}, from 1024 to {65536 - PORT_COUNT}")
    return Ports(first)


def describe_ports(ports: Iterable[int]) -> str:
    """Such as "7402, 7465-7499"."""
    runs: list[list[int]] = []
    for port in sorted(ports):
        if runs and runs[-1][-1] == port - 1:
            runs[-1].append(port)
        else:
            runs.append([port])
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def find_interface(given: str | None) -> Interface:
    """By its name or its IPv4 address."""
    usable = [
        Interface(name.partition(":")[0], each.address)  # eth0:1 is only a label for an address of eth0
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET and not ipaddress.ip_address(each.address).is_loopback
    ]
    for interface in usable:
        if given in interface:
            return interface
    if not usable:
        raise InputError("this host has no IPv4 address but loopback; connect it to the other hosts' network")
    problem = f"{given!r} is not an interface that other hosts can reach" if given else "no interface was named"
    choices = ", ".join(f"{name} ({address})" for name, address in usable)
    raise InputError(f"{problem}; give --interface with the one on your private network: {choices}")


def own_address_towards(address: str) -> str | None:
    """None if there is no route."""
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as unused:
        unused.connect((address, DEFAULT_PORT))  # this sends nothing
        return str(unused.getsockname()[0])
    return None


def resolve_head(given: str) -> tuple[str, Ports]:
    """The IPv4 address and the ports that HOST or HOST:PORT stands for."""
    host, colon, port = given.partition(":")
    try:
        first = int(port) if colon else DEFAULT_PORT
        address = socket.gethostbyname(host)
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot use the address {given!r} ({error}); give the one that `cluster start` printed"
        ) from None
    return address, checked_ports(first)


@contextlib.contextmanager
def holding(interface: Interface, ports: Ports) -> Iterator[None]:
    """Listen on every port meanwhile. That proves them free, and lets another host try them."""
    with contextlib.ExitStack() as listeners:
        for port in ports.every:
            try:
                listener = listeners.enter_context(socket.socket())
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.name.encode())
                listener.bind(("", port))  # as Ray will, so a listener on any address is in the way
                listener.listen()
            except PermissionError:
                raise DeviceError("keeping Ray to one interface needs Linux 5.7 or later; upgrade this host") from None
            except OSError as error:
                raise DeviceError(
                    f"cannot listen on port {port} of this host ({error.strerror}); free the ports {ports}, "
                    "or give `cluster start` another range with --port"
                ) from None
        yield


def blocked_ports(address: str, ports: Ports, all_listen: bool = False) -> list[int]:
    """Those that this host cannot reach there. Unless `all_listen`, a refusal shows that the packet got through."""

    def is_blocked(port: int) -> bool:
        try:
            socket.create_connection((address, port), CONNECT_SECONDS).close()
        except ConnectionRefusedError:
            return all_listen
        except OSError:
            return True
        return False

    with ThreadPoolExecutor(PORT_COUNT) as pool:
        return [port for port, blocked in zip(ports.every, pool.map(is_blocked, ports.every), strict=True) if blocked]


def blocked_message(source: str, target: str, blocked: Iterable[int], ports: Ports) -> str:
    return (
        f"{source} cannot reach TCP port {describe_ports(blocked)} of {target}; {firewall_fix(source, target, ports)}"
    )


def firewall_fix(source: str, target: str, ports: Ports) -> str:
    rule = f"sudo ufw allow proto tcp from {source} to any port {ports.first}:{ports.every[-1]}"
    return f"open the ports {ports} in the firewall of {target}, such as with `{rule}`"
