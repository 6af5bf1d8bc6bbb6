"""Every question that the daemon can ask. Each that depends on the time is given it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from wikibridge.control import requests, views
from wikibridge.scheduler.cluster import Cluster, find_job
from wikibridge.scheduler.cycle.eligibility import Eligibility, within_limits
from wikibridge.scheduler.queries import (
    credentials,
    elements,
    listing,
    nodes,
    offers,
    priorities,
    reservations,
)
from wikibridge.scheduler.queries.dry_run import DryRuns, catch_up
from wikibridge.scheduler.queries.effort import Effort, Steps
from wikibridge.scheduler.queries.job_detail import job_detail
from wikibridge.scheduler.queries.replica import NewScheduler
from wikibridge.scheduler.queries.starts import Forecasts
from wikibridge.scheduler.results import Glance, JobName, Refusal, SchedulerError
from wikibridge.scheduler.site import Site
from wikibridge.scheduler.state.job_arrays import MORE_ELEMENTS
from wikibridge.scheduler.state.stored import (
    AdminReservation,
    Balance,
    FairshareWindow,
    FinishedJob,
)


class Questions:
    """The scheduler may be used between the steps of any iterator that these return."""

    def __init__(self, site: Site, clusters: Mapping[str, Cluster], new: NewScheduler) -> None:
        self._site, self._unsettled = site, clusters
        """For what does not depend on jobs, and so need not wait for a gradual change."""
        self.dry_runs = DryRuns(site, clusters)
        self.forecasts = Forecasts(self.dry_runs, new)
        self.node_use = nodes.NodeSamples(clusters)

    @property
    def _clusters(self) -> Mapping[str, Cluster]:
        return self.dry_runs.clusters

    def reason(self, manager: str, job: str, now: int) -> Refusal | None:
        """Why the job waits. None for one that is running or unknown."""
        cluster = self._clusters[manager]
        record = cluster.jobs.get(job)
        return self.dry_runs.of(cluster, now).explain(record) if record else None

    def reasons(self, manager: str, now: int) -> Iterator[tuple[str, Refusal]]:
        """Each waiting job, and why it waits."""
        cluster = self._clusters.get(manager)
        for record in list(filter(None, cluster.queue.records)) if cluster else ():
            if record.row >= 0 and self._clusters.get(manager) is cluster:
                if refusal := self.reason(manager, record.job.id, now):
                    yield record.job.id, refusal

    def held_back(self, manager: str, now: int) -> set[str]:
        """The waiting jobs that more nodes would not help."""
        cluster = catch_up(self._clusters[manager], now)
        ready = cluster.ready_jobs()
        allowed = set(ready.rows[within_limits(cluster, ready, hard=True)].tolist())
        waiting = (record for record in cluster.queue.records if record and not record.run)
        return {r.job.id for r in waiting if self._site.paused or r.row not in allowed}

    def order(self, manager: str, now: int) -> list[str]:
        """The jobs that are ready to start, by priority."""
        cluster = catch_up(self._clusters[manager], now)
        rows = Eligibility(cluster, cluster.policy, cluster.ready_jobs()).jobs.rows.tolist()
        return [record.job.id for record in map(cluster.queue.records.__getitem__, rows) if record]

    def job(self, name: str, now: int, verbose: bool = False) -> views.JobDetail:
        """Raises NoSuchJobError. `verbose` adds why each node can or cannot take the job."""
        cluster, record = find_job(self._clusters, name)
        return job_detail(self.dry_runs.of(cluster, now), record, verbose)

    def start(self, name: str, now: int) -> Steps[views.Estimate]:
        """Estimate when the job will start, with no clock to hurry it."""
        return self.forecasts.start(requests.ShowStart(name), now, Effort())

    def elements(self, word: str, *, ended_too: bool = False) -> elements.Selection | None:
        """The jobs of the array that a word names. None if it names none. Raises SchedulerError."""
        return elements.select(self._clusters, word, self._site.recent if ended_too else None)

    def glance(self, manager: str, job: str) -> Glance | None:
        """None unless the job is unfinished. This needs no dry run."""
        cluster = self._clusters.get(manager)
        if not (record := cluster.jobs.get(job) if cluster else None):
            return None
        run = record.run
        return Glance(record.job, bool(run), bool(run and run.stored.backfilled))

    def job_counts(self) -> tuple[int, int]:
        """How many jobs have started, and how many wait."""
        started = sum(len(cluster.started) for cluster in self._clusters.values())
        return started, sum(len(cluster.jobs) for cluster in self._clusters.values()) - started

    def usage(self) -> views.Usage:
        return listing.usage(self.dry_runs)

    def queue(self, query: requests.ShowQueue, now: int) -> Iterator[list[views.JobRow]]:
        return listing.queue_pages(self.dry_runs, query, now)

    def nodes(self, now: int, only: str = "") -> Iterator[views.NodeRow]:
        return nodes.node_rows(self.dry_runs, now, only)

    def credentials(self, query: requests.ShowCredentials) -> Iterator[views.CredentialRow]:
        return credentials.credential_rows(self.dry_runs, query)

    def is_last_listed(self, job: JobName) -> bool:
        """Whether later elements of its array wait, which its manager does not list yet."""
        return MORE_ELEMENTS in self._clusters[job.manager].jobs[job.id].reported.extra

    def partition(self, manager: str, nodes: Sequence[str]) -> str:
        """That of the first node; empty if it is unknown."""
        cluster = self._unsettled.get(manager)
        return listing.partition_of(cluster, nodes) if cluster else ""

    def node_sizes(self, manager: str) -> list[tuple[str, int, bool]]:
        return nodes.node_sizes(self._clusters[manager]) if manager in self._clusters else []

    def nodes_with(
        self, manager: str, names: Iterable[str], features: Iterable[str], partition: str
    ) -> list[str]:
        """Those of the nodes that have the features and, if one is given, the partition."""
        table = self._clusters[manager].table
        suits = table.named(names)
        for feature in features:
            suits &= table.having("feature", feature)
        if partition:
            suits &= table.having("partition", partition)
        return [table.nodes[node].name for node in suits.nonzero()[0].tolist()]

    def reservations(
        self, query: requests.ShowReservations, now: int
    ) -> Iterator[views.ReservationRow]:
        return reservations.reservation_rows(self.dry_runs, query, now)

    def unmatched_settings(self) -> list[str]:
        """Warnings of settings that match no node, as when a name is misspelt."""
        return nodes.unmatched_settings(self._site, self._unsettled.values())

    def made_reservations(self) -> dict[str, AdminReservation]:
        """Those that `setres` has made, and that have not ended."""
        calendars = (cluster.calendar for cluster in self._unsettled.values())
        return {name: made for each in calendars for name, made in each.administrative.items()}

    def offers(self, query: requests.ShowBackfill, now: int) -> Iterator[views.Offer]:
        return offers.offers(self._clusters, query, now)

    def priorities(self, now: int) -> Iterator[views.PriorityRow]:
        return priorities.priority_rows(self.dry_runs, now)

    def weights(self) -> list[views.Component]:
        return priorities.weights(self.dry_runs)

    def fairshare(self, now: int) -> views.FairshareTable:
        return priorities.fairshare_table(self.dry_runs, now)

    def fairshare_windows(self, now: int) -> list[FairshareWindow]:
        return priorities.fairshare_windows(self._site, now)

    def history(self) -> list[FinishedJob]:
        """The latest finished jobs, in the order in which they were stored."""
        return list(self._site.recent)

    def add_unfinished(
        self, rows: dict[str, views.Statistics], by: requests.Credential | None, now: int
    ) -> Steps[None]:
        """Add the running and waiting jobs, and fairshare targets, to statistics by credential."""
        for cluster in list(self._clusters.values()):
            for record in list(cluster.jobs.values()):
                yield
                if cluster.jobs.get(record.job.id) is not record:
                    continue
                name = record.profile.names.get(by, "") if by else ""
                row = rows.get(name) or rows.setdefault(name, views.Statistics(name))
                if record.run:
                    row.running_jobs += 1
                    row.running_gpus += listing.gpus_of(record)
                    row.running_procs += record.run.procs
                    row.running_work += record.run.procs * max(record.end - now, 0)
                else:
                    row.waiting_jobs += 1
                    row.waiting_gpus += listing.gpus_of(record)
                    row.waiting_work += record.shape.procs * record.wclimit
        if not by:
            rows[""].eligible_jobs = sum(_eligible(each, now) for each in self._clusters.values())
        for row in rows.values():
            row.target = (
                priorities.target_of(self._site.settings, by, row.name) if by and row.name else ""
            )

    def accounts(self, names: Sequence[str] = ()) -> list[views.Account]:
        """The named accounts of the built-in bank, or all."""
        ledger = self._site.ledger
        known = {*ledger.balances, *ledger.promised}
        if unknown := [name for name in names if name not in known]:
            raise SchedulerError(f"the bank has no account {unknown[0]}: a deposit opens one")
        liens: dict[str, dict[str, float]] = {}
        for lien in ledger.liens.values():
            liens.setdefault(lien.account, {})[lien.job] = lien.amount
        balances = (ledger.balances.get(name) or Balance(name) for name in names or sorted(known))
        return [
            views.Account(
                *(each.account, each.deposited, each.spent, ledger.promised.get(each.account, 0)),
                *(ledger.funds(each.account), liens.get(each.account, {})),
            )
            for each in balances
        ]


def _eligible(cluster: Cluster, now: int) -> int:
    """How many jobs no hold, date or limit bars."""
    cluster = catch_up(cluster, now)
    jobs = Eligibility(cluster, cluster.policy, cluster.ready_jobs()).unordered
    return int(within_limits(cluster, jobs, hard=True).sum())
