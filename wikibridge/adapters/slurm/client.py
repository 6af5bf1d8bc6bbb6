"""Runs Slurm's commands."""

import os
import re
import secrets
from collections.abc import Collection, Sequence
from itertools import groupby

from msgspec import Struct

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.process import Finished, NotRunError, TimedOutError, run_command
from wikibridge.adapters.slurm.records import STATE_COLUMNS
from wikibridge.model import DONE, Outcome, Status

BATCH = 200
"""Jobs named in one run of a command, which has one timeout."""
MOST_PATIENCE = 8
"""How many timeouts the listing of a long queue may come to take."""
TRIES = 40
"""From 24.11, without slurmdbd, about every other change of partition fails for no reason."""

# A user's own defaults would filter or reshape the listings.
_PERSONAL = ("SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_", "SLURM_JOB", "SLURM_CLUSTERS")
# What scontrol reads faithfully as one word on standard input. It keeps the quotes.
# Not `)++`: before Python 3.11.5, that keeps what a failed repeat has consumed.
_PLAIN_WORD = re.compile(r'(?:[!#-&(-~]|"[ !#-&(-~]*+")+')
_LONGEST_LINE = 4000
_LONGEST_WORD = 128 * 1024 - 1
"""Linux runs no command with a longer argument."""
_NAMES_JOB = re.compile(r"^(\d+(?:_\d+)?): | job (?:id )?(\d+(?:_\d+)?)(?::|$)")
_NOT_SENT = re.compile(r"connect failure|Unable to contact|standby mode", re.IGNORECASE)
_NO_ANSWER = re.compile(r"timed out|Zero Bytes|(send|receive) failure|Communication", re.IGNORECASE)
_PASSING = re.compile(r"held|pending|try again|not ready|being set|temporar|busy", re.IGNORECASE)
_FLUKE = "Resource temporarily unavailable"
_EVERY_JOB = ("--all", "--sort=i")
_NO_SUCH_JOB = b"Invalid job id"


class Update(Struct, frozen=True):
    """One `scontrol update` of a job. With no fields it is a release, which resets the priority."""

    job: str
    fields: tuple[str, ...] = ()

    @property
    def words(self) -> tuple[str, ...]:
        if not self.fields:
            return ("release", self.job)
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
        self._env["TZ"] = "UTC0"  # In a local zone, an hour of each year is ambiguous.
        self.separator = "~" + secrets.token_urlsafe(6).replace("-", "+")
        """Ends each of squeue's columns. It is passed where `ps` does not show it."""
        self.updates_sent = 0
        self.release: tuple[int, ...] = ()
        """Slurm's, once its configuration has been read."""

    async def run(self, argv: Sequence[str], stdin: str, timeout: float, **env: str) -> Finished:
        return await run_command(argv, timeout=timeout, stdin=stdin.encode(), env=self._env | env)

    async def read(self, *argv: str, stdin: str = "") -> str:
        return (await self.run(argv, stdin, self._timeout)).output().decode(errors="replace")

    async def show(self, *subjects: str) -> str:
        """Have one scontrol show them all, with a line for each record."""
        lines = "".join(f"show {subject}\n" for subject in subjects)
        return await self.read("scontrol", "--all", "--details", "--oneliner", stdin=lines)

    async def rows(self, columns: Sequence[str], jobs: Collection[int | str] = ()) -> list[bytes]:
        """List these jobs, or else all. An array's number also names the tasks split from it."""
        layout = ",".join(f"{column}:0{self.separator}" for column in columns) + "$"
        chosen = [f"--jobs={','.join(map(str, jobs))}"] if jobs else []
        how = ["--only-job-state"] if columns is STATE_COLUMNS else ["--noconvert", *_EVERY_JOB]
        done = await self._list(["squeue", *chosen, *how], SQUEUE_FORMAT2=layout)
        if jobs and _NO_SUCH_JOB in done.stderr:
            return []
        heading, *rows = done.output().split(f"{self.separator}$\n".encode())
        if not (heading.startswith(b"JOBID") and rows) or rows.pop():
            raise ManagerError("squeue printed no whole list of jobs")
        if not jobs:
            self._listing_timeout = self._timeout + len(rows) / 1000
        return rows

    async def exclusions(self) -> dict[int, str]:
        """Map each job that excludes nodes to them. Before 24.05 `rows` has no such column."""
        done = await self._list(["squeue", "--noheader", "--format=%A %x", *_EVERY_JOB])
        found = re.findall(r"(?m)^(\d+) (.+)$", done.output().decode(errors="replace"))
        return {int(job): nodes for job, nodes in found}

    async def details(self, jobs: Collection[int] = ()) -> str:
        """Show these jobs in full, or else all. One that has just been purged is left out."""
        lines = "".join(f"show job {job}\n" for job in jobs) or "show job\n"
        argv = ["scontrol", "--all", "--details", "--oneliner"]
        done = await self.run(argv, lines, self._listing_timeout + len(jobs) / 100)
        purged = done.stderr and all(_NO_SUCH_JOB in line for line in done.stderr.splitlines())
        return (done.stdout if purged else done.output()).decode(errors="replace")

    async def update(self, updates: Sequence[Update]) -> list[Outcome]:
        """Send the updates in order, many to a process."""
        outcomes = await self._update(updates)
        for _ in range(TRIES - 1):
            flukes = [at for at, outcome in enumerate(outcomes) if _FLUKE in outcome.message]
            if not flukes:
                break
            again = await self._update([updates[at] for at in flukes])
            for at, outcome in zip(flukes, again, strict=True):
                outcomes[at] = outcome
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

    async def _list(self, argv: Sequence[str], **env: str) -> Finished:
        argv = [*argv, "--local", "--states=all"]
        try:
            return await self.run(argv, "", self._listing_timeout, **env)
        except TimedOutError:
            # A queue too long to list in time would otherwise never be scheduled again.
            self._listing_timeout = min(2 * self._listing_timeout, MOST_PATIENCE * self._timeout)
            raise

    async def _update(self, updates: Sequence[Update]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for together, group in groupby(updates, lambda update: update.fits_a_line):
            run, size = list(group), BATCH if together else 1
            for batch in (run[at : at + size] for at in range(0, len(run), size)):
                jobs = [update.job for update in batch]
                if outcomes and outcomes[-1].status in (Status.UNKNOWN, Status.UNSENT):
                    outcomes += [Outcome(Status.UNSENT, outcomes[-1].message)] * len(jobs)
                    continue
                if max(len(word.encode()) for word in batch[0].words) > _LONGEST_WORD:
                    outcomes.append(Outcome(Status.REFUSED, "the update is too long for scontrol"))
                    continue
                self.updates_sent += len(batch)
                if together:
                    lines = "".join(" ".join(update.words) + "\n" for update in batch)
                    outcomes += await self._change(["scontrol"], jobs, lines)
                else:
                    outcomes += await self._change(["scontrol", *batch[0].words], jobs)
        return outcomes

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
        elif tasks := [
            job for job in jobs if line.startswith(f"{job.partition('[')[0]}") and "[" in job
        ]:
            failures[tasks[0]] = _failure(line)
        else:
            others = Outcome(Status.UNKNOWN, line)
    return [failures.get(job, others) for job in jobs]


def _failure(message: str) -> Outcome:
    if _NO_ANSWER.search(message):
        return Outcome(Status.UNKNOWN, message)
    if _NOT_SENT.search(message):
        return Outcome(Status.UNSENT, message)
    return Outcome(Status.REFUSED, message, passing=bool(_PASSING.search(message)))
