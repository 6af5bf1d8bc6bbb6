"""Keeps, through restarts, where jobs asked Slurm's Wiki plugins to run."""

from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import msgspec
import structlog
from msgspec.structs import replace

from wikibridge.model import Counts, Job, JobState


class _Wish(msgspec.Struct, frozen=True):
    """Where a job asked to run. Slurm forgets parts of this once a start has been tried."""

    user: str
    hosts: Counts
    excluded_hosts: frozenset[str]
    pinned: bool = False
    job_class: str = ""
    partitions: tuple[str, ...] = ()


class Wishes:
    def __init__(self, manager: str, state: Path) -> None:
        self._logger = structlog.get_logger().bind(manager=manager)
        self._path = state / f"hosts-{quote(manager, safe='')}.json"
        self._wishes = _load(self._path)

    def __iter__(self) -> Iterator[str]:
        """The ids of the jobs."""
        return iter(self._wishes)

    def restore(self, job: Job) -> Job:
        wish = self._wishes.get(job.id)
        if wish is None or wish.user != job.user or job.state is not JobState.IDLE:
            return job
        [request] = job.requests
        request = replace(
            request,
            hosts=request.hosts or wish.hosts,
            other_hosts=bool(request.hosts or wish.hosts),
            excluded_hosts=request.excluded_hosts or wish.excluded_hosts,
        )
        if wish.pinned:
            job = replace(job, job_class=wish.job_class, partitions=wish.partitions)
        return replace(job, requests=(request,))

    def forget(self, job_id: str) -> None:
        self._wishes.pop(job_id, None)

    def remember(self, job: Job, *, pinned: bool = False) -> None:
        [request], earlier = job.requests, self._wishes.get(job.id)
        pinned = pinned or bool(earlier and earlier.pinned)
        wish = _Wish(
            job.user, request.hosts, request.excluded_hosts, pinned, job.job_class, job.partitions
        )
        if wish == earlier:
            return
        self._wishes[job.id] = wish
        draft = self._path.with_suffix(".new")
        try:
            draft.write_bytes(msgspec.json.encode(self._wishes))
            draft.replace(self._path)
        except OSError as error:
            self._logger.warning("host lists not saved", path=str(draft), cause=error.strerror)


def _load(path: Path) -> dict[str, _Wish]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, _Wish])
    except FileNotFoundError:
        return {}
    except (OSError, msgspec.DecodeError) as error:
        structlog.get_logger().warning("host lists not read", path=str(path), cause=str(error))
        return {}
