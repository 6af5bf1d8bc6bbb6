"""Reads and drives one Torque server."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from xml.etree import ElementTree

from msgspec.structs import replace

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.pbs import torque_requests
from wikibridge.adapters.pbs.client import Client, unreadable
from wikibridge.adapters.pbs.flavour import Flavour
from wikibridge.adapters.pbs.limits import read_limits
from wikibridge.adapters.pbs.memo import Memo
from wikibridge.adapters.pbs.nodes import node_state, unreadable_node
from wikibridge.adapters.pbs.placement import place, usage
from wikibridge.adapters.pbs.queues import read_queue, with_classes
from wikibridge.adapters.pbs.resources import Resource
from wikibridge.adapters.pbs.site import Listed, PbsSite
from wikibridge.adapters.pbs.torque_requests import GPUS
from wikibridge.adapters.pbs.values import MB, Attributes, count, count_slots, size, words
from wikibridge.model import Job, JobState, Node, NodeState, Outcome, Placement

_PROCESSORS = ("ncpus", "procs", "procct")
# Torque has no definitions to ask for. These are the resources that a limit can be set on.
_RESOURCES = {
    **dict.fromkeys(_PROCESSORS, Resource("long", "q")),
    **dict.fromkeys(("mem", "vmem"), Resource("size", "q")),
    **dict.fromkeys(("pmem", "pvmem", "file"), Resource("size")),
    **dict.fromkeys(("walltime", "cput", "pcput"), Resource("long")),
    **dict.fromkeys(("arch", "opsys"), Resource("string")),
}
_FOR_QSUB = ("resources_available.nodect", "resources_available.nodes")
"""These tell qsub how large a request to accept, and limit no running jobs."""
# Torque prints users' control characters raw, though XML forbids them.
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_NAME = re.compile(rb"<(?:Job_Id|name)>([^<]+)<")
# Commas part both the ranges of one job and the jobs: 0-3/7.s,4,6-7/10.s
_SLOTS = re.compile(r"\s*([0-9][-,0-9]*)/[^,]+,?")


class Torque(Flavour):
    name = "Torque"
    list_jobs = ("qstat", "-x", "-t")
    list_nodes = ("pbsnodes", "-x")
    list_queues = ("qstat", "-Q", "-f", "-1")
    suspends = True
    checks_starts = True
    calls_scheduler = True
    alters_subjobs = True
    hidden = "the nodes that each queue needs"
    history_setting = "keep_completed = 300"

    def __init__(self, client: Client) -> None:
        super().__init__(client)
        self._memo: Memo[Node] = Memo()
        self._nodes: dict[str, Node] = {}

    async def home(self) -> Path | None:
        done = await self.client.run(("qstat", "--about"))
        found = re.search(r"HomeDir:\s*(\S+)", (done.stdout + done.stderr).decode(errors="replace"))
        return Path(found[1]) if found else None

    async def is_manager(self, server: Attributes) -> bool:
        """Only a manager may read `neednodes`, or select jobs by it."""
        done = await self.client.run(("qselect", "-l", "neednodes.eq.none"))
        if done.status and b"permission" not in done.stderr:
            raise ManagerError(f"qselect failed: {done.complaint}")
        return not done.status

    def keeps_finished_jobs(self, server: Attributes) -> bool:
        return server.get("keep_completed") != "0"

    async def survey(
        self, site: PbsSite, server: Attributes, queues: Mapping[str, Attributes]
    ) -> PbsSite:
        output = await self.client.listing(self.list_nodes)
        try:
            read = await self._memo.read(_elements(output, b"Node"), self._node)
        except ValueError as error:
            raise unreadable(self.list_nodes, error) from None
        self._nodes = {node.name: node for node in read if node.name}
        return replace(
            site,
            queues={n: read_queue(n, _for_running(q), _RESOURCES) for n, q in queues.items()},
            limits=read_limits(_for_running(server), "on the server", _RESOURCES),
            node_names=frozenset(self._nodes),
            reports_disk=any(node.disk for node in self._nodes.values()),
        )

    def nodes(self, site: PbsSite, jobs: Iterable[Listed]) -> dict[str, Node]:
        # A node shows only its total of GPUs; those in use appear in the jobs.
        used: Counter[str] = Counter()
        for each in jobs:
            if each.gpus and (each.job.state is JobState.RUNNING or each.on_its_way):
                used.update(dict(each.gpus))
        nodes = with_classes(self._nodes, site.queues.values())
        for name, node in nodes.items():
            if node.gres:
                free = max(0, dict(node.gres)[GPUS] - used[name])
                nodes[name] = replace(node, free_gres=((GPUS, free),))
        return nodes

    def _node(self, record: bytes) -> Node:
        try:
            return _read_node(record)
        except ValueError as error:
            name = self.record_name(record)
            return unreadable_node(self._nodes.get(name) or Node(name), error)

    def split_jobs(self, output: bytes) -> Iterator[bytes]:
        # The countdown would make every running job look changed at every poll.
        return (_without(record, b"Walltime") for record in _elements(output, b"Job"))

    def record_name(self, record: bytes) -> str:
        found = _NAME.search(record)
        return found[1].decode(errors="replace") if found else ""

    def job_attributes(self, record: bytes) -> Attributes:
        return _attributes(_without(record, b"Variable_List"))

    def with_request(self, job: Job, attributes: Attributes, site: PbsSite) -> Listed:
        given = filter(None, attributes.get("exec_gpus", "").split("+"))
        gpus = Counter(gpu.rpartition("-gpu/")[0] for gpu in given)
        return Listed(torque_requests.with_request(job, attributes, site), gpus=(*gpus.items(),))

    def total(self, job: Job, attributes: Attributes, resource: str) -> str:
        """A job may ask for processors and memory in several ways."""
        if resource in _PROCESSORS:
            return str(job.procs)
        stated = super().total(job, attributes, resource)
        if resource in ("mem", "vmem") and not stated:
            each = (r.tasks * (r.memory if resource == "mem" else r.swap) for r in job.requests)
            return f"{sum(each)}mb"
        return stated

    def placement(self, job: Job, attributes: Attributes, site: PbsSite) -> Placement:
        procs: Counter[str] = Counter()
        for part in filter(None, attributes.get("exec_host", "").split("+")):
            node, _, slots = part.partition("/")
            procs[node] += count_slots(slots or "0")
        return place(job.requests, procs)

    async def start(self, listed: Listed, placement: Placement, site: PbsSite) -> Outcome:
        job, gpus = listed.job, f"gres:{GPUS}"
        # A node that is named twice leaves a job that neither runs nor can be deleted.
        hosts = "+".join(
            f"{node}:ppn={taken['procs']}" + (f":gpus={taken[gpus]}" if taken[gpus] else "")
            for node, taken in usage(job, placement).items()
        )
        outcome = await self.client.act(["qrun", "-H", hosts, job.id])
        if "allocated nodes must match" in outcome.message and job.requests[0].hosts:
            # For a job whose files are staged in, Torque takes only the name of its first node.
            outcome = await self.client.act(["qrun", "-H", job.requests[0].hosts[0][0], job.id])
        return outcome


def _for_running(attributes: Attributes) -> Attributes:
    return {key: value for key, value in attributes.items() if key not in _FOR_QSUB}


def _read_node(record: bytes) -> Node:
    attributes = _attributes(record)
    get = attributes.get
    pairs = (item.partition("=") for item in get("status", "").split(","))
    status = {key: value for key, _, value in pairs if not value.startswith("?")}
    procs = count(get("np", "1"))
    used = sum(map(count_slots, _SLOTS.findall(get("jobs", ""))))
    state = node_state(get("state", ""), has_jobs=used > 0)
    fault = status.get("message", "")
    fault = fault if fault.startswith("ERROR") else ""
    if get("power_state", "Running") != "Running":
        fault = f"its power state is {get('power_state')}"
    free_disk, _, disk = status.get("size", "").partition(":")
    gpus = count(get("gpus", "0"))
    return Node(
        get("name", ""),
        NodeState.DOWN if fault else state,
        procs=procs,
        memory=size(status.get("physmem", "")) // MB,
        disk=size(disk) // MB,
        swap=size(status.get("totmem", "")) // MB,
        gres=((GPUS, gpus),) if gpus else (),
        features=frozenset(words(get("properties", ""))),
        arch=status.get("arch", ""),
        os=status.get("opsys", ""),
        free_procs=0 if state is NodeState.BUSY else max(0, procs - used),
        free_disk=size(free_disk) // MB if disk else None,
        free_swap=size(status["availmem"]) // MB if "availmem" in status else None,
        load=float(status.get("loadave") or 0),
        note=get("note") or fault,
    )


def _elements(output: bytes, tag: bytes) -> Iterator[bytes]:
    """Cut out each record. Torque escapes every `<` in text, so users cannot forge a tag."""
    if not output[-100:].rstrip().endswith((b"</Data>", b"<Data/>")):
        raise ValueError("it is not a whole XML document")
    opening, closing = b"<%b>" % tag, b"</%b>" % tag
    end = 0
    while (start := output.find(opening, end)) >= 0:
        end = output.index(closing, start) + len(closing)
        yield output[start:end]


def _without(record: bytes, tag: bytes) -> bytes:
    head, found, rest = record.partition(b"<%b>" % tag)
    return head + rest.partition(b"</%b>" % tag)[2] if found else record


def _attributes(record: bytes) -> Attributes:
    try:
        root = ElementTree.fromstring(_FORBIDDEN.sub("\ufffd", record.decode(errors="replace")))
    except ElementTree.ParseError as error:
        raise ValueError(error) from None
    attributes = {}
    for element in root:
        attributes[element.tag] = element.text or ""
        for child in element:
            attributes[f"{element.tag}.{child.tag}"] = child.text or ""
    return attributes
