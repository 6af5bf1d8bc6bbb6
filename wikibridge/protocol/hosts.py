"""Host ranges such as `n[01-04,07]`, and task lists such as `n1:n1:n2` or `n[1-4]*2`."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import groupby, product

from wikibridge.model import Counts
from wikibridge.protocol.errors import RemoteProtocolError, excerpt
from wikibridge.protocol.escapes import protect, unprotect
from wikibridge.protocol.limits import MAX_COUNT, MAX_HOSTS, MAX_ID_LENGTH

_NOT_PLAIN = re.compile(r"[][*,% ]")
_ITEM = re.compile(r"(?:[^:,\[]++|\[[^\]]*+\]?)++")
_BRACKETS = re.compile(r"\[([^\[\]]*+)\]")
_SPAN = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_TIMES = re.compile(r"[0-9]{1,9}")
_NUMBERED = re.compile(r"(?s)(.*[^0-9]|)([0-9]{1,18})")


@dataclass
class Allowance:
    names: int
    spent: int = 0


_ALLOWANCE: ContextVar[Allowance | None] = ContextVar("allowance", default=None)


@contextmanager
def limit_ranges(names: int) -> Iterator[Allowance]:
    """Limit the names that all the ranges read within the block may stand for together."""
    token = _ALLOWANCE.set(allowance := Allowance(names))
    try:
        yield allowance
    finally:
        _ALLOWANCE.reset(token)


def expand_hosts(text: str, limit: int = MAX_HOSTS) -> list[str]:
    """The names in a list of names and ranges that commas or colons separate, in its order.

    Raises RemoteProtocolError, before it does the work, if there are more than `limit`.
    """
    names: list[str] = []
    for item in _ITEM.findall(text):
        if item := item.strip(" "):
            names += _expand(item, limit - len(names), limit)
    return names


def _expand(item: str, room: int, limit: int) -> list[str]:
    pieces = _BRACKETS.split(item)
    literals = pieces[::2]
    if any("[" in literal or "]" in literal for literal in literals):
        raise RemoteProtocolError(f"the brackets in {excerpt(item)} do not match")
    groups = [[_read_span(span) for span in group.split(",")] for group in pieces[1::2]]
    count, length = 1, len(unprotect("".join(literals)))
    for spans in groups:
        count = min(count * sum(len(numbers) for numbers, _ in spans), room + 1)
        length += max(max(width, len(str(numbers[-1]))) for numbers, width in spans)
    if count > room:
        raise RemoteProtocolError(f"with {excerpt(item)} the list has more than {limit} hosts")
    if length > MAX_ID_LENGTH:
        raise RemoteProtocolError(f"{excerpt(item)} is longer than {MAX_ID_LENGTH} characters")
    if groups and (allowance := _ALLOWANCE.get()):
        if allowance.spent + count > allowance.names:
            raise RemoteProtocolError(
                f"{excerpt(item)} takes its resource manager past the limit on hosts in ranges"
            )
        allowance.spent += count
    choices = [[unprotect(literals[0])]]
    for spans, literal in zip(groups, map(unprotect, literals[1:]), strict=True):
        choices.append([f"{n:0{width}}{literal}" for numbers, width in spans for n in numbers])
    return ["".join(parts) for parts in product(*choices)]


def _read_span(text: str) -> tuple[range, int]:
    """The numbers of `08-12`, and the width that they are padded to."""
    found = _SPAN.fullmatch(text.strip())
    numbers = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
    if not (found and numbers):
        raise RemoteProtocolError(f"{excerpt(text)} is not a number or a rising range of numbers")
    return numbers, len(found[1])


def compress_hosts(names: Iterable[str]) -> str:
    """Write names as ranges that commas separate. Their order is kept."""
    items = []
    for prefix, run in groupby(map(_split_number, names), key=lambda parts: parts[0]):
        numbers = [number for _, number in run]
        if len(numbers) == 1 or not all(numbers):
            items += [protect(prefix + number) for number in numbers]
        else:
            items.append(f"{protect(prefix)}[{_write_spans(numbers)}]")
    return ",".join(items)


def _split_number(name: str) -> tuple[str, str]:
    found = _NUMBERED.fullmatch(name)
    return (found[1], found[2]) if found else (name, "")


def _write_spans(numbers: list[str]) -> str:
    spans: list[list[str]] = []
    for number in numbers:
        if spans and number == f"{int(spans[-1][1]) + 1:0{len(spans[-1][0])}}":
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ",".join(first if first == last else f"{first}-{last}" for first, last in spans)


def parse_task_list(text: str) -> Counts:
    """Each node of a task list with its number of tasks, in order of first mention."""
    if not _NOT_PLAIN.search(text):
        if ":" not in text and 0 < len(text) <= MAX_ID_LENGTH:
            return ((text, 1),)
        plain = Counter(text.split(":"))
        plain.pop("", None)
        if plain.total() <= MAX_HOSTS and max(map(len, plain), default=0) <= MAX_ID_LENGTH:
            return tuple(plain.items())
    tasks: dict[str, int] = {}
    expanded = 0
    for item, mentions in Counter(_ITEM.findall(text)).items():
        hosts, star, times = item.strip(" ").partition("*")
        if star and not (hosts and _TIMES.fullmatch(times) and int(times)):
            raise RemoteProtocolError(f"{excerpt(item)} is not <hosts>*<tasks on each>")
        names = _expand(hosts, MAX_HOSTS - expanded, MAX_HOSTS) if hosts else []
        expanded += len(names)
        for name in names:
            tasks[name] = tasks.get(name, 0) + mentions * int(times or 1)
    if sum(tasks.values()) > MAX_COUNT:
        raise RemoteProtocolError(f"the list has more than {MAX_COUNT} tasks")
    return tuple(tasks.items())


def format_task_list(tasks: Iterable[tuple[str, int]]) -> str:
    """Write one name for each task, which is the only form that every peer reads."""
    return "".join([f"{protect(node)}:" * count for node, count in tasks])[:-1]
