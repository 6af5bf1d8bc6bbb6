"""How people name the elements of a job array, and how each manager does.

Slurm calls an element `15_3`, PBS `15[3].server`, and the local queue gives each task of sweep
`s12` an id of its own. Any manager's spelling names the elements of any other's arrays.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from wikibridge.model import Job
from wikibridge.scheduler.state.jobs import JobRecord

MORE_ELEMENTS = ("MOREELEMENTS", "TRUE")
"""In `Job.extra` of the last element that a manager lists, if later ones wait unlisted."""

_SPAN = r"(\d{1,18})(?:-(\d{1,18})(?::([1-9]\d{0,17}))?)?"
_SERVER = r"(?P<server>\.[^@]*)?"
_FORMS = (
    r"(?P<array>[^][*^]+?)_?\[(?P<indices>[\d,:%* -]*)\]",
    r"(?P<array>s?\d+)_(?P<indices>[\d,:%*-]+)",
    r"(?P<array>s?\d+)(?P<indices>)",
)
_ELEMENT = re.compile(rf"(?:_(\d+)|\[(\d+)\]){_SERVER}", re.ASCII)


class Elements(NamedTuple):
    array: str
    spans: tuple[range, ...] | None
    """None for all."""
    server: str
    manager: str
    marked: bool
    """It is written as only an array can be. A bare number may be any job's id."""

    @property
    def is_one(self) -> bool:
        return self.spans is not None and [len(span) for span in self.spans] == [1]

    def wants(self, index: int) -> bool:
        return self.spans is None or any(index in span for span in self.spans)

    def wants_after(self, index: int) -> bool:
        return self.spans is None or any(span and span[-1] > index for span in self.spans)

    def index_in(self, job: str) -> int | None:
        """The index that this id has in the array, whether or not it is wanted."""
        found = job.startswith(self.array) and _ELEMENT.fullmatch(job, len(self.array))
        if not found or not f"{found['server'] or ''}.".startswith(f"{self.server}."):
            return None
        return int(found[1] or found[2])

    def includes(self, job: str) -> bool:
        return (index := self.index_in(job)) is not None and self.wants(index)

    def members(self, jobs: Mapping[str, JobRecord]) -> Iterator[tuple[int, Job]]:
        """Every element of the array that is among the jobs, with its index."""
        if re.fullmatch(r"s\d+", self.array):
            sweep = ("SWEEP", self.array)
            for job in [each.reported for each in jobs.values() if sweep in each.reported.extra]:
                index = dict(job.extra).get("SWEEPINDEX", "")
                yield int(index) if index.isdecimal() else -1, job
        for name in [name for name in jobs if name.startswith(self.array)]:
            if (found := self.index_in(name)) is not None:
                yield found, jobs[name].reported


def read_elements(word: str) -> Elements | None:
    """Read `15`, `15[]`, `15_*`, `15[3].server`, `15_[1-9:2,20]` or `s12[4-6]@MANAGER`.

    Indices that make no sense name no element.
    """
    for form in _FORMS:
        if found := re.fullmatch(rf"{form}{_SERVER}(?:@(?P<manager>.+))?", word, re.ASCII):
            server, marked = found["server"] or "", form != _FORMS[-1] or word[0] == "s"
            if "*" in server and not marked:
                return None
            spans = _spans(found["indices"].partition("%")[0].replace(" ", ""))
            return Elements(
                found["array"], spans, server.removesuffix(".*"), found["manager"] or "", marked
            )
    return None


def _spans(text: str) -> tuple[range, ...] | None:
    if text in ("", "*"):
        return None
    parts = [re.fullmatch(_SPAN, part) for part in text.split(",")]
    spans = (range(int(p[1]), int(p[2] or p[1]) + 1, int(p[3] or 1)) for p in parts if p)
    return tuple(spans) if all(parts) else ()
