"""Keeps a manager connected to whichever of several daemons leads.

Only the leader admits a manager. One that is frozen or cut off leaves its connection open and
silent, so the others are dialled all the while, and the latest to admit us replaces the one before.
"""

import random
import ssl
from collections.abc import Awaitable, Callable, Sequence

import structlog
import trio

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.wiki.agent.dial import DialledLink, RefusedError, dial
from wikibridge.net.backoff import backoff
from wikibridge.net.link import Link

FIRST_RETRY = 0.1
LONGEST_RETRY = 5
LONGEST_RETRY_OF_SEVERAL = 2
STEADY = 10
"""A connection that has lasted this long resets the back-off."""

Address = tuple[str, int]


class LeaderFinder:
    def __init__(
        self,
        name: str,
        key: str,
        tls: ssl.SSLContext | None,
        converse: Callable[[Link], Awaitable[None]],
    ) -> None:
        """`converse` raises ManagerError when its link fails. It runs for one link at a time."""
        self._name, self._key, self._tls, self._converse = name, key, tls, converse
        self._link: DialledLink | None = None
        self._conversing = trio.StrictFIFOLock()

    async def run(self, addresses: Sequence[Address]) -> None:
        """Run until cancelled. Raises RefusedError if a lone daemon refuses us the first time."""
        if len(set(addresses)) == 1:
            await self._keep_dialling(addresses[0], alone=True)
        async with trio.open_nursery() as nursery:
            for address in set(addresses):
                nursery.start_soon(self._keep_dialling, address)

    async def _keep_dialling(self, address: Address, alone: bool = False) -> None:
        logger = structlog.get_logger().bind(daemon="{}:{}".format(*address), manager=self._name)
        longest = LONGEST_RETRY if alone else LONGEST_RETRY_OF_SEVERAL
        failures, problem = 0, ""
        while True:
            began = trio.current_time()
            try:
                async with dial(*address, self._name, self._key, self._tls) as link:
                    logger.info("connected")
                    problem = ""
                    await self._replace(link)
            except ManagerError as error:
                if isinstance(error, RefusedError) and alone and not self._link:
                    raise
                if str(error) != problem:
                    logger.warning("not connected", cause=str(error))
                problem = str(error)
            failures = 1 if trio.current_time() - began > STEADY else failures + 1
            await trio.sleep(backoff(failures, FIRST_RETRY, longest) * random.uniform(0.5, 1))

    async def _replace(self, link: DialledLink) -> None:
        earlier, self._link = self._link, link
        if earlier:
            await earlier.abort()
        async with self._conversing:
            try:
                await self._converse(link)
            except ManagerError:
                if link is not self._link:
                    raise ManagerError("another daemon has taken over") from None
                raise
