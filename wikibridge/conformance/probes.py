"""Requests that Maui never sends. They change nothing, but a minimal manager may die of one.

So they come last, the likeliest to do harm at the end, and stop once the manager is lost.
"""

import itertools
import time
from collections.abc import Awaitable, Callable, Collection
from functools import partial

from wikibridge.conformance.checks import Check
from wikibridge.conformance.classic import ClassicPeer
from wikibridge.conformance.cluster import Poll
from wikibridge.conformance.findings import BreachError, Findings
from wikibridge.conformance.listings import ListingChecker, data_of
from wikibridge.conformance.peer import Answer, Peer
from wikibridge.protocol.codec import encode
from wikibridge.protocol.dialects import Dialect
from wikibridge.protocol.envelope import seal, unseal
from wikibridge.protocol.errors import RemoteProtocolError
from wikibridge.protocol.fields import JOB_FIELDS, NODE_FIELDS
from wikibridge.protocol.messages import GetJobs, GetNodes
from wikibridge.protocol.records import record_id

UNKNOWN_COMMAND = b"CMD=NOSUCHCOMMAND ARG=0"
MALFORMED_QUERY = b"CMD=GETJOBS ARG=nonsense"
CHECKS = (
    *(one for one in Check if one.group in ("query", "error")),
    Check.SIGNATURE_EXPIRES,
    Check.SIGNATURE_VERIFIED,
    Check.INBOUND_REDIALS,
    Check.INBOUND_VERIFIES,
)
_DAY = 86400

Probe = Callable[[], Awaitable[None]]


class Prober:
    def __init__(
        self,
        peer: Peer,
        checker: ListingChecker,
        feared: Dialect,
        poll: Poll,
        touched: Collection[str],
    ) -> None:
        """The hazards of `feared` are avoided. `touched` jobs have changed since the poll."""
        self._peer, self._checker, self._feared, self._poll = peer, checker, feared, poll
        self._jobs = [j.id for j in poll.jobs.values() if not (j.state.finished or j.id in touched)]

    async def run(self, findings: Findings) -> None:
        culprit = None
        for check, probe in self._plan(findings).items():
            if isinstance(probe, str):
                findings.skip(probe, check)
            elif self._peer.lost:
                findings.skip("the manager had stopped answering", check)
            else:
                try:
                    await probe()
                    findings.ran(check)
                    culprit = check
                except BreachError as breach:
                    if breach.check is Check.CONNECTION_OPENS:  # The probe before did this.
                        findings.skip("the manager had stopped answering", check)
                    else:
                        findings.fail(check, str(breach), breach.sent, breach.received)
                        culprit = check
        findings.skip("no unknown command was answered", Check.ERROR_NO_FALSE_SUCCESS)
        with findings.trying(Check.ERROR_SURVIVES):
            try:
                data_of(await self._peer.ask(encode(GetNodes())))
            except BreachError as breach:
                message = f"after {culprit.label if culprit else 'the polls'}: {breach}"
                raise BreachError(breach.check, message, breach.sent, breach.received) from None

    def _plan(self, findings: Findings) -> dict[Check, Probe | str]:
        """Each probe, or the reason to skip it."""
        plan: dict[Check, Probe | str] = {
            Check.QUERY_OLD_TIME: self._old_time,
            Check.QUERY_NEW_TIME: self._new_time,
            Check.QUERY_NODE_BY_ID: self._plan_node_query(),
            Check.QUERY_JOB_BY_ID: self._job_by_id if self._jobs else "no job is unfinished",
            Check.QUERY_UNKNOWN_JOB: self._unknown_job,
            Check.ERROR_UNKNOWN_COMMAND: partial(self._unknown_command, findings),
            Check.ERROR_MALFORMED: self._malformed,
        }
        peer = self._peer
        if isinstance(peer, ClassicPeer) and peer.key is not None:
            plan[Check.SIGNATURE_EXPIRES] = partial(_badly_signed, peer, peer.key, _DAY)
            plan[Check.SIGNATURE_VERIFIED] = partial(_badly_signed, peer, peer.key ^ 1, 0)
        return plan

    def _plan_node_query(self) -> Probe | str:
        if not self._poll.nodes:
            return "no node is listed"
        query = GetNodes(0, (next(iter(self._poll.nodes)),))
        return self._feared.hazard(query) or partial(self._lists_alone, query)

    async def _ids(self, query: GetNodes | GetJobs) -> tuple[Answer, list[str]]:
        answer = await self._peer.ask(encode(query))
        table = JOB_FIELDS if isinstance(query, GetJobs) else NODE_FIELDS
        try:
            return answer, [*map(record_id, self._checker.split(table, answer))]
        except RemoteProtocolError as error:
            raise answer.breach(Check.RECORD_ID, str(error)) from None

    async def _lists_alone(self, query: GetNodes | GetJobs) -> None:
        answer, ids = await self._ids(query)
        if tuple(ids) != query.ids:
            listed = ", ".join(ids[:5]) + ", ..." * (len(ids) > 5) or "nothing"
            raise answer.breach(Check.REPLY_LISTING, f"asked for {query.ids[0]}, it lists {listed}")

    async def _job_by_id(self) -> None:
        await self._lists_alone(GetJobs(0, (self._jobs[-1],)))

    async def _unknown_job(self) -> None:
        numbers = map(str, itertools.count(999_999_999, -1))
        unknown = next(name for name in numbers if name not in self._poll.job_listing)
        answer = await self._peer.ask(encode(GetJobs(0, (unknown,))))
        if answer.reply.ok and data_of(answer).strip(b"#\0 \r\n") != b"0":
            raise answer.breach(Check.REPLY_LISTING, f"there is no job {unknown}, yet it lists one")

    async def _old_time(self) -> None:
        nodes = [] if self._checker.dialect.slurm else self._poll.nodes  # Its ids can be ranges.
        for query, names, listing in (
            (GetNodes(1), nodes, self._poll.node_listing),
            (GetJobs(1), self._jobs, self._poll.job_listing),
        ):
            answer, ids = await self._ids(query)
            due = {name for name in names if listing[name].updated > 1}
            # On a live cluster a few may have gone since the poll.
            if len(missing := due.difference(ids)) > len(due) / 2:
                message = f"{min(missing)} was updated after that time, and is not listed"
                raise answer.breach(Check.REPLY_LISTING, message)

    async def _new_time(self) -> None:
        tomorrow = int(time.time()) + _DAY
        for query in (GetNodes(tomorrow), GetJobs(tomorrow)):
            answer, ids = await self._ids(query)
            if ids:
                message = f"asked what changed after tomorrow, it lists {ids[0]}"
                raise answer.breach(Check.REPLY_LISTING, message)

    async def _unknown_command(self, findings: Findings) -> None:
        answer = await self._peer.ask(UNKNOWN_COMMAND)
        findings.ran(Check.ERROR_NO_FALSE_SUCCESS)
        if answer.reply.ok:
            message = "it reports success for a command that does not exist"
            findings.note(answer.breach(Check.ERROR_NO_FALSE_SUCCESS, message))
        _expect_refusal(answer)

    async def _malformed(self) -> None:
        _expect_refusal(await self._peer.ask(MALFORMED_QUERY))


def _expect_refusal(answer: Answer) -> None:
    if answer.reply.ok:
        raise answer.breach(Check.REPLY_STATUS, "it reports success")
    if not answer.reply.text.strip():
        raise answer.breach(Check.REPLY_STATUS, "its refusal gives no reason")


async def _badly_signed(peer: ClassicPeer, key: int, age: int) -> None:
    """Any way of refusing will do, also a close or a reply that is not signed."""
    request = seal(encode(GetNodes()), key, int(time.time()) - age)
    try:
        exchange = await peer.exchange(request, Findings())
        served = unseal(exchange.body).payload.startswith(b"SC=0")
    except RemoteProtocolError:
        return
    except BreachError:
        if peer.lost:
            raise
        return
    if served:
        raise exchange.breach(Check.REPLY_STATUS, "it serves the request")
