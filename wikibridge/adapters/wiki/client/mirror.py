"""Remembers a manager's records as bytes, so that only those that change are parsed."""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import filterfalse
from typing import ClassVar, Generic, TypeVar

import structlog
import trio
from msgspec.structs import replace

from wikibridge.adapters.tracker import Tracker
from wikibridge.adapters.wiki.client.cursor import Cursor
from wikibridge.model import Job, JobState, Node, NodeState
from wikibridge.protocol.errors import RecordError
from wikibridge.protocol.fields import JOB_FIELDS, NODE_FIELDS, Table
from wikibridge.protocol.hosts import limit_ranges
from wikibridge.protocol.limits import MAX_HOSTS
from wikibridge.protocol.records import join_record, merge_records, record_id, split_record

T = TypeVar("T", Node, Job)
_GROWTH = 20_000
_RECORDS_PER_TURN = 1000
_NAMELESS = ""
_ESSENTIAL = ("STATE=", "UNAME=", "GNAME=", "QUEUETIME=", "EXITCODE=")
_TWICE = "it is listed twice"
_MAYBE_RANGE = re.compile(rb"\[[^A-Za-z]")

JOB_RANGES = 2**20
"""Names that the ranges in all of a manager's jobs may stand for."""
SPARE_HOSTS = 1024
SMALL_RANGES = 64
"""A job may always have this many, so that some jobs cannot shut out all others."""


class Mirror(ABC, Generic[T]):
    """A bad record leaves its node or job as it was last seen, but closed to new starts.

    Other tasks run while it reads many records, but it takes one lot at a time, and all of it.
    """

    fields: ClassVar[Table]
    whole: ClassVar[tuple[bytes, ...]]
    """A record that lacks one of these may hold only what changed."""

    def __init__(self, manager: str, tracker: Tracker, parse: Callable[[bytes], Sequence[T]]):
        self.cursor = Cursor()
        self.problems: dict[str, str] = {}
        """Why each record that is set aside is, by its id."""
        self._logger = structlog.get_logger().bind(manager=manager)
        self._tracker = tracker
        self._parse: Callable[[bytes], Sequence[T]] = parse
        self._ids: dict[bytes, tuple[str, ...]] = {}
        self._records: dict[str, bytes] = {}
        self._ranges: dict[bytes, int] = {}
        """How many names the ranges in a record stand for: a few bytes can cost megabytes."""
        self._in_ranges = 0
        self._nameless = self._last_full_size = 0
        self._shielded: set[str] = set()
        self._pushed: set[str] = set()
        """The ids that were pushed since the last query left."""

    @property
    def overgrown(self) -> bool:
        """Only a full listing shows which finished jobs the manager, and so we, can forget."""
        return len(self._ids) > 2 * self._last_full_size + _GROWTH

    def ask(self, *, full: bool) -> int:
        """Return the time for a query that leaves now."""
        self._pushed.clear()
        return self.cursor.since(full=full or self.overgrown)

    def reread(self) -> None:
        """Parse every record of the next listing, which must be full, again."""
        self._shielded.update(self._records, self.problems)
        self._ids, self._records, self._ranges, self._in_ranges = {}, {}, {}, 0
        self.problems.clear()
        self.cursor.invalidate()

    async def take(
        self, records: Sequence[bytes], since: int, began: float, stamp: int | None = None
    ) -> bool:
        """Take the answer to a query. Return False if a full one is needed to understand it."""
        understood = self.cursor.answered(since, began, stamp, len(records), len(self._ids))
        crossed = {name: self._records[name] for name in self._pushed if name in self._records}
        if since:
            understood &= await self.update(records)
        else:
            await self._replace(records)
        # A listing may have been written before a push that overtook it.
        for name, record in crossed.items():
            if name not in self._records and name not in self.problems:
                self._take(record, once=False)
        return understood and all(self._records.get(name) == crossed[name] for name in crossed)

    async def _replace(self, records: Sequence[bytes]) -> None:
        """Take a full listing: whatever it leaves out is gone."""
        listed, self._last_full_size = set(records), len(records)
        missing = self._shielded | self.problems.keys()
        for record in list(filterfalse(listed.__contains__, self._ids)):
            missing.update(self._forget(record))
        fresh = [] if len(listed) == len(self._ids) else self._unknown(records)
        del listed
        present: list[str] = []
        for count, record in enumerate(fresh, 1):
            if record not in self._ids:
                present += self._take(record, once=True)
            if not count % _RECORDS_PER_TURN:
                await trio.lowlevel.cancel_shielded_checkpoint()
        self.cursor.saw(fresh)
        missing.difference_update(present)
        self._drop_missing(missing, present.count(_NAMELESS))

    async def update(self, records: Sequence[bytes], *, pushed: bool = False) -> bool:
        """Take some records, in order, leaving the others as they are."""
        understood = True
        fresh = []
        for record in records:
            if record in self._ids:
                continue
            fresh.append(record)
            if not len(fresh) % _RECORDS_PER_TURN:
                await trio.lowlevel.cancel_shielded_checkpoint()
            if -1 in map(record.find, self.whole):
                record, complete = self._complete(record)
                if not complete and not pushed:
                    understood = False
                    continue
            ids = self._take(record, once=False)
            if pushed:
                self._pushed.update(ids)
            if _NAMELESS in ids:
                self.cursor.invalidate()
        self.cursor.saw(fresh)
        return understood

    def _unknown(self, records: Sequence[bytes]) -> list[bytes]:
        return list(filterfalse(self._ids.__contains__, records))

    def _complete(self, record: bytes) -> tuple[bytes, bool]:
        try:
            earlier = self._records.get(record_id(record))
        except RecordError:
            return record, True
        if earlier is None:
            return record, self.whole[0] in record
        return merge_records(earlier, record, self.fields), True

    def _take(self, record: bytes, *, once: bool) -> tuple[str, ...]:
        """Return the ids that the record speaks for. `once` if each may be listed only once."""
        try:
            values = self._read(record)
        except RecordError as error:
            if error.record_id:
                self._salvage(record)
            self._set_aside(error.record_id, str(error))
            return (error.record_id,)
        ids = tuple(map(self._id, values))
        self._ids[record] = ids
        for name, value in zip(ids, values, strict=True):
            earlier = self._records.get(name)
            if earlier is not None and once:
                self._take_second(name, value, record)
                continue
            if earlier is not None and earlier != record:
                self._forget(earlier)
            self._records[name] = record
            self._put(value)
            if self.problems and not (once and self.problems.get(name) == _TWICE):
                self.problems.pop(name, None)
        return ids

    def _read(self, record: bytes) -> Sequence[T]:
        if not _MAYBE_RANGE.search(record):
            return self._parse(record)
        self._in_ranges -= self._ranges.pop(record, 0)
        with limit_ranges(self._room_for_ranges()) as allowance:
            values = self._parse(record)
        self._ranges[record] = allowance.spent
        self._in_ranges += allowance.spent
        return values

    def _take_second(self, name: str, value: T, record: bytes) -> None:
        self._forget(record)
        if isinstance(value, Job) and value.placement:
            self._put(value)
        self._set_aside(name, _TWICE)

    def _set_aside(self, name: str, cause: str) -> None:
        if name in self._records:
            self._forget(self._records[name])
        if name not in self.problems or (name and self.problems[name] != cause):
            self._logger.warning("bad record ignored", kind=self.fields.kind, id=name, cause=cause)
        self.problems[name] = cause
        self._close(name, f"its record from the resource manager cannot be read: {cause}")

    def _forget(self, record: bytes) -> tuple[str, ...]:
        ids = self._ids.pop(record, ())
        if self._ranges:
            self._in_ranges -= self._ranges.pop(record, 0)
        for name in ids:
            if self._records.get(name) == record:
                del self._records[name]
        return ids

    def _drop_missing(self, missing: set[str], nameless: int) -> None:
        """What goes missing just as a record loses its id may be that record."""
        missing.difference_update([name for name in missing if name in self._records])
        if nameless <= self._nameless:
            self._shielded = missing & self._shielded if nameless else set()
        else:
            self._shielded = set(missing)
        self._nameless = nameless
        for name in sorted(missing):
            if name in self._shielded:
                self._close(name, "the resource manager lists a record with no readable id")
            else:
                self.problems.pop(name, None)
                self._drop(name)
        for name in self.problems.keys() & self._records.keys():
            del self.problems[name]

    @abstractmethod
    def _salvage(self, record: bytes) -> None:
        """Take what is still certain from a record that cannot be read whole."""

    @abstractmethod
    def _room_for_ranges(self) -> int: ...

    @abstractmethod
    def _id(self, value: T) -> str: ...

    @abstractmethod
    def _put(self, value: T) -> None: ...

    @abstractmethod
    def _drop(self, name: str) -> None: ...

    @abstractmethod
    def _close(self, name: str, why: str) -> None:
        """Keep starts away from what is known by this name."""


class NodeMirror(Mirror[Node]):
    fields = NODE_FIELDS
    whole = (b"CPROC=", b"STATE=")

    def _salvage(self, record: bytes) -> None:
        """Nothing: the node is closed whatever its state."""

    def _room_for_ranges(self) -> int:
        return MAX_HOSTS - self._in_ranges

    def _id(self, value: Node) -> str:
        return value.name

    def _put(self, value: Node) -> None:
        self._tracker.put_node(value)

    def _drop(self, name: str) -> None:
        self._tracker.drop_node(name)

    def _close(self, name: str, why: str) -> None:
        if node := self._tracker.nodes.get(name):
            self._put(replace(node, state=NodeState.UNKNOWN, note=why))


class JobMirror(Mirror[Job]):
    fields = JOB_FIELDS
    whole = (b"UNAME=", b"QUEUETIME=", b"STATE=")

    def _salvage(self, record: bytes) -> None:
        """A new job can be shown with its cause, and one that has ended can free its nodes."""
        with contextlib.suppress(RecordError):
            name, items = split_record(record)
            [bare] = self._parse(join_record(name, (i for i in items if i.startswith(_ESSENTIAL))))
            known = self._tracker.jobs.get(bare.id)
            if not known and bare.state in (JobState.IDLE, JobState.HOLD):
                self._put(replace(bare, state=JobState.IDLE))
            elif known and bare.state.finished:
                self._put(replace(known, state=bare.state, exit_code=bare.exit_code))

    def _room_for_ranges(self) -> int:
        """Twice the nodes, since a job may list them both as asked for and as given."""
        nodes = len(self._tracker.nodes) or MAX_HOSTS
        return max(SMALL_RANGES, min(JOB_RANGES - self._in_ranges, 2 * nodes + SPARE_HOSTS))

    def _id(self, value: Job) -> str:
        return value.id

    def _put(self, value: Job) -> None:
        self._tracker.put_job(value)

    def _drop(self, name: str) -> None:
        self._tracker.drop_job(name)

    def _close(self, name: str, why: str) -> None:
        job = self._tracker.jobs.get(name)
        if job and job.state is JobState.IDLE:
            self._put(replace(job, blocked=why))
