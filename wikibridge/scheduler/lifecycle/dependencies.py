"""Jobs that wait for other jobs."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from wikibridge.model import Dependency, Job
from wikibridge.scheduler.results import Refusal
from wikibridge.scheduler.site import REMEMBERED_JOBS

_WANTS = {"after": "start", "afterany": "end", "afterok": "succeed", "afternotok": "fail"}
_OUTCOMES = {True: "succeeded", False: "failed", None: "left no exit status"}


class Ending(NamedTuple):
    succeeded: bool | None
    """None if the job vanished without a last report."""
    queue_time: int
    attempts: int
    noticed: int


def dependency_name(dependency: Dependency) -> str:
    return f"{dependency.kind}:{dependency.job}"


class Dependencies:
    def __init__(self) -> None:
        self.endings: OrderedDict[str, Ending] = OrderedDict()
        self._waiting: dict[str, set[str]] = {}

    def ended(self, job: str, ending: Ending) -> None:
        self.endings[job] = ending
        self.endings.move_to_end(job)
        if len(self.endings) > REMEMBERED_JOBS:
            self.endings.popitem(last=False)

    def watch(self, job: Job) -> None:
        for dependency in job.depends:
            self._waiting.setdefault(dependency.job, set()).add(job.id)

    def forget(self, job: Job) -> None:
        for dependency in job.depends:
            waiting = self._waiting.get(dependency.job, set())
            waiting.discard(job.id)
            if not waiting:
                self._waiting.pop(dependency.job, None)

    def waiting_for(self, job: str) -> Iterable[str]:
        return tuple(self._waiting.get(job, ()))

    def vanished(self, job: Job) -> frozenset[str]:
        """Those that it depends on which ended with no last report."""
        endings = {each.job: self.endings.get(each.job) for each in job.depends}
        return frozenset(name for name, end in endings.items() if end and end.succeeded is None)

    def refusal(
        self, dependency: Dependency, has_started: Callable[[str], bool | None]
    ) -> Refusal | None:
        """`has_started` gives None for a job that is not in the queue."""
        kind, other = dependency.kind, dependency.job
        wait = f"it waits for job {other} to {_WANTS[kind]}"
        if (started := has_started(other)) is not None:
            return None if started and kind == "after" else Refusal("dependency", wait)
        if (ending := self.endings.get(other)) is None:
            return Refusal("dependency", f"{wait}, and no such job is known")
        if kind in ("after", "afterany") or ending.succeeded == (kind == "afterok"):
            return None
        outcome = _OUTCOMES[ending.succeeded]
        return Refusal("dependency", f"{wait}, but that job {outcome}", never=True)
