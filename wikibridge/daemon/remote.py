"""Takes commands, on the control socket and on SERVERPORT."""

import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import trio

from wikibridge.adapters.wiki.client.listener import Listener
from wikibridge.config import Settings
from wikibridge.control.messages import daemon_socket
from wikibridge.control.network import NetworkCommands
from wikibridge.control.server import Route, serve_control
from wikibridge.net.tls import read_certificates


async def serve_commands(
    settings: Settings,
    listener: Listener,
    table: Mapping[str, Route[Any]],
    *,
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Answer until cancelled. The caller runs the listener, and holds the state folder's lock."""
    server = settings.server
    if server.client_auth == "MUNGE":
        own = b""
        if server.tls_certificate:
            own = ssl.PEM_cert_to_DER_cert(read_certificates(server.tls_certificate)[0])
        listener.take_commands(NetworkCommands(table, own, server.munge_socket))
    await serve_control(daemon_socket(Path(server.state_dir)), table, task_status=task_status)
