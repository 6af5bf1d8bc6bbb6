"""Runs every check against one manager, the safest first."""

import ssl
from collections.abc import Callable

import trio

from wikibridge.adapters.base import UnfitManagerError
from wikibridge.conformance.behaviour.driver import Driver
from wikibridge.conformance.behaviour.history import History
from wikibridge.conformance.behaviour.observer import Observer, views_of
from wikibridge.conformance.behaviour.roster import enlist
from wikibridge.conformance.behaviour.sender import Sender
from wikibridge.conformance.behaviour.views import Views
from wikibridge.conformance.checks import Check
from wikibridge.conformance.classic import ClassicPeer
from wikibridge.conformance.cluster import ALL_NODES, STARTED, Poll, check_cluster
from wikibridge.conformance.findings import BreachError, Findings, Report
from wikibridge.conformance.hazards import recognised
from wikibridge.conformance.inbound import InboundPeer
from wikibridge.conformance.listings import ESCAPES, ListingChecker
from wikibridge.conformance.options import Options
from wikibridge.conformance.peer import Answer, Peer
from wikibridge.conformance.probes import probe
from wikibridge.conformance.redials import check_redials
from wikibridge.model import JobState
from wikibridge.net.addresses import is_loopback
from wikibridge.protocol.codec import decode_from_manager, encode
from wikibridge.protocol.dialects import STANDARD
from wikibridge.protocol.envelope import parse_key
from wikibridge.protocol.errors import RemoteProtocolError
from wikibridge.protocol.fields import JOB_FIELDS, NODE_FIELDS, Table
from wikibridge.protocol.messages import GetJobs, GetNodes, Reply, UpdateJobs

__all__ = ["DEFAULTS", "Options", "Run", "check_classic", "check_inbound"]

DEFAULTS = Options()
_NO_JOBS = "it needs jobs: submit four that may be cancelled, and name each with --job"
_OF_MOVES = tuple(
    one
    for one in Check
    if one.group == "view" and one not in (Check.VIEW_AGREE, Check.VIEW_DETAILS)
)
_OF_PROBES = (
    *(one for one in Check if one.group in ("query", "error")),
    *(Check.SIGNATURE_EXPIRES, Check.SIGNATURE_VERIFIED, Check.SIGNATURE_REFUSAL),
    *(Check.SIGNATURE_ACCEPTS, Check.FRAME_PIECES, Check.FRAME_ANY, Check.FRAME_BAD_HEADER),
    *(Check.INBOUND_REDIALS, Check.INBOUND_VERIFIES, Check.INBOUND_NONCE, Check.INBOUND_OUTLIVED),
    *(Check.INBOUND_RETURNS, Check.LIFE_OPTIONAL, Check.LIFE_SPELLING),
    *(Check.VIEW_AGREE, Check.VIEW_DETAILS, Check.VIEW_CHANGES, Check.VIEW_UPDATE_TIME),
)


async def check_classic(
    host: str, port: int, key: str | None, options: Options = DEFAULTS
) -> Report:
    """Dial a manager and check it. With no key, nothing is signed."""
    findings = Findings()
    findings.omit(*_group("inbound"), Check.VIEW_PUSHES, Check.VIEW_ALL_PUSHED)
    if key is None:
        findings.skip("it was asked to do without signatures", *_group("signature"))
    number = None if key is None else parse_key(key)
    peer = ClassicPeer(host, port, number, options.timeout, linger=options.timeout / 3)
    run = Run(peer, options, findings)
    await run.check()
    return findings.report(peer.name, run.checker.dialect.name)


async def check_inbound(
    host: str,
    port: int,
    key: str,
    options: Options = DEFAULTS,
    *,
    name: str = "",
    wait: float = 30,
    tls: ssl.SSLContext | None = None,
    listening: Callable[[int], object] = lambda port: None,
) -> Report:
    """Wait for a manager to dial, and check it. `listening` is told the port.

    Raises UnfitManagerError if it cannot listen.
    """
    if tls is None and not is_loopback(host):
        raise UnfitManagerError(f"listening on {host} needs a TLS certificate")
    findings = Findings()
    findings.omit(*_group("signature"), Check.FRAME_ALONE, Check.FRAME_SIZE)
    findings.omit(Check.FRAME_CLOSES, Check.ERROR_ABANDONED)
    peer = InboundPeer(host, port, key, name, tls, options.timeout)
    listening(peer.port)
    run = Run(peer, options, findings)
    async with trio.open_nursery() as nursery:
        try:
            await peer.open(nursery, wait, findings)
            polled = await run.check()
            if polled and options.probes and not findings.has_failed(Check.INBOUND_RETURNS):
                await check_redials(peer, findings, run.check_memory)
            findings.skip(
                "it did not dial again in time", Check.INBOUND_VERIFIES, Check.INBOUND_NONCE
            )
            run.check_pushes(peer.pushes)
            if peer.drops_pushes:
                reason = "it pushed more than conform reads"
                findings.leave_untried(reason, Check.INBOUND_PUSHES, Check.VIEW_PUSHES)
        except BreachError as breach:
            findings.note(breach)
        nursery.cancel_scope.cancel()
    return findings.report(peer.name, run.checker.dialect.name)


class Run:
    """The checks that are the same on both connections."""

    def __init__(self, peer: Peer, options: Options, findings: Findings) -> None:
        self._peer, self._options, self._findings = peer, options, findings
        peer.findings = findings
        self.checker = ListingChecker(options.dialect or STANDARD, findings)
        self._feared = self.checker.dialect
        self._latest = Poll({}, {})
        self._observer: Observer | None = None

    async def check(self) -> bool:
        """Return whether the manager could be polled."""
        findings, options = self._findings, self._options
        try:
            first, second = await self._first_poll(), await self._poll()
        except BreachError as breach:
            findings.note(breach)
            return False
        findings.ran(Check.REPLY_NODES)
        if not second.node_listing:
            findings.fail(Check.REPLY_NODES, "it lists no node")
        findings.skip("nothing is listed", *_group("record", "field"))
        for character, check in ESCAPES.items():
            findings.skip(f"no value has a {character}: put one in a job's name", check)
        check_cluster(first, second, findings)
        for name in options.nodes:
            if name not in first.node_listing and name not in second.node_listing:
                message = f"node {name} is named by --node, and is not in a full listing"
                findings.fail(Check.VIEW_COMPLETE, message, ALL_NODES)
        if isinstance(self._peer, InboundPeer):
            with findings.trying(Check.INBOUND_ORDER):
                await self._check_order(self._peer, second)
        history = History(findings)
        views = views_of(self._peer, self.checker, history, self._feared)
        if not options.probes:
            findings.skip("only polls were asked for", *_OF_PROBES)
        if not options.named:
            findings.skip(_NO_JOBS, *_group("life"), *_OF_MOVES, Check.INBOUND_OUTLIVED)
        try:
            if options.probes and not self._peer.lost:
                await self._query(views, second)
            if options.named and not self._peer.lost:
                await self._drive(views, history)
        except BreachError as breach:
            findings.note(breach)
            findings.leave_untried(f"{breach.check.label} ended the run", *_group("life", "view"))
        if self._peer.lost:
            reason = "the manager had stopped answering; --polls-only asks less of it"
            reason = (
                "it did not dial again" if findings.has_failed(Check.INBOUND_RETURNS) else reason
            )
            findings.skip(reason, *_group("error", "inbound"))
            findings.leave_untried(reason, *_group("life", "query", "view"))
        findings.skip("it pushed nothing while it was driven", Check.VIEW_PUSHES)
        findings.skip("it does not push what commands do", Check.VIEW_ALL_PUSHED)
        # A connection that was lost in these ways says nothing of whether the manager lives.
        cut_off = findings.has_failed(Check.INBOUND_RETURNS, Check.INBOUND_ORDER)
        if options.probes and not (self._peer.lost and cut_off):
            await probe(self._peer, findings, slurm=self._feared.slurm)
        return True

    async def check_memory(self) -> None:
        """A new connection must not find the jobs gone, or begun again. Raises BreachError."""
        before = self._latest
        await (self._observer.look() if self._observer else self._poll())
        for name, job in before.jobs.items():
            now = self._latest.jobs.get(name)
            if job.state.finished and not now:
                continue  # How long it must stay has checks of its own.
            if name in self._options.named or job.state in STARTED:
                if not (now and now.state in (job.state, JobState.COMPLETED)):
                    state = now.state if now else "gone"
                    message = f"job {name} was {job.state}, and on the next connection is {state}"
                    # Somebody may have cancelled a job that was not named, in those seconds.
                    if name in self._options.named or state is not JobState.REMOVED:
                        raise BreachError(Check.INBOUND_OUTLIVED, message)

    def check_pushes(self, payloads: list[bytes]) -> None:
        for payload in payloads:
            with self._findings.trying(Check.INBOUND_PUSHES):
                try:
                    push = decode_from_manager(payload)
                except RemoteProtocolError as error:
                    raise BreachError(Check.INBOUND_PUSHES, str(error), b"", payload) from None
                assert not isinstance(push, Reply)  # It begins with CMD=.
                table = JOB_FIELDS if isinstance(push, UpdateJobs) else NODE_FIELDS
                self.checker.read_records(table, push.records, b"", unique=False)
        self._findings.skip("it pushed nothing", Check.INBOUND_PUSHES)

    async def _ask_all(self) -> tuple[Answer, Answer]:
        nodes = await self._peer.ask(encode(GetNodes()), self._findings)
        return nodes, await self._peer.ask(encode(GetJobs()), self._findings)

    async def _first_poll(self) -> Poll:
        nodes, jobs = await self._ask_all()
        if isinstance(self._peer, ClassicPeer):
            dialect, feared = recognised(nodes, jobs, terminated=self._peer.terminated)
            self._feared = self._feared if self._feared.slurm and not feared.slurm else feared
            self.checker = ListingChecker(self._options.dialect or dialect, self._findings)
        return self._read(nodes, jobs)

    async def _poll(self) -> Poll:
        return self._read(*await self._ask_all())

    def _read(self, nodes: Answer, jobs: Answer) -> Poll:
        read = self.checker.read
        self._latest = Poll(read(NODE_FIELDS, nodes), read(JOB_FIELDS, jobs))
        return self._latest

    async def _check_order(self, peer: InboundPeer, poll: Poll) -> None:
        queries = [encode(GetNodes()), encode(GetJobs())] * 2
        known: dict[Table, set[bytes]] = {
            NODE_FIELDS: {_id(entry.raw) for entry in poll.node_listing.values()},
            JOB_FIELDS: {_id(entry.raw) for entry in poll.job_listing.values()},
        }
        turns = [(NODE_FIELDS, JOB_FIELDS), (JOB_FIELDS, NODE_FIELDS)] * 2
        answers = await peer.ask_together(queries, Findings())
        for answer, (asked, other) in zip(answers, turns, strict=True):
            ids = set(map(_id, self.checker.split(asked, answer)))
            if len(ids & known[other]) > len(ids & known[asked]):
                message = f"it lists {other.kind}s where {asked.kind}s are due"
                raise answer.breach(Check.INBOUND_ORDER, message)

    async def _query(self, views: tuple[Views, Views], poll: Poll) -> None:
        """Ask by time and by id. A manager that dies of that still conforms."""
        try:
            for each, listing in zip(views, poll.listings, strict=True):
                each.learn_clock(listing)
                await each.compare(listing, (), thorough=True)
            await views[1].ask_for_unknown_job(poll.job_listing)
            for each, listing in zip(views, poll.listings, strict=True):
                if not self._feared.slurm:
                    await each.ask_by_odd_ids(listing)
                    await each.ask_for_neighbours(listing)
        except BreachError as breach:
            if breach.check.group != "connection":
                raise

    async def _drive(self, views: tuple[Views, Views], history: History) -> None:
        peer, options, poll = self._peer, self._options, await self._poll()
        if subjects := enlist(poll, options, self._findings):
            how = {"slurm": self.checker.dialect.slurm, "polls_only": not options.probes}
            observer = Observer(peer, self._poll, poll, subjects, history, views, **how)
            sender = Sender(peer, self._feared, observer, history, subjects)
            await Driver(sender, subjects, options).run()
            self._observer = None if peer.lost else observer


def _id(record: bytes) -> bytes:
    return record.partition(b":")[0]


def _group(*groups: str) -> list[Check]:
    return [check for check in Check if check.group in groups]
