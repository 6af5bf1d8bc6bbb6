"""What differs between Torque and OpenPBS."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import ClassVar

from msgspec import Struct

from wikibridge.adapters.pbs.queues import Queue
from wikibridge.adapters.pbs.values import Attributes
from wikibridge.model import Job, Node, Placement


class Site(Struct, frozen=True):
    """Everything outside a job's own record on which its meaning depends."""

    queues: Mapping[str, Queue] = {}
    node_names: frozenset[str] = frozenset()
    reports_disk: bool = False
    exact_nodes: bool = False
    exact_procs: bool = False
    counts_from_eligible: bool = False


class Flavour(ABC):
    """Listings are split into records cheaply, so that only changed ones need be read.

    The splitting methods raise ValueError if the output is not a whole listing, and the
    reading ones if the record makes no sense.
    """

    name: ClassVar[str]
    list_jobs: ClassVar[tuple[str, ...]]
    list_nodes: ClassVar[tuple[str, ...]]
    list_queues: ClassVar[tuple[str, ...]]
    suspends: ClassVar[bool]
    checks_starts: ClassVar[bool]
    """Whether the server refuses a start on a full or offline node, or in a stopped queue."""
    calls_scheduler: ClassVar[bool]

    @abstractmethod
    def split_jobs(self, output: bytes) -> Iterable[bytes]: ...

    @abstractmethod
    def split_nodes(self, output: bytes) -> Iterable[bytes]: ...

    @abstractmethod
    def record_name(self, record: bytes) -> str:
        """Find the id of a job or the name of a node, even in a record that cannot be read."""

    @abstractmethod
    def queues(self, output: bytes) -> Iterable[tuple[str, Attributes]]: ...

    @abstractmethod
    def node(self, record: bytes) -> Node:
        """Read a node. `classes` is empty unless it is kept for one queue."""

    @abstractmethod
    def job_attributes(self, record: bytes) -> Attributes:
        """Read a job's attributes, under Torque's names and with times in epoch seconds."""

    @abstractmethod
    def with_request(self, job: Job, attributes: Attributes, site: Site) -> Job:
        """Add what the job asks for."""

    @abstractmethod
    def allocation(self, attributes: Attributes) -> dict[str, int]:
        """Count the processors that the job has, or last had, on each node."""

    @abstractmethod
    def host_list(self, job: Job, placement: Placement) -> str:
        """Write the argument of `qrun -H`."""
