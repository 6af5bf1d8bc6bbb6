"""The jobs of one submission in memory, and how the scheduler is shown them."""

import os
from dataclasses import dataclass, field

import trio
from msgspec.structs import replace

from wikibridge.adapters.local.requests import sweep_name, sweep_number
from wikibridge.adapters.local.store import Batch, QueuedJob
from wikibridge.model import Dependency, Job, Request, Share


@dataclass(eq=False)
class JobArray:
    batch: Batch
    template: Job = field(init=False)
    waiting: set[str] = field(default_factory=set)
    unfinished: int = 0
    failed: int = 0
    """Finished in any way but success."""
    failed_in_running: int = 0
    """Those of them that were not cancelled, which count towards `max_fails`."""
    shown: int = 0
    done: trio.Event = field(default_factory=trio.Event)
    unmet: dict[str, list[Dependency]] = field(default_factory=dict)
    """By the job or sweep that they name."""

    def __post_init__(self) -> None:
        self.template = _template(self.batch)
        for dependency in self.batch.submit.depends:
            self.unmet.setdefault(dependency.job, []).append(dependency)
        self.show_awaited()

    @property
    def stopped(self) -> bool:
        return 0 < self.batch.submit.max_fails <= self.failed_in_running

    def count_failure(self, why: str) -> None:
        self.failed += 1
        self.failed_in_running += why != "cancelled"

    def show_awaited(self) -> bool:
        """Name one job or sweep to wait for, of perhaps thousands. Return whether it changed."""
        awaited: tuple[Dependency, ...] = tuple(next(reversed(self.unmet.values()), []))
        blocked = ""
        if awaited and sweep_number(awaited[0].job):
            blocked, awaited = f"it waits for sweep {awaited[0].job} ({awaited[0].kind})", ()
        before, self.template = (
            self.template,
            replace(self.template, depends=awaited, blocked=blocked),
        )
        return before != self.template

    def describe(self, entry: QueuedJob) -> Job:
        template = self.template
        if entry.retrying:
            # It goes before the rest of its sweep, or --max-fails would act only at the end.
            template = replace(template, flags=template.flags | {"RETRY"}, nice=-1)
        if entry.other_sites:
            sites = tuple(frozenset({site}) for site in entry.other_sites)
            template = replace(template, requests=(replace(template.requests[0], features=sites),))
        index = self.batch.submit.index(entry.id - self.batch.first)
        extra = (*template.extra, ("SWEEPINDEX", str(index)))
        return replace(
            template,
            id=str(entry.id),
            state=entry.state,
            start_date=entry.not_before,
            start_time=entry.start_time,
            placement=(Share(entry.node, 1),) if entry.node else (),
            attempts=entry.attempts,
            suspended_for=entry.suspended_for,
            completion_time=entry.completion_time,
            exit_code=entry.exit_code,
            cpu_seconds=entry.cpu_seconds,
            extra=(*extra, ("FAILURE", entry.failure)) if entry.failure else extra,
        )


def _text(raw: bytes) -> str:
    return raw.decode(errors="replace")


def _template(batch: Batch) -> Job:
    submit, program = batch.submit, batch.submit.program
    request = Request(
        procs=submit.procs,
        memory=submit.memory,
        gres=(("gpu", submit.gpus),) if submit.gpus else (),
        features=(submit.features,) if submit.features else (),
    )
    return Job(
        "",
        user=batch.user,
        group=batch.group,
        wclimit=submit.wclimit,
        queue_time=batch.queue_time,
        requests=(request,),
        account=submit.account,
        job_class=submit.job_class,
        qos=submit.qos,
        name=submit.name or _text(os.path.basename(program.argv[0]))[:255],
        reservation=submit.reservation,
        flags=frozenset({"RESTARTABLE"}),
        extra=(("IWD", _text(program.directory)), ("SWEEP", sweep_name(batch.sweep))),
    )
