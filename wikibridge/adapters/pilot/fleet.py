"""A pool's sites: opens blocks for the waiting work, and releases those that have none."""

import random
import secrets
from typing import TYPE_CHECKING

import structlog
import trio

from wikibridge.adapters.pilot.gateway import Gateway
from wikibridge.adapters.pilot.ledger import BlockFiles
from wikibridge.adapters.pilot.providers import Shape
from wikibridge.adapters.pilot.provisioner import Provisioner
from wikibridge.adapters.pilot.sites import Block, Site
from wikibridge.adapters.pilot.sizing import Plan, plan_round

if TYPE_CHECKING:
    from wikibridge.adapters.pilot.adapter import PilotAdapter

ROUND = 1.0
"""Seconds between rounds while there is anything to decide."""
LEAST_IDLE_TIME = 2
OVERSTAY = 10
"""Seconds past a block's end in which its workers leave by themselves, with their last results."""


class Fleet:
    def __init__(self, pool: "PilotAdapter") -> None:
        self._pool = pool
        self._chance = random.Random()
        self._woken = trio.Event()
        self._files = BlockFiles(pool.folder / "ledger", pool.queue.store.identity)
        # Blocks of an earlier run are reached as they were then, even if the site has changed.
        sites = {site.settings: site for site in pool.sites}
        for settings, blocks in self._files.read().items():
            site = sites.setdefault(settings, Site(settings))
            site.retired = site not in pool.sites
            site.blocks = {name: block for name, block in blocks.items() if block}
            site.leaving = blocks.keys() - site.blocks.keys()
        self.sites = list(sites.values())
        """The pool's, and the retired ones."""
        self._provisioners = {
            site: Provisioner(
                site,
                Gateway(site.settings, pool.folder / "blocks"),
                self._files,
                pool.issue,
                self.release,
                pool.roster.read_log,
            )
            for site in self.sites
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
            # A block that has jobs stays, for the next run of the daemon.
            for site in self.sites:
                for block in list(site.blocks.values()):
                    self._pool.revoke(block)
                    if not block.load:
                        self.release(site, block)
            self._pool.roster.disconnect()
            with trio.CancelScope(shield=True):
                async with trio.open_nursery() as nursery:
                    for provisioner in self._provisioners.values():
                        nursery.start_soon(provisioner.withdraw)

    def release(self, site: Site, block: Block) -> None:
        if site.blocks.pop(block.shape.name, None):
            site.leaving.add(block.shape.name)
            self._files.release(block.shape.name)
            self._pool.roster.evict(block)
            self._pool.revoke(block)
            self._provisioners[site].wake()
            structlog.get_logger().info("block released", site=site.name, block=block.shape.name)

    def check(self, site: Site) -> None:
        """Ask the batch system soon about the blocks that it cannot hear."""
        self._provisioners[site].wake()

    async def _round(self) -> None:
        self._woken = trio.Event()
        self._pool.roster.give_up_on_the_overdue()
        now, waiting = trio.current_time(), self._pool.waiting()
        plan = plan_round(self._pool.sites, waiting, now, self._chance)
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
    if now > block.began + block.shape.seconds + OVERSTAY:
        return True
    if block.load:
        return False
    in_the_way = site in plan.short and block not in plan.expected and not block.queued
    in_the_way |= site.retired
    idle = now - block.wanted
    return idle > max(LEAST_IDLE_TIME, 0 if in_the_way else site.settings.idle_time)
