"""What `submit`, `wait`, `tasks`, `retry` and the Python client ask of a queue.

A sweep is the tasks of one submission, and is named `s` with the id of its first job. A task is
run by a job. `Retry` gives the failed tasks new jobs, in a further submission to the same sweep.

A command's words, paths and variables are bytes, since nothing makes them valid UTF-8.
"""

import os
import re
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from wikibridge.control.messages import Query
from wikibridge.model import Dependency

MAX_JOBS = 1_000_000
"""Unfinished jobs in one queue."""
MAX_AMOUNT = 2**31 - 1
FAILURES_DESCRIBED = 10
MAX_LINES_SIZE = 128 << 20
"""Bytes in the lines of one sweep."""

Amount = Annotated[int, Meta(ge=0, le=MAX_AMOUNT)]
Positive = Annotated[int, Meta(ge=1, le=MAX_AMOUNT)]
Label = Annotated[str, Meta(max_length=255)]


def sweep_name(number: int) -> str:
    return f"s{number}"


def sweep_number(name: str) -> int:
    """Return 0 unless it is the name of a sweep."""
    return int(name[1:]) if re.fullmatch(r"s[1-9][0-9]{0,17}", name) else 0


class Program(Struct, frozen=True, omit_defaults=True):
    argv: Annotated[tuple[bytes, ...], Meta(min_length=1)]
    directory: bytes
    environment: tuple[tuple[bytes, bytes], ...] = ()
    umask: Annotated[int, Meta(ge=0, le=0o777)] = 0o077
    output: bytes = b""
    """Relative to the directory, with %j for the job's id and %i for its index; or empty."""
    errors: bytes = b""
    """Empty to share the output file."""

    def output_path(self, job: str) -> bytes:
        return self._path(self.output or b"wikibridge-%j.out", job)

    def errors_path(self, job: str) -> bytes:
        return self._path(self.errors, job) if self.errors else self.output_path(job)

    def _path(self, pattern: bytes, job: str) -> bytes:
        return os.path.join(self.directory, pattern.replace(b"%j", job.encode()))


class Submit(Query, frozen=True, omit_defaults=True):
    """Answered with a `Receipt` once the jobs are on disk."""

    program: Program
    count: Positive = 1
    procs: Positive = 1
    memory: Amount = 0
    wclimit: Amount = 0
    """0 for the default."""
    name: Label = ""
    account: Label = ""
    job_class: Label = ""
    qos: Label = ""
    reservation: Label = ""
    features: frozenset[Label] = frozenset()
    depends: tuple[Dependency, ...] = ()
    gpus: Amount = 0
    retries: Amount = 0
    max_fails: Amount = 0
    """0 for no limit."""
    indices: tuple[Amount, ...] = ()
    """One for each job; empty to count from 0."""
    lines: tuple[bytes, ...] = ()
    """One for each job, if any. It replaces `placeholder` in the words that `slots` names."""
    slots: frozenset[int] = frozenset()
    placeholder: Annotated[bytes, Meta(min_length=1)] = b"{}"
    upload: Label = ""
    """The name of an `Upload` that holds the indices and lines."""
    left_out: tuple[int, ...] = ()
    """In a retry of a range: the jobs of the sweep's other failed tasks, in ascending order."""

    def index(self, offset: int) -> int:
        return self.indices[offset] if self.indices else offset

    def program_of(self, offset: int) -> Program:
        """Return what the job at this place in the submission runs."""
        program = self.program
        if self.lines:
            argv = (
                word.replace(self.placeholder, self.lines[offset]) if place in self.slots else word
                for place, word in enumerate(program.argv)
            )
            program = replace(program, argv=tuple(argv))
        if program.output or program.errors:
            index = b"%d" % self.index(offset)
            output, errors = (it.replace(b"%i", index) for it in (program.output, program.errors))
            program = replace(program, output=output, errors=errors)
        return program


class Upload(Query, frozen=True):
    """More indices and lines for a coming `Submit`, as one request cannot hold many."""

    name: Label
    indices: tuple[Amount, ...]
    lines: tuple[bytes, ...]


class Retry(Query, frozen=True):
    """Queue the failed tasks of a finished sweep again. Answered with a `Receipt`."""

    sweep: Label
    environment: tuple[tuple[bytes, bytes], ...]
    wclimit: Amount = 0
    """This and the next are 0 to stay as they were."""
    memory: Amount = 0
    max_fails: Amount = 0
    """The sweep's own would stop each retry at the same tasks."""
    spans: tuple[tuple[int, int, Annotated[int, Meta(ge=1)]], ...] | None = None
    """The start, stop and step of each range of indices that is meant. None for all."""

    def wants(self, index: int) -> bool:
        return self.spans is None or any(index in range(*span) for span in self.spans)


class Receipt(Struct, frozen=True):
    first: int
    last: int
    wclimit: int
    sweep: str

    @property
    def ids(self) -> list[str]:
        return list(map(str, range(self.first, self.last + 1)))


class Wait(Query, frozen=True):
    """Answered with a `Result` once the sweep or job has finished.

    Until then it gets its `Progress`, and a `Trouble` for each new thing that may hold it up.
    """

    name: Label


class ListTasks(Query, frozen=True):
    """Answered with lists of the `Task`s of a sweep, or with the task that a job runs."""

    name: Label
    only_failed: bool = False


class Task(Struct, frozen=True, gc=False):
    """A task, and its latest job. On the socket, its three texts are percent-encoded bytes."""

    index: int
    job: str
    state: Literal["waiting", "running", "succeeded", "failed"]
    argument: str | None
    """Its line, if the sweep has lines."""
    exit_code: int | None
    failure: str
    output: str
    error: str


class Failure(Struct, frozen=True):
    job: str
    why: str
    exit_code: int | None = None


class Trouble(Struct, frozen=True, tag=True):
    text: str


class Progress(Struct, frozen=True, tag=True):
    """Counts of tasks. Those that have failed are among the finished."""

    total: int
    finished: int
    failed: int


class Result(Struct, frozen=True, tag=True):
    total: int
    failed: int
    failures: list[Failure]
    """The first few."""
