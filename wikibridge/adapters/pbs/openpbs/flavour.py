"""Reads and drives one OpenPBS server."""

import contextlib
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.pbs.client import (
    LONGEST_ARGUMENT,
    Client,
    not_a_manager,
    own_user,
    unreadable,
)
from wikibridge.adapters.pbs.flavour import Flavour
from wikibridge.adapters.pbs.limits import read_limits
from wikibridge.adapters.pbs.memo import Memo
from wikibridge.adapters.pbs.nodes import unreadable_node
from wikibridge.adapters.pbs.openpbs import library, listings, reservations
from wikibridge.adapters.pbs.openpbs.definitions import read_definitions
from wikibridge.adapters.pbs.openpbs.exec_vnode import read_exec_vnode, write_exec_vnode
from wikibridge.adapters.pbs.openpbs.requests import with_chunks
from wikibridge.adapters.pbs.openpbs.vnodes import Vnode, as_node, read_vnode, units_of
from wikibridge.adapters.pbs.placement import amounts_of
from wikibridge.adapters.pbs.queues import read_queue, with_classes
from wikibridge.adapters.pbs.resources import Resource
from wikibridge.adapters.pbs.site import Listed, PbsSite, Reservation
from wikibridge.adapters.pbs.values import Attributes, flag, words
from wikibridge.model import Job, JobState, Node, Outcome, Placement, Quota, Status

_DATES = {
    "qtime": "qtime",
    "etime": "etime",
    "mtime": "mtime",
    "stime": "start_time",
    "obittime": "comp_time",
    "Execution_Time": "Execution_Time",
}
_RENAMED = {"Exit_status": "exit_status", "run_count": "start_count"}


class OpenPbs(Flavour):
    name = "OpenPBS"
    list_jobs = ("qstat", "-f", "-t", "-F", "json")
    list_nodes = ("pbsnodes", "-av", "-F", "json")
    list_queues = ("qstat", "-Q", "-f")
    suspends = False
    checks_starts = False
    calls_scheduler = False
    alters_subjobs = False
    hidden = "each job's group and full request"
    history_setting = "job_history_enable = True"

    def __init__(self, client: Client) -> None:
        super().__init__(client)
        self._memo: Memo[Vnode] = Memo()
        self._vnodes: dict[str, Vnode] = {}
        self._reserved: dict[str, dict[str, Counter[str]]] = {}
        """By running reservation and then by vnode, what the server has assigned to it."""
        self._library = Path(_installed("PBS_EXEC") or "/opt/pbs", "lib/libpbs.so.0")

    async def home(self) -> Path | None:
        return Path(home) if (home := _installed("PBS_HOME")) else None

    async def is_manager(self, server: Attributes) -> bool:
        """Only the server knows what it calls this host, so each job's record is checked too."""
        managers = {
            entry.partition("@")[0].lstrip("+") for entry in words(server.get("managers", ""))
        }
        return own_user() == "root" or not managers.isdisjoint((own_user(), "*"))

    def keeps_finished_jobs(self, server: Attributes) -> bool:
        return flag(server.get("job_history_enable"))

    def shortcomings(self) -> list[str]:
        if self._library.exists():
            return []
        return [
            f"there is no {self._library}, so reservations can be neither read nor confirmed, and "
            "nothing starts while there is one; set PBS_EXEC"
        ]

    async def survey(
        self, site: PbsSite, server: Attributes, queues: Mapping[str, Attributes]
    ) -> PbsSite:
        resources, grouping = await read_definitions(self.client, server)
        reserved = await self._reservations(queues)
        output = await self.client.listing(self.list_nodes)
        try:
            records = listings.records(output, "nodes")
            read = await self._memo.read(
                records, lambda one: self._vnode(one, resources), resources
            )
        except ValueError as error:
            raise unreadable(self.list_nodes, error) from None
        vnodes = {vnode.node.name: vnode for vnode in read if vnode.node.name}
        site = replace(
            site,
            resources=resources,
            queues={name: read_queue(name, each, resources) for name, each in queues.items()},
            limits=read_limits(server, "on the server", resources),
            keeps_history=self.keeps_finished_jobs(server),
            units=units_of(vnodes.values(), resources),
            grouping=grouping,
            single_vnode_only=frozenset(n for n, vnode in vnodes.items() if vnode.single_only),
            node_fault=next((vnode.fault for vnode in vnodes.values() if vnode.fault), ""),
        )
        known = {
            each["queue"]: reservations.read_reservation(name, each, vnodes, site)
            for name, each in reserved.items()
        }
        self._vnodes = vnodes
        self._reserved = {
            each["queue"]: reservations.reserved_amounts(each, site)
            for each in reserved.values()
            if known[each["queue"]].running
        }
        return replace(site, reservations=known)

    async def _reservations(self, queues: Iterable[str]) -> dict[str, dict[str, str]]:
        if not any(map(reservations.QUEUE_NAME.fullmatch, queues)):
            return {}
        done = await self.client.run(self._call("reservations"))
        if done.status:
            raise ManagerError(f"the reservations cannot be read: {done.complaint}")
        listing = msgspec.json.decode(done.stdout, type=dict[str, dict[str, str]])
        return {name: each for name, each in listing.items() if "queue" in each}

    def _call(self, *arguments: str) -> list[str]:
        return [sys.executable, "-IS", library.__file__, str(self._library), *arguments]

    def _vnode(self, record: bytes, resources: Mapping[str, Resource]) -> Vnode:
        name = self.record_name(record)
        try:
            return read_vnode(name, listings.attributes_of(record), resources)
        except ValueError as error:
            last = self._vnodes.get(name) or Vnode(Node(name))
            return replace(last, node=unreadable_node(last.node, error))

    def nodes(self, site: PbsSite, jobs: Iterable[Listed]) -> dict[str, Node]:
        conditions: set[tuple[str, str]] = set()
        # The server counts a running reservation as assigned, and not the jobs inside it.
        spare: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for amounts in self._reserved.values():
            for vnode, rows in amounts.items():
                spare[vnode].update(rows)
        for listed in jobs:
            conditions |= listed.conditions
            if listed.job.job_class in self._reserved and listed.job.state is JobState.RUNNING:
                for share in listed.job.placement:
                    spare[share.node].subtract(
                        amounts_of(listed.job.requests[share.request], share)
                    )
        nodes = {
            name: as_node(vnode, self._vnodes, site, conditions, spare[name])
            for name, vnode in self._vnodes.items()
        }
        nodes = with_classes(
            nodes, [q for n, q in site.queues.items() if n not in site.reservations]
        )
        for queue, reservation in site.reservations.items():
            for name in reservation.periods[0].nodes if reservation.periods else ():
                node = nodes[name]
                nodes[name] = replace(node, classes=(*node.classes, (queue, node.procs)))
        return nodes

    def split_jobs(self, output: bytes) -> Iterator[bytes]:
        return listings.records(output, "Jobs")

    def record_name(self, record: bytes) -> str:
        return listings.record_name(record)

    def job_attributes(self, record: bytes) -> Attributes:
        attributes = listings.attributes_of(record)
        # Every job has a substate and a rank, but only a manager is shown the rank.
        if "substate" in attributes and attributes.keys().isdisjoint(("queue_rank", "schedselect")):
            raise not_a_manager(self.hidden)
        attributes |= {new: attributes[old] for old, new in _RENAMED.items() if old in attributes}
        dates = (pair for pair in _DATES.items() if pair[0] in attributes)
        return attributes | {new: listings.epoch(attributes[old]) for old, new in dates}

    def with_request(self, job: Job, attributes: Attributes, site: PbsSite) -> Listed:
        if job.job_class in site.reservations:
            job = replace(job, reservation=job.job_class)
        listed = with_chunks(job, attributes, site)
        if "max_run_subjobs" in attributes:
            name, size = f"max_run_subjobs of array {job.id}", int(attributes["max_run_subjobs"])
            return replace(listed, throttle=Quota(name, size, "max_run_subjobs"))
        return listed

    def placement(self, job: Job, attributes: Attributes, site: PbsSite) -> Placement:
        return read_exec_vnode(attributes.get("exec_vnode", ""), job.requests, site)

    async def start(self, listed: Listed, placement: Placement, site: PbsSite) -> Outcome:
        try:
            vnodes = self._exec_vnode(listed, placement, site)
        except ValueError as error:
            return Outcome(Status.REFUSED, str(error), passing=True)
        if len(vnodes) > LONGEST_ARGUMENT and self._library.exists():
            return await self.client.act(self._call("run", listed.job.id), stdin=vnodes.encode())
        return await self.client.act(["qrun", "-H", vnodes, listed.job.id])

    async def answer(self, asking: Reservation, placement: Placement, site: PbsSite) -> Outcome:
        call = self._call("confirm", asking.id)
        if not (placement and asking.asked):
            return await self.client.act(call)
        try:
            vnodes = self._exec_vnode(asking.asked, placement, site)
        except ValueError as error:
            return Outcome(Status.REFUSED, str(error), passing=True)
        if asking.recurs:
            vnodes = reservations.each_period(vnodes, len(asking.periods))
        outcome = await self.client.act(call, stdin=vnodes.encode())
        if outcome.status is Status.REFUSED:
            # Its owner would otherwise wait for an answer for ever.
            await self.client.act(call)
        return outcome

    def _exec_vnode(self, listed: Listed, placement: Placement, site: PbsSite) -> str:
        nodes = {name: vnode.node for name, vnode in self._vnodes.items()}
        return write_exec_vnode(listed, placement, nodes, site)


def _installed(setting: str) -> str:
    """Look a setting up as the commands do: in the environment, and then in pbs.conf."""
    if setting not in os.environ:
        with contextlib.suppress(OSError):
            path = Path(os.environ.get("PBS_CONF_FILE", "/etc/pbs.conf"))
            text = path.read_text(errors="replace")
            if found := re.findall(rf"^{setting}=(.*)$", text, re.MULTILINE):
                return str(found[-1].strip())
    return os.environ.get(setting, "")
