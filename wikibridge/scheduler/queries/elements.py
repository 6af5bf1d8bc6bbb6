"""The jobs that an array's id, or a range of its elements, stands for in a command."""

import contextlib
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from wikibridge.scheduler.cluster import Cluster, find_job
from wikibridge.scheduler.results import JobName, NoSuchJobError, SchedulerError
from wikibridge.scheduler.state.job_arrays import MORE_ELEMENTS, Elements, read_elements
from wikibridge.scheduler.state.stored import FinishedJob

_ALSO_A_PATTERN = r"(?!s\d)[^][]*[^][_]\[\d-\d\]"
"""`81[1-6]` may mean jobs 811 to 816, but only where no array 81 is known."""


class Selection(NamedTuple):
    jobs: list[JobName]
    """In the order of their indices."""
    is_one: bool
    """The word could not have named more than one job."""
    listed_until: str = ""
    """The id of the last element that the manager lists, if the word names later ones too."""


def select(
    clusters: Mapping[str, Cluster], word: str, history: Iterable[FinishedJob] | None
) -> Selection | None:
    """None leaves the word to be tried as an id or a pattern. Jobs in `history` count as well.

    Raises SchedulerError if it is ambiguous, or can only mean an array and names no element.
    """
    if not (elements := read_elements(word)):
        return None
    job = _plain(clusters, word)
    if job and (elements.marked or len(clusters) == 1):
        return Selection([job], is_one=True)
    plain = job.manager if job else ""
    ended = [j for j in history or () if j.id.startswith(elements.array)] if not plain else []
    found = {
        name: selection
        for name, cluster in clusters.items()
        if elements.manager in ("", name) and name != plain
        if (selection := _within(cluster, elements, ended)).jobs or selection.listed_until
    }
    if found and len(managers := [*filter(None, [plain]), *found]) > 1:
        choices = " or ".join(f"{word}@{name}" for name in managers)
        raise SchedulerError(f"{word} is ambiguous: write {choices}")
    if found or not elements.marked or (history is not None and elements.is_one):
        return next(iter(found.values()), None)
    if re.fullmatch(_ALSO_A_PATTERN, word) and not _is_known(clusters, elements):
        return None
    raise NoSuchJobError(_nothing(word, elements))


def _is_known(clusters: Mapping[str, Cluster], elements: Elements) -> bool:
    """Whether the array has, or lately had, any element at all."""
    return any(
        any(elements.members(cluster.jobs))
        or any(elements.index_in(job) is not None for job in cluster.endings.by_job)
        for cluster in clusters.values()
    )


def _plain(clusters: Mapping[str, Cluster], word: str) -> JobName | None:
    """The job with this very id, or short id."""
    with contextlib.suppress(NoSuchJobError):
        cluster, record = find_job(clusters, word)
        return JobName(cluster.name, record.job.id, record.reported.user)
    return None


def _within(cluster: Cluster, elements: Elements, ended: list[FinishedJob]) -> Selection:
    owners: dict[tuple[int, str], str] = {}
    for old in ended:
        index = elements.index_in(old.id) if old.manager == cluster.name else None
        if index is not None:
            owners[index, old.id] = old.user
    listed_until = ""
    for index, job in elements.members(cluster.jobs):
        owners[index, job.id] = job.user
        if MORE_ELEMENTS in job.extra and elements.wants_after(index):
            listed_until = job.id
    jobs = [
        JobName(cluster.name, job, owner)
        for (index, job), owner in sorted(owners.items())
        if elements.wants(index)
    ]
    return Selection(jobs, elements.is_one, listed_until)


def _nothing(word: str, elements: Elements) -> str:
    if elements.spans == ():
        return f"{word} is no range of an array: write it like {elements.array}[1-9:2,20]"
    if elements.array[0] == "s" and elements.spans is None:
        return f"no unfinished job or sweep {word}"
    return f"no unfinished job of array {elements.array} matches {word}"
