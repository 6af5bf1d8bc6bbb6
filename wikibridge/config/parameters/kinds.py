"""How plain values are read and written. A reader raises ValueError with what to write instead."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from wikibridge.config.parameters.declare import FOREVER, Param
from wikibridge.net.addresses import list_addresses
from wikibridge.text import format_duration, parse_duration

MAX_NUMBER = 10**15
_NUMBER = re.compile(r"[+-]?(?:[0-9]++\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_NO_LIMIT = ("-1", "INFINITY", "UNLIMITED", "NONE")


class Place(NamedTuple):
    """Where a value stands."""

    folder: str
    warn: Callable[[str], None]


class Kind(NamedTuple):
    syntax: str
    """For the reference page."""
    read: Callable[[str, Place], Any]
    show: Callable[[Any], str | Iterable[str]] = str
    """Gives the items of a list, since what joins them depends on where it stands."""


def number(text: str) -> float:
    if not _NUMBER.fullmatch(text):
        raise ValueError(f"{text!r} is not a number")
    if abs(value := float(text)) > MAX_NUMBER:
        raise ValueError(f"{text!r} is beyond the largest number, {MAX_NUMBER:.0e}")
    return value


def show_number(value: float) -> str:
    return repr(float(value)).removesuffix(".0")


def integer(text: str) -> int:
    if not (value := number(text)).is_integer():
        raise ValueError(f"{text!r} is not a whole number")
    return int(value)


def count(text: str) -> int:
    if (value := integer(text)) < 0:
        raise ValueError(f"{text!r} is below 0")
    return value


def duration(text: str, place: Place) -> int:
    if text.upper() == "INFINITY":
        return FOREVER
    seconds = min(parse_duration(text), FOREVER)
    if text.count(":") == 1 and seconds:
        place.warn(f"{text} is read as MM:SS. Write 00:{text}, or else {text}:00")
    return seconds


def show_duration(seconds: int) -> str:
    return "INFINITY" if seconds >= FOREVER else format_duration(seconds)


def is_unlimited(text: str) -> bool:
    return text.upper() in _NO_LIMIT


def word(text: str) -> str:
    if re.search(r"""[\s,'"]""", text):
        raise ValueError(f"{text!r} is not a single word")
    return text


def items(text: str) -> list[str]:
    return [word(item) for item in re.findall(r"[^\s,:|]+", text)]


def keyword(text: str, words: Iterable[str], param: Param | None = None) -> str:
    """Give the one of `words` that the text means."""
    upper = text.upper()
    if not upper and "NONE" in words:  # Maui writes it as [NONE].
        return "NONE"
    if param and param.refused and upper in param.refused:
        raise ValueError(f"{upper} is not implemented: {param.refused[upper]}")
    if param and param.synonyms:
        upper = param.synonyms.get(upper, upper)
    if upper not in words:
        raise ValueError(f"{text!r} is not one of {', '.join(filter(None, words))}")
    return upper


def one_of(words: tuple[str, ...], param: Param, optional: bool) -> Kind:
    def read(text: str, place: Place) -> str | None:
        return None if optional and text.upper() in ("", "NONE") else keyword(text, words, param)

    return Kind(", ".join(filter(None, words)), read)


def some_of(words: tuple[str, ...], param: Param) -> Kind:
    def read(text: str, place: Place) -> frozenset[str]:
        named = [item for item in items(text) if item.upper() != "NONE"]
        return frozenset(keyword(item, words, param) for item in named)

    return Kind(f"any of {', '.join(words)}", read, sorted)


def _boolean(text: str, place: Place) -> bool:
    yes, no = ("TRUE", "ON", "YES", "1"), ("FALSE", "OFF", "NO", "0")
    return keyword(text, yes + no) in yes


def _port(text: str, place: Place) -> int:
    if (port := count(text)) > 65535:
        raise ValueError(f"{text!r} is above the last port, 65535")
    return port


def _names(text: str, place: Place) -> tuple[str, ...]:
    names = ("ALL" if name.upper() in ("ALL", "[ALL]") else name for name in items(text))
    return tuple(dict.fromkeys(names))


def _file(text: str, place: Place) -> str:
    return os.path.normpath(os.path.join(place.folder, text)) if text else ""


def _words(text: str, place: Place) -> tuple[str, ...]:
    import shlex

    return tuple(shlex.split(text))


def _show_words(words: tuple[str, ...]) -> str:
    # Double quotes, so that the whole can stand in single ones.
    return " ".join(
        part
        if re.fullmatch(r"""[^\s'"\\]+""", part)
        else '"' + re.sub(r'["\\]', r"\\\g<0>", part) + '"'
        for part in words
    )


def _type(text: str, place: Place) -> str:
    # Maui's configure script leaves @RMNMHOST@ behind in some of the files that it writes.
    name = re.sub(r"@RMNMHOST@$|:RMS$", "", word(text).upper())
    if not name:
        raise ValueError("name a type, such as PBS or WIKI")
    return "PBS" if name in ("TORQUE", "OPENPBS") else name


def _licence(text: str, place: Place) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.-]+", text):
        raise ValueError(f"{text!r} is not a licence name: use letters, digits, '_', '.' and '-'")
    return text


def _database(text: str, place: Place) -> str:
    from wikibridge.config.parameters.database import split_password

    return split_password(text)[0]


def _zone(text: str, place: Place) -> str:
    from zoneinfo import ZoneInfo

    try:
        return ZoneInfo(text).key if text else ""
    except (KeyError, ValueError, OSError):
        raise ValueError(f"{text!r} is not a time zone, such as Europe/Paris") from None


def _plugins(text: str, place: Place) -> tuple[str, ...]:
    """Each plugin with the NAME=VALUE arguments that follow it, quoted as for a shell."""
    plugins: list[list[str]] = []
    for part in _words(text, place):
        if not part.partition("=")[0].isidentifier() or "=" not in part:
            names = filter(None, part.split(","))
            plugins += [[_file(n, place) if re.search(r"\.py(:|$)", n) else n] for n in names]
        elif plugins:
            plugins[-1].append(part)
        else:
            raise ValueError(f"name the plugin before its argument {part}")
    return tuple(_show_words(tuple(words)) for words in plugins)


PLAIN: Mapping[object, Kind] = {
    bool: Kind("TRUE, FALSE", _boolean, lambda value: str(value).upper()),
    int: Kind("integer", lambda text, _: integer(text)),
    float: Kind("number", lambda text, _: number(text), show_number),
    str: Kind("word", lambda text, _: word(text)),
    tuple[str, ...]: Kind("list", _names, list),
    "text": Kind("text", lambda text, _: text),
    "count": Kind("integer", lambda text, _: count(text)),
    "port": Kind("port", _port),
    "duration": Kind("duration", duration, show_duration),
    "max count": Kind(
        "integer; 0 for no limit", lambda text, _: 0 if is_unlimited(text) else count(text)
    ),
    "max duration": Kind(
        "duration; 0 for none",
        lambda text, place: 0 if is_unlimited(text) else duration(text, place),
        show_duration,
    ),
    "grace": Kind(
        "duration; -1 for ever",
        lambda text, place: FOREVER if is_unlimited(text) else duration(text, place),
        show_duration,
    ),
    "file": Kind("path", _file),
    "words": Kind("command", _words, _show_words),
    "type": Kind("word", _type),
    "licence": Kind("word", _licence),
    "addresses": Kind("list of hosts", lambda text, _: list_addresses(text), list),
    "database": Kind("URL", _database),
    "zone": Kind("IANA name", _zone),
    "plugins": Kind("list", _plugins, " ".join),
}
