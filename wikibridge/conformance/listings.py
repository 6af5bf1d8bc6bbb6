"""The checks of a listing of nodes or jobs."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from wikibridge.conformance.checks import MUST, Check
from wikibridge.conformance.findings import BreachError, Findings
from wikibridge.conformance.peer import Answer
from wikibridge.conformance.records import Problem, RecordChecker
from wikibridge.model import Job, Node
from wikibridge.protocol.codec import listing_of
from wikibridge.protocol.dialects import AmbiguousListingError, Dialect
from wikibridge.protocol.errors import RemoteProtocolError
from wikibridge.protocol.fields import JOB_FIELDS, NODE_FIELDS, Table
from wikibridge.protocol.records import split_record, update_time

MAX_RECORDS = 500_000
MAX_ITEMS = 10_000_000
"""Fields, and hosts that ranges stand for, in all the different records of one run."""

_BARE_HASH = re.compile(rb"(?:[^#\\]++|\\.)*+#", re.DOTALL)
_OF_EVERY_RECORD = tuple(one for one in Check if one.group in ("record", "field"))
ESCAPES = {
    "#": Check.ESCAPE_HASH,
    ";": Check.ESCAPE_SEMICOLON,
    ":": Check.ESCAPE_COLON,
    "\\": Check.ESCAPE_BACKSLASH,
}


class ListedRecord(NamedTuple):
    raw: bytes
    updated: int
    value: Node | Job | None
    """None if it cannot be read."""


Listing = dict[str, ListedRecord]


class ListingChecker:
    """Checks each different record once, in whichever listings it comes."""

    def __init__(self, dialect: Dialect, findings: Findings) -> None:
        self.dialect = dialect
        self._findings = findings
        self._checkers = {
            table: RecordChecker(table, dialect.numbering) for table in (NODE_FIELDS, JOB_FIELDS)
        }
        self._seen: dict[tuple[Table, bytes], list[tuple[str, ListedRecord]]] = {}
        self._items = 0

    def split(self, table: Table, answer: Answer) -> list[bytes]:
        """Raises BreachError."""
        data = data_of(answer)
        if data.count(b"#") > MAX_RECORDS:
            raise answer.breach(Check.REPLY_COUNT, f"conform reads {MAX_RECORDS:,} records at most")
        split = self.dialect.split_jobs if table is JOB_FIELDS else self.dialect.split_nodes
        try:
            return split(data)
        except AmbiguousListingError as error:
            raise answer.breach(Check.ESCAPE_HASH, f"users' text makes {error}") from None
        except RemoteProtocolError as error:
            raise answer.breach(Check.REPLY_COUNT, str(error)) from None

    def read(self, table: Table, answer: Answer) -> Listing:
        """Check the answer to a poll. Raises BreachError if it holds no records to check."""
        records = self.split(table, answer)
        self._findings.ran(Check.REPLY_LISTING, Check.REPLY_COUNT)
        return self.read_records(table, records, answer.sent)

    def read_records(
        self, table: Table, records: Sequence[bytes], sent: bytes, *, unique: bool = True
    ) -> Listing:
        if records:
            self._findings.ran(*_OF_EVERY_RECORD)
        listing: Listing = {}
        for raw in records:
            if (table, raw) not in self._seen:
                self._seen[table, raw] = self._check(table, raw, sent)
            for name, entry in self._seen[table, raw]:
                if unique and name in listing:
                    message = f"{table.kind} {name} is listed twice"
                    both = listing[name].raw + b"#" + raw
                    self._findings.fail(Check.RECORD_UNIQUE, message, sent, both)
                    break
                listing[name] = entry
        return listing

    def _check(self, table: Table, raw: bytes, sent: bytes) -> list[tuple[str, ListedRecord]]:
        self._spend(raw.count(b";"), sent, raw)
        try:
            name, items = split_record(raw.rstrip(b"\0"))
            if ";" in name and not raw.partition(b";")[0].endswith(b"\\"):
                raise RemoteProtocolError("a record begins with a field")
        except RemoteProtocolError as error:
            self._findings.fail(Check.RECORD_ID, str(error), sent, raw)
            return []
        for found in set(re.findall(rb"\\([#;:\\])", raw)):
            self._findings.ran(ESCAPES[found.decode()])
        problems = self._checkers[table].check(items) + _check_form(raw)
        read: dict[str, Node | Job | None] = {name: None}
        try:
            read = self.parse(table, raw)
        except RemoteProtocolError as error:
            if not any(check.level == MUST for check, _ in problems):
                problems.append((Check.FIELD_TYPES, str(error)))
        if [*read] != [name]:
            problems.append((Check.RECORD_FORM, "Maui takes a range for the name of one node"))
        for check, message in problems:
            self._findings.fail(check, f"{table.kind} {name}: {message}", sent, raw)
        self._spend(sum(map(_hosts, read.values())), sent, raw)
        updated = update_time(raw)
        return [(name, ListedRecord(raw, updated, value)) for name, value in read.items()]

    def parse(self, table: Table, raw: bytes) -> dict[str, Node | Job | None]:
        """Read a record without checking it. Raises RemoteProtocolError."""
        if table is NODE_FIELDS:
            return {node.name: node for node in self.dialect.parse_nodes(raw)}
        job = self.dialect.parse_job(raw)
        return {job.id: job}

    def _spend(self, items: int, sent: bytes, raw: bytes) -> None:
        self._items += items
        if self._items > MAX_ITEMS:
            message = f"conform reads {MAX_ITEMS:,} fields and hosts at most"
            raise BreachError(Check.REPLY_LISTING, message, sent, raw)


def data_of(answer: Answer) -> bytes:
    """The listing in an answer. Raises BreachError."""
    try:
        return listing_of(answer.reply)
    except RemoteProtocolError as error:
        raise answer.breach(Check.REPLY_LISTING, str(error)) from None


def _check_form(raw: bytes) -> list[Problem]:
    problems = []
    if b"#" in raw and _BARE_HASH.match(raw):
        problems.append((Check.ESCAPE_HASH, "Maui ends the record at its bare #"))
    text = raw.rstrip(b"\0 \r\n")
    if not text.endswith(b";"):
        problems.append((Check.RECORD_FORM, "its last field has no ;"))
    elif (len(text) - 1 - len(text[:-1].rstrip(b"\\"))) % 2:
        problems.append((Check.ESCAPE_BACKSLASH, "a backslash swallows the ; of its last field"))
    if not raw.isascii() and raw.decode(errors="ignore").encode() != raw:
        problems.append((Check.RECORD_FORM, "it is not UTF-8"))
    return problems


def _hosts(value: Node | Job | None) -> int:
    if not isinstance(value, Job):
        return 1
    named = (len(request.hosts) + len(request.excluded_hosts) for request in value.requests)
    return len(value.placement) + sum(named)
