"""What `showstats` shows: the jobs that are here now, and the record of those that ended."""

from msgspec.structs import replace

from wikibridge.control.requests import ShowStatistics
from wikibridge.control.views import Statistics
from wikibridge.daemon.forecasting import in_slices
from wikibridge.daemon.handlers import Caller

# Both SQLite and PostgreSQL take these, and give the same types.
_WAIT = "CASE WHEN queue_time != 0 AND start > queue_time THEN start - queue_time ELSE 0 END"
_RAN = 'CAST("end" - start AS DOUBLE PRECISION)'
_LIMIT = "CAST(NULLIF(wclimit, 0) AS DOUBLE PRECISION)"
_XFACTOR = f"({_WAIT} + {_RAN}) / {_LIMIT}"
_FIGURES = {
    "jobs": "COUNT(*) FILTER (WHERE state != 'Requeued')",
    "successful": "COUNT(*) FILTER (WHERE state = 'Completed' AND COALESCE(exit_code, 0) = 0)",
    "backfilled": "COUNT(*) FILTER (WHERE backfilled != 0 AND state != 'Requeued')",
    "requeued": "COUNT(*) FILTER (WHERE state = 'Requeued')",
    "requested": "SUM(procs * CAST(wclimit AS DOUBLE PRECISION))",
    "dedicated": f"SUM(procs * {_RAN})",
    "gpu_seconds": f"SUM(gpus * {_RAN})",
    "mean_wait": f"AVG(CAST({_WAIT} AS DOUBLE PRECISION))",
    "max_wait": f"MAX({_WAIT})",
    "mean_xfactor": f"AVG({_XFACTOR})",
    "max_xfactor": f"MAX({_XFACTOR})",
    "accuracy": f"AVG(CASE WHEN {_RAN} > {_LIMIT} THEN 1 ELSE {_RAN} / {_LIMIT} END)",
    "first_start": "MIN(start)",
}
_GROUPS = {
    None: "''",
    "user": '"user"',
    "group": '"group"',
    "account": "account",
    "class": "job_class",
    "qos": "qos",
}


async def show_statistics(request: ShowStatistics, caller: Caller) -> list[Statistics]:
    core, by = caller.daemon.core, request.by
    sql = (
        f"SELECT {_GROUPS[by]}, {', '.join(_FIGURES.values())} FROM finished"
        ' WHERE start != 0 AND "end" >= ? GROUP BY 1'
    )
    ended = await core.query_history(sql, request.since)
    rows = {} if by else {"": Statistics("")}
    for name, *figures in ended:
        rows[name] = replace(Statistics(name), **dict(zip(_FIGURES, figures, strict=True)))
    await in_slices(core.scheduler.questions.add_unfinished(rows, by, core.now()))
    return sorted(rows.values(), key=lambda row: (-row.dedicated, -row.running_procs, row.name))
