"""Keeps each waiting job's reason in its PBS comment, without ever delaying a start."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping

import structlog
import trio

from wikibridge.adapters.pbs.client import Client
from wikibridge.adapters.pbs.site import Listed
from wikibridge.model import JobState, Report, Status
from wikibridge.text import printable

log = structlog.get_logger()

PREFIX = "wikibridge: "
_LONGEST = 400
_JOBS_AT_ONCE = 50
_RETRY_AFTER = 5
_TOO_LATE = re.compile("invalid for state of job|unknown job id", re.IGNORECASE)


class Commenter:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._wanted: dict[str, str] = {}
        self._unsent: dict[str, dict[str, None]] = {}
        """For each text, the jobs that are yet to get it: one qalter serves many."""
        self._paused = False
        self._idle = trio.lowlevel.ParkingLot()

    def explain(self, listed: Listed, reason: str) -> None:
        # OpenPBS's listing does not survive a backslash or a letter beyond ASCII.
        plain = printable(reason[:_LONGEST]).replace("\\", "/").replace('"', "'")
        text = plain.encode("ascii", "replace").decode().strip()
        self._want(listed, text and PREFIX + text)

    def follow(self, report: Report, listing: Mapping[str, Listed]) -> None:
        """Take the reason off jobs that no longer wait, since it would outlive the start."""
        for job_id in report.gone_jobs:
            self._forget(job_id)
        for job in report.jobs:
            # A comment that is on its way does not show yet.
            comment = listing[job.id].comment or self._wanted.get(job.id, "")
            if job.state is JobState.RUNNING and comment.startswith(PREFIX):
                self._want(listing[job.id], "")
            elif job.state is not JobState.IDLE and job.state is not JobState.HOLD:
                self._forget(job.id)

    def _forget(self, job_id: str) -> None:
        text = self._wanted.pop(job_id, None)
        if text in self._unsent:
            self._unsent[text].pop(job_id, None)
            if not self._unsent[text]:
                del self._unsent[text]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False
            self._idle.unpark_all()

    async def run(self) -> None:
        failing = False
        while True:
            while self._paused or not self._unsent:
                await self._idle.park()
            text, ids = self._take()
            began = trio.current_time()
            # Without quotes, qalter reads `=` as the start of another attribute.
            value = f'comment="{text}"' if text else "comment="
            outcome = await self._client.act(["qalter", "-W", value, *ids])
            failed = outcome.status is not Status.DONE and not _TOO_LATE.search(outcome.message)
            if failed and not failing:
                log.warning("cannot write a job's comment", problem=outcome.message)
            failing = failed
            if outcome.status is Status.UNSENT or outcome.status is Status.UNKNOWN:
                for job_id in ids:
                    if self._wanted.get(job_id) == text:
                        self._unsent.setdefault(text, {})[job_id] = None
                await trio.sleep(_RETRY_AFTER)
            # The server has better things to do for at least half of the time.
            await trio.sleep(min(trio.current_time() - began, _RETRY_AFTER))

    def _want(self, listed: Listed, text: str) -> None:
        job_id = listed.job.id
        if self._wanted.get(job_id, listed.comment) != text:
            self._forget(job_id)
            self._wanted[job_id] = text
            self._unsent.setdefault(text, {})[job_id] = None
            self._idle.unpark_all()

    def _take(self) -> tuple[str, list[str]]:
        """Texts take turns, so that a large array does not keep the others waiting."""
        text = next(iter(self._unsent))
        jobs = self._unsent.pop(text)
        ids = list(itertools.islice(jobs, _JOBS_AT_ONCE))
        for job_id in ids:
            del jobs[job_id]
        if jobs:
            self._unsent[text] = jobs
        return text, ids
