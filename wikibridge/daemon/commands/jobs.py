"""Jobs and their starts, as `checkjob`, `showstart` and `showq` describe them."""

import time

import msgspec
import trio

from wikibridge.control.requests import CheckJob, ShowQueue, ShowStart
from wikibridge.control.views import EndedJob, Estimate, JobDetail
from wikibridge.daemon.core import Core
from wikibridge.daemon.database import FINISHED_COLUMNS
from wikibridge.daemon.handlers import Authority, Caller
from wikibridge.scheduler import FinishedJob, NoSuchJobError
from wikibridge.text import format_duration

_SLICE, _REST = 0.004, 0.001


async def check_job(request: CheckJob, caller: Caller) -> JobDetail | EndedJob:
    daemon = caller.daemon
    try:
        detail = daemon.scheduler.questions.job(request.job, daemon.core.now(), request.verbose)
    except NoSuchJobError:
        if ended := await _ended_job(daemon.core, request.job):
            return ended
        raise NoSuchJobError(f"there is no job {request.job}") from None
    if caller.user != detail.user and caller.authority < Authority.ADMIN3:
        detail.extra = {}
    forecasts, pacer = daemon.scheduler.questions.forecasts, _Pacer()
    for _ in forecasts.annotate([[detail]]) if forecasts.is_quick(detail.manager) else ():
        await pacer.pause()
    return detail


async def _ended_job(core: Core, word: str) -> EndedJob | None:
    """The latest run of the job that is named by its id, its short id, or ID@MANAGER."""
    sql = (
        f"SELECT {FINISHED_COLUMNS} FROM finished WHERE id = ?1 OR (id = ?2 AND manager = ?3)"
        " OR (id > ?1 || '.' AND id < ?1 || '/') ORDER BY rowid DESC LIMIT 1"
    )
    name, _, manager = word.rpartition("@")
    for row in await core.query_history(sql, word, name, manager):
        fields = dict(zip(FinishedJob.__struct_fields__, row, strict=True))
        renamed = {"class": "job_class", "start_time": "start", "end_time": "end"}
        fields |= {new: fields[old] for new, old in renamed.items()} | {"ending": ""}
        job = msgspec.convert(fields, EndedJob, strict=False)
        job.ending = _ending(job)
        return job
    return None


def _ending(job: EndedJob) -> str:
    if not job.start_time:
        verb = "cancelled" if job.state == "Removed" else "taken off the queue"
        return f"it was {verb} before it started"
    ran = job.end_time - job.start_time
    status = "" if job.exit_code is None else f" with exit code {job.exit_code}"
    if job.state == "Completed":
        verb = "failed" if job.exit_code else "completed"
    else:
        verb = "was requeued" if job.state == "Requeued" else "was cancelled"
    late = f", past its limit of {format_duration(job.wclimit)}" if ran > job.wclimit else ""
    return f"it {verb}{status} after {format_duration(ran)}{late}"


async def show_start(request: ShowStart, caller: Caller) -> Estimate:
    steps = caller.daemon.scheduler.questions.start(request.job, caller.daemon.core.now())
    pacer = _Pacer()
    while True:
        try:
            next(steps)
        except StopIteration as done:
            estimate: Estimate = done.value
            return estimate
        await pacer.pause()


async def show_queue(request: ShowQueue, caller: Caller) -> None:
    questions, pacer = caller.daemon.scheduler.questions, _Pacer()
    pages = questions.queue(request, caller.daemon.core.now())
    for page in questions.forecasts.annotate(pages) if request.forecast else pages:
        await (pacer.pause() if page is None else caller.send(page))


class _Pacer:
    """A start passes many checkpoints, so a forecast must not take a step at each of them."""

    def __init__(self) -> None:
        self._resumed = time.monotonic()

    async def pause(self) -> None:
        if time.monotonic() - self._resumed > _SLICE:
            await trio.sleep(_REST)
            self._resumed = time.monotonic()
