"""Node records, to and from the model."""

import re
from typing import Any

from msgspec.structs import replace

from wikibridge.model import Node, NodeState
from wikibridge.protocol import records
from wikibridge.protocol.errors import RecordError, RemoteProtocolError
from wikibridge.protocol.fields import NODE_FIELDS, Numbering, Place
from wikibridge.protocol.hosts import expand_hosts

_RANGE_ID = re.compile(rb"[^:\\\[]*+\[[0-9]")
_DEFAULTS = Node("")
_OPTIONAL = tuple(
    field
    for field in NODE_FIELDS
    if field.place is Place.RECORD and field.name not in ("STATE", "CPROC")
)


def _read_item(item: str) -> records.Item:
    return records.read_item(item, NODE_FIELDS)


_read_cached_item = records.ItemCache(NODE_FIELDS, 4096).__getitem__


def parse_node(record: bytes, numbering: Numbering = "maui") -> Node:
    """Read a whole record. Raises RecordError."""
    name, items = records.split_record(record)
    if numbering != "maui":
        items = records.name_items(items, NODE_FIELDS, numbering)
    read = _read_cached_item if len(record) <= records.CACHED_RECORD_SIZE else _read_item
    values: dict[str, Any] = {"state": NodeState.DOWN}
    extra = []
    silent = False
    try:
        for place, key, value in map(read, items):
            if place is Place.RECORD:
                values[key] = value
            elif place is Place.EXTRA:
                extra.append((key, value))
            elif key == "SILENT":
                silent = value
    except ValueError as error:
        raise RecordError(str(error), name) from None
    if silent:
        values["state"] = NodeState.UNKNOWN
    if values.get("speed") == 0:
        del values["speed"]
    return Node(name, extra=tuple(extra), **values)


def parse_nodes(record: bytes, numbering: Numbering = "maui") -> list[Node]:
    """The nodes of a record, whose id may be a range. Raises RecordError."""
    node = parse_node(record, numbering)
    return spread_node(node, node.name) if _RANGE_ID.match(record) else [node]


def spread_node(node: Node, names: str) -> list[Node]:
    """A copy of the node for each name in a range. Raises RecordError."""
    try:
        return [replace(node, name=name) for name in expand_hosts(names)]
    except RemoteProtocolError as error:
        raise RecordError(str(error), names) from None


def format_node(node: Node, updated: int = 0) -> bytes:
    """Write a record that `parse_node` reads as the same node, and that Maui can read."""
    silent = node.state is NodeState.UNKNOWN
    items = [
        "STATE=Down;SILENT=TRUE" if silent else f"STATE={node.state}",
        f"UPDATETIME={updated}",
        f"CPROC={node.procs}",
    ]
    if node.classes:
        # Without this, Maui defers every job that names a class.
        free = node.procs if node.free_procs is None else node.free_procs
        slots = tuple((name, min(count, free)) for name, count in node.classes)
        items.append(records.write_item(NODE_FIELDS["ACLASS"], slots))
    for field in _OPTIONAL:
        value = getattr(node, field.attribute)
        if value != getattr(_DEFAULTS, field.attribute):
            items.append(records.write_item(field, value))
    items += [records.write_extra(name, value, NODE_FIELDS) for name, value in node.extra]
    record = records.join_record(node.name, items)
    return record.replace(b"[", b"\\[", 1) if _RANGE_ID.match(record) else record
