"""A pool's sites: opens blocks for the waiting work, and releases those that have none."""

import random
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

import structlog
import trio

from wikibridge.adapters.pilot.gateway import Gateway
from wikibridge.adapters.pilot.messages import Ticket
from wikibridge.adapters.pilot.providers import Shape
from wikibridge.adapters.pilot.provisioner import BlockFiles, Provisioner
from wikibridge.adapters.pilot.sites import Block, Site
from wikibridge.adapters.pilot.sizing import Need, Plan, plan_round

ROUND = 1.0
"""Seconds between rounds while there is anything to decide."""
LEAST_IDLE_TIME = 2


class Fleet:
    """`issue` lets a block's workers in and returns their ticket; `evict` shuts them out."""

    def __init__(
        self,
        sites: Sequence[Site],
        folder: Path,
        waiting: Callable[[], Counter[Need]],
        issue: Callable[[Site, Block], Awaitable[Ticket]],
        evict: Callable[[Site, Block], None],
    ) -> None:
        self.sites = sites
        self._waiting = waiting
        self._evict = evict
        self._chance = random.Random()
        self._woken = trio.Event()
        block_files = BlockFiles(folder / "ledger")
        # Blocks of an earlier run are reached as they were then, even if the site has changed.
        former = []
        for settings, names in block_files.read().items():
            former.append(Site(settings))
            former[-1].leaving = names
        self._provisioners = {
            site: Provisioner(
                site, Gateway(site.settings, folder / "blocks"), block_files, issue, self.release
            )
            for site in [*sites, *former]
        }

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        try:
            async with trio.open_nursery() as nursery:
                for provisioner in self._provisioners.values():
                    nursery.start_soon(provisioner.run)
                while True:
                    await self._round()
        finally:
            for site in self.sites:
                for block in list(site.blocks.values()):
                    self.release(site, block)
            with trio.CancelScope(shield=True):
                async with trio.open_nursery() as nursery:
                    for provisioner in self._provisioners.values():
                        nursery.start_soon(provisioner.withdraw)

    def release(self, site: Site, block: Block) -> None:
        if site.blocks.pop(block.shape.name, None):
            site.leaving.add(block.shape.name)
            self._evict(site, block)
            self._provisioners[site].wake()
            structlog.get_logger().info("block released", site=site.name, block=block.shape.name)

    def check(self, site: Site) -> None:
        """Ask the batch system soon about the blocks that have no workers."""
        self._provisioners[site].wake()

    async def _round(self) -> None:
        self._woken = trio.Event()
        now, waiting = trio.current_time(), self._waiting()
        plan = plan_round(self.sites, waiting, now, self._chance)
        for site in self.sites:
            for block in list(site.blocks.values()):
                awaited = block in plan.expected and (block.queued or site.score.value < 0)
                if block.load or awaited:
                    block.wanted = now
                if _is_spent(site, block, plan, now):
                    self.release(site, block)
        for site, nodes, seconds in plan.openings:
            # PBS allows a name 15 characters.
            shape = Shape(f"wb-{secrets.token_hex(5)}", nodes, seconds)
            site.blocks[shape.name] = Block(shape, opened=now, wanted=now)
            site.score.last_used = now
            self._provisioners[site].wake()
        backoffs = [site.score.backoff_until for site in self.sites if site.backing_off(now)]
        with trio.move_on_at(min([now + ROUND, *backoffs])):
            # Only new work in an empty pool is worth cutting the pause short.
            await (trio.sleep_forever() if waiting else self._woken.wait())


def _is_spent(site: Site, block: Block, plan: Plan, now: float) -> bool:
    if now > block.began + block.shape.seconds:
        return True
    if block.load:
        return False
    in_the_way = site in plan.short and block not in plan.expected and not block.queued
    idle = now - block.wanted
    return idle > max(LEAST_IDLE_TIME, 0 if in_the_way else site.settings.idle_time)
