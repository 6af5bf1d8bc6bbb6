"""What a cycle's decisions do: to the jobs in a real cycle, and to a snapshot in a dry run."""

from msgspec.structs import replace

from wikibridge.model import Cancel, Command, Start
from wikibridge.scheduler.arrays import Ints
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle.eligibility import Eligibility
from wikibridge.scheduler.lifecycle import enforcement, runs
from wikibridge.scheduler.lifecycle.funding import Funding, lien_for
from wikibridge.scheduler.planner.planner import Booking
from wikibridge.scheduler.policy.barriers import lasting_barrier
from wikibridge.scheduler.results import Decision
from wikibridge.scheduler.state import queue
from wikibridge.scheduler.state.jobs import JobRecord, Run
from wikibridge.scheduler.state.requests import Allocation


class Effects:
    plans_everything = False
    """Make every job reservation, even those that no waiting job could run into."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.funding = cluster, Funding(cluster)

    def start(self, record: JobRecord, allocation: Allocation, backfilled: bool) -> Start:
        return runs.begin(self.cluster, record, allocation, backfilled)

    def resume(self, record: JobRecord, needs: Booking) -> None:
        runs.resume(self.cluster, record)

    def dismiss(self, record: JobRecord) -> Command:
        return enforcement.dismiss(self.cluster, record)

    def evict(self, victims: dict[JobRecord, JobRecord]) -> list[Decision]:
        """Takes each victim with its preemptor."""
        return [enforcement.evict(self.cluster, *pair) for pair in victims.items()]

    def change_account(self, record: JobRecord) -> JobRecord | None:
        """If only its other account can pay for the job, return its record under that one."""
        return record if self.funding.move(record) else None

    def bypassed(self, rows: Ints, times: Ints) -> None:
        self.cluster.queue.table[queue.BYPASS, rows] += times

    def finish(self, eligibility: Eligibility) -> None:
        eligibility.stall_the_rest()


class DryEffects(Effects):
    """Starts are booked on a snapshot while the cycle lasts. The job reservations stay on it."""

    plans_everything = True

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster.snapshot())
        self._started: dict[Run, JobRecord] = {}
        self._resumed: list[Booking] = []

    def start(self, record: JobRecord, allocation: Allocation, backfilled: bool) -> Start:
        cluster, liens, account = self.cluster, self.funding.trial_liens, record.profile.account
        run = runs.planned_run(cluster, record, allocation, backfilled)
        cluster.accounting.attach(record, run, cluster.now)
        self._started[run] = record
        liens[account] = liens.get(account, 0) + lien_for(cluster, record)
        return Start(record.job.id, run.stored.placement)

    def resume(self, record: JobRecord, needs: Booking) -> None:
        self.cluster.planner.book(needs)
        self._resumed.append(needs)

    def dismiss(self, record: JobRecord) -> Command:
        return Cancel(record.job.id)

    def evict(self, victims: dict[JobRecord, JobRecord]) -> list[Decision]:
        return []

    def change_account(self, record: JobRecord) -> JobRecord | None:
        if not (overrides := self.funding.move_for(record)):
            return None
        cluster = self.cluster
        moved = cluster.trial_intake.admit(record.reported, overrides, cluster.now)
        barrier = lasting_barrier(moved, overrides, cluster.policy.jobs)
        return replace(moved, row=record.row, barrier=barrier)

    def bypassed(self, rows: Ints, times: Ints) -> None:
        pass

    def finish(self, eligibility: Eligibility) -> None:
        """Reasons speak of the cluster as it is, not as it would be after these starts."""
        cluster = self.cluster
        for run, record in self._started.items():
            cluster.accounting.detach(record, run, cluster.now)
        for booking in self._resumed:
            cluster.planner.release(booking)
        self.funding.trial_liens.clear()
        cluster.placer.refresh()
