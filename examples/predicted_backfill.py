"""Backfills on predicted run times, since most jobs end long before their limits.

    PLUGIN predicted_backfill.py:PredictedBackfill history=2

The method is from Tsafrir, Etsion and Feitelson, "Backfilling using system-generated predictions
rather than user runtime estimates" (2007).
"""

from collections import defaultdict, deque
from statistics import fmean

from wikibridge.model import Job
from wikibridge.scheduler import FinishedJob
from wikibridge.scheduler.arrays import Ints
from wikibridge.scheduler.interfaces import Gap, JobColumns


class PredictedBackfill:
    def __init__(self, history: int = 2) -> None:
        self.run_times: dict[str, deque[int]] = defaultdict(lambda: deque(maxlen=history))

    def job_finished(self, job: FinishedJob, user: int) -> None:
        if job.start:
            self.run_times[job.user].append(job.end - job.start)

    def plan_duration(self, job: Job) -> float | None:
        """The mean of its user's latest runs. A job that runs longer is not harmed."""
        latest = self.run_times.get(job.user)
        return fmean(latest) if latest else None

    def backfill(self, jobs: JobColumns, gap: Gap) -> Ints:
        """The shortest first."""
        return jobs.duration.argsort(kind="stable")
