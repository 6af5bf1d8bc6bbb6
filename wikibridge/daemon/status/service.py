"""The status page as a service of the daemon."""

import trio

from wikibridge.daemon.service import Daemon


async def serve_status(daemon: Daemon, task_status: trio.TaskStatus[None]) -> None:
    if not daemon.settings.server.status_port:
        task_status.started()
        return
    # A daemon without the page is spared the memory and start-up time of the web libraries.
    from wikibridge.daemon.status.server import serve

    await serve(daemon, task_status)
