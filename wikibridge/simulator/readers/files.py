"""Opens trace files and tells their formats apart."""

import gzip
import io
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from wikibridge.simulator.readers import maui, nodes, pbs, sacct, swf
from wikibridge.simulator.workload import TraceError, Workload

MAX_LINE = 1_000_000
MAX_JSON = 2_000_000_000
_GZIP = b"\x1f\x8b"
_SAMPLE = 200


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open("rb") as file:
            content = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
            yield io.TextIOWrapper(content, encoding="utf-8-sig", errors="replace")
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def _lines(path: Path, text: TextIO, first: str = "") -> Iterator[str]:
    read = partial(text.readline, MAX_LINE)
    for number, line in enumerate(chain(filter(None, [first]), iter(read, ""))):
        if not number and "\0" in (head := line.lstrip("\0")) and not pbs.is_event(head):
            raise TraceError(f"{path}: holds NUL bytes; a trace is UTF-8 text, or gzip")
        if len(line) == MAX_LINE:
            raise TraceError(f"{path}: a line has {MAX_LINE:,} characters or more")
        # A crash leaves a run of NULs in a log, and the next record follows it at once.
        yield from filter(None, map(str.rstrip, line.split("\0")))


def read_lines(path: Path) -> list[str]:
    """The lines that are not blank, of a plain or gzipped file."""
    with _opened(path) as text:
        return list(_lines(path, text))


def add_traces(workload: Workload, paths: Sequence[Path], ignore: frozenset[str]) -> None:
    """Take the jobs of one SWF log, or of any number of files in the other formats."""
    for path in paths:
        with _opened(path) as text:
            first = next(filter(str.strip, iter(lambda: text.readline(MAX_LINE), "")), "")
            if not first.lstrip().startswith("{"):
                _add_lines(workload, path, _lines(path, text, first), ignore, len(paths) == 1)
            elif len(rest := text.read(MAX_JSON)) < MAX_JSON:
                sacct.add_json(workload, first + rest)
            else:
                raise TraceError(
                    f"{path}: JSON above {MAX_JSON:,} characters; run: {sacct.COMMAND}"
                )


def _heads_sacct(line: str) -> bool:
    """Names and paths in a Maui record may happen to be sacct's headings."""
    return line[0] not in ";#" and sacct.is_header(line) and not maui.is_workload_line(line)


def _add_lines(
    workload: Workload, path: Path, lines: Iterator[str], ignore: frozenset[str], alone: bool
) -> None:
    sample = list(islice(lines, _SAMPLE))
    lines = chain(sample, lines)
    words = [line.lstrip() for line in sample]
    if any(map(pbs.is_event, sample)):
        pbs.add_jobs(workload, lines)
    elif any(map(_heads_sacct, words)):
        sacct.add_table(workload, lines)
    elif (
        nodes.is_slurm(sample)
        or nodes.is_pbs(sample)
        or any(line.upper().startswith("COMPUTENODE") for line in words[:1])
    ):
        raise TraceError(f"{path}: this describes nodes; give it with --resources")
    elif any(map(maui.is_workload_line, words)):
        maui.add_jobs(workload, map(str.lstrip, lines), ignore)
    elif any(map(swf.is_swf_line, words)):
        if not alone:
            raise TraceError(f"{path}: an SWF log is a whole workload; give one at a time")
        swf.add_jobs(workload, map(str.lstrip, lines))
    elif any(maui.records(words)):
        raise TraceError(
            f"{path}: neither SWF ({swf.FIELDS} fields a line, between spaces), a Maui workload"
            f" trace ({maui.JOB_FIELDS} fields), a PBS accounting log, nor sacct's output with its"
            f" header ({sacct.COMMAND})"
        )
