"""Numbers, sizes and lists as every PBS writes them. A bad one raises ValueError."""

import re
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from wikibridge.protocol.limits import MAX_COUNT, MAX_SIZE

Attributes: TypeAlias = Mapping[str, str]
"""One job, node or queue. Nested names are joined by a dot, as in `Resource_List.mem`."""

MB = 1 << 20

_SIZE = re.compile(r"([0-9]{1,20})([kmgtp]?)([bw]?)")


def group(attributes: Attributes, name: str) -> dict[str, str]:
    """Copy out the attributes that are nested under a name."""
    prefix = name + "."
    return {key[len(prefix) :]: text for key, text in attributes.items() if key.startswith(prefix)}


def count(text: str) -> int:
    """Read a number of nodes, processors or devices."""
    if not (text.isascii() and text.isdigit()):
        raise ValueError(f"{text!r} is not a whole number")
    if int(text) > MAX_COUNT:
        raise ValueError(f"{text} is above the limit of {MAX_COUNT}")
    return int(text)


def size(text: str) -> int:
    """Read a size as bytes; no text is 0. A word is eight bytes."""
    if not text:
        return 0
    match = _SIZE.fullmatch(text.lower())
    if match is None:
        raise ValueError(f"{text!r} is not a size")
    digits, prefix, unit = match.groups()
    amount = int(digits) << 10 * " kmgtp".index(prefix or " ") + 3 * (unit == "w")
    if amount > MAX_SIZE * MB:
        raise ValueError(f"{text} is above the limit of {MAX_SIZE}mb")
    return amount


def megabytes(amount: int, shared_by: int = 1) -> int:
    """Turn requested bytes into MB for each sharer, rounding up."""
    return -(-amount // (MB * shared_by))


def flag(text: str | None) -> bool:
    return text == "True"


def words(text: str) -> list[str]:
    """Split a list that is parted by commas."""
    return text.replace(",", " ").split()


def listed_values(text: str) -> list[str]:
    """Split the value of a string resource, whose parts may have spaces."""
    return [value for part in text.split(",") if (value := part.strip(" \"'"))]


def count_slots(ranges: str) -> int:
    """Count the processors in a list such as `4,6-7`."""
    spans = (span.partition("-") for span in ranges.split(","))
    return sum(int(last or first) - int(first) + 1 for first, _, last in spans)


def stanzas(output: bytes, heading: str) -> Iterator[tuple[str, Attributes]]:
    """Read blocks such as the `Queue: name` ones of `qstat -f`. Repeated keys form a list."""
    text = "\n" + output.decode(errors="replace").replace("\n\t", "")
    for block in text.split(f"\n{heading} ")[1:]:
        name, *lines = block.split("\n")
        values: dict[str, list[str]] = {}
        for key, sign, value in (line.partition(" = ") for line in lines):
            if sign:
                values.setdefault(key.strip(), []).append(value.strip())
        yield name.strip(), {key: ",".join(each) for key, each in values.items()}
