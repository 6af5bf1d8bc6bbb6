"""Sends one input, and says whether it has harmed the manager."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Literal, NamedTuple

import trio

from wikibridge.conformance.cluster import ALL_JOBS, ALL_NODES, Poll
from wikibridge.conformance.findings import BreachError, Findings
from wikibridge.conformance.fuzzing.inputs import Input
from wikibridge.conformance.fuzzing.target import NoReplyError, Target
from wikibridge.conformance.listings import ListingChecker, data_of
from wikibridge.conformance.peer import Answer, read_reply
from wikibridge.errors import WikibridgeError
from wikibridge.model import JobState
from wikibridge.protocol.dialects import STANDARD, recognise
from wikibridge.protocol.envelope import unseal
from wikibridge.protocol.errors import RemoteProtocolError
from wikibridge.protocol.fields import JOB_FIELDS, NODE_FIELDS

DYING = 0.2
"""Seconds that a process may take to exit, during which its port is still open."""
_JOB_ARGUMENT = re.compile(rb"ARG=\s*(?:JOBID=)?\"?([^\s\0@,\"]*)", re.IGNORECASE)
_PLAIN_QUERY = re.compile(rb"CMD=GET(?:NODES|JOBS) (?!.*CMD=)", re.DOTALL)


class Harm(NamedTuple):
    kind: Literal["crash", "hang", "wrong"]
    message: str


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
        nodes, jobs = await self._ask(ALL_NODES, timeout), await self._ask(ALL_JOBS, timeout)
        if recognise(data_of(nodes), data_of(jobs), nodes.received.endswith(b"\0"))[0].slurm:
            raise SlurmError("this looks like Slurm, which good requests are known to crash")
        findings = Findings()
        self.poll, self._data = _read(nodes, jobs, findings), (data_of(nodes), data_of(jobs))
        self._known = findings.report("", "").failed()

    def is_safe(self, given: Input) -> bool:
        """Whether no lax reader could take it for a command on a job that was not named."""
        return all(job in self._named or job not in self.poll.job_listing for job in _jobs(given))

    def allow(self, inputs: Iterable[Input]) -> None:
        """Let the jobs that these name be changed."""
        self._named.update(job for given in inputs for job in _jobs(given))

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
                if not (job.state is JobState.RUNNING and now.state.finished):
                    return f"job {name}, which was not named, is now {now.state}"
        self.poll, self._data = poll, data
        return ""


def _jobs(given: Input) -> Iterator[str]:
    """The ids that a manager might read in a command."""
    if given.kind != "payload" or _PLAIN_QUERY.match(given.data):
        return
    for word in _JOB_ARGUMENT.findall(given.data):
        name = word.replace(b"\\", b"").decode(errors="replace")
        yield from (name, *re.split(r"[^\w.-]", name))
        if number := re.match(r"\+?0*([0-9]{1,18})", name):
            yield from (number[1], str(int(number[1]) % 2**32))


def _read(nodes: Answer, jobs: Answer, findings: Findings) -> Poll:
    checker = ListingChecker(STANDARD, findings)
    return Poll(checker.read(NODE_FIELDS, nodes), checker.read(JOB_FIELDS, jobs))
