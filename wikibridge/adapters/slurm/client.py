"""Runs Slurm's commands."""

import os
import re
from collections.abc import Sequence
from itertools import groupby

from msgspec import Raw, Struct

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.process import Finished, NotRunError, TimedOutError, run_command
from wikibridge.adapters.slurm.records import read_reply
from wikibridge.adapters.slurm.site import Config, Site, read_config, read_site
from wikibridge.model import DONE, Outcome, Status

BATCH = 200
"""Jobs named in one run of a command, which has one timeout."""
MOST_PATIENCE = 8
"""How many timeouts the listing of a long queue may come to take."""

# A user's own defaults would filter or reshape the listings.
_PERSONAL = ("SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_", "SLURM_JOB", "SLURM_JSON")
# What scontrol reads faithfully as one word on standard input, with or without readline.
_PLAIN_WORD = re.compile(r"[!#-&(-~]+")
_LONGEST_LINE = 4000
_NAMES_JOB = re.compile(r"^(\d+(?:_\d+)?): | job (?:id )?(\d+(?:_\d+)?)(?::|$)")
_NOT_SENT = re.compile(r"connect failure|Unable to contact|standby mode", re.IGNORECASE)
_NO_ANSWER = re.compile(r"timed out|Zero Bytes|(send|receive) failure|Communication", re.IGNORECASE)
_PASSING = re.compile(r"held|pending|try again|not ready|being set|temporar|busy", re.IGNORECASE)


class Update(Struct, frozen=True):
    """One `scontrol update` of a job."""

    job: str
    fields: tuple[str, ...]

    @property
    def words(self) -> tuple[str, ...]:
        return ("update", f"JobId={self.job}", *self.fields)

    @property
    def fits_a_line(self) -> bool:
        short = sum(map(len, self.words)) < _LONGEST_LINE
        return short and all(map(_PLAIN_WORD.fullmatch, self.fields))


class Client:
    """The readers raise ManagerError; the methods that change something return outcomes."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._listing_timeout = timeout
        self._env = {key: text for key, text in os.environ.items() if not key.startswith(_PERSONAL)}
        self._env |= {"SLURM_BITSTR_LEN": "0", "SLURM_TIME_FORMAT": "%s", "LC_ALL": "C"}
        self._sinfo_lists_nodes = True

    async def run(self, argv: Sequence[str], stdin: str, timeout: float) -> Finished:
        return await run_command(argv, timeout=timeout, stdin=stdin.encode(), env=self._env)

    async def setup(self) -> tuple[Config, Site]:
        lines = "show config\nshow partition\nshow reservation\nshow licenses\n"
        text = await self._text("scontrol", "--all", "--oneliner", stdin=lines)
        return read_config(text), read_site(text)

    async def statistics(self) -> str:
        return await self._text("sdiag")

    async def jobs(self) -> list[Raw]:
        argv = ("squeue", "--json", "--all", "--states=all")
        try:
            done = await self.run(argv, "", self._listing_timeout)
        except TimedOutError:
            # A queue too long to list in time would otherwise never be scheduled again.
            self._listing_timeout = min(2 * self._listing_timeout, MOST_PATIENCE * self._timeout)
            raise
        jobs = read_reply("squeue", done.output()).jobs
        if jobs is None:
            raise ManagerError("squeue printed no list of jobs")
        self._listing_timeout = self._timeout + len(jobs) / 1000
        return jobs

    async def nodes(self) -> list[Raw]:
        argv = ["sinfo", "--json", "--all"]
        if not self._sinfo_lists_nodes:
            argv = ["scontrol", "--json", "--all", "show", "nodes"]
        reply = read_reply(argv[0], (await self.run(argv, "", self._timeout)).output())
        if reply.sinfo and self._sinfo_lists_nodes:
            self._sinfo_lists_nodes = False
            return await self.nodes()
        if not reply.nodes:
            raise ManagerError(f"{argv[0]} listed no nodes")
        return reply.nodes

    async def update(self, updates: Sequence[Update]) -> list[Outcome]:
        """Send the updates in order, many to a process."""
        outcomes: list[Outcome] = []
        for together, group in groupby(updates, lambda update: update.fits_a_line):
            run, size = list(group), BATCH if together else 1
            for batch in (run[at : at + size] for at in range(0, len(run), size)):
                jobs = [update.job for update in batch]
                if outcomes and outcomes[-1].status in (Status.UNKNOWN, Status.UNSENT):
                    outcomes += [Outcome(Status.UNSENT, outcomes[-1].message)] * len(jobs)
                elif together:
                    lines = "".join(" ".join(update.words) + "\n" for update in batch)
                    outcomes += await self._change(["scontrol"], jobs, lines)
                else:
                    outcomes += await self._change(["scontrol", *batch[0].words], jobs)
        return outcomes

    async def cancel(self, jobs: Sequence[str]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for at in range(0, len(jobs), BATCH):
            outcomes += await self._change(
                ["scancel", *jobs[at : at + BATCH]], jobs[at : at + BATCH]
            )
        return outcomes

    async def control(self, *words: str) -> Outcome:
        """Run one scontrol command."""
        return (await self._change(["scontrol", *words], [""]))[0]

    async def _text(self, *argv: str, stdin: str = "") -> str:
        return (await self.run(argv, stdin, self._timeout)).output().decode(errors="replace")

    async def _change(
        self, argv: Sequence[str], jobs: Sequence[str], stdin: str = ""
    ) -> list[Outcome]:
        try:
            done = await self.run(argv, stdin, self._timeout)
        except NotRunError as error:
            return [Outcome(Status.UNSENT, str(error))] * len(jobs)
        except TimedOutError as error:
            return [Outcome(Status.UNKNOWN, str(error))] * len(jobs)
        return _outcomes(done, jobs)


def _outcomes(done: Finished, jobs: Sequence[str]) -> list[Outcome]:
    """The commands go on after an error, and name the job in each message."""
    if done.status == 0:
        return [DONE] * len(jobs)
    if done.status < 0 or not done.stderr.strip():
        return [Outcome(Status.UNKNOWN, done.complaint)] * len(jobs)
    if len(jobs) == 1:
        return [_failure(done.complaint)]
    failures: dict[str, Outcome] = {}
    others = DONE
    for line in filter(None, done.stderr.decode(errors="replace").split("\n")):
        named = _NAMES_JOB.search(line)
        if named and (job := named[1] or named[2]) in jobs:
            failures[job] = _failure(line)
        else:
            others = Outcome(Status.UNKNOWN, line)
    return [failures.get(job, others) for job in jobs]


def _failure(message: str) -> Outcome:
    if _NO_ANSWER.search(message):
        return Outcome(Status.UNKNOWN, message)
    if _NOT_SENT.search(message):
        return Outcome(Status.UNSENT, message)
    return Outcome(Status.REFUSED, message, passing=bool(_PASSING.search(message)))
