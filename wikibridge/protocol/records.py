"""Listings, `<count>#<record>#<record>`, and records, `<id>:<FIELD>=<value>;...`.

A listing is split into raw records that can be compared with those of the last poll, so that
only the changed ones need be parsed.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, TypeAlias

from wikibridge.protocol.errors import RecordError, RemoteProtocolError, excerpt
from wikibridge.protocol.escapes import escape, protect, split_unescaped, unescape, unprotect
from wikibridge.protocol.fields import Field, Numbering, Place, Table
from wikibridge.protocol.limits import MAX_ID_LENGTH, MAX_REQUESTS
from wikibridge.protocol.values import TEXT

Item: TypeAlias = tuple[Place, str, Any]
"""Where a field goes, under which key, and its value."""

CACHED_RECORD_SIZE = 1024
"""Longer records bypass the caches, which bounds the memory that those hold."""

_ID = re.compile(rb"(?:[^:\\]++|\\.)*+(?=:)", re.DOTALL)
_RECORD_START = re.compile(rb"(?:[^:;\\]++|\\.)++:\s*+[\w.]++=", re.DOTALL)
_LATER_REQUEST = re.compile(r"R([1-9][0-9]{0,8})\.(.*)")
_UPDATE_TIME = re.compile(rb"(?<!\\)[:;]\s*+(?:UPDATETIME|A1)=([0-9]{1,11})(?![0-9])")
_VERBATIM = "X."
_NOTHING: Item = (Place.NOWHERE, "", None)


def read_count(digits: bytes) -> int:
    """Read the number that a listing begins with."""
    digits = digits.strip()
    if not digits.isdigit() or len(digits) > 9:
        raise RemoteProtocolError(f"a listing must begin with a count, not {excerpt(digits)}")
    return int(digits)


def check_count(count: int, found: int) -> None:
    if count != found:
        raise RemoteProtocolError(f"the listing announces {count} records and holds {found}")


def split_listing(data: bytes) -> list[bytes]:
    """The raw records of a listing. A wrong count is an error: records may be missing."""
    records = data.split(b"#")
    if b"\\" in data:
        records = _rejoin_escaped(records)
    count = read_count(records.pop(0))
    if records and not records[-1].strip(b"\0 \r\n"):
        records.pop()
    if len(records) > count:
        records = _rejoin_fragments(records)
    check_count(count, len(records))
    return records


def _rejoin_escaped(pieces: list[bytes]) -> list[bytes]:
    """Undo the cuts at each `#` that follows an odd number of backslashes."""
    ends = [at for at, piece in enumerate(pieces[:-1]) if piece[-1:] == b"\\"]
    escaped = [at for at in ends if (len(pieces[at]) - len(pieces[at].rstrip(b"\\"))) % 2]
    records: list[bytes] = []
    done = 0
    # Consecutive positions, which belong to one record, are equally far from their own index.
    for _, run in groupby(enumerate(escaped), key=lambda pair: pair[1] - pair[0]):
        cuts = [at for _, at in run]
        records += pieces[done : cuts[0]]
        done = cuts[-1] + 2
        records.append(b"#".join(pieces[cuts[0] : done]))
    return records + pieces[done:]


def _rejoin_fragments(pieces: list[bytes]) -> list[bytes]:
    """Undo the cuts at a `#` that the peer forgot to escape, where no record follows it."""
    groups: list[list[bytes]] = []
    for piece in filter(None, pieces):
        if groups and not _RECORD_START.match(piece):
            groups[-1].append(piece)
        else:
            groups.append([piece])
    return [b"#".join(group) for group in groups]


def join_listing(records: Sequence[bytes]) -> bytes:
    return b"%d#%s" % (len(records), b"#".join(records))


def _split_id(record: bytes) -> tuple[str, int]:
    """A record's id, and where its fields begin."""
    found = _ID.match(record)
    if found is None or not found[0]:
        raise RecordError(f"the record {excerpt(record)} does not begin with <id>:")
    try:
        name = unescape(found[0].decode())
    except UnicodeDecodeError:
        raise RecordError(f"the id {excerpt(found[0])} is not UTF-8") from None
    if len(name) > MAX_ID_LENGTH:
        raise RecordError(f"the id {excerpt(name)} is longer than {MAX_ID_LENGTH} characters")
    return name, found.end() + 1


def record_id(record: bytes) -> str:
    """Raises RecordError."""
    return _split_id(record)[0]


def update_time(record: bytes) -> int:
    """A record's UPDATETIME, by the manager's clock; 0 if it has none."""
    found = _UPDATE_TIME.search(record)
    return int(found[1]) if found else 0


def split_record(record: bytes) -> tuple[str, list[str]]:
    """A record's id, and each `FIELD=value` with its escapes still in it."""
    name, start = _split_id(record)
    return name, split_unescaped(record[start:].decode(errors="replace"), ";")


def join_record(name: str, items: Iterable[str]) -> bytes:
    return f"{escape(name)}:{';'.join(items)};".encode(errors="replace")


def record_fields(record: bytes) -> list[tuple[str, str]]:
    """A record's fields as they were sent, uninterpreted but for their escapes."""
    parts = (item.partition("=") for item in split_record(record)[1])
    return [(name, unescape(value)) for name, _, value in parts]


def name_items(items: Iterable[str], table: Table, numbering: Numbering) -> list[str]:
    """Replace each `A<n>` and alias by the field's own name."""
    named = []
    for item in items:
        name, equals, value = item.partition("=")
        field = table.find(name, numbering)
        if field is None and table.find(name):
            name = _VERBATIM + name  # A number that only the other table has.
        named.append((field.name if field else name) + equals + value)
    return named


def read_item(item: str, table: Table) -> Item:
    """Interpret one `FIELD=value`. Raises ValueError.

    The key is an attribute for Place.RECORD, and otherwise the field's name. The value of a
    Place.REQUEST field comes with the index of its request.
    """
    name, equals, text = item.partition("=")
    if not equals:
        if item.strip("\0 \t\r\n"):
            raise ValueError(f"{excerpt(item)} is not FIELD=value")
        return _NOTHING
    field, request = table.find(name), 0
    if field is None:
        field, request = _find_in_later_request(name, table)
    if field is None:
        name = name.removeprefix(_VERBATIM) if name.startswith(_VERBATIM) else name.strip()
        return Place.EXTRA, unprotect(unescape(name)), unescape(text)
    if field.place is Place.EXTRA:
        return Place.EXTRA, field.name, unescape(text)
    if field.place is Place.NOWHERE or text in ("", "[NONE]", "[ANY]") or item == "QOS=0":
        return _NOTHING
    try:
        value = field.format.read(unescape(text))
    except ValueError as error:
        raise ValueError(f"{field.name}={excerpt(text)} is {error}") from None
    if field.place is Place.RECORD:
        return Place.RECORD, field.attribute, value
    return field.place, field.name, (request, value) if field.place is Place.REQUEST else value


class ItemCache(dict[str, Item]):
    """Most items recur, so records also come to share their strings and numbers.

    It is emptied when full: to keep the order of use, as `lru_cache` does, costs more.
    """

    def __init__(self, table: Table, most: int) -> None:
        self._table, self._most = table, most

    def __missing__(self, item: str) -> Item:
        if len(self) >= self._most:
            self.clear()
        known = self[item] = read_item(item, self._table)
        return known


def _find_in_later_request(name: str, table: Table) -> tuple[Field | None, int]:
    found = _LATER_REQUEST.fullmatch(name.strip())
    field = table.find(found[2]) if found else None
    if found is None or field is None or field.place is not Place.REQUEST:
        return None, 0
    if int(found[1]) >= MAX_REQUESTS:
        raise ValueError(f"it has more than {MAX_REQUESTS} requests")
    return field, int(found[1])


def write_item(field: Field, value: object) -> str:
    text = field.format.write(value)
    # The specification's QOS is a number, of which 0 is none.
    return "QOS=\\0" if field.name == "QOS" and text == "0" else f"{field.name}={text}"


def write_extra(name: str, value: str, table: Table) -> str:
    """Write an item of `extra`, marking a name that any reader could take for another field."""
    field = table.find(name)
    if field is None:
        plain = re.fullmatch(r"(?!A[0-9])\w+", name) and not name.startswith(table.standard_names)
    else:
        plain = field.name == name and field.place is Place.EXTRA
    if not plain:
        name = _VERBATIM + re.sub(r"[#\\]", r"\\\g<0>", protect(name))
    return f"{name}={TEXT.write(value)}"


def merge_records(old: bytes, new: bytes, table: Table, numbering: Numbering = "maui") -> bytes:
    """Lay a record from an incremental poll over the last one with its id.

    A whole record replaces the old, since leaving a field out is how it is cleared.
    """
    name, items = split_record(new)
    fields = _by_name(items, table, numbering)
    whole = ("STATE", "UNAME", "QUEUETIME") if table.kind == "job" else ("STATE", "CPROC")
    if all(required in fields for required in whole):
        return new
    earlier = _by_name(split_record(old)[1], table, numbering)
    if "TASKLIST" in fields:
        earlier.pop("SHARES", None)
    if fields.get("STATE", "").upper() in ("STATE=IDLE", "STATE=HOLD"):
        for stale in ("TASKLIST", "SHARES", "STARTTIME", "COMPLETETIME", "EXITCODE"):
            earlier.pop(stale, None)
    return join_record(name, (earlier | fields).values())


def _by_name(items: list[str], table: Table, numbering: Numbering) -> dict[str, str]:
    return {item.partition("=")[0]: item for item in name_items(items, table, numbering)}
