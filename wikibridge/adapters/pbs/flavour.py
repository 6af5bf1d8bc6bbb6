"""What differs between Torque and OpenPBS."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import ClassVar

from wikibridge.adapters.pbs.client import Client
from wikibridge.adapters.pbs.site import Listed, PbsSite, Reservation
from wikibridge.adapters.pbs.values import Attributes
from wikibridge.model import Job, Node, Outcome, Placement, Status


class Flavour(ABC):
    """One server. Its coroutines raise ManagerError, unless they return an outcome.

    The job listing is split into records cheaply, so that only changed ones need be read.
    Splitting raises ValueError if the output is not a whole listing, and reading does if the
    record makes no sense.
    """

    name: ClassVar[str]
    list_jobs: ClassVar[tuple[str, ...]]
    list_nodes: ClassVar[tuple[str, ...]]
    list_queues: ClassVar[tuple[str, ...]]
    suspends: ClassVar[bool]
    checks_starts: ClassVar[bool]
    """Whether the server refuses a start on a full or offline node, or in a stopped queue."""
    calls_scheduler: ClassVar[bool]
    alters_subjobs: ClassVar[bool]
    """Whether one waiting job of an array can be given a comment."""
    hidden: ClassVar[str]
    """What only a manager can read, in words."""
    history_setting: ClassVar[str]
    """What makes the server keep finished jobs."""

    def __init__(self, client: Client) -> None:
        self.client = client

    @abstractmethod
    async def home(self) -> Path | None:
        """Find the server's folder, as this host's installation has it."""

    @abstractmethod
    async def is_manager(self, server: Attributes) -> bool:
        """Whether the server treats this process's user as a manager."""

    @abstractmethod
    def keeps_finished_jobs(self, server: Attributes) -> bool: ...

    def shortcomings(self) -> list[str]:
        """What cannot be done with this installation, to be said at start-up."""
        return []

    @abstractmethod
    async def survey(
        self, site: PbsSite, server: Attributes, queues: Mapping[str, Attributes]
    ) -> PbsSite:
        """Read the nodes, and whatever else the site consists of, and return it up to date."""

    @abstractmethod
    def nodes(self, site: PbsSite, jobs: Iterable[Listed]) -> dict[str, Node]:
        """Return the nodes of the last survey, with what only the jobs tell of them."""

    @abstractmethod
    def split_jobs(self, output: bytes) -> Iterable[bytes]: ...

    @abstractmethod
    def record_name(self, record: bytes) -> str:
        """Find the id of a job or the name of a node, even in a record that cannot be read."""

    @abstractmethod
    def job_attributes(self, record: bytes) -> Attributes:
        """Read a job's attributes, under Torque's names and with times in epoch seconds."""

    @abstractmethod
    def with_request(self, job: Job, attributes: Attributes, site: PbsSite) -> Listed:
        """Add what the job asks for."""

    def total(self, job: Job, attributes: Attributes, resource: str) -> str:
        """How much of a resource the whole job asks for; empty if it names none."""
        return attributes.get(f"Resource_List.{resource}", "")

    @abstractmethod
    def placement(self, job: Job, attributes: Attributes, site: PbsSite) -> Placement:
        """Read where the job runs, or last ran."""

    @abstractmethod
    async def start(self, listed: Listed, placement: Placement, site: PbsSite) -> Outcome: ...

    async def answer(self, asking: Reservation, placement: Placement, site: PbsSite) -> Outcome:
        """Confirm a reservation on these nodes, or deny it if there are none."""
        return Outcome(Status.REFUSED, f"{self.name} has no reservations")
