"""Opens trace files and tells their formats apart."""

import gzip
import io
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from wikibridge.simulator import maui, swf
from wikibridge.simulator.workload import TraceError, Workload

MAX_LINE = 1_000_000
_GZIP = b"\x1f\x8b"
_SAMPLE = 200


def read_lines(path: Path) -> Iterator[str]:
    """Yield the lines that are not blank, stripped, from a plain or gzipped file."""
    try:
        with path.open("rb") as file:
            content = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
            text = io.TextIOWrapper(content, encoding="utf-8-sig", errors="replace")
            while line := text.readline(MAX_LINE):
                if "\0" in line:
                    raise TraceError(f"{path}: holds NUL bytes; a trace is UTF-8 text, or gzip")
                if len(line) == MAX_LINE:
                    raise TraceError(f"{path}: a line has {MAX_LINE:,} characters or more")
                if line := line.strip():
                    yield line
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def add_traces(workload: Workload, paths: Sequence[Path], ignore: frozenset[str]) -> None:
    """Take the jobs of one SWF log, or of any number of Maui's daily traces."""
    for path in paths:
        lines = read_lines(path)
        sample = list(islice(lines, _SAMPLE))
        if any(map(maui.is_workload_line, sample)):
            maui.add_jobs(workload, chain(sample, lines), ignore)
        elif any(map(swf.is_swf_line, sample)):
            if len(paths) > 1:
                raise TraceError(f"{path}: an SWF log is a whole workload; give one at a time")
            swf.add_jobs(workload, chain(sample, lines))
        elif sample and sample[0].upper().startswith("COMPUTENODE"):
            raise TraceError(f"{path}: this is a resource trace; give it with --resources")
        elif any(maui.records(sample)):
            raise TraceError(
                f"{path}: neither SWF ({swf.FIELDS} fields a line, separated by spaces)"
                f" nor a Maui workload trace ({maui.JOB_FIELDS} fields)"
            )
