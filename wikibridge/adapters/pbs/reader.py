"""Reads the cluster. PBS lists everything each time; only records that changed are parsed."""

import time
from collections.abc import Iterable, Sequence

import structlog
import trio
from msgspec.structs import replace

from wikibridge.adapters.base import ManagerError, UnfitManagerError
from wikibridge.adapters.pbs.client import outcome_of, unreadable
from wikibridge.adapters.pbs.endings import ServerLog
from wikibridge.adapters.pbs.flavour import Flavour
from wikibridge.adapters.pbs.jobs import array_of, is_array_parent, read_job
from wikibridge.adapters.pbs.memo import Memo
from wikibridge.adapters.pbs.site import Listed, PbsSite
from wikibridge.adapters.pbs.values import stanzas
from wikibridge.adapters.tracker import Tracker
from wikibridge.config import Settings
from wikibridge.model import ClassLimits, Job, JobState, Node, Quota, Status

log = structlog.get_logger()

LIST_SERVER = ("qstat", "-B", "-f")
_IDS_AT_ONCE = 500
_ENDINGS_AT_START = 10_000
_CLOSING_MARGIN = 60
_LINGER_FOR = 300


class Reader:
    """Its coroutines raise ManagerError, and then leave the tracker as it was."""

    def __init__(self, flavour: Flavour, server_log: ServerLog, settings: Settings) -> None:
        self.tracker = Tracker()
        self.listed: dict[str, Listed] = {}
        self.site = PbsSite(
            exact_nodes="EXACTNODE" in settings.nodes.match,
            exact_procs="EXACTPROC" in settings.nodes.match,
            counts_from_eligible=settings.priority.use_system_queue_time,
        )
        self._client = flavour.client
        self._flavour = flavour
        self._server_log = server_log
        self._jobs: Memo[Listed] = Memo()
        self._read_at = 0
        """The time of the last whole poll; 0 before the first."""
        self._faults: list[str] = []
        self._dropped: dict[str, tuple[Listed, float]] = {}

    async def refresh(self) -> None:
        # Nodes come last, so that whatever starts or ends meanwhile is still counted as in use.
        output = await self._client.listing(self._flavour.list_jobs)
        await self.survey()
        self._report_faults()
        try:
            jobs = await self._jobs.read(self._flavour.split_jobs(output), self._job, self.site)
        except ValueError as error:
            raise unreadable(self._flavour.list_jobs, error) from None
        now = int(time.time())
        listed = _with_array_limits({each.job.id: each for each in jobs if each.job.id})
        ended = await self._endings(listed, now)
        listed |= self._lingering(ended, listed) | ended
        self.listed, self._read_at = listed, now
        await trio.lowlevel.checkpoint()
        site, tracker = self.site, self.tracker
        tracker.list_jobs(self._within_reservation(each.job, now) for each in listed.values())
        tracker.list_nodes(self.nodes().values())
        tracker.list_class_limits(
            ClassLimits(queue.name, priority=queue.priority)
            for queue in site.queues.values()
            if not queue.routes and queue.name not in site.reservations
        )
        tracker.list_quotas(_quotas(listed.values()))
        tracker.list_reservations(p for each in site.reservations.values() for p in each.periods)

    async def survey(self) -> None:
        """Bring `site` and `nodes` up to date."""
        server = dict(stanzas(await self._client.listing(LIST_SERVER), "Server:"))
        if not server:
            raise unreadable(LIST_SERVER, "it names no server")
        queues = dict(stanzas(await self._client.listing(self._flavour.list_queues), "Queue:"))
        if not queues:
            raise unreadable(self._flavour.list_queues, "it names no queue")
        try:
            self.site = await self._flavour.survey(self.site, server.popitem()[1], queues)
        except ValueError as error:
            raise ManagerError(f"the settings of PBS cannot be read: {error}") from None

    def nodes(self) -> dict[str, Node]:
        """Return the nodes as the last survey found them."""
        asking = [each.asked for each in self.site.reservations.values() if each.asked]
        return self._flavour.nodes(self.site, [*self.listed.values(), *asking])

    async def current_jobs(self, ids: Sequence[str], *options: str) -> dict[str, Listed]:
        """Read a few jobs as they are now. Those that PBS does not show are left out."""
        done = await self._client.run([*self._flavour.list_jobs, *options, *ids])
        if outcome_of(done).status is Status.UNSENT:
            raise ManagerError(f"qstat failed: {done.complaint}")
        try:
            jobs = [self._job(record) for record in self._flavour.split_jobs(done.stdout)]
        except ValueError:
            return {}
        return {each.job.id: each for each in jobs}

    def _report_faults(self) -> None:
        """A limit that cannot be enforced stops start-up. Later, it stops the jobs under it."""
        faults = self.site.faults
        if faults and not self._read_at:
            raise UnfitManagerError("; ".join(faults))
        for fault in faults:
            if fault not in self._faults:
                log.error("a PBS limit cannot be enforced, so its jobs wait", problem=fault)
        self._faults = faults

    def _job(self, record: bytes) -> Listed:
        job_id = self._flavour.record_name(record)
        try:
            attributes = self._flavour.job_attributes(record)
            return read_job(job_id, attributes, self._flavour, self.site, int(time.time()))
        except ValueError as error:
            log.warning("bad job record", job=job_id, problem=str(error))
            last = self.listed.get(job_id) or Listed(Job(job_id))
            if last.job.start_time:
                return last
            blocked = f"its record in PBS cannot be read: {error}"
            # An array that cannot be read may have a limit, so none of its jobs starts.
            halt = Quota(f"array {job_id}, whose record cannot be read,", 0, "manager")
            job = replace(last.job, state=JobState.HOLD, blocked=blocked)
            return Listed(
                job, quotas=last.quotas, throttle=halt if is_array_parent(job_id) else None
            )

    async def _endings(self, listed: dict[str, Listed], now: int) -> dict[str, Listed]:
        """Find out how the jobs ended of which the listing does not say it, or not all."""
        before, endings = self.listed, self._server_log.endings
        gone = [i for i in before.keys() - listed.keys() if not before[i].job.state.finished]
        found: dict[str, Listed] = {}
        gone.sort()
        for first in range(0, len(gone) if self.site.keeps_history else 0, _IDS_AT_ONCE):
            kept = await self.current_jobs(gone[first : first + _IDS_AT_ONCE], "-x")
            found |= {i: each for i, each in kept.items() if each.job.state.finished}
        await self._server_log.read()
        if not self._read_at:
            # The scheduler may remember jobs that ended while it was not running.
            gone = [i for i in endings if i not in listed][-_ENDINGS_AT_START:]
        for job_id in gone:
            if (job_id not in found or found[job_id].stand_in) and job_id in endings:
                job = before[job_id].job if job_id in before else Job(job_id)
                found[job_id] = Listed(endings[job_id].applied(job, self._read_at, now))
        for job_id, each in listed.items():
            if each.job.state.finished:
                found[job_id] = self._finished(each, now)
        for job_id in [i for i in endings if i not in listed or i in found]:
            del endings[job_id]
        return {i: each for i, each in found.items() if not is_array_parent(i)}

    def _lingering(self, ended: dict[str, Listed], listed: dict[str, Listed]) -> dict[str, Listed]:
        """Keep listing the jobs that PBS has dropped, so that an agent's client sees their end."""
        now = trio.current_time()
        self._dropped |= {
            i: (each, now + _LINGER_FOR) for i, each in ended.items() if i not in listed
        }
        self._dropped = {i: d for i, d in self._dropped.items() if d[1] > now and i not in listed}
        return {job_id: each for job_id, (each, _) in self._dropped.items()}

    def _finished(self, listed: Listed, now: int) -> Listed:
        """Add what the log says to a finished job that is still listed."""
        last = self.listed.get(listed.job.id, listed)
        if last is not listed and last.job.state.finished:
            return last
        ending = self._server_log.endings.get(listed.job.id)
        if listed.stand_in and ending:
            return replace(listed, job=ending.applied(last.job, self._read_at, now))
        if ending and ending.deleted:
            return replace(listed, job=replace(listed.job, state=JobState.REMOVED))
        return listed

    def _within_reservation(self, job: Job, now: int) -> Job:
        """PBS starts a job in a reservation however little is left of it, and ends both at once."""
        reservation = self.site.reservations.get(job.job_class)
        if reservation is None or not reservation.periods or job.state.finished:
            return job
        period = reservation.periods[0]
        left = period.end - (job.start_time or max(now, period.start))
        if not job.start_time:
            # It must still fit when the scheduler gets to it.
            left -= min(_CLOSING_MARGIN, left // 2)
        return replace(job, wclimit=max(1, min(job.wclimit or left, left)))


def _quotas(jobs: Iterable[Listed]) -> list[Quota]:
    live = [each for each in jobs if each.quotas and not each.job.state.finished]
    quotas = {quota.name: quota for each in live for quota in each.quotas}
    for each in live:
        for name, amount in each.job.quotas if each.on_its_way else ():
            quotas[name] = replace(quotas[name], size=max(0, quotas[name].size - amount))
    return [quotas[name] for name in sorted(quotas)]


def _with_array_limits(listed: dict[str, Listed]) -> dict[str, Listed]:
    """Drop the arrays themselves. The limit on how many of its jobs run is only in an array."""
    arrays = {job_id: listed.pop(job_id) for job_id in list(listed) if is_array_parent(job_id)}
    throttles = {i: array.throttle for i, array in arrays.items() if array.throttle}
    for job_id, each in listed.items() if throttles else ():
        if quota := throttles.get(array_of(job_id)):
            job = replace(each.job, quotas=(*each.job.quotas, (quota.name, 1)))
            listed[job_id] = replace(each, job=job, quotas=(*each.quotas, quota))
    return listed
