"""Sends one input, and says whether it has harmed the manager."""

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Iterator
from typing import Literal

import trio
from msgspec import Struct

from wikibridge.conformance.cluster import ALL_JOBS, ALL_NODES, Poll
from wikibridge.conformance.evidence import shown_text
from wikibridge.conformance.findings import BreachError, Findings
from wikibridge.conformance.fuzzing.inputs import Input
from wikibridge.conformance.fuzzing.target import NoReplyError, Target
from wikibridge.conformance.hazards import recognised
from wikibridge.conformance.listings import ListingChecker, data_of
from wikibridge.conformance.peer import Answer, read_reply
from wikibridge.errors import WikibridgeError
from wikibridge.model import Job, JobState
from wikibridge.protocol.dialects import STANDARD
from wikibridge.protocol.envelope import unseal
from wikibridge.protocol.errors import RemoteProtocolError
from wikibridge.protocol.fields import JOB_FIELDS, NODE_FIELDS

DYING = 0.2
"""Seconds that a process may take to exit, during which its port is still open."""
_JOB_ARGUMENT = re.compile(rb"ARG=\s*(?:JOBID=)?\"?([^\s\0@,\"]*)", re.IGNORECASE)
_HARMLESS = re.compile(rb"CMD=(?:GETNODES|GETJOBS|HELLO) ARG=")


class Harm(Struct):
    kind: Literal["crash", "hang", "wrong"]
    message: str
    """Fit to print: a manager's refusal may quote a checksum, which reveals the key."""

    def __post_init__(self) -> None:
        self.message = shown_text(self.message)


class SlurmError(WikibridgeError):
    """The manager may be one of Slurm's Wiki plugins."""


class Oracle:
    def __init__(self, target: Target, named: Collection[str]) -> None:
        """The `named` jobs may be changed."""
        self.poll = Poll({}, {})
        """The last that was in order."""
        self._target, self._named = target, set(named)
        self._data = b"", b""
        self._known: list[str] = []
        """The checks that the manager failed before any input."""

    async def begin(self, timeout: float) -> None:
        """Take the manager's present state for its proper one. Raises WikibridgeError."""
        try:
            await self._begin(timeout)
        except (BreachError, NoReplyError, RemoteProtocolError) as error:
            raise WikibridgeError(shown_text(error)) from None

    async def _begin(self, timeout: float) -> None:
        nodes, jobs = await self._ask(ALL_NODES, timeout), await self._ask(ALL_JOBS, timeout)
        if recognised(nodes, jobs, terminated=nodes.received.endswith(b"\0"))[1].slurm:
            raise SlurmError(
                "this looks like Slurm, by its records or by the NUL that ends its replies;"
                " good requests are known to crash that"
            )
        findings = Findings()
        self.poll, self._data = _read(nodes, jobs, findings), (data_of(nodes), data_of(jobs))
        self._known = findings.report("", "").failed()

    def is_safe(self, given: Input) -> bool:
        """Whether no lax reader could take it for a command on a job that was not named."""
        return not self.endangered(given)

    def endangered(self, given: Input) -> set[str]:
        """The listed jobs that were not named, and that it could be taken to be for."""
        jobs: set[str] = set()
        for word in _job_words(given):
            for reading in _readings(word):
                if reading in self.poll.job_listing:
                    jobs.add(reading)
                # A named id, written in full, is not short for its neighbours in an array.
                if word not in self._named:
                    jobs.update(_by_number(self.poll).get(reading, ()))
        return jobs - self._named

    async def try_input(
        self, given: Input, timeout: float, tell: Callable[[bytes], None] | None = None
    ) -> Harm | None:
        """`tell` is given the body of its reply."""
        harm = None
        try:
            reply = await self._target.send(given, timeout)
            if tell:
                tell(reply)
            if given.needs_reply:
                read_reply(unseal(reply).payload, b"", b"", Findings())
        except NoReplyError as error:
            if error.how == "silent" and given.kind == "payload":
                harm = Harm("hang", str(error))
            elif error.how != "silent" and given.needs_reply:
                harm = Harm("wrong" if error.how == "garbled" else "crash", str(error))
        except (BreachError, RemoteProtocolError) as error:
            harm = Harm("wrong", f"its reply cannot be read: {error}")
        after = await self.check(min(timeout, 1) if harm and harm.kind == "hang" else timeout)
        if after and after.kind == "wrong" and not self._target.inbound:
            await trio.sleep(DYING)
            again = await self.check(timeout)
            after = again if again and again.kind == "crash" else after
        if harm and harm.kind == "hang":
            return Harm("hang", harm.message + ", and it answers nothing else" * bool(after))
        return after or harm

    async def check(self, timeout: float) -> Harm | None:
        """Poll the manager, which must answer as it did, but for the named jobs."""
        try:
            nodes, jobs = await self._ask(ALL_NODES, timeout), await self._ask(ALL_JOBS, timeout)
            problem = self._compare(nodes, jobs)
        except NoReplyError as error:
            if error.how == "gone":
                return Harm("crash", f"afterwards, {error}")
            return Harm("hang" if error.how == "silent" else "wrong", f"a good query then: {error}")
        except (BreachError, RemoteProtocolError) as error:
            problem = str(error)
        return Harm("wrong", f"a good query then goes wrong: {problem}") if problem else None

    async def _ask(self, query: bytes, timeout: float) -> Answer:
        body = await self._target.send(Input(query), timeout)
        return read_reply(unseal(body, self._target.key).payload, query, body, Findings())

    def _compare(self, nodes: Answer, jobs: Answer) -> str:
        data = data_of(nodes), data_of(jobs)
        if data == self._data:
            return ""
        findings = Findings()
        poll = _read(nodes, jobs, findings)
        for result in findings.report("", "").checks:
            if result.level == "MUST" and result.examples and result.name not in self._known:
                return f"{result.name}: {result.examples[0].message}"
        for name, node in self.poll.nodes.items():
            # A node that says when it ends, such as a pilot, may go earlier.
            if name not in poll.node_listing and not node.available_until:
                return f"node {name} is no longer listed"
        for name, job in self.poll.jobs.items():
            now = poll.jobs.get(name)
            if name not in poll.job_listing and not job.state.finished:
                return f"job {name} is no longer listed"
            if now and now.state is not job.state and name not in self._named:
                if not _may_come_by_itself(job, now.state):
                    return f"job {name}, which was not named, is now {now.state}"
        self.poll, self._data = poll, data
        return ""


def _may_come_by_itself(job: Job, state: JobState) -> bool:
    """A job ends, reaches its start date, or follows one that it depends on."""
    ended = job.state is JobState.RUNNING and state.finished
    return ended or bool(job.depends) or (job.state, state) == (JobState.HOLD, JobState.IDLE)


def _job_words(given: Input) -> list[str]:
    """Bytes and greetings count too, since a recording can hold any frames in them."""
    rest = _HARMLESS.sub(b"", given.data)
    # A lax reader may pair any command with any argument.
    words = _JOB_ARGUMENT.findall(given.data if b"CMD=" in rest.upper() else rest)
    return [word.replace(b"\\", b"").decode(errors="replace") for word in words]


def _readings(word: str) -> Iterator[str]:
    """The ids that a manager might read in a word."""
    yield from (word, *re.split(r"[^\w.-]", word))
    numbers = []
    if digits := re.match(r"\+?0*(\d{1,18})", word):
        numbers.append(int(digits[1]))
    for base in (0, 8, 10):
        with contextlib.suppress(ValueError):
            numbers.append(int(word, base) % 2**64)
    with contextlib.suppress(ValueError, OverflowError):
        numbers.append(int(float(word)))
    for number in numbers:
        yield from (str(number), str(number % 2**32))


@functools.lru_cache(maxsize=1)
def _by_number(poll: Poll) -> dict[str, list[str]]:
    """The listed jobs by their leading number: PBS takes `4` for `4.head`, and Slurm for `4_1`."""
    jobs: dict[str, list[str]] = {}
    for name in poll.job_listing:
        if digits := re.match(r"0*(\d{1,18})", name):
            jobs.setdefault(str(int(digits[1])), []).append(name)
    return jobs


def _read(nodes: Answer, jobs: Answer, findings: Findings) -> Poll:
    checker = ListingChecker(STANDARD, findings)
    return Poll(checker.read(NODE_FIELDS, nodes), checker.read(JOB_FIELDS, jobs))
