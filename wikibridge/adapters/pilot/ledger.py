"""The blocks that may exist, on disk, so that a later run of the daemon finds them.

`NAME.json` holds the settings by which to reach a block, until the batch system has let it go.
`NAME.live` holds its key, until it is released. A block without that file is cancelled.
"""

import contextlib
from pathlib import Path

import msgspec
import structlog
import trio

from wikibridge.adapters.pilot.providers import Shape
from wikibridge.adapters.pilot.sites import Block
from wikibridge.config import SiteSettings
from wikibridge.storage.files import write_atomically

_UNREADABLE = (OSError, ValueError, msgspec.DecodeError)


class _Live(msgspec.Struct):
    queue: str
    """The identity of the queue whose jobs it runs. A restore may put another in its place."""
    shape: Shape
    key: str


class BlockFiles:
    def __init__(self, folder: Path, queue: str) -> None:
        self._folder, self._queue = folder, queue
        folder.mkdir(exist_ok=True)

    def add(self, block: Block, site: SiteSettings) -> None:
        name, live = block.shape.name, _Live(self._queue, block.shape, block.key)
        write_atomically(self._folder / f"{name}.json", msgspec.json.encode(site))
        write_atomically(self._folder / f"{name}.live", msgspec.json.encode(live))

    def release(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self._folder / f"{name}.live").unlink()

    def remove(self, name: str) -> None:
        self.release(name)
        (self._folder / f"{name}.json").unlink(missing_ok=True)

    def read(self) -> dict[SiteSettings, dict[str, Block | None]]:
        """Return each site's blocks by name, with None for those that are to be cancelled."""
        blocks: dict[SiteSettings, dict[str, Block | None]] = {}
        for path in self._folder.glob("*.json"):
            try:
                site = msgspec.json.decode(path.read_bytes(), type=SiteSettings)
            except _UNREADABLE as error:
                log = structlog.get_logger(path=str(path))
                log.warning("blocks may be left at the site", blocks=[path.stem], cause=str(error))
            else:
                blocks.setdefault(site, {})[path.stem] = self._live(path.with_suffix(".live"))
        return blocks

    def _live(self, path: Path) -> Block | None:
        try:
            live = msgspec.json.decode(path.read_bytes(), type=_Live)
        except _UNREADABLE:
            return None
        now = trio.current_time()
        block = Block(live.shape, now, now, live.key, submitted=True, inherited=True)
        return block if live.queue == self._queue else None
