"""`wikibridge worker`: run pilot jobs. The daemon starts it inside each block."""

import argparse
import sys
from pathlib import Path

import msgspec
import trio

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.pilot.messages import Ticket
from wikibridge.adapters.pilot.worker import work
from wikibridge.errors import WikibridgeError
from wikibridge.logs import Log
from wikibridge.net.addresses import is_loopback
from wikibridge.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ticket", type=Path, help="the private file that the daemon wrote for it")


def run(args: argparse.Namespace) -> int:
    try:
        ticket = msgspec.json.decode(args.ticket.read_bytes(), type=Ticket)
    except OSError as error:
        raise WikibridgeError(f"cannot read {args.ticket}: {error.strerror}") from None
    except (msgspec.DecodeError, ValueError) as error:
        raise WikibridgeError(f"{args.ticket} is not a worker's ticket: {error}") from None
    Log().install()
    try:
        cause = trio.run(work, ticket, args.ticket)
    except ManagerError as error:
        hint = "; workers on other hosts need SERVERBIND and TLSCERTFILE"
        raise ManagerError(f"{error}{hint if is_loopback(ticket.host) else ''}") from None
    print(f"wikibridge worker: left because {printable(cause)}", file=sys.stderr)
    return 0
