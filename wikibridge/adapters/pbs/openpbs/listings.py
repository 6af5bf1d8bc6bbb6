"""Reads OpenPBS's JSON listings, which a user's text can make invalid."""

import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import msgspec

_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_RECORD_START = b'\n        "'
_RECORD_END = b"\n        }"
_LINE = re.compile(r'^( *")(.*?)":(.*?)(,?)$', re.MULTILINE)


def record_name(record: bytes) -> str:
    return record[1 : record.find(b'"', 1)].decode(errors="replace")


def epoch(date: str) -> str:
    """Read `Sat Jan  2 09:47:49 2027`. The commands run with their time zone set to UTC."""
    _, month, day, clock, year = date.split()
    hour, minute, second = map(int, clock.split(":"))
    moment = datetime(int(year), _MONTHS.index(month) + 1, int(day), hour, minute, second, 0, UTC)
    return str(int(moment.timestamp()))


def records(output: bytes, section: str) -> Iterator[bytes]:
    """Cut out each `"name":{...}` of a section, which is missing if there are none."""
    try:
        document = msgspec.json.decode(output, type=dict[str, msgspec.Raw])
        bodies = msgspec.json.decode(document.get(section, b"{}"), type=dict[str, msgspec.Raw])
    except ValueError:
        yield from _records_by_layout(output)
        return
    if section not in document and "pbs_version" not in document:
        raise ValueError("it is not a listing")
    for name, body in bodies.items():
        yield b'"%b":%b' % (name.encode(), body)


def _records_by_layout(output: bytes) -> Iterator[bytes]:
    """A job named `1.` or `nan` makes the JSON invalid, but its lines and indents still hold."""
    if not output[-100:].rstrip().endswith(_RECORD_END + b"\n    }\n}"):
        raise ValueError("it is not a whole JSON document")
    end = 0
    while (start := output.find(_RECORD_START, end)) >= 0:
        end = output.index(_RECORD_END, start) + len(_RECORD_END)
        yield output[start:end].lstrip()


def attributes_of(record: bytes) -> dict[str, str]:
    body = record.decode(errors="replace").partition('":')[2]
    try:
        tree = _load(body)
    except ValueError:
        tree = _load(_LINE.sub(_mend, body))
    attributes = {}
    for name, value in tree.items():
        if not isinstance(value, dict):
            attributes[name] = ",".join(value) if isinstance(value, list) else str(value)
        elif name != "Variable_List":
            attributes |= {f"{name}.{key}": str(item) for key, item in value.items()}
    return attributes


def _load(text: str) -> Any:
    """Numbers stay text, since a job named `1e5` is printed as one."""
    return json.loads(text, parse_int=str, parse_float=str, parse_constant=str, strict=False)


def _mend(line: re.Match[str]) -> str:
    """Quote a name or value afresh, taking it literally if it is not JSON."""
    indent, name, value, comma = line.groups()
    if value not in ("{", "["):
        try:
            _load(value)
        except ValueError:
            value = json.dumps(value.removeprefix('"').removesuffix('"'))
    return f"{indent[:-1]}{json.dumps(name)}:{value}{comma}"
