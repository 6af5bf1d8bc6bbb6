"""How `conform`, `fuzz` and `wire replay` are told of a manager, on either connection."""

import argparse
import contextlib
import sys
from collections.abc import AsyncIterator

from wikibridge.cli import endpoints
from wikibridge.config.parameters.server import ServerSettings
from wikibridge.conformance.fuzzing.target import ClassicTarget, Target, listen
from wikibridge.errors import WikibridgeError
from wikibridge.net.addresses import is_loopback


def add_manager(parser: argparse.ArgumentParser) -> None:
    """The options that name a manager on either connection."""
    parser.add_argument("address", nargs="?", metavar="HOST:PORT", help="a classic manager")
    endpoints.add_key(parser)
    endpoints.add_timeout(parser)
    add = parser.add_argument_group("an inbound manager").add_argument
    add("--listen", nargs="?", const="", metavar="[HOST:]PORT", help="wait for it to dial")
    add("--name", default="", help="the name that it must register (default: any)")
    add("--wait", type=endpoints.seconds, default=30, metavar="SECONDS", help="default: 30")


def manager_address(args: argparse.Namespace) -> tuple[str, int]:
    """Where to dial or, with `--listen`, to listen."""
    if bool(args.address) == bool(args.listen) and args.listen != "":
        raise WikibridgeError("give either HOST:PORT for a classic manager, or --listen")
    if args.listen is None:
        return endpoints.address(args.address)
    return endpoints.local_address(args.listen or args.address or str(ServerSettings().port))


def inbound_key(args: argparse.Namespace) -> str:
    if (key := endpoints.signing_key(args)) is None:
        raise WikibridgeError("an inbound manager always has a key")
    return key


def announce(args: argparse.Namespace, host: str, port: int) -> None:
    print(f"waiting {args.wait:g} s for a manager to dial {host}:{port}", file=sys.stderr)


@contextlib.asynccontextmanager
async def open_target(args: argparse.Namespace) -> AsyncIterator[Target]:
    """For input that may do harm, so the manager must be on loopback."""
    host, port = manager_address(args)
    if not is_loopback(host):
        raise WikibridgeError(f"{host} is not loopback: this is only for a manager of your own")
    if args.listen is None:
        yield ClassicTarget(host, port, endpoints.signing_key(args))
    else:
        async with listen(host, port, inbound_key(args), args.name) as target:
            announce(args, host, target.port)
            yield target
