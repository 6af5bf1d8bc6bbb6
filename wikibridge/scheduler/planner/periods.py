"""The times at which a standing reservation is in force."""

from datetime import datetime, timedelta, tzinfo

from wikibridge.config.parameters.standing import DAY, StandingReservation
from wikibridge.scheduler.arrays import FOREVER

_DAYS_KEPT = 366
_SKIPPED_IN_SPRING = 3600


def periods(
    standing: StandingReservation, now: int, zone: tzinfo | None, depth: int = 0
) -> list[tuple[int, int]]:
    """Those that have not ended, `depth` days or weeks ahead or else a year, merged if they adjoin.

    Offsets are read on the local clock, so 08:00 is 08:00 on either side of a clock change.
    """
    days = 7 if standing.period == "WEEK" else 1
    end = standing.end or days * DAY
    every_period = days == 7 or len(standing.days) == 7
    if standing.period == "INFINITY" or (every_period and end - standing.start >= days * DAY):
        return [(0, FOREVER)]
    first = _midnight(now, zone)
    first -= timedelta(days=first.isoweekday() % 7 if days == 7 else 0)
    spans: list[tuple[int, int]] = []
    depth = depth or max(standing.depth, _DAYS_KEPT // days)
    for number in range(-(end // (days * DAY)) - 1, depth):
        base = first + timedelta(days=number * days)
        if not (every_period or base.weekday() in standing.days):
            continue
        start, stop = (
            int((base + timedelta(seconds=s)).timestamp()) for s in (standing.start, end)
        )
        # One that begins in the hour which the clock skips happens an hour later.
        stop = max(stop, start + min(end - standing.start, _SKIPPED_IN_SPRING))
        if stop > max(now, start):
            joined = spans.pop()[0] if spans and spans[-1][1] >= start else start
            spans.append((joined, stop))
    return spans


def next_midnight(now: int, zone: tzinfo | None) -> int:
    return int((_midnight(now, zone) + timedelta(days=1)).timestamp())


def _midnight(now: int, zone: tzinfo | None) -> datetime:
    return datetime.fromtimestamp(now, zone).replace(hour=0, minute=0, second=0, fold=0)
