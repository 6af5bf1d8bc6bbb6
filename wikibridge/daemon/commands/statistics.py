"""What `showstats` shows: the jobs that are here now, and the record of those that ended."""

import trio
from msgspec.structs import replace

from wikibridge.control.requests import ShowStatistics
from wikibridge.control.views import Statistics
from wikibridge.daemon.handlers import Caller
from wikibridge.daemon.history import query_history

_WAIT = "MAX(start - COALESCE(NULLIF(queue_time, 0), start), 0)"
_RAN = '("end" - start)'
_XFACTOR = f"(1.0 * {_WAIT} + {_RAN}) / wclimit"
_FIGURES = {
    "jobs": "SUM(state != 'Requeued')",
    "successful": "SUM(state = 'Completed' AND NOT COALESCE(exit_code, 0))",
    "backfilled": "SUM(backfilled AND state != 'Requeued')",
    "requeued": "SUM(state = 'Requeued')",
    "requested": "TOTAL(procs * wclimit)",
    "dedicated": f"TOTAL(procs * {_RAN})",
    "mean_wait": f"AVG({_WAIT})",
    "max_wait": f"MAX({_WAIT})",
    "mean_xfactor": f"AVG({_XFACTOR})",
    "max_xfactor": f"MAX({_XFACTOR})",
    "accuracy": f"AVG(MIN(1.0 * {_RAN} / wclimit, 1))",
    "first_start": "MIN(start)",
}
_GROUPS = {
    None: "''",
    "user": "user",
    "group": '"group"',
    "account": "account",
    "class": "job_class",
    "qos": "qos",
}


async def show_statistics(request: ShowStatistics, caller: Caller) -> list[Statistics]:
    core, by = caller.daemon.core, request.by
    core.try_save()
    sql = (
        f"SELECT {_GROUPS[by]}, {', '.join(_FIGURES.values())} FROM finished"
        ' WHERE start AND "end" >= ? GROUP BY 1'
    )
    ended = await trio.to_thread.run_sync(query_history, core.store.path, sql, request.since)
    rows = {} if by else {"": Statistics("")}
    for name, *figures in ended:
        rows[name] = replace(Statistics(name), **dict(zip(_FIGURES, figures, strict=True)))
    core.scheduler.questions.add_unfinished(rows, by, core.now())
    return sorted(rows.values(), key=lambda row: (-row.dedicated, -row.running_procs, row.name))
