"""The event port: a classic manager connects to it to say that something has changed."""

import contextlib
from collections.abc import Awaitable, Callable

import structlog
import trio

from wikibridge.adapters.base import ManagerError, UnfitManagerError
from wikibridge.adapters.wiki.gate import Gate, Visitor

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

    async def receive(visitor: Visitor) -> None:
        wake()
        # Slurm stops sending events for minutes if its write fails.
        with contextlib.suppress(trio.BrokenResourceError):
            await visitor.stream.receive_some(64)

    async def bind() -> Gate | str:
        try:
            return Gate(await find_address(), port, MAX_CALLERS)
        except (ManagerError, UnfitManagerError) as error:
            return str(error)

    gate = await bind()
    task_status.started()
    if isinstance(gate, str):
        structlog.get_logger().warning("event port unavailable", manager=manager, cause=gate)
    while isinstance(gate, str):
        await trio.sleep(RETRY_INTERVAL)
        gate = await bind()
    await gate.serve(receive)
