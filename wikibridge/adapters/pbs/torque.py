"""Torque's listings and host lists."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from xml.etree import ElementTree

from wikibridge.adapters.pbs import torque_requests
from wikibridge.adapters.pbs.flavour import Flavour, Site
from wikibridge.adapters.pbs.nodes import node_state
from wikibridge.adapters.pbs.placement import PROCS, usage
from wikibridge.adapters.pbs.torque_requests import GPUS
from wikibridge.adapters.pbs.values import MB, Attributes, count, count_slots, size, stanzas, words
from wikibridge.model import Job, Node, NodeState, Placement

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

    def split_jobs(self, output: bytes) -> Iterator[bytes]:
        # The countdown would make every running job look changed at every poll.
        return (_without(record, b"Walltime") for record in _elements(output, b"Job"))

    def split_nodes(self, output: bytes) -> Iterator[bytes]:
        return _elements(output, b"Node")

    def record_name(self, record: bytes) -> str:
        found = _NAME.search(record)
        return found[1].decode(errors="replace") if found else ""

    def queues(self, output: bytes) -> Iterable[tuple[str, Attributes]]:
        return stanzas(output, "Queue")

    def node(self, record: bytes) -> Node:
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

    def job_attributes(self, record: bytes) -> Attributes:
        return _attributes(_without(record, b"Variable_List"))

    def with_request(self, job: Job, attributes: Attributes, site: Site) -> Job:
        return torque_requests.with_request(job, attributes, site)

    def allocation(self, attributes: Attributes) -> dict[str, int]:
        procs: Counter[str] = Counter()
        for part in filter(None, attributes.get("exec_host", "").split("+")):
            node, _, slots = part.partition("/")
            procs[node] += count_slots(slots or "0")
        return procs

    def host_list(self, job: Job, placement: Placement) -> str:
        # A node that is named twice leaves a job that neither runs nor can be deleted.
        return "+".join(
            f"{node}:ppn={taken[PROCS]}" + (f":gpus={taken[GPUS]}" if taken[GPUS] else "")
            for node, taken in usage(job, placement).items()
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
