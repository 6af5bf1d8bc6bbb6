"""The event port: a resource manager connects to it to say that something has changed."""

import contextlib
from collections.abc import Awaitable, Callable

import structlog
import trio

from wikibridge.errors import WikibridgeError
from wikibridge.net.acceptor import Acceptor, Connection
from wikibridge.net.interfaces import is_local

RETRY_INTERVAL = 30
MAX_CALLERS = 16


async def listen_for_events(
    find_address: Callable[[], Awaitable[str]],
    port: int,
    wake: Callable[[], None],
    *,
    from_anywhere: bool = False,
    warning: str = "event port unavailable",
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Call `wake` for each connection from this machine, or with `from_anywhere` from any.

    Polls go on without the port, so if it cannot be had this logs `warning` once and keeps trying.
    `find_address` gives the address to listen on, or raises a WikibridgeError.
    """

    async def receive(connection: Connection) -> None:
        if from_anywhere or is_local(connection.address):
            wake()
        # If its few bytes go unread, Torque logs a failure and Slurm is silent for minutes.
        with contextlib.suppress(trio.BrokenResourceError):
            await connection.stream.receive_some(64)

    async def bind() -> Acceptor | str:
        try:
            return Acceptor.on_port(await find_address(), port, MAX_CALLERS)
        except WikibridgeError as error:
            return str(error)

    acceptor = await bind()
    task_status.started()
    if isinstance(acceptor, str):
        structlog.get_logger().warning(warning, cause=acceptor)
    while isinstance(acceptor, str):
        await trio.sleep(RETRY_INTERVAL)
        acceptor = await bind()
    await acceptor.serve(receive, isolate=True)
