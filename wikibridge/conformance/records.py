"""The checks of one record. They are stricter than the daemon, which reads what it can."""

import re
from collections import Counter
from typing import NamedTuple

from wikibridge.conformance.checks import Check
from wikibridge.conformance.evidence import quoted
from wikibridge.model import JobState, NodeState
from wikibridge.protocol import values
from wikibridge.protocol.escapes import split_unescaped, unescape
from wikibridge.protocol.fields import JOB_FIELDS, Field, Numbering, Place, Table

Problem = tuple[Check, str]

_NAME = re.compile(r"\s*+(?:X\..*|[\w.-]++)", re.DOTALL)
_AMOUNTS = (values.COUNT, values.SIZE, values.FREE, values.DURATION)
_COLONS_SEPARATE = frozenset(("ANET", "DNETWORK", "GEOMETRY", "CBSERVER", "CBTYPE"))
# Slurm's sched/wiki takes these from the account and from the comment.
_MAY_REPEAT = frozenset(("QOS", "RCLASS"))
_REQUIRED_OF_JOBS = ("UPDATETIME", "WCLIMIT", "TASKS", "QUEUETIME", "STARTTIME", "GNAME")
# What programs print for a value that they do not have.
_NO_VALUES = frozenset(("null", "(null)", "undefined", "None", "nil", "<nil>", "NaN"))
_LONE_BACKSLASH = re.compile(r"(?:[^\\]++|\\\W)*+\\\w")
_CACHED_ITEMS = 1 << 16


class _Item(NamedTuple):
    name: str
    """The field's own name, or empty if Maui would not find a field here."""
    value: object = None
    problems: tuple[Problem, ...] = ()


class RecordChecker:
    def __init__(self, table: Table, numbering: Numbering) -> None:
        self._table = table
        self._numbering = numbering
        self._items: dict[str, _Item] = {}

    def check(self, items: list[str]) -> list[Problem]:
        """`items` are a record's `FIELD=value` texts, with their escapes."""
        if len(self._items) > _CACHED_ITEMS:
            self._items.clear()
        problems: list[Problem] = []
        fields: dict[str, object] = {}
        for text in dict.fromkeys(items):
            item = self._items.get(text) or self._items.setdefault(text, self._read(text))
            problems += item.problems
            if item.name and fields.setdefault(item.name, item.value) != item.value:
                if item.name not in _MAY_REPEAT and self._table[item.name].place is not Place.EXTRA:
                    problems.append((Check.FIELD_ONCE, f"it gives {item.name} twice"))
        for text, times in Counter(items).items():
            if times > 1 and (name := self._items[text].name) and name not in _MAY_REPEAT:
                problems.append((Check.RECORD_FORM, f"it gives {name} twice"))
        return problems + self._missing(fields)

    def _missing(self, fields: dict[str, object]) -> list[Problem]:
        problems = [] if "STATE" in fields else [(Check.FIELD_STATE, "it has no STATE")]
        required: tuple[str, ...] = ("UPDATETIME",)
        if self._table is JOB_FIELDS:
            required = _REQUIRED_OF_JOBS
            if fields.get("STATE") in (JobState.COMPLETED, JobState.REMOVED):
                required += ("UNAME", "COMPLETETIME")
                required += ("EXITCODE",) * (fields["STATE"] is JobState.COMPLETED)
            elif "UNAME" not in fields:
                problems.append((Check.FIELD_USER, "it has no UNAME"))
        if missing := [name for name in required if name not in fields]:
            problems.append((Check.FIELD_REQUIRED, f"it has no {', '.join(missing)}"))
        return problems

    def _read(self, item: str) -> _Item:
        name, equals, text = item.partition("=")
        if not item.strip():
            return _Item("")
        if not (equals and _NAME.fullmatch(name)):
            return _Item("", None, ((Check.ESCAPE_SEMICOLON, f"{quoted(item)} is no field"),))
        name = name.strip()
        if name != name.upper() and not name.startswith("X."):
            return _Item("", None, ((Check.FIELD_NAMES, f"{quoted(name)} is not in upper case"),))
        field = self._table.find(name, self._numbering)
        if field is None or text in ("", "[NONE]", "[ANY]"):
            return _Item("")
        try:
            value = field.format.read(unescape(text))
        except ValueError as error:
            check = Check.FIELD_KNOWN_STATE if field.name == "STATE" else Check.FIELD_TYPES
            return _Item(field.name, text, ((check, f"{name}={quoted(text)} is {error}"),))
        return _Item(field.name, value, tuple(self._doubts(field, name, text, value)))

    def _doubts(self, field: Field, name: str, text: str, value: object) -> list[Problem]:
        """What is wrong with a value that can be read."""
        problems = []
        if isinstance(value, JobState | NodeState):
            if text.islower() or text.isupper():
                message = f"Maui does not know {quoted(text)}: write {text.capitalize()}"
                problems.append((Check.FIELD_KNOWN_STATE, message))
            if name != "STATE":
                problems.append((Check.FIELD_NAMES, "Maui finds STATE only under its name"))
        if field.name == "NAME" and self._table is JOB_FIELDS:
            problems.append((Check.FIELD_NAMES, "Maui takes NAME for the id: use JOBNAME"))
        if len(text) > 1 and text[0] == text[-1] == '"':
            problems.append((Check.FIELD_VALUES, f"the quotes become a part of {name}"))
        if text in _NO_VALUES:
            problems.append((Check.FIELD_VALUES, f"{name}={text} is read as text: leave it out"))
        if _LONE_BACKSLASH.match(text):
            problems.append((Check.ESCAPE_BACKSLASH, f"{name}={quoted(text)} loses a backslash"))
        if field.format in _AMOUNTS and isinstance(value, int) and value >> 31:
            problems.append(
                (Check.FIELD_VALUES, f"{name}={value} overflows in Maui; is its unit right?")
            )
        if field.format is values.TEXT and field.name not in _COLONS_SEPARATE:
            if split_unescaped(text, ":") != [text]:
                problems.append((Check.ESCAPE_COLON, f"{name}={quoted(text)} has a bare colon"))
        return problems
