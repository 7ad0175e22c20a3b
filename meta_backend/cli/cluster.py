"""meta-backend cluster"""

import argparse
import json
import os
import re
import shlex
import sys
from typing import Any

import pydantic

from meta_backend.cli.display import print_table, size
from meta_backend.errors import DeviceError, InputError
from meta_backend.runtime.cluster import lifecycle
from meta_backend.runtime.cluster.lifecycle import TOKEN_VARIABLE
from meta_backend.runtime.cluster.membership import Membership, running_membership
from meta_backend.runtime.cluster.status import cluster_status

_LEAST_TOKEN_CHARACTERS, _MOST_TOKEN_CHARACTERS = 16, 512


def run(arguments: argparse.Namespace) -> None:
    {"start": _start, "join": _join, "status": _status, "stop": _stop}[arguments.action](arguments)


def _start(arguments: argparse.Namespace) -> None:
    token = _given_token(arguments.token_file)
    membership = lifecycle.start(arguments.interface, arguments.port, token, _cache_bytes(arguments.cache_size))
    print(f"this host is the head, {_place(membership)}")
    print("to add a host, run this there:\n")
    # A token that the user chose is not repeated, because it may be a secret that a log must not show.
    shown = "YOUR_TOKEN" if token else shlex.quote(membership.token)
    print(f"    {TOKEN_VARIABLE}={shown} meta-backend cluster join {membership.address}\n")
    print("then give any command --devices all")


def _join(arguments: argparse.Namespace) -> None:
    token = _given_token(arguments.token_file)
    membership = lifecycle.join(arguments.head, arguments.interface, token, _cache_bytes(arguments.cache_size))
    print(f"this host is in the cluster at {membership.address}, {_place(membership)}")


def _status(arguments: argparse.Namespace) -> None:
    report = cluster_status(running_membership())
    if arguments.json:
        print(json.dumps(report, indent=1))
    else:
        _print_status(report)
    if report["problems"]:
        raise DeviceError("\nerror: ".join(report["problems"]))


def _stop(arguments: argparse.Namespace) -> None:
    stopped = lifecycle.stop()
    print(f"stopped {', '.join(stopped)}" if stopped else "nothing of ours is running on this host")


def _place(membership: Membership) -> str:
    return f"on {membership.interface.name} ({membership.interface.address}), TCP ports {membership.ports}"


def _given_token(file: str | None) -> str | None:
    """It is never an argument, which every user of the host could read in the process list."""
    if file is None:
        token, source = os.environ.get(TOKEN_VARIABLE), TOKEN_VARIABLE
        if not token:
            return None
    else:
        source = "standard input" if file == "-" else repr(file)
        try:
            with open(sys.stdin.fileno() if file == "-" else file, "rb", closefd=file != "-") as stream:
                token = stream.readline(2 * _MOST_TOKEN_CHARACTERS).decode(errors="replace")
        except OSError as error:
            raise InputError(f"cannot read the token from {source}: {error.strerror}") from None
    if not re.fullmatch(rf"[!-~]{{{_LEAST_TOKEN_CHARACTERS},{_MOST_TOKEN_CHARACTERS}}}", token.strip()):
        raise InputError(
            f"{source} holds no token; one has {_LEAST_TOKEN_CHARACTERS} to {_MOST_TOKEN_CHARACTERS} ASCII characters "
            "and no spaces, like the one that `cluster start` prints"
        )
    return token.strip()


def _cache_bytes(text: str) -> int:
    try:
        return int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(text))
    except pydantic.ValidationError:
        raise InputError(f"--cache-size is {text!r}; give a size such as 20GB, or 0 for no cache") from None


def _print_status(report: dict[str, Any]) -> None:
    hosts, names = report["hosts"], ("Python", "ray", "meta-backend")
    print(f"the head is {report['address']}, and every host uses TCP ports {report['ports']}\n")
    print_table(
        ("host", "name", *names),
        ((host["address"], host["name"], *(host["versions"].get(name, "none") for name in names)) for host in hosts),
    )
    print_table(
        ("host", "device", "", ">free", ">memory"),
        (
            (host["address"], each["name"], each["description"], size(each["free_bytes"]), size(each["memory_bytes"]))
            for host in hosts
            for each in host["devices"]
        ),
    )
    if report["links"]:
        print_table(
            ("link", ">Mbit/s", ">round trip"),
            (
                (
                    " to ".join(link["hosts"]),
                    f"{link['bytes_per_second'] * 8e-6:,.0f}",
                    f"{link['round_trip_seconds'] * 1e3:.2f} ms",
                )
                for link in report["links"]
            ),
        )
