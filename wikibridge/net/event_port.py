"""The event port: a classic manager connects to it to say that something has changed."""

import contextlib
from collections.abc import Awaitable, Callable

import structlog
import trio

from wikibridge.errors import ManagerError, UnfitManagerError
from wikibridge.net.acceptor import Acceptor, Connection

RETRY_INTERVAL = 30
MAX_CALLERS = 16


async def listen_for_events(
    manager: str,
    find_address: Callable[[], Awaitable[str]],
    port: int,
    wake: Callable[[], None],
    *,
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Call `wake` for each connection. Polls go on without the port, so it only warns."""

    async def receive(connection: Connection) -> None:
        wake()
        # Slurm stops sending events for minutes if its write fails.
        with contextlib.suppress(trio.BrokenResourceError):
            await connection.stream.receive_some(64)

    async def bind() -> Acceptor | str:
        try:
            return Acceptor.on_port(await find_address(), port, MAX_CALLERS)
        except (ManagerError, UnfitManagerError) as error:
            return str(error)

    acceptor = await bind()
    task_status.started()
    if isinstance(acceptor, str):
        structlog.get_logger().warning("event port unavailable", manager=manager, cause=acceptor)
    while isinstance(acceptor, str):
        await trio.sleep(RETRY_INTERVAL)
        acceptor = await bind()
    await acceptor.serve(receive)
