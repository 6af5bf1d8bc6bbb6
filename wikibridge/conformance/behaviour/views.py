"""Holds queries by time and by id to what a full listing says."""

import contextlib
import itertools
import math
from collections.abc import Collection, Iterator

import trio

from wikibridge.conformance.behaviour.differences import details, difference, is_present
from wikibridge.conformance.behaviour.history import History
from wikibridge.conformance.behaviour.neighbours import neighbours
from wikibridge.conformance.checks import Check
from wikibridge.conformance.findings import BreachError
from wikibridge.conformance.listings import ListedRecord, Listing, ListingChecker, data_of
from wikibridge.conformance.peer import Answer, Peer
from wikibridge.model import Job, Node
from wikibridge.protocol.codec import encode
from wikibridge.protocol.errors import RemoteProtocolError
from wikibridge.protocol.fields import JOB_FIELDS, Table
from wikibridge.protocol.messages import GetJobs, GetNodes
from wikibridge.protocol.records import merge_records, record_id, update_time

FUTURE = 300
"""Seconds by which an update time may be ahead of the manager's clock, as we know that."""
_IDS_AT_ONCE = 3
_DAY = 86400


def unknown_id(listing: Listing) -> str:
    return next(name for name in map(str, itertools.count(999_999_999, -1)) if name not in listing)


class Views:
    """The views of one table, nodes or jobs."""

    def __init__(
        self, table: Table, peer: Peer, checker: ListingChecker, history: History, no_ids: str
    ) -> None:
        """`no_ids` is a reason not to ask by id."""
        self.table = table
        self.marked: Listing = {}
        """The listing from which changes are counted."""
        self._peer, self._checker, self._history, self._no_ids = peer, checker, history, no_ids
        self._of_jobs = table is JOB_FIELDS
        self._query = GetJobs if self._of_jobs else GetNodes
        self._by_id = Check.QUERY_JOB_BY_ID if self._of_jobs else Check.QUERY_NODE_BY_ID
        self._offset: float | None = None
        self._since = 0
        self._takes_ids = False
        """It has answered a query by id with a record, so it cannot plead that it has none."""

    def learn_clock(self, listing: Listing) -> None:
        """The manager's clock has passed every update time that it lists."""
        if newest := max((entry.updated for entry in listing.values()), default=0):
            offset = newest - trio.current_time()
            self._offset = offset if self._offset is None else max(offset, self._offset)

    def earliest(self) -> int:
        """A time that the manager's clock has certainly reached."""
        if self._offset is None:
            return math.floor(self._peer.clock()) - 1
        return math.floor(min(self._peer.clock(), trio.current_time() + self._offset))

    def mark(self, listing: Listing, earliest: int) -> None:
        """Count changes from a listing that was asked for at that time."""
        self.marked, self._since = listing, max(1, earliest - 1)

    async def compare(self, first: Listing, wanted: Collection[str], *, thorough: bool) -> None:
        """Ask in each way, and then in full again; judge the records that have stayed as `first`.

        `wanted` are the ids to ask for, if they are listed. Raises BreachError if that full
        query fails.
        """
        answers = []
        for check, query in self._questions(first, wanted, thorough):
            if not self._peer.lost:
                with self._blaming(check):
                    answer = await self._peer.ask(encode(query))
                    answers.append((check, query, answer, self._records(answer)))
        if self._peer.lost:
            return
        last = self._checker.read(self.table, await self._peer.ask(encode(self._query())))
        steady = {
            name: entry
            for name, entry in first.items()
            if name in last and not difference(entry.value, last[name].value)
        }
        listed = first.keys() | last.keys()
        for check, query, answer, records in answers:
            self._history.findings.ran(check)
            self._takes_ids |= bool(query.ids and records)
            with self._blaming(check):
                self._judge_omissions(check, query, answer, records, steady)
                self._judge_records(check, query, answer, records, steady, listed)
                self._judge_details(query, answer, records, steady, last)
        self._judge_update_times(steady)
        if thorough and not (self._of_jobs or self._no_ids or self._slurm):
            unlisted = {name for *_, records in answers for name in records} - listed
            await self._ask_for_unlisted(tuple(sorted(unlisted)[:_IDS_AT_ONCE]))

    async def ask_for_neighbours(self, listing: Listing) -> None:
        """Look for records that only a query by id shows."""
        if self._takes_ids:
            await self._ask_for_unlisted(neighbours(listing))

    async def _ask_for_unlisted(self, names: tuple[str, ...]) -> None:
        """A node that has gone may leave a last record in queries by time, but not in one by id."""
        if not names or self._peer.lost:
            return
        with self._blaming(self._by_id):
            answer = await self._peer.ask(encode(self._query(0, names)))
            records = self._records(answer) if answer.reply.ok else {}
            found = [
                name
                for name in names
                if name in records
                if not self._of_jobs or is_present(self.read(records[name], None))
            ]
            if found:  # It may be new since the last full listing.
                listed = self._records(await self._peer.ask(encode(self._query())))
                for name in (name for name in found if name not in listed):
                    text = "is listed by id, and is not in a full listing"
                    shown = answer._replace(received=records[name])
                    self._fail(Check.VIEW_COMPLETE, name, text, shown)

    async def ask_for_unknown_job(self, listing: Listing) -> None:
        if self._peer.lost:
            return
        with self._blaming(Check.QUERY_UNKNOWN_JOB):
            name = unknown_id(listing)
            answer = await self._peer.ask(encode(GetJobs(0, (name,))))
            if (answer.reply.ok or self._takes_ids) and data_of(answer).strip(b"#\0 \r\n") != b"0":
                raise answer.breach(
                    Check.REPLY_LISTING, f"there is no job {name}, yet it lists one"
                )
            self._history.findings.ran(Check.QUERY_UNKNOWN_JOB)

    async def ask_by_odd_ids(self, listing: Listing) -> None:
        """Name ids that are nearly those of a record, and a record twice or with an escape."""
        name = next((name for name, entry in listing.items() if is_present(entry.value)), "")
        if not (name and self._takes_ids):
            return
        # The last is a key of every object in JavaScript.
        near = name[:-1], f"{name}0", f"{name}x", "ALLx", "ALL", "constructor"
        unknown = tuple(other for other in near if other and other not in listing)
        wanted = [
            *((encode(self._query(0, (other,))), set()) for other in unknown),
            (encode(self._query(0, (*unknown, name, name))), {name}),
        ]
        if name.isalnum():
            wanted.append((encode(self._query(0, (name,))).replace(b"=0:", b"=0:\\"), {name}))
        for query, due in wanted:
            with self._blaming(self._by_id):
                if not self._peer.lost:
                    answer = await self._peer.ask(query)
                    if wrong := self._records(answer).keys() ^ due:
                        text = "is left out" if min(wrong) in due else "was not asked for"
                        self._fail(self._by_id, min(wrong), text, answer)

    def _questions(
        self, listing: Listing, wanted: Collection[str], thorough: bool
    ) -> Iterator[tuple[Check, GetJobs | GetNodes]]:
        names = [name for name in wanted if name in listing] or [*listing][-_IDS_AT_ONCE:]
        newest = max((entry.updated for entry in listing.values()), default=0)
        if self._since:
            yield Check.VIEW_CHANGES, self._query(self._since)
        if thorough:
            # As text, the first of these is later than the present.
            for since in dict.fromkeys((9, max(1, newest - 1))):
                yield Check.QUERY_OLD_TIME, self._query(since)
            for since in dict.fromkeys((int(self._peer.clock()) + _DAY, newest + 1)):
                yield Check.QUERY_NEW_TIME, self._query(since)
        if self._no_ids or not names:
            reason = self._no_ids or f"no {self.table.kind} is listed"
            self._history.findings.skip(reason, self._by_id)
            return
        yield self._by_id, self._query(0, (names[0],))
        if thorough and len(names) > 1:
            # Slurm lists a record for an unknown job, which has a check of its own.
            unknown = [unknown_id(listing)] if self._of_jobs and not self._slurm else []
            yield self._by_id, self._query(0, (*names[:0:-1], *unknown, names[0]))
            yield self._by_id, self._query(max(1, newest - 1), tuple(names))

    @property
    def _slurm(self) -> bool:
        return self._checker.dialect.slurm

    def _records(self, answer: Answer) -> dict[str, bytes]:
        """Raises BreachError."""
        records = self._checker.split(self.table, answer)
        try:
            by_id = {record_id(record): record for record in records}
        except RemoteProtocolError as error:
            raise answer.breach(Check.RECORD_ID, str(error)) from None
        if len(by_id) < len(records):
            raise answer.breach(Check.RECORD_UNIQUE, "it lists an id twice")
        return by_id

    def _judge_omissions(
        self,
        check: Check,
        query: GetJobs | GetNodes,
        answer: Answer,
        records: dict[str, bytes],
        steady: Listing,
    ) -> None:
        if self._slurm and not (self._of_jobs or query.ids):
            return  # Its ids can be ranges.
        for name in query.ids or steady:
            if name in records or name not in steady:
                continue
            entry = steady[name]
            if check is Check.VIEW_CHANGES and (change := self._change(name, entry)):
                # With no word of its clock, the time that we asked with may be in its future.
                known = self._peer.tells_time or self._offset is not None
                broken = check if known else Check.QUERY_OLD_TIME
                self._fail(broken, name, f"has changed ({change}), and is left out", answer)
            elif not query.since:
                self._fail(check, name, "is asked for, and left out", answer)
                if self._takes_ids:
                    self._fail(Check.VIEW_AGREE, name, "is asked for, and left out", answer)
            elif entry.updated > query.since:
                mild = check if query.ids else Check.QUERY_OLD_TIME
                self._fail(mild, name, f"has UPDATETIME={entry.updated}, and is left out", answer)

    def _judge_records(
        self,
        check: Check,
        query: GetJobs | GetNodes,
        answer: Answer,
        records: dict[str, bytes],
        steady: Listing,
        listed: Collection[str],
    ) -> None:
        for name, record in records.items():
            entry = steady.get(name)
            if query.ids and name not in query.ids:
                self._fail(check, name, "is listed, and was not asked for", answer)
                return
            if entry and query.since and self._is_older(entry, record, query.since):
                self._fail(Check.QUERY_NEW_TIME, name, "last changed before that time", answer)
                if self._slurm:
                    return
            if self._slurm and query.since:
                continue  # It leaves out or mixes up fields, so the daemon never asks that way.
            earlier = self.marked.get(name, entry) if check is Check.VIEW_CHANGES else entry
            value = self.read(record, earlier if query.since else None)
            self._history.findings.ran(Check.VIEW_AGREE)
            if entry and entry.value and not value:
                self._fail(Check.VIEW_AGREE, name, "has a record that cannot be read", answer)
            elif entry and (how := difference(value, entry.value)):
                self._fail(
                    Check.VIEW_AGREE,
                    name,
                    f"differs from a full listing: {how}",
                    answer._replace(received=record),
                )
            elif name not in listed and is_present(value):
                self._fail(Check.VIEW_COMPLETE, name, "is not in a full listing", answer)

    def _judge_details(
        self,
        query: GetJobs | GetNodes,
        answer: Answer,
        records: dict[str, bytes],
        steady: Listing,
        last: Listing,
    ) -> None:
        for name, record in records.items():
            entry = steady.get(name)
            if entry and entry.raw == last[name].raw and not self._slurm:
                self._history.findings.ran(Check.VIEW_DETAILS)
                given = details(self.read(record, entry if query.since else None))
                for field, value in details(entry.value).items() if given else ():
                    if given.get(field) != value:
                        text = f"has another {field} than in a full listing"
                        self._fail(Check.VIEW_DETAILS, name, text, answer._replace(received=record))

    def _is_older(self, entry: ListedRecord, record: bytes, since: int) -> bool:
        # A manager may stamp each record as it writes it.
        updated = max(entry.updated, update_time(record))
        return 0 < updated < since or since > self._peer.clock() + FUTURE > updated

    def _judge_update_times(self, steady: Listing) -> None:
        check, limit = Check.VIEW_UPDATE_TIME, self._peer.clock() + FUTURE
        for name, entry in steady.items():
            earlier = self.marked.get(name)
            message = ""
            if entry.updated > limit:
                message = "is in the future"
            elif earlier and entry.updated < earlier.updated:
                message = f"was {earlier.updated}"
            elif earlier and entry.updated and (change := self._change(name, entry)):
                self._history.findings.ran(check)
                message = f"is from before a change: {change}" * (entry.updated <= self._since)
            if message:
                text = f"{self.table.kind} {name} has UPDATETIME={entry.updated}, which {message}"
                self._history.fail(check, text, name, query=encode(self._query()), record=entry.raw)

    def _change(self, name: str, entry: ListedRecord) -> str:
        earlier = self.marked.get(name)
        return difference(entry.value, earlier.value, ", was") if earlier else "it is new"

    def read(self, record: bytes, earlier: ListedRecord | None) -> Node | Job | None:
        """What a scheduler makes of a record that may hold only what changed since `earlier`."""
        if earlier and record == earlier.raw:
            return earlier.value
        with contextlib.suppress(RemoteProtocolError):
            if earlier:
                numbering = self._checker.dialect.numbering
                record = merge_records(earlier.raw, record, self.table, numbering)
            return next(iter(self._checker.parse(self.table, record).values()), None)
        return None

    def _fail(self, check: Check, name: str, text: str, answer: Answer) -> None:
        message = f"{self.table.kind} {name} {text}"
        self._history.fail(check, message, name, query=answer.sent, record=answer.received)

    @contextlib.contextmanager
    def _blaming(self, check: Check) -> Iterator[None]:
        try:
            yield
        except BreachError as breach:
            # If it cannot be reached, the query before this one did that.
            if breach.check is not Check.CONNECTION_OPENS:
                self._history.fail(check, str(breach), query=breach.sent, record=breach.received)
