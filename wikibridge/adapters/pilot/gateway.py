"""Reaches a site's batch system.

Every operation is one script on the standard input of `PREFIX sh`. That needs no quoting for
ssh, works alike for `sudo -u` or `docker exec -i`, and keeps keys off every command line.
"""

import shlex
import sys
from pathlib import Path

import msgspec

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.pilot.gram import Gram
from wikibridge.adapters.pilot.messages import LOG_MARK, LogLine, Ticket, read_log
from wikibridge.adapters.pilot.providers import Condor, Local, Pbs, Provider, Shape, Slurm, feed
from wikibridge.adapters.process import run_command
from wikibridge.config import SiteSettings

TIMEOUT = 60
_PROVIDERS: dict[str, type[Provider]] = {
    "LOCAL": Local,
    "SLURM": Slurm,
    "PBS": Pbs,
    "CONDOR": Condor,
    "GRAM": Gram,
}
_DONE = "the-script-reached-its-end"


class Gateway:
    """Every method raises ManagerError if the site does not do as asked."""

    def __init__(self, site: SiteSettings, local_folder: Path) -> None:
        self._site = site
        self._provider = _PROVIDERS[site.provider](site)
        folder = site.work_dir or ("~/.wikibridge" if site.prefix else str(local_folder))
        at_home = folder.startswith("~/")
        self._folder = f"~/{shlex.quote(folder[2:])}" if at_home else shlex.quote(folder)

    async def submit(self, block: Shape, ticket: Ticket) -> None:
        remote = self._site.prefix or self._site.gatekeeper
        own = ("wikibridge",) if remote else (sys.executable, "-m", "wikibridge")
        worker = shlex.join(self._site.worker or own)
        start = (
            '#!/bin/sh\ncd "$(dirname "$0")" || exit\n'
            f'exec {worker} worker "$PWD/{block.name}.ticket"'
        )
        await self._run(
            feed(f"cat >{block.name}.ticket", msgspec.json.encode(ticket).decode()),
            feed(f"cat >{block.name}.sh", start),
            f"chmod u+x {block.name}.sh",
            self._provider.submit(block),
        )

    async def cancel(self, names: list[str]) -> None:
        cancel = self._provider.cancel
        await self._run(*(f"rm -f {name}.ticket; {cancel(name)} || :" for name in names))

    async def alive(self, names: list[str]) -> set[str]:
        return set(names) & set((await self._run(self._provider.listing(names))).split())

    async def last_words(self, name: str) -> str:
        """The end of what a block printed, on one line."""
        script = f"({self._provider.log(name)}) | grep -v {LOG_MARK} | tail -c 400"
        return " ".join((await self._run(script)).split())

    async def log_lines(self, name: str) -> list[LogLine]:
        """What a block's workers have printed for the pool."""
        # A log that cannot be fetched must not pass for an empty one.
        fetch = f"text=$({self._provider.log(name)})"
        return read_log(await self._run(fetch, f'printf %s "$text" | grep -a {LOG_MARK} || :'))

    async def clean(self, names: list[str]) -> None:
        await self._run(*map(self._provider.clean, names))

    async def _run(self, *steps: str) -> str:
        # The braces make the shell read the whole script before any command can consume it.
        lines = ["{ set -e; umask 077", f"mkdir -p {self._folder}", f"cd {self._folder}", *steps]
        script = "\n".join([*lines, f"echo; echo {_DONE}", "} </dev/null\n"])
        finished = await run_command(
            [*self._site.prefix, "sh"], timeout=TIMEOUT, stdin=script.encode()
        )
        if finished.status:
            raise ManagerError(finished.complaint)
        output, reached, _ = finished.stdout.decode(errors="replace").rpartition(_DONE)
        if not reached:
            raise ManagerError("PREFIX must pass its standard input on to the command after it")
        return output
