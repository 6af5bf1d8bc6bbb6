"""When waiting jobs will start: on limits, and in all likelihood.

The cluster is copied into a `replica`, which is played forward by the real scheduler. In one play
every job runs to its limit and none arrives. In nine more, run times and arrivals are drawn from
the history (`futures`), and the mean of the middle five is the likely start. What is too far off
to be played is estimated by `turns`.

A `Forecast` serves all who ask. Its plays go only as far as someone has needed, one cycle a step.
"""

from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple, TypeAlias, TypeVar

from wikibridge.control.views import JobRow, LikelyStart
from wikibridge.model import Job, JobState
from wikibridge.scheduler.arrays import FOREVER
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle.eligibility import priorities
from wikibridge.scheduler.queries.dry_run import DryRuns
from wikibridge.scheduler.queries.futures import FUTURES, LEAST_HISTORY, Futures
from wikibridge.scheduler.queries.playback import Playback
from wikibridge.scheduler.queries.replica import NewScheduler, Original
from wikibridge.scheduler.queries.turns import Turns
from wikibridge.scheduler.state.jobs import JobRecord

T = TypeVar("T")
Steps: TypeAlias = Generator[None, None, T]
"""Work that pauses often, so that it holds up nothing else, and then returns a T."""

MOST_RUNNING = 2000
MOST_WAITING = 1000
MOST_CYCLES = 3000
"""With the two above, the bounds of one play."""
THOROUGH = FOREVER
BRIEF = 1500
"""The cycles that a listing may spend on plays, after which it makes do with turns."""
FEW_JOBS = 500

_ENDINGS_PER_STEP = 100
_CYCLES_PER_SECOND_KEPT = 1000
_WIDENING = 1.15
"""The real future strays further than those drawn from the past."""
_OPEN_ENDED = (
    *("bank", "FSTARGET", "REJECTNEGPRIOJOBS", "paused", "unreachable", "settling", "suspended"),
)
"""Rules that lift at no known time."""


class Outlook(NamedTuple):
    start: int | None
    """On limits. None if it cannot be known; `basis` then says why."""
    basis: str
    jobs_ahead: int = 0
    nodes: tuple[str, ...] = ()
    likely: LikelyStart | None = None
    likely_basis: str = ""


class _Play:
    def __init__(
        self, building: Generator[int, None, Playback], arrivals: Iterator[tuple[Job, int]]
    ) -> None:
        self.playback: Playback | None = None
        self.ran_out = False
        """Nothing more would ever have happened in it."""
        self.steps = self._run(building, arrivals)

    def _run(
        self, building: Generator[int, None, Playback], arrivals: Iterator[tuple[Job, int]]
    ) -> Iterator[int]:
        playback = self.playback = yield from building
        for _ in range(MOST_CYCLES):
            playback.step(_ENDINGS_PER_STEP)
            if playback.arrived == len(playback.jobs) and (arrival := next(arrivals, None)):
                playback.add(*arrival)
            if not playback.advance():
                self.ran_out = True
                return
            yield 1

    def start(self, job: str) -> int:
        """0 until the job has started or resumed."""
        return self.playback.starts[self.playback.index[job]] if self.playback else 0


class Forecast:
    """For one cluster, as it stood at one moment."""

    def __init__(self, cluster: Cluster, new: NewScheduler) -> None:
        self.cluster, self.now, self.spent, self._new = cluster, cluster.now, 0, new
        self.changes, self.policy = cluster.changes, cluster.policy
        ordered = in_order(cluster)
        front = list(islice(filter(competes, ordered), MOST_WAITING))
        self._places = {record.job.id: place for place, record in enumerate(front)}
        self._turns = Turns(cluster, filter(competes, ordered))
        self._history = list(cluster.site.recent)
        self._original, self._played, self._likely = None, set[str](), list[_Play]()
        if len(cluster.started) <= MOST_RUNNING:
            front.sort(key=lambda record: record.row)
            original = self._original = Original(cluster, front)
            self._played = {each.job.id for each in original.jobs}
            limits = [each.wclimit for each in original.jobs]
            self._on_limits = _Play(original.replica(new, limits), iter(()))
            self._drawing = self._draw_futures(original)

    def covers(self, record: JobRecord) -> bool:
        return record.job.id in self._played or record.job.id in self._turns.starts

    @cached_property
    def _futures(self) -> Futures:
        return Futures(self._history, self.cluster.name, self.now)

    @cached_property
    def _paces(self) -> list[float]:
        return self._futures.paces()

    def _draw_futures(self, original: Original) -> Iterator[int]:
        futures = yield from self._futures.runtimes(original.jobs)
        self._likely = [
            _Play(
                original.replica(self._new, runtimes),
                self._futures.arrivals(number, original.jobs, runtimes),
            )
            for number, runtimes in enumerate(futures)
        ]

    def _spend(self, steps: Iterator[int], until: int) -> bool:
        """Take one step, unless there is none or the cycles spent have reached `until`."""
        cost = next(steps, 0) if self.spent < until else 0
        self.spent += cost
        return bool(cost)

    def _play(self, play: _Play, job: str, until: int) -> Steps[int]:
        while not play.start(job) and self._spend(play.steps, until):
            yield
        return play.start(job)

    def _turn(self, record: JobRecord) -> Steps[int | None]:
        turns = self._turns
        while record.job.id not in turns.starts:
            if next(turns.steps, True):
                break
            yield
        cluster = self.cluster
        # Turns know nothing of a plugin's rule.
        if cluster.policy.plugins.check(record.job, cluster.now, cluster.accounting.running):
            return None
        return turns.starts.get(record.job.id)

    def outlook(self, record: JobRecord, reason: str, until: int) -> Steps[Outlook]:
        """`reason` is why it waits now, which is all there is to say if it never starts."""
        job, ahead, start = record.job.id, self._places.get(record.job.id, 0), None
        nodes: tuple[str, ...] = ()
        played = job in self._played
        if played and (start := (yield from self._play(self._on_limits, job, until))):
            playback = self._on_limits.playback
            assert playback
            nodes = tuple(share.node for share in playback.jobs[playback.index[job]].placement)
            basis = "the queue played forward, with every job running to its limit"
            basis = reason if record.run else basis
        elif (played and self._on_limits.ran_out) or not (start := (yield from self._turn(record))):
            return Outlook(None, reason, ahead)
        else:
            ahead = self._turns.places[job]
            start = max(start, self._reached(self._on_limits) if played else 0)
            basis = f"a rough count of running jobs, limits and the {ahead} waiting ahead of it"
        return Outlook(start, basis, ahead, nodes, *(yield from self._guess(record, start, until)))

    def _reached(self, play: _Play) -> int:
        return play.playback.now if play.playback else self.now

    def _guess(
        self, record: JobRecord, on_limits: int, until: int
    ) -> Steps[tuple[LikelyStart | None, str]]:
        job, now, known = record.job.id, self.now, self._futures.known
        if known < LEAST_HISTORY:
            return None, f"too little history: {known} finished jobs, and it takes {LEAST_HISTORY}"
        while job in self._played and self._spend(self._drawing, until):
            yield
        # Nothing that ends early brings a start date forward.
        ready, starts, rough = max(now, record.job.start_date), [], False
        for number in range(FUTURES):
            play = self._likely[number] if self._likely and job in self._played else None
            if not (play and (start := (yield from self._play(play, job, until)))):
                paced = now + int((on_limits - now) * self._paces[number])
                start, rough = max(paced, self._reached(play) if play else now, ready), True
            starts.append(start)
        low, _, *central, _, high = sorted(starts)
        middle = sum(central) // len(central)
        low = low if low <= ready else ready + int((low - ready) / _WIDENING)
        wider = max(high, ready + int((high - ready) * _WIDENING))
        high = min(wider, on_limits) if high <= on_limits else wider
        how = "roughly, from" if rough else "from"
        return LikelyStart(middle, low, high), f"{how} the last {known:,} finished jobs"


def in_order(cluster: Cluster) -> list[JobRecord]:
    """Every job in the queue, barred or not, by priority."""
    jobs = cluster.ready_jobs(FOREVER)
    rows = jobs.rows[(-priorities(cluster, jobs)[1]).argsort(kind="stable")].tolist()
    return list(filter(None, map(cluster.queue.records.__getitem__, rows)))


def competes(record: JobRecord) -> bool:
    """Whether the job will want nodes without anyone's doing anything."""
    barrier = record.barrier
    if barrier and (barrier.never or barrier.rule != "dependency"):
        return False
    return not record.run and record.job.state is JobState.IDLE


class Forecasts:
    """The latest forecast for each cluster. One that was dear serves for a few seconds more."""

    def __init__(self, dry_runs: DryRuns, new: NewScheduler) -> None:
        self._dry_runs, self._new = dry_runs, new
        self._latest: dict[str, Forecast] = {}

    def _current(self, cluster: Cluster, record: JobRecord) -> Forecast:
        last = self._latest.get(cluster.name)
        if last and last.cluster is cluster and last.policy is cluster.policy:
            young = 0 <= cluster.now - last.now < last.spent // _CYCLES_PER_SECOND_KEPT
            if last.changes == cluster.changes or (young and last.covers(record)):
                return last
        self._latest = {n: f for n, f in self._latest.items() if n in self._dry_runs.clusters}
        self._latest[cluster.name] = Forecast(cluster, self._new)
        return self._latest[cluster.name]

    def outlook(self, cluster: Cluster, record: JobRecord, now: int) -> Steps[Outlook]:
        explainer = self._dry_runs.of(cluster, now)
        reason, run = explainer.explain(record), record.run
        if run and not run.stored.suspended_since:
            nodes = tuple(share.node for share in run.stored.placement)
            return Outlook(run.stored.start, reason.text if reason else "it is running", 0, nodes)
        assert reason
        if not knowable(record, reason.rule, reason.never):
            return Outlook(None, reason.text)
        if record in explainer.dry_run.started or record in explainer.dry_run.preemptions.claims:
            return Outlook(explainer.now, reason.text)
        yield
        if cluster.jobs.get(record.job.id) is not record:
            return Outlook(None, "it has ended")
        if record.run and not run:
            return Outlook(record.run.stored.start, "it has just been started")
        return (yield from self._current(cluster, record).outlook(record, reason.text, THOROUGH))

    def is_quick(self, manager: str) -> bool:
        """Whether a command that is mainly about something else can afford a forecast."""
        return len(self._dry_runs.clusters[manager].jobs) <= FEW_JOBS

    def annotate(self, pages: Iterable[Sequence[JobRow]]) -> Iterator[Sequence[JobRow] | None]:
        """Pass on each page with its jobs' starts filled in, and None for each pause."""
        chosen: dict[Cluster, tuple[Forecast, int]] = {}
        for page in pages:
            for row in page:
                cluster = self._dry_runs.clusters.get(row.manager)
                record = cluster.jobs.get(row.id) if cluster else None
                if not cluster or not record or record.run:
                    continue
                if knowable(record, row.rule, row.never):
                    if cluster not in chosen:
                        forecast = self._current(cluster, record)
                        chosen[cluster] = forecast, forecast.spent + BRIEF
                        yield None
                    forecast, until = chosen[cluster]
                    found = yield from forecast.outlook(record, row.reason, until)
                    row.limit_start, row.likely = found.start or 0, found.likely
                    row.likely_basis = found.likely_basis
            yield page


def knowable(record: JobRecord, rule: str, never: bool) -> bool:
    return not (never or rule in _OPEN_ENDED or record.barrier)
