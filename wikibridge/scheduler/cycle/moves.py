"""What a pass does to the books: for good, or only until a rehearsal ends."""

from contextlib import ExitStack

from wikibridge.model import Start
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.lifecycle import runs
from wikibridge.scheduler.lifecycle.funding import Funding, lien_for
from wikibridge.scheduler.planner.planner import Booking
from wikibridge.scheduler.policy.barriers import standing_barrier
from wikibridge.scheduler.state.jobs import Activity, Entry
from wikibridge.scheduler.state.requests import Allocation
from wikibridge.scheduler.state.stored import Run


class Moves:
    def __init__(self, cluster: Cluster, funding: Funding) -> None:
        self._cluster, self._funding = cluster, funding

    def start(self, entry: Entry, allocation: Allocation, backfilled: bool) -> Start:
        return runs.begin(self._cluster, entry, allocation, backfilled)

    def resume(self, entry: Entry, needs: Booking) -> None:
        runs.resume(self._cluster, entry)

    def change_account(self, entry: Entry) -> bool:
        return self._funding.move(entry)

    def finish(self) -> None:
        """The pass is over."""


class RehearsedMoves(Moves):
    """They reach neither the journal nor the bank, and `finish` takes them back."""

    def __init__(self, cluster: Cluster, funding: Funding) -> None:
        super().__init__(cluster, funding)
        self._undo = ExitStack()

    def start(self, entry: Entry, allocation: Allocation, backfilled: bool) -> Start:
        cluster, liens, account = self._cluster, self._funding.rehearsed, entry.profile.account
        placement = runs.placement_of(cluster, allocation)
        self._set(entry, activity=Activity(Run(cluster.name, entry.job, placement, cluster.now)))
        cluster.books.attach(entry, cluster.now)
        self._undo.callback(cluster.books.detach, entry, cluster.now)
        liens[account] = liens.get(account, 0) + lien_for(cluster, entry)
        return Start(entry.job.id, placement)

    def resume(self, entry: Entry, needs: Booking) -> None:
        self._cluster.planner.book(needs)
        self._undo.callback(self._cluster.planner.release, needs)

    def change_account(self, entry: Entry) -> bool:
        if marks := self._funding.move_for(entry):
            cluster = self._cluster
            moved = cluster.intake.admit(entry.reported, marks, cluster.now)
            barrier = standing_barrier(moved, marks, cluster.site.settings)
            self._set(entry, standing=moved.standing, shape=moved.shape, barrier=barrier)
        return marks is not None

    def finish(self) -> None:
        self._undo.close()
        self._funding.rehearsed.clear()
        self._cluster.placer.refresh()

    def _set(self, entry: Entry, **fields: object) -> None:
        for name, value in fields.items():
            self._undo.callback(setattr, entry, name, getattr(entry, name))
            setattr(entry, name, value)
