"""What `wikibridge submit` asks of a queue.

A command's words, paths and variables are bytes, since nothing makes them valid UTF-8.
"""

import os
from typing import Annotated

from msgspec import Meta, Struct

from wikibridge.control.messages import Query
from wikibridge.model import Dependency

MAX_JOBS = 1_000_000
"""Unfinished jobs in one queue."""
MAX_AMOUNT = 2**31 - 1

Amount = Annotated[int, Meta(ge=0, le=MAX_AMOUNT)]
Positive = Annotated[int, Meta(ge=1, le=MAX_AMOUNT)]
Label = Annotated[str, Meta(max_length=255)]


class Program(Struct, frozen=True, omit_defaults=True):
    argv: Annotated[tuple[bytes, ...], Meta(min_length=1)]
    directory: bytes
    environment: tuple[tuple[bytes, bytes], ...] = ()
    umask: Annotated[int, Meta(ge=0, le=0o777)] = 0o077
    output: bytes = b""
    """Relative to the directory, with %j for the job's id. Empty for the default name."""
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


class Receipt(Struct, frozen=True):
    first: int
    last: int
    wclimit: int

    @property
    def ids(self) -> list[str]:
        return list(map(str, range(self.first, self.last + 1)))


class Wait(Query, frozen=True):
    """Answered with a `Result` once every job of the submission has finished.

    Until then it gets a `Trouble` for each new thing that may be holding the jobs up.
    """

    receipt: Receipt


class Failure(Struct, frozen=True):
    job: str
    why: str


class Trouble(Struct, frozen=True, tag=True):
    text: str


class Result(Struct, frozen=True, tag=True):
    failed: int
    failures: list[Failure]
    """The first few."""
