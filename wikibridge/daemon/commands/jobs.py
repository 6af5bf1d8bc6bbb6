"""Jobs and their starts, as `checkjob`, `showstart` and `showq` describe them."""

import msgspec

from wikibridge.control.requests import CheckJob, ShowQueue, ShowStart
from wikibridge.control.views import EndedJob, Estimate, JobDetail
from wikibridge.daemon.core import Core
from wikibridge.daemon.database import FINISHED_COLUMNS
from wikibridge.daemon.forecasting import brief, in_slices, thorough
from wikibridge.daemon.handlers import Authority, Caller
from wikibridge.model.jobs import REQUEUED
from wikibridge.scheduler import FinishedJob, NoSuchJobError
from wikibridge.text import format_duration


async def check_job(request: CheckJob, caller: Caller) -> JobDetail | EndedJob:
    daemon = caller.daemon
    try:
        detail = daemon.scheduler.questions.job(request.job, daemon.core.now(), request.verbose)
    except NoSuchJobError:
        if ended := await ended_job(daemon.core, request.job):
            return ended
        raise NoSuchJobError(f"there is no job {request.job}") from None
    if caller.user != detail.user and caller.authority < Authority.ADMIN3:
        detail.extra = {}
    await in_slices(daemon.scheduler.questions.forecasts.survey(brief()).fill([detail]))
    return detail


async def ended_job(core: Core, word: str) -> EndedJob | None:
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
        verb = "was requeued" if job.state == REQUEUED else "was cancelled"
    late = f", past its limit of {format_duration(job.wclimit)}" if ran > job.wclimit else ""
    return f"it {verb}{status} after {format_duration(ran)}{late}"


async def show_start(request: ShowStart, caller: Caller) -> Estimate:
    forecasts, now = caller.daemon.scheduler.questions.forecasts, caller.daemon.core.now()
    return await in_slices(forecasts.start(request, now, thorough()))


async def show_queue(request: ShowQueue, caller: Caller) -> None:
    questions = caller.daemon.scheduler.questions
    survey = questions.forecasts.survey(brief(questions.job_counts()[1]))
    for page in questions.queue(request, caller.daemon.core.now()):
        if request.forecast:
            await in_slices(survey.fill(page))
        await caller.send(page)
