"""The events of NOTIFICATIONPROGRAM. Each is one line that begins as Maui's does: `TYPE:  `."""

from collections.abc import Iterable, Iterator, Mapping

from wikibridge.daemon.health import ManagerHealth
from wikibridge.scheduler import FOREVER, AdminReservation, Notice
from wikibridge.text import without_server

_NO_END = 2_139_999_999
_BY_NOTICE = {
    "job deferred": "JOBDEFER:  defer hold placed on job '{job}'.   reason: 'RMFailure' ({cause})",
    "job held": "JOBHOLD:  batch hold placed on job '{job}'.  reason: 'RMFailure' ({cause})",
    "job is over time limit": "JOBWCVIOLATION:  job '{job}' exceeded its wallclock limit: {cause}",
    "job is over its resources": "JOBRESVIOLATION:  job '{job}' has exceeded a limit: {cause}",
    "job has lost a node": "JOBCORRUPTION:  job '{job}' will be cancelled: {cause}",
    "job reappeared": "JOBCORRUPTION:  job '{job}' was taken to have ended, and is listed again",
    "job did not start": "JOBCORRUPTION:  job '{job}' was started, and is listed as waiting",
    "job cannot be scheduled": "JOBCORRUPTION:  job '{job}' cannot be scheduled: {error}",
}


def job_events(notices: Iterable[Notice], defer_time: int) -> Iterator[str]:
    """The short waits between tries to start a job are not deferrals in Maui's sense."""
    for notice in notices:
        retry = notice.event == "job deferred" and notice.details["seconds"] != defer_time
        if notice.event in _BY_NOTICE and not retry:
            job = without_server(str(notice.details["job"]))
            details = {"cause": "", "error": "", **notice.details, "job": job}
            yield _BY_NOTICE[notice.event].format_map(details)


def reservation_events(
    before: Mapping[str, AdminReservation], after: Mapping[str, AdminReservation], now: int
) -> Iterator[str]:
    def figures(made: AdminReservation) -> str:
        return f"{now} {made.start} {made.end if made.end < FOREVER else _NO_END} {len(made.nodes)}"

    for name in before.keys() - after.keys():
        yield f"RESERVATIONDESTROYED:  {name} User {figures(before[name])}"
    for name in after.keys() - before.keys():
        yield f"RESERVATIONCREATED:  {name} User {name.rpartition('.')[0]} {figures(after[name])}"


def manager_failure(manager: ManagerHealth) -> str:
    return f"RMFAILURE:  resource manager '{manager.name}' is down: {manager.problem}"
