"""Decides when a poll is worth making early, and listens for Torque's calls."""

import math
import socket

import trio

from wikibridge.errors import ManagerError
from wikibridge.net.event_port import listen_for_events

_NO_CALLS = (
    "cannot listen for Torque's calls, so changes are seen only at each poll; "
    "is another scheduler running, or the server on another host?"
)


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

    async def find_address() -> str:
        """The server calls its own address, so that is the only one to listen on."""
        try:
            found = await trio.socket.getaddrinfo(server_host, port, socket.AF_INET)
        except (OSError, UnicodeError) as error:
            raise ManagerError(f"cannot find {server_host}: {error}") from None
        return str(found[0][4][0])

    await listen_for_events(find_address, port, alarm.ring, warning=_NO_CALLS)
