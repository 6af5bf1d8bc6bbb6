"""Plays a workload under one policy, and asks for forecasts on the way."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from wikibridge.errors import WikibridgeError
from wikibridge.model import Job, Report
from wikibridge.scheduler import PLUGIN_FAILED, NoSuchJobError, Playback, Scheduler
from wikibridge.scheduler.interfaces import Admission
from wikibridge.simulator.cluster import Cluster
from wikibridge.simulator.policies import MANAGER, Policy
from wikibridge.simulator.results import Forecast, Result
from wikibridge.simulator.workload import Workload

_CYCLES_PER_UPDATE = 1000


def simulate(
    workload: Workload,
    cluster: Cluster,
    policy: Policy,
    forecasts: int = 0,
    progress: Callable[[float], None] = lambda part: None,
) -> Result:
    """`progress` is told which part of the work is done. It may raise, to stop the rest."""
    if not forecasts:
        return _Simulation(workload, cluster, policy).run(progress)
    # Only a first run can tell which jobs wait. Nothing else passes from it to the second.
    first = _Simulation(workload, cluster, policy).run(lambda part: progress(part / 4))
    waited = np.flatnonzero(first.ends)[first.ran.wait > 0]
    count = min(forecasts, len(waited))
    sample = waited[(2 * np.arange(count) + 1) * len(waited) // max(2 * count, 1)].tolist()
    second = _Simulation(workload, cluster, policy, set(sample))
    return second.run(lambda part: progress((1 + 3 * part) / 4))


def _may_preempt(policy: Policy, plugins: Sequence[object], jobs: Sequence[Job]) -> bool:
    credentials = policy.settings.credentials
    return (
        any("PREEMPTOR" in each.flags for each in (credentials.system, *credentials.named.values()))
        or any("PREEMPTOR" in job.flags for job in jobs)
        or any(isinstance(plugin, Admission) for plugin in plugins)
    )


class _Simulation:
    def __init__(
        self, workload: Workload, cluster: Cluster, policy: Policy, sample: Collection[int] = ()
    ) -> None:
        self._name, self._cluster, self._trace = policy.name, cluster, workload.jobs
        self._notes, self._sample = list(policy.notes), sample
        self._forecasts: dict[int, Forecast] = {}
        nodes = cluster.nodes_under(policy.settings, self._notes)
        jobs = cluster.jobs_of(workload, nodes)
        now, plugins = jobs[0].queue_time, policy.new_plugins()
        self._scheduler = Scheduler(policy.settings, now, plugins=plugins)
        self._scheduler.apply(MANAGER, Report(nodes=nodes), now)
        self._playback = Playback(
            self._scheduler, MANAGER, now, _may_preempt(policy, plugins, jobs)
        )
        for job, entry in zip(jobs, self._trace, strict=True):
            self._playback.add(job, entry.runtime)

    def run(self, progress: Callable[[float], None]) -> Result:
        playback, cycles = self._playback, 0
        while True:
            arrived = playback.arrived
            playback.step()
            for index in range(arrived, playback.arrived) if self._sample else ():
                if index in self._sample:
                    self._forecast(index)
                    progress(playback.finished / len(playback.jobs))
            cycles += 1
            if cycles % _CYCLES_PER_UPDATE == 0:
                self._clear_out()
                progress(playback.finished / len(playback.jobs))
            if not playback.advance():
                break
        stopped = self._leftovers()
        self._clear_out()
        progress(1)
        starts = [job.start_time for job in playback.jobs]
        return Result(
            *(self._name, self._cluster.procs, self._trace, starts, playback.ends, stopped),
            preemptions=playback.preemptions,
            notes=self._notes,
            cluster_gpus=self._cluster.gpus,
            placements=[job.placement for job in playback.jobs] if self._cluster.nodes else (),
            forecasts=self._forecasts,
        )

    def _forecast(self, index: int) -> None:
        """Ask as `showstart` does, of a scheduler that has seen nothing later than now."""
        now = self._playback.now
        try:
            steps = self._scheduler.questions.start(self._playback.jobs[index].id, now)
            while True:
                next(steps)
        except NoSuchJobError:
            return
        except StopIteration as done:
            start, likely = done.value.start, done.value.likely
        if start is not None:
            waits = (likely.start - now, likely.low - now, likely.high - now) if likely else ()
            self._forecasts[index] = Forecast(start - now, *waits)

    def _clear_out(self) -> None:
        """Take what the daemon would store and log. Only failures matter here."""
        self._scheduler.take_changes()
        for notice in self._scheduler.take_notices():
            if notice.event == "forecast failed":
                # Its job would drop out of the sample unseen, and there is no log to say why.
                raise WikibridgeError(
                    "{policy}: the forecast for job {job} failed with {exc_info!r}, which is a"
                    " fault in wikibridge".format(policy=self._name, **notice.details)
                )
            if notice.event == PLUGIN_FAILED:
                raise WikibridgeError(
                    "{policy}: plugin {plugin} failed with {error} at {at}, so the results would"
                    " not be those of the policy".format(policy=self._name, **notice.details)
                )

    def _leftovers(self) -> dict[int, tuple[str, str]]:
        playback = self._playback
        stopped = {index: ("cancelled", why) for index, why in playback.cancelled.items()}
        reasons = dict(self._scheduler.questions.reasons(MANAGER, playback.now))
        for index, job in enumerate(playback.jobs):
            if not job.state.finished:
                reason = reasons.get(job.id)
                words = (reason.rule, reason.text) if reason else ("suspended", "never resumed")
                stopped[index] = words
        return stopped
