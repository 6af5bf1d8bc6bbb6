"""Keeps one site's batch system in step with the blocks that the pool wants there."""

import contextlib
import math
from collections.abc import Awaitable, Callable
from pathlib import Path

import msgspec
import structlog
import trio

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.pilot.gateway import Gateway
from wikibridge.adapters.pilot.messages import Ticket
from wikibridge.adapters.pilot.sites import Block, Site
from wikibridge.config import SiteSettings
from wikibridge.errors import WikibridgeError
from wikibridge.net.backoff import backoff
from wikibridge.storage.files import write_atomically

FIRST_PAUSE = 0.5
LONGEST_PAUSE = 30
STOP_PATIENCE = 12


class BlockFiles:
    """A file for each block that may exist, with the settings by which to reach it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(exist_ok=True)

    def add(self, name: str, site: SiteSettings) -> None:
        write_atomically(self._folder / f"{name}.json", msgspec.json.encode(site))

    def remove(self, name: str) -> None:
        (self._folder / f"{name}.json").unlink(missing_ok=True)

    def read(self) -> dict[SiteSettings, set[str]]:
        blocks: dict[SiteSettings, set[str]] = {}
        for path in self._folder.glob("*.json"):
            try:
                site = msgspec.json.decode(path.read_bytes(), type=SiteSettings)
            except (OSError, ValueError, msgspec.DecodeError) as error:
                log = structlog.get_logger(path=str(path))
                log.warning("blocks may be left at the site", blocks=[path.stem], cause=str(error))
            else:
                blocks.setdefault(site, set()).add(path.stem)
        return blocks


class Provisioner:
    """Does one thing at a time, so a listing or a cancellation never overtakes a submission.

    `issue` lets a block's workers in and returns their ticket. `release` moves a block from
    the site's `blocks` to its `leaving`.
    """

    def __init__(
        self,
        site: Site,
        gateway: Gateway,
        block_files: BlockFiles,
        issue: Callable[[Site, Block], Awaitable[Ticket]],
        release: Callable[[Site, Block], None],
    ) -> None:
        self.site = site
        self._gateway = gateway
        self._block_files = block_files
        self._issue = issue
        self._release = release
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
            await self._review()
            while self.site.leaving:
                await trio.sleep(0.2)
                await self._review()
        if self.site.leaving:
            self._log.warning("blocks may be left at the site", blocks=sorted(self.site.leaving))

    def _watched(self) -> list[str]:
        """A block with workers needs no watching: their connections tell."""
        unheard = (n for n, b in self.site.blocks.items() if b.submitted and not b.workers)
        return [*unheard, *self.site.leaving]

    async def _submit(self, block: Block) -> None:
        shape = block.shape
        try:
            self._block_files.add(shape.name, self.site.settings)
            await self._gateway.submit(shape, await self._issue(self.site, block))
        except (WikibridgeError, OSError) as error:
            self._fail(block, f"cannot submit a block: {error}", unreachable=True)
        else:
            block.submitted = True
            self._log.info(
                "block submitted", block=shape.name, nodes=shape.nodes, seconds=shape.seconds
            )

    async def _review(self) -> None:
        site, gateway = self.site, self._gateway
        if uncancelled := sorted(site.leaving - self._cancelled):
            await gateway.cancel(uncancelled)
            self._cancelled.update(uncancelled)
        if not (names := self._watched()):
            return
        alive = await gateway.alive(names)
        gone = [name for name in names if name not in alive]
        for name in gone:
            if (block := site.blocks.get(name)) and block.queued:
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
