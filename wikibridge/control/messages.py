"""What passes over a control socket, and where the sockets are.

A client sends one line of JSON. Each line of the reply is a mark followed by JSON: any number
of PART lines, then one END, or one ERROR with a message. A daemon that does not lead sends one
STANDBY with a message instead, and has done nothing.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from wikibridge.errors import WikibridgeError

PART, END, ERROR, STANDBY = b"+", b".", b"!", b">"
MAX_REQUEST = 1 << 20
COMMAND = b"CMD=COMMAND ARG="
"""Before a credential on SERVERPORT, it tells a command from a manager."""


class StandbyError(WikibridgeError):
    """This daemon does not lead, and has done nothing. The client may ask the next host."""


class Query(Struct, frozen=True, tag=True, tag_field="request", forbid_unknown_fields=True):
    """The base of every request. A subclass goes by its class name."""


def name_of(request: type[Query]) -> str:
    return str(request.__struct_config__.tag)


def credential_terms(nonce: str, certificate: bytes) -> bytes:
    """What a MUNGE credential holds, before the SHA-256 of its request.

    The nonce ties it to one connection, so it is of no use later, or at a standby whose munged has
    not seen it. The certificate ties it to the server that the client saw, so that no other can
    pass a daemon's nonce on to the client and the credential back.
    """
    from hashlib import sha256

    return b"wikibridge command " + nonce.encode() + sha256(certificate).digest()


def daemon_socket(state: Path) -> Path:
    return state / "wikibridge.sock"


def submit_socket(state: Path, manager: str) -> Path:
    """Where a manager that takes jobs listens, in the daemon or in an agent."""
    return state / f"submit-{manager}.sock"


@contextlib.contextmanager
def short_address(path: Path) -> Iterator[str]:
    """Name a socket within the 108 bytes that its address allows, however deep its folder."""
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)
