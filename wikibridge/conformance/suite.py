"""Runs every check against one manager, the safest first."""

import ssl
from collections.abc import Callable

import trio
from msgspec import Struct

from wikibridge.adapters.base import UnfitManagerError
from wikibridge.conformance import life, probes
from wikibridge.conformance.checks import Check
from wikibridge.conformance.classic import ClassicPeer
from wikibridge.conformance.cluster import Poll, check_cluster
from wikibridge.conformance.findings import BreachError, Findings, Report
from wikibridge.conformance.hazards import recognised
from wikibridge.conformance.inbound import InboundPeer
from wikibridge.conformance.listings import ListingChecker
from wikibridge.conformance.peer import Answer, Peer
from wikibridge.model import Suspend
from wikibridge.net.acceptor import Acceptor
from wikibridge.net.addresses import is_loopback
from wikibridge.protocol.codec import decode_from_manager, encode
from wikibridge.protocol.dialects import STANDARD, Dialect
from wikibridge.protocol.envelope import parse_key
from wikibridge.protocol.errors import RemoteProtocolError
from wikibridge.protocol.fields import JOB_FIELDS, NODE_FIELDS, Table
from wikibridge.protocol.messages import GetJobs, GetNodes, Reply, UpdateJobs


class Options(Struct, frozen=True, kw_only=True):
    timeout: float = 9
    """Seconds for each reply. Maui and the daemon allow the same."""
    jobs: tuple[str, ...] = ()
    """Idle jobs to start and then cancel."""
    nodes: tuple[str, ...] = ()
    """Where those may run; empty for any."""
    probes: bool = True
    """Also send requests that Maui never does."""
    dialect: Dialect | None = None
    """None to recognise it."""


DEFAULTS = Options()


async def check_classic(
    host: str, port: int, key: str | None, options: Options = DEFAULTS
) -> Report:
    """Dial a manager and check it. With no key, nothing is signed."""
    findings = Findings()
    findings.omit(*_group("inbound"))
    if key is None:
        findings.skip("it was asked to do without signatures", *_group("signature"))
    peer = ClassicPeer(host, port, None if key is None else parse_key(key), options.timeout)
    run = _Run(peer, options, findings)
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
    acceptor = Acceptor.on_port(host, port)
    listening(acceptor.port)
    peer = InboundPeer(acceptor, key, name, tls, options.timeout)
    run = _Run(peer, options, findings)
    async with trio.open_nursery() as nursery:
        try:
            await peer.open(nursery, wait, findings)
            if await run.check() and options.probes:
                await peer.check_return(findings)
            run.check_pushes(peer.pushes)
        except BreachError as breach:
            findings.note(breach)
        nursery.cancel_scope.cancel()
    return findings.report(peer.name, run.checker.dialect.name)


class _Run:
    def __init__(self, peer: Peer, options: Options, findings: Findings) -> None:
        self._peer, self._options, self._findings = peer, options, findings
        self.checker = ListingChecker(options.dialect or STANDARD, findings)
        self._feared = self.checker.dialect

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
        findings.skip("nothing is listed", *_group("record", "escape", "field"))
        check_cluster(first, second, findings)
        if isinstance(self._peer, InboundPeer):
            with findings.trying(Check.INBOUND_ORDER):
                await self._check_order(self._peer, second)
        await self._live()
        if options.probes:
            prober = probes.Prober(self._peer, self.checker, self._feared, second, options.jobs)
            await prober.run(findings)
        else:
            findings.skip("only polls were asked for", *probes.CHECKS)
        return True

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
            dialect, feared = recognised(self._peer, nodes, jobs)
            self._feared = self._feared if self._feared.slurm and not feared.slurm else feared
            self.checker = ListingChecker(self._options.dialect or dialect, self._findings)
        return self._read(nodes, jobs)

    async def _poll(self) -> Poll:
        return self._read(*await self._ask_all())

    def _read(self, nodes: Answer, jobs: Answer) -> Poll:
        return Poll(self.checker.read(NODE_FIELDS, nodes), self.checker.read(JOB_FIELDS, jobs))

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

    async def _live(self) -> None:
        options, findings = self._options, self._findings
        no_suspend = self._feared.hazard(Suspend(""))
        cycle = life.LifeCycle(self._peer, self._poll, findings, options.nodes, no_suspend)
        for job in dict.fromkeys(options.jobs):
            await cycle.run(job)
        if not options.jobs:
            findings.skip("no job was named with --job", *life.CHECKS)


def _id(record: bytes) -> bytes:
    return record.partition(b":")[0]


def _group(*groups: str) -> list[Check]:
    return [check for check in Check if check.group in groups]
