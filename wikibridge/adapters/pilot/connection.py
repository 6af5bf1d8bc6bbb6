"""The pool's end of one worker's connection."""

from collections.abc import Callable

import trio

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.local.orders import Order
from wikibridge.adapters.pilot import messages
from wikibridge.adapters.wiki.client.channel import Channel


class Connection:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._orders: list[messages.ToWorker] = []
        self._due = trio.Event()

    def send(self, order: Order) -> None:
        self._orders.append(order)
        self._due.set()

    async def serve(self, hear: Callable[[messages.FromWorker], None]) -> str:
        """Return why the connection ended. `hear` may end it by raising ManagerError."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._deliver)
            cause = await self._channel.serve(
                lambda payload: hear(messages.decode(payload, messages.FromWorker))
            )
            nursery.cancel_scope.cancel()
        return cause

    async def _deliver(self) -> None:
        while not self._channel.closed:
            with trio.move_on_after(messages.PING_INTERVAL):
                await self._due.wait()
            payloads = [messages.encode(order) for order in self._orders or [messages.Ping()]]
            self._orders, self._due = [], trio.Event()
            try:
                await self._channel.ask(payloads, messages.POOL_PATIENCE)
            except ManagerError:
                return
