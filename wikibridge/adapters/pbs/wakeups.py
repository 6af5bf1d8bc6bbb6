"""Decides when a poll is worth making early, and listens for Torque's calls."""

import contextlib
import math
import socket

import structlog
import trio

log = structlog.get_logger()

_CALL_TIMEOUT = 1
_BIND_AGAIN_AFTER = 30


class Alarm:
    def __init__(self) -> None:
        self._due = math.inf
        self._moved = trio.lowlevel.ParkingLot()

    def ring(self, delay: float = 0) -> None:
        self._due = min(self._due, trio.current_time() + delay)
        self._moved.unpark_all()

    def reset(self) -> None:
        self._due = math.inf

    async def wait(self) -> None:
        """Return once it has rung since the last reset."""
        await trio.lowlevel.checkpoint()
        while trio.current_time() < self._due:
            with trio.move_on_at(self._due):
                await self._moved.park()


async def listen_for_calls(server_host: str, port: int, alarm: Alarm) -> None:
    """Ring the alarm whenever the server calls its scheduler. Polling works without this."""

    async def answer(call: trio.SocketStream) -> None:
        # Its four bytes give the cause, but each cause needs a poll. Hanging up on them unread
        # would make the server log a failure.
        alarm.ring()
        with trio.move_on_after(_CALL_TIMEOUT), contextlib.suppress(trio.BrokenResourceError):
            await call.receive_some(4)

    warned = False
    while True:
        try:
            listeners = await _open(server_host, port)
        except OSError as error:
            if not warned:
                log.warning(
                    "cannot listen for Torque's calls, so changes are seen only at each poll; "
                    "is another scheduler running, or the server on another host?",
                    host=server_host,
                    port=port,
                    problem=error.strerror,
                )
            warned = True
            await trio.sleep(_BIND_AGAIN_AFTER)
        else:
            await trio.serve_listeners(answer, listeners)


async def _open(server_host: str, port: int) -> list[trio.SocketListener]:
    """The server calls its own address, so that is the only one to listen on."""
    found = await trio.socket.getaddrinfo(server_host, port, socket.AF_INET, socket.SOCK_STREAM)
    return await trio.open_tcp_listeners(port, host=str(found[0][4][0]))
