"""Keeps the current view of a cluster and turns listings into reports of what changed."""

from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

import trio

from wikibridge.model import ClassLimits, Job, ManagerReservation, Node, Quota, Report

T = TypeVar("T", Node, Job)


class _Table(Generic[T]):
    def __init__(self) -> None:
        self.current: dict[str, T] = {}
        self.changed: dict[str, T] = {}
        self.gone: dict[str, None] = {}
        self._gone_next: dict[str, None] = {}

    def put(self, key: str, value: T) -> None:
        old = self.current.get(key)
        if old is not value and old != value:
            self.current[key] = self.changed[key] = value
            self.gone.pop(key, None)
            self._gone_next.pop(key, None)

    def drop(self, key: str) -> None:
        last = self.current.pop(key, None)
        if isinstance(last, Job) and last.state.finished and key in self.changed:
            # How it ended matters to dependencies and charges, so that is reported first.
            self._gone_next[key] = None
        elif last is not None:
            self.changed.pop(key, None)
            self.gone[key] = None

    def replace(self, listing: dict[str, T], keep: Iterable[str]) -> None:
        for key, value in listing.items():
            self.put(key, value)
        if len(self.current) > len(listing):
            kept = set(keep)
            for key in [key for key in self.current if key not in listing and key not in kept]:
                self.drop(key)

    def take(self) -> tuple[Sequence[T], Sequence[str]]:
        taken = tuple(self.changed.values()), tuple(self.gone)
        self.changed, self.gone, self._gone_next = {}, self._gone_next, {}
        return taken


class Tracker:
    """Changes pile up until `take`, so a poll that fails halfway loses none.

    `nodes` and `jobs` are the current view, for reading only.
    """

    def __init__(self) -> None:
        self._nodes: _Table[Node] = _Table()
        self._jobs: _Table[Job] = _Table()
        self.nodes = self._nodes.current
        self.jobs = self._jobs.current
        self.reservations: tuple[ManagerReservation, ...] = ()
        self.class_limits: tuple[ClassLimits, ...] = ()
        self.quotas: tuple[Quota, ...] = ()
        self._taken = self._lists()
        self._waiters = trio.lowlevel.ParkingLot()

    def list_nodes(self, nodes: Iterable[Node], keep: Iterable[str] = ()) -> None:
        """Take a complete listing. Nodes that neither it nor `keep` names are gone."""
        self._nodes.replace({node.name: node for node in nodes}, keep)
        self._wake()

    def list_jobs(self, jobs: Iterable[Job], keep: Iterable[str] = ()) -> None:
        """Take a complete listing. `keep` names jobs that are there but could not be read."""
        self._jobs.replace({job.id: job for job in jobs}, keep)
        self._wake()

    def list_reservations(self, reservations: Iterable[ManagerReservation]) -> None:
        self.reservations = tuple(reservations)
        self._wake()

    def list_class_limits(self, limits: Iterable[ClassLimits]) -> None:
        self.class_limits = tuple(limits)
        self._wake()

    def list_quotas(self, quotas: Iterable[Quota]) -> None:
        self.quotas = tuple(quotas)
        self._wake()

    def put_node(self, node: Node) -> None:
        self._nodes.put(node.name, node)
        self._wake()

    def put_job(self, job: Job) -> None:
        self._jobs.put(job.id, job)
        self._wake()

    def drop_node(self, name: str) -> None:
        self._nodes.drop(name)
        self._wake()

    def drop_job(self, job_id: str) -> None:
        self._jobs.drop(job_id)
        self._wake()

    def apply(self, report: Report) -> None:
        """Follow another tracker's report."""
        for node in report.nodes:
            self._nodes.put(node.name, node)
        for job in report.jobs:
            self._jobs.put(job.id, job)
        for name in report.gone_nodes:
            self._nodes.drop(name)
        for job_id in report.gone_jobs:
            self._jobs.drop(job_id)
        if report.reservations is not None:
            self.reservations = tuple(report.reservations)
        if report.class_limits is not None:
            self.class_limits = tuple(report.class_limits)
        if report.quotas is not None:
            self.quotas = tuple(report.quotas)
        self._wake()

    @property
    def pending(self) -> bool:
        """Whether `take` would report anything."""
        nodes, jobs = self._nodes, self._jobs
        return bool(jobs.changed or nodes.changed or jobs.gone or nodes.gone) or (
            self._taken != self._lists()
        )

    async def changed(self) -> None:
        """Return once `take` would report something."""
        await trio.lowlevel.checkpoint()
        while not self.pending:
            await self._waiters.park()

    def take(self) -> Report:
        """Return what changed since the last call."""
        nodes, gone_nodes = self._nodes.take()
        jobs, gone_jobs = self._jobs.take()
        reservations, limits, quotas = self._taken
        self._taken = self._lists()
        return Report(
            nodes,
            jobs,
            gone_nodes,
            gone_jobs,
            None if reservations == self.reservations else self.reservations,
            None if limits == self.class_limits else self.class_limits,
            None if quotas == self.quotas else self.quotas,
        )

    def _lists(self) -> tuple[object, object, object]:
        return self.reservations, self.class_limits, self.quotas

    def _wake(self) -> None:
        if self._waiters and self.pending:
            self._waiters.unpark_all()
