"""Puts Slurm's queue in the scheduler's order, with as few updates as will do.

Under priority/multifactor a job's SiteFactor is set, which leaves its --nice and Slurm's own
factors in place. Otherwise the priority itself is set, and the --nice that this wipes is saved.
"""

import re
from bisect import bisect_left
from collections.abc import Sequence

from msgspec import Struct

from wikibridge.adapters.slurm.client import Update
from wikibridge.adapters.slurm.comments import RANK
from wikibridge.adapters.slurm.original_request import change, read_note, release
from wikibridge.adapters.slurm.records import JobRecord

MOST_RANKED = 5000
"""Jobs behind these keep Slurm's own priority until their turn comes nearer."""
_MARK = re.compile(r"(\w+)=(-?\d{1,18})")
_LARGEST_FACTOR = 2**31 - 3


class Band(Struct, frozen=True):
    """The priorities that we hand out, above those that Slurm gives a new job."""

    low: int
    high: int

    @property
    def step(self) -> int:
        return (self.high - self.low) // (2 * MOST_RANKED + 2)


BY_FACTOR = Band(1_000_000_000, 2_000_000_000)
DIRECT = Band(4_294_901_760, 4_294_967_000)


class Change(Struct, frozen=True):
    record: JobRecord
    priority: int
    comment: str
    update: Update


def own_nice(record: JobRecord) -> int:
    """The job's --nice, even if setting its priority has wiped that."""
    if not record.nice and (nice := _marks(record).get("nice")):
        return nice
    note = None if record.nice else read_note(record)
    return note.nice if note else record.nice


def reorder(records: Sequence[JobRecord], *, by_factor: bool) -> list[Change]:
    """`records` are the jobs that wait and are not held, the foremost first."""
    band = BY_FACTOR if by_factor else DIRECT
    ranked = [each for each in records[:MOST_RANKED] if _obeys(each)]
    now = [each.priority if RANK.read(each.admin_comment) else 0 for each in ranked]
    changes = [
        _set_priority(record, new, by_factor)
        for record, old, new in zip(ranked, now, descending(now, band), strict=True)
        if new != old
    ]
    behind = (each for each in records[MOST_RANKED:] if RANK.read(each.admin_comment))
    return changes + [_unrank(each) for each in behind if by_factor or each.priority > DIRECT.low]


def _unrank(record: JobRecord) -> Change:
    """Give a job its old priority. Not by a release, which would end a hold placed just now."""
    marks = _marks(record)
    if "factor" in marks:
        comment = RANK.write(record.admin_comment, "")
        return Change(record, 1, comment, change(record, "SiteFactor=0", f"AdminComment={comment}"))
    # The mark stays, since it has the job's --nice.
    was = max(min(marks.get("was", 1), DIRECT.low), 1)
    return Change(record, was, record.admin_comment, change(record, f"Priority={was}"))


def give_back(record: JobRecord) -> list[Update]:
    """Leave a ranked job's priority to Slurm for good."""
    marks = _marks(record)
    if "factor" in marks:
        return [_unrank(record).update]
    was = marks.get("was", 1)
    # Any other priority is a hold, or an administrator's doing.
    ours = record.priority > DIRECT.low or record.priority == min(was, DIRECT.low)
    clean = change(record, f"AdminComment={RANK.write(record.admin_comment, '')}")
    return [*(release(record, own_nice(record), was) if ours else ()), clean]


def descending(old: Sequence[int], band: Band) -> list[int]:
    """Return falling numbers within the band, of which as many as can be are the old ones."""
    kept = _longest_fall(old, band)
    new = list(old)
    for before, after in zip([-1, *kept], [*kept, len(old)], strict=True):
        count = after - before - 1
        top = old[before] if before >= 0 else band.high
        bottom = old[after] if after < len(old) else band.low
        step = (top - bottom) // (count + 1)
        if count and not step:
            return descending([0] * len(old), band)
        # At either end, leave room for the jobs that are yet to come.
        if before < 0 or after == len(old):
            step = min(step, band.step)
        if before < 0:
            top = bottom + step * (count + 1) if kept else band.high - band.step * MOST_RANKED // 4
        new[before + 1 : after] = [top - step * place for place in range(1, count + 1)]
    return new


def _longest_fall(values: Sequence[int], band: Band) -> list[int]:
    """The places of a longest falling run, not always adjacent, of the values within the band."""
    ends: list[int] = []
    previous: dict[int, int] = {}
    for place, value in enumerate(values):
        if band.low < value < band.high:
            length = bisect_left(ends, -value, key=lambda end: -values[end])
            previous[place] = ends[length - 1] if length else -1
            ends[length : length + 1] = [place]
    run = ends[-1:]
    while run and previous[run[-1]] >= 0:
        run.append(previous[run[-1]])
    return run[::-1]


def _set_priority(record: JobRecord, priority: int, by_factor: bool) -> Change:
    if by_factor:
        factor = _marks(record).get("factor", 0)
        # Slurm shows 1 for a sum that --nice has taken below that.
        shown = record.priority if record.priority > 1 else factor + 1 - max(record.nice, 0)
        factor = max(min(factor + priority - shown, _LARGEST_FACTOR), -_LARGEST_FACTOR)
        field, mark = f"SiteFactor={factor}", f"factor={factor}"
    else:
        was = _marks(record).get("was", record.priority)
        field, mark = f"Priority={priority}", f"nice={own_nice(record)};was={was}"
    comment = RANK.write(record.admin_comment, mark)
    return Change(record, priority, comment, change(record, f"AdminComment={comment}", field))


def _marks(record: JobRecord) -> dict[str, int]:
    text = RANK.read(record.admin_comment)
    return {name: int(value) for name, value in _MARK.findall(text)} if text else {}


def _obeys(record: JobRecord) -> bool:
    """A priority that an administrator has set takes no notice of our SiteFactor."""
    return not 1 < record.priority <= _marks(record).get("factor", 0) - max(record.nice, 0) - 1
