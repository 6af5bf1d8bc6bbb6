"""Keeps one site's batch system in step with the blocks that the pool wants there."""

import contextlib
import math
from collections.abc import Awaitable, Callable

import structlog
import trio

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.pilot.gateway import Gateway
from wikibridge.adapters.pilot.ledger import BlockFiles
from wikibridge.adapters.pilot.messages import LogLine, Ticket
from wikibridge.adapters.pilot.sites import Block, Site
from wikibridge.errors import WikibridgeError
from wikibridge.net.backoff import backoff

FIRST_PAUSE = 0.5
LONGEST_PAUSE = 30
LAST_RESULTS_DELAY = 1
"""Seconds in which the results of a worker that was killed may yet reach its block's log."""
STOP_PATIENCE = 12


class Provisioner:
    """Does one thing at a time, so a listing or a cancellation never overtakes a submission.

    `issue` lets a block's workers in and returns their ticket. `release` moves a block from
    the site's `blocks` to its `leaving`. `read_log` is given what a block's workers printed.
    """

    def __init__(
        self,
        site: Site,
        gateway: Gateway,
        block_files: BlockFiles,
        issue: Callable[[Site, Block], Awaitable[Ticket]],
        release: Callable[[Site, Block], None],
        read_log: Callable[[Block, list[LogLine]], None],
    ) -> None:
        self.site = site
        self._gateway = gateway
        self._block_files = block_files
        self._issue = issue
        self._release = release
        self._read_log = read_log
        self._woken = trio.Event()
        self._cancelled: set[str] = set()
        self._log = structlog.get_logger(site=site.name)

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        """The batch system is asked less and less often while nothing happens."""
        pause, quiet_checks, complaint = 0.0, 0, ""
        while True:
            with trio.move_on_after(pause if self._watched() else math.inf):
                await self._woken.wait()
            quiet_checks = 1 if self._woken.is_set() else quiet_checks + 1
            pause = backoff(quiet_checks, FIRST_PAUSE, LONGEST_PAUSE)
            self._woken = trio.Event()
            while block := next((b for b in self.site.blocks.values() if not b.submitted), None):
                await self._submit(block)
            try:
                await self._review()
                complaint = ""
            except ManagerError as error:
                if complaint != str(error):
                    complaint = self.site.problem = str(error)
                    self._log.warning("cannot check the site's blocks", cause=complaint)

    async def withdraw(self) -> None:
        """See the released blocks off. Those that stay are left for the next start."""
        with trio.move_on_after(STOP_PATIENCE, shield=True), contextlib.suppress(ManagerError):
            while self.site.leaving:
                await self._review(only_leaving=True)
                await trio.sleep(0.2 if self.site.leaving else 0)
        if self.site.leaving:
            self._log.warning("blocks may be left at the site", blocks=sorted(self.site.leaving))

    def _watched(self) -> list[str]:
        """A block whose workers are all connected needs no watching."""
        submitted = (item for item in self.site.blocks.items() if item[1].submitted)
        unheard = (name for name, block in submitted if block.out_of_touch or not block.workers)
        return [*unheard, *self.site.leaving]

    async def _submit(self, block: Block) -> None:
        shape = block.shape
        try:
            self._block_files.add(block, self.site.settings)
            await self._gateway.submit(shape, await self._issue(self.site, block))
        except (WikibridgeError, OSError) as error:
            self._fail(block, f"cannot submit a block: {error}", unreachable=True)
        else:
            block.submitted = True
            self._log.info(
                "block submitted", block=shape.name, nodes=shape.nodes, seconds=shape.seconds
            )

    async def _review(self, *, only_leaving: bool = False) -> None:
        site, gateway = self.site, self._gateway
        if uncancelled := sorted(site.leaving - self._cancelled):
            await gateway.cancel(uncancelled)
            self._cancelled.update(uncancelled)
        if not (names := sorted(site.leaving) if only_leaving else self._watched()):
            return
        alive = await gateway.alive(names)
        gone = [name for name in names if name not in alive]
        await self._read_logs(names)
        if unsettled := [name for name in gone if name in site.blocks and site.blocks[name].load]:
            await trio.sleep(LAST_RESULTS_DELAY)
            await self._read_logs(unsettled)
        for name in gone:
            if (block := site.blocks.get(name)) and block.queued and not block.inherited:
                words = await gateway.last_words(name) or "it printed nothing"
                self._fail(block, f"a block ended before any worker connected: {words}")
            elif block:
                self._release(site, block)
        if gone:
            await gateway.clean(gone)
        for name in gone:
            site.leaving.discard(name)
            self._block_files.remove(name)
        # A cancellation may have been lost, so one that has not worked yet is repeated.
        self._cancelled = set(uncancelled) & alive

    async def _read_logs(self, names: list[str]) -> None:
        for name in names:
            if (block := self.site.blocks.get(name)) and block.out_of_touch:
                self._read_log(block, await self._gateway.log_lines(name))

    def _fail(self, block: Block, problem: str, *, unreachable: bool = False) -> None:
        self.site.fail(problem, unreachable=unreachable)
        self._release(self.site, block)
        score = self.site.score
        self._log.warning(
            "block failed",
            block=block.shape.name,
            cause=problem,
            score=round(score.value, 2),
            rest=round(score.delay, 1),
        )
