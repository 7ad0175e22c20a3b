"""meta-backend serve"""

import argparse
import os
import signal
import socket
import sys
from typing import NoReturn

from meta_backend.cli.address import address_for, names_a_cluster
from meta_backend.cli.service_config import service_config
from meta_backend.compat.patching import variables
from meta_backend.errors import InputError, MetaBackendError
from meta_backend.runtime.cluster.membership import membership_at
from meta_backend.service.files import pin_model


def run(arguments: argparse.Namespace) -> None:
    # Everything that can be refused is refused before Ray starts.
    config = service_config(arguments)
    config.allow_no_key |= arguments.allow_no_key
    for model in config.models:
        arguments.address = address_for(model.devices, arguments.address)
    try:
        from meta_backend.service.guard import KEY_VARIABLE, api_key, is_loopback

        family, address = _resolve(arguments.host, arguments.port)
        if not (api_key() or config.allow_no_key or is_loopback(address[0])):
            raise InputError(f"others can reach --host {arguments.host}; set {KEY_VARIABLE}, or give --allow-no-key")
        listener = _listen(family, address)
        # The nodes of the user's own Ray have files of their own.
        if membership_at(arguments.address) or not names_a_cluster(arguments.address):
            for model in config.models:
                pin_model(model)
        # Serve's threads outlive our Ray, and a late call of theirs would start another, on every interface.
        with variables({"RAY_ENABLE_AUTO_CONNECT": "0"}):  # Ray reads it when it is imported
            from meta_backend.service.standalone import run_server
    except ModuleNotFoundError as error:
        raise MetaBackendError(
            f'serving needs more packages ({error}); run `pip install "meta-backend[serve]"`'
        ) from None

    signal.signal(signal.SIGTERM, _leave)
    host, port = listener.getsockname()[:2]
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    print(f"loading {', '.join(model.name for model in config.models)} for {url}", file=sys.stderr, flush=True)
    with listener:
        run_server(config, listener, arguments.address, lambda: print(f"ready at {url}", flush=True))


def _leave(*_: object) -> NoReturn:
    sys.exit(0)


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple]:
    if not 0 <= port <= 65535:
        raise InputError(f"--port is {port}; give a number from 0 to 65535")
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
    except (OSError, UnicodeError) as error:
        raise InputError(f"--host {host!r} is not an address ({error}); give one such as 127.0.0.1") from None
    return family, address


def _listen(family: socket.AddressFamily, address: tuple) -> socket.socket:
    try:
        return socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise InputError(
            f"cannot listen on {address[0]}:{address[1]}: {reason}; give another --port or --host"
        ) from None
