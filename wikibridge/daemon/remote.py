"""Takes commands, on the control socket and on SERVERPORT."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import trio

from wikibridge.adapters.wiki.client.listener import Listener
from wikibridge.config import Settings
from wikibridge.control.messages import daemon_socket
from wikibridge.control.server import Route, serve_control


async def serve_commands(
    settings: Settings,
    listener: Listener,
    table: Mapping[str, Route[Any]],
    *,
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Answer until cancelled. The caller runs the listener, and holds the state folder's lock."""
    socket = daemon_socket(Path(settings.server.state_dir))
    await serve_control(socket, table, task_status=task_status)
