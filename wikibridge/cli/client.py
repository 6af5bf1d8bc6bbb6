"""What a command needs to ask the daemon: its options, and the calls of `transport`.

Plugins' commands import this module too.
"""

import argparse
import sys
from pathlib import Path

import msgspec

from wikibridge import transport
from wikibridge.net.addresses import list_addresses
from wikibridge.text import printable_json
from wikibridge.transport import HungUpError, NotRunningError, Server, ask, listens, stream, tell

__all__ = [
    "HungUpError",
    "NotRunningError",
    "Server",
    "add_options",
    "ask",
    "find_daemon",
    "listens",
    "print_json",
    "stream",
    "tell",
]


def add_options(parser: argparse.ArgumentParser, *, json: bool = True, host: bool = True) -> None:
    """`host` is false for a command that works only on the daemon's own."""
    add = parser.add_argument
    add("--config", type=Path, metavar="FILE", help="the daemon's maui.cfg")
    # A plugin's command may have given these a meaning of its own.
    if host and not {"--host", "--port"} & parser._option_string_actions.keys():
        meaning = "ask the daemon on this host, or the leader among A,B"
        add("--host", dest="server_hosts", type=_hosts, metavar="HOST", help=meaning)
        add("--port", dest="server_port", type=_port, metavar="PORT", help="ask on this port")
    if json:
        add("--json", action="store_true", help="print JSON")


def print_json(value: object) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(printable_json(msgspec.json.encode(value)) + b"\n")


def find_daemon(args: argparse.Namespace) -> Server:
    hosts, port = getattr(args, "server_hosts", None), getattr(args, "server_port", None)
    return transport.find_daemon(args.config, hosts or (), port)


def _hosts(text: str) -> tuple[str, ...]:
    try:
        return list_addresses(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _port(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 6 and 0 < int(text) < 65536):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port, from 1 to 65535")
    return int(text)
