"""Addresses and keys, as the commands that speak Wiki take them."""

import argparse
import os
from pathlib import Path
from urllib.parse import urlsplit

from wikibridge.errors import WikibridgeError

KEY_VARIABLE = "WIKIBRIDGE_KEY"
LOOPBACK = "127.0.0.1"


def add_key(parser: argparse.ArgumentParser, *, unsigned: bool = True) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--key", help="other users can see it: prefer --key-file")
    add("--key-file", type=Path, metavar="FILE", help=f"holds the key; default: ${KEY_VARIABLE}")
    if unsigned:
        add("--unsigned", action="store_true", help="use no checksum, as with AUTHTYPE=NONE")


def add_timeout(parser: argparse.ArgumentParser) -> None:
    meaning = "for each reply (default: 9)"
    parser.add_argument("--timeout", type=seconds, default=9, metavar="SECONDS", help=meaning)


def seconds(text: str) -> float:
    if not 0 < (number := float(text)) <= 86400:
        raise argparse.ArgumentTypeError(f"{text} is not above 0 and at most 86400")
    return number


def given_key(args: argparse.Namespace) -> str:
    """The key in `--key-file`, `--key` or the environment; empty if there is none."""
    # Taken out of the environment, so that no job or command inherits it.
    inherited = os.environ.pop(KEY_VARIABLE, "")
    if args.key_file:
        return _read_key(args.key_file)
    key: str = args.key or inherited
    if not key.isprintable():
        raise WikibridgeError("the key must be printable UTF-8 text")
    return key


def signing_key(args: argparse.Namespace) -> str | None:
    """The key, or None for `--unsigned`."""
    if args.unsigned:
        return None
    if key := given_key(args):
        return key
    raise WikibridgeError(
        f"no key: give --key-file or --key, or set {KEY_VARIABLE}; for a classic manager that"
        " uses none, give --unsigned"
    )


def _read_key(path: Path) -> str:
    try:
        key = path.read_text("utf-8-sig").strip()
    except OSError as error:
        raise WikibridgeError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise WikibridgeError(f"{path} is not UTF-8 text") from None
    if not key or not key.isprintable():
        raise WikibridgeError(f"{path} must hold the key alone, as one line of printable text")
    return key


def address(text: str, default_port: int | None = None) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{text}")
        port = default_port if parts.port is None else parts.port
        if parts.netloc == text and port is not None:
            return parts.hostname or LOOPBACK, port
    except ValueError:
        pass
    raise WikibridgeError(f"{text!r} is not an address such as host:7321 or [::1]:7321")


def local_address(text: str) -> tuple[str, int]:
    """Read `[HOST:]PORT`, which is on loopback unless it says otherwise."""
    return address(f"{LOOPBACK}:{text}" if text.isdigit() else text)
