"""The simulator's readers: any file is a workload or a cluster, or is refused in words."""

import codecs
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from wikibridge.simulator.cluster import pool_for, read_cluster
from wikibridge.simulator.readers.files import add_traces
from wikibridge.simulator.workload import TraceError, TraceJob, Workload

T = TypeVar("T")


def _read(data: bytes, reader: Callable[[Path], T]) -> T | None:
    """What the reader makes of a file, which must be the same if Windows has saved it."""
    saved = [data]
    if b"\r" not in data and not data.startswith((b"\x1f\x8b", codecs.BOM_UTF8)):
        saved.append(codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n"))
    results: list[T | None] = []
    for content in saved:
        with tempfile.NamedTemporaryFile() as file:
            file.write(content)
            file.flush()
            try:
                results.append(reader(Path(file.name)))
            except TraceError:
                results.append(None)
    assert results[0] == results[-1]
    return results[0]


def _jobs(path: Path) -> list[TraceJob]:
    workload = Workload("trace")
    add_traces(workload, [path], frozenset())
    workload.finish()
    dropped = sum(count for cause, count in workload.counts.items() if cause.startswith("dropped"))
    assert workload.counts["records"] == len(workload.jobs) + dropped
    assert pool_for(workload).procs >= max(entry.procs for entry in workload.jobs)
    return workload.jobs


def check_trace(data: bytes) -> None:
    jobs = _read(data, _jobs) or []
    assert len({entry.job.id for entry in jobs}) == len(jobs)
    for entry in jobs:
        assert entry.procs > 0 and 0 < entry.runtime <= entry.job.wclimit
        assert entry.memory >= 0 and entry.gpus >= 0
        assert all(request.tasks > 0 and request.procs > 0 for request in entry.job.requests)


def check_nodes(data: bytes) -> None:
    nodes = _read(data, lambda path: list(read_cluster(path, frozenset(), 0, []).nodes)) or []
    assert len({node.name for node in nodes}) == len(nodes)
    for node in nodes:
        assert node.name and min(node.procs, node.memory, *dict(node.gres).values()) >= 0
