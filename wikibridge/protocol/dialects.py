"""The ways in which resource managers write listings, and how to tell them apart."""

import re

from wikibridge.model import Job, Node, Resume, Suspend
from wikibridge.protocol import (
    jobs,
    nodes,
    records,
    slurm_jobs,
    slurm_layout,
    slurm_listing,
    slurm_nodes,
)
from wikibridge.protocol.errors import LocalProtocolError
from wikibridge.protocol.fields import Numbering
from wikibridge.protocol.messages import GetNodes, Modify, Request
from wikibridge.protocol.requests import write_request
from wikibridge.protocol.slurm_listing import AmbiguousListingError

__all__ = [
    "DIALECTS",
    "SPEC",
    "STANDARD",
    "WIKI",
    "WIKI2",
    "AmbiguousListingError",
    "Dialect",
    "dialect_named",
    "recognise",
]

_SLURM_NODE = re.compile(
    rb'[0-9]++#[^:;#]++:STATE=\w++;(?:CPULOAD=[^;]*+;)?(?:CAT="[^"]*+";)?'
    rb"(?:CCLASS=[^;]*+;)?(?:ARCH=[^;]*+;)?(?:OS=[^;]*+;)?(?:FEATURES?=[^;]*+;)?"
    rb"(?:GRES=[^;]*+;)?CMEMORY=[0-9]++;CDISK=[0-9]++;CPROC=[0-9]++;(?:#|\Z)"
)
_WIKI2_NODE = re.compile(rb";(?:CPULOAD|CAT|CCLASS|FEATURE|GRES)=|\]:STATE=")
_ONLY_SLURM = re.compile(rb';CAT="|\]:STATE=')


class Dialect:
    """The protocol as specified, with `A<n>` numbered by Maui's table or the specification's."""

    slurm = False
    """If true, poll with time 0 only: Slurm's other replies leave out or mix up fields."""

    def __init__(self, name: str, numbering: Numbering = "maui") -> None:
        self.name = name
        self.numbering = numbering

    def __repr__(self) -> str:
        return f"<dialect {self.name}>"

    def split_nodes(self, data: bytes) -> list[bytes]:
        return records.split_listing(data)

    def split_jobs(self, data: bytes) -> list[bytes]:
        return records.split_listing(data)

    def parse_nodes(self, record: bytes) -> list[Node]:
        return nodes.parse_nodes(record, self.numbering)

    def parse_job(self, record: bytes) -> Job:
        return jobs.parse_job(record, self.numbering)

    def hazard(self, request: Request) -> str:
        """Why this request must not be sent to such a peer; empty if it may be."""
        return ""


class _Slurm(Dialect):
    slurm = True

    def split_nodes(self, data: bytes) -> list[bytes]:
        return slurm_listing.split_nodes(data)

    def split_jobs(self, data: bytes) -> list[bytes]:
        return slurm_listing.split_jobs(data)

    def parse_nodes(self, record: bytes) -> list[Node]:
        return slurm_nodes.parse_nodes(record)

    def parse_job(self, record: bytes) -> Job:
        return slurm_jobs.parse_job(record, wiki2=self is WIKI2)

    def hazard(self, request: Request) -> str:
        if isinstance(request, Suspend | Resume):
            return f"SUSPENDJOB and RESUMEJOB crash slurmctld under sched/{self.name}"
        if self is WIKI and isinstance(request, GetNodes) and request.ids:
            return "GETNODES hangs sched/wiki for good if it names an unknown node"
        if self is WIKI and isinstance(request, Modify):
            # Slurm finds an option anywhere in the text, even inside another's value.
            text = write_request(request)
            if "HOSTLIST=" in text and "BANK=" not in text:
                return "MODIFYJOB with HOSTLIST and no BANK crashes slurmctld under sched/wiki"
        return ""


STANDARD = Dialect("standard")
SPEC = Dialect("spec", "spec")
WIKI = _Slurm("wiki")
WIKI2 = _Slurm("wiki2")
DIALECTS = (STANDARD, SPEC, WIKI, WIKI2)


def dialect_named(name: str) -> Dialect:
    for dialect in DIALECTS:
        if dialect.name == name.lower():
            return dialect
    names = ", ".join(dialect.name for dialect in DIALECTS)
    raise LocalProtocolError(f"there is no dialect {name!r}: choose from {names}")


def recognise(node_data: bytes, job_data: bytes, terminated: bool = False) -> tuple[Dialect, bool]:
    """The dialect of two listings asked for with time 0, and whether that is settled.

    `terminated` is the envelope's. Slurm is known by the exact order of its fields. Until it
    lists a job the answer is a guess that reads these listings rightly: ask again next time.
    """
    if not _SLURM_NODE.match(node_data):
        return STANDARD, b":" in node_data
    if b":" in job_data:
        return _dialect_of_first_job(job_data.partition(b"#")[2].decode(errors="replace")), True
    if not (terminated or _ONLY_SLURM.search(node_data)):
        return STANDARD, False
    return WIKI2 if _WIKI2_NODE.search(node_data) else WIKI, False


def _dialect_of_first_job(text: str) -> Dialect:
    fields, rest = slurm_layout.read_start(text)
    if not fields:
        return STANDARD
    if slurm_layout.begins_as_wiki2(rest):
        return WIKI2
    return WIKI if slurm_layout.begins_as_wiki(rest) else STANDARD
