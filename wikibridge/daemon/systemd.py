"""Tells systemd how a daemon under `Type=notify` is doing."""

import contextlib
import os
import socket

from wikibridge.text import printable


def notify(state: str) -> None:
    """Send a line such as `READY=1`. Without systemd, or if it is not listening, do nothing."""
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        abstract = address.startswith("@")
        message = printable(state).encode()
        sender.sendto(message, socket.MSG_DONTWAIT, f"\0{address[1:]}" if abstract else address)
