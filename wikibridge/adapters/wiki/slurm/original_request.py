"""Keeps, through restarts, where jobs asked Slurm's Wiki plugins to run."""

from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import msgspec
import structlog
from msgspec.structs import replace

from wikibridge.model import Counts, Job, JobState
from wikibridge.storage.files import write_atomically


class _OriginalRequest(msgspec.Struct, frozen=True):
    """Where a job asked to run. Slurm forgets parts of this once a start has been tried."""

    user: str
    hosts: Counts
    excluded_hosts: frozenset[str]
    pinned: bool = False
    job_class: str = ""
    partitions: tuple[str, ...] = ()


class OriginalRequests:
    def __init__(self, manager: str, state: Path) -> None:
        self._logger = structlog.get_logger().bind(manager=manager)
        self._path = state / f"hosts-{quote(manager, safe='')}.json"
        self._by_job = _load(self._path)

    def __iter__(self) -> Iterator[str]:
        """The ids of the jobs."""
        return iter(self._by_job)

    def restore(self, job: Job) -> Job:
        original = self._by_job.get(job.id)
        if original is None or original.user != job.user or job.state is not JobState.IDLE:
            return job
        [request] = job.requests
        request = replace(
            request,
            hosts=request.hosts or original.hosts,
            other_hosts=bool(request.hosts or original.hosts),
            excluded_hosts=request.excluded_hosts or original.excluded_hosts,
        )
        if original.pinned:
            job = replace(job, job_class=original.job_class, partitions=original.partitions)
        return replace(job, requests=(request,))

    def forget(self, job_id: str) -> None:
        self._by_job.pop(job_id, None)

    def remember(self, job: Job, *, pinned: bool = False) -> None:
        [request], earlier = job.requests, self._by_job.get(job.id)
        pinned = pinned or bool(earlier and earlier.pinned)
        original = _OriginalRequest(
            job.user, request.hosts, request.excluded_hosts, pinned, job.job_class, job.partitions
        )
        if original == earlier:
            return
        self._by_job[job.id] = original
        try:
            write_atomically(self._path, msgspec.json.encode(self._by_job))
        except OSError as error:
            self._logger.warning("host lists not saved", path=str(self._path), cause=error.strerror)


def _load(path: Path) -> dict[str, _OriginalRequest]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, _OriginalRequest])
    except FileNotFoundError:
        return {}
    except (OSError, msgspec.DecodeError) as error:
        structlog.get_logger().warning("host lists not read", path=str(path), cause=str(error))
        return {}
