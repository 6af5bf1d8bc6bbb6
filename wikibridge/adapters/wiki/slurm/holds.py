"""Users' holds, which Slurm's Wiki plugins hide and a start overrides, but squeue shows."""

import os
import re

import structlog

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.process import run_command

_FIRST_WITHOUT_PLUGINS = 17
_HELD = re.compile(r"^(\d+) (\S+) JobHeldUser$", re.MULTILINE)


class UserHolds:
    """Does nothing unless the squeue on PATH is of a release that has the plugins."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self.held: frozenset[tuple[str, str]] = frozenset()
        """Each held job's id and owner."""
        self._usable: bool | None = None
        self._failing = False

    async def read(self) -> bool:
        """Return whether they have changed. If squeue fails, those last read stand."""
        before = self.held
        try:
            if self._usable is None:
                self._usable = False
                major = re.search(r"\d+", await self._squeue("--version"))
                self._usable = bool(major and int(major[0]) < _FIRST_WITHOUT_PLUGINS)
            if self._usable:
                text = await self._squeue("-h", "--all", "--states=PENDING", "--format=%A %u %r")
                self.held, self._failing = frozenset(_HELD.findall(text)), False
        except ManagerError as error:
            if self._usable and not self._failing:
                structlog.get_logger().warning("cannot read users' holds", cause=str(error))
            self._failing = True
        return self.held != before

    async def _squeue(self, *options: str) -> str:
        env = {key: text for key, text in os.environ.items() if not key.startswith("SQUEUE_")}
        done = await run_command(["squeue", *options], timeout=self._timeout, env=env)
        return done.output().decode(errors="replace")
