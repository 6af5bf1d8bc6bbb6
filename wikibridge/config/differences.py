"""Finds the lines that count here as they are written, and that Maui reads otherwise.

Nobody writes `bestfit` or `0.5` to mean nothing, and such lines are part of this program's own
syntax. But a site that ran Maui has lived without them, so `check-config` points each out.
"""

import re
from collections.abc import Iterator
from contextlib import suppress

from wikibridge.config.parameters.settings import Settings
from wikibridge.config.parameters.table import CREDENTIALS, OBJECTS, attributes, parameters
from wikibridge.config.parser.syntax import Statement, split_attributes, unquote
from wikibridge.text import printable

_MAUI_BOOLEANS = ("true", "True", "yes", "Yes", "false", "False", "off", "Off", "no", "No")
_COMPONENTS = ("CRED", "FS", "RES", "SERVICE", "TARGET", "USAGE", "ATTR")
_OWN_WORDS = {
    "BACKFILLMETRIC": ("PE", "PESECONDS"),
    "NODESETATTRIBUTE": ("NETWORK", "ARCH"),
    "PREEMPTPOLICY": ("CANCEL",),
    "ADMIN3": ("all",),
    "PERIOD": ("WEEKLY", "INFINITE"),
}


def differences_from_maui(settings: Settings) -> list[str]:
    """A config that names a QUEUEPOLICY, as those from `init` do, is not Maui's, and has none."""
    statements = settings.source.statements
    if any(statement.name == "QUEUEPOLICY" for statement in statements):
        return []
    return [
        printable(f"{statement.where}: {statement.name} counts here as written, but Maui {what}")
        for statement in statements
        for what in dict.fromkeys(_readings(statement))
    ]


def _readings(statement: Statement) -> Iterator[str]:
    name, value, row = statement.name, statement.value, parameters().get(statement.name)
    if row is None and name not in OBJECTS:
        return
    if statement.spelling.lstrip() not in ("", name):
        yield "ignores a name that is not in capitals"
    elif row is None:
        with suppress(ValueError):
            yield from _of_attributes(name, value)
    elif statement.spelling.startswith(" "):
        yield "ignores a line that is indented"
    elif value in _OWN_WORDS.get(name, ()):
        yield f"does not know {value}"
    elif value.upper() in row.kind.syntax.split(", ") or value.upper() == "ON":
        if not value.isupper() and value not in _MAUI_BOOLEANS:
            yield "ignores a word that is not in capitals"
    elif name.endswith(("WEIGHT", "CAP")):
        if value == "-1" and name.removesuffix("WEIGHT") not in _COMPONENTS:
            yield "ignores a value of -1"
        elif re.fullmatch(r"[+-]?[0-9]*\.0*[1-9][0-9]*", value):
            yield f"drops the fraction, and reads {int(float(value))}"
        elif re.fullmatch(r"0[0-7]{2,}", value):
            yield f"takes it for octal, and reads {int(value, 8)}"


def _of_attributes(parameter: str, text: str) -> Iterator[str]:
    table = attributes(OBJECTS[parameter])
    for attribute, value in split_attributes(text):
        name = attribute.upper().partition("[")[0]
        if name not in table:
            continue
        if not attribute.startswith(name):
            yield f"ignores {attribute}, which is not in capitals"
        elif not re.search(rf"{re.escape(attribute)}=(\S|\s*$|\s+\S+=)", text):
            yield f"ignores {attribute}, which has a space beside its ="
        elif " " in value and unquote(value) == value and table[name].kind.syntax != "word":
            yield f"reads only {attribute}={value.split()[0]}"
        elif value in _OWN_WORDS.get(name, ()):
            yield f"does not know {value}"
        elif parameter in CREDENTIALS:
            if name == "FLAGS" or (name == "QFLAGS" and parameter != "QOSCFG"):
                yield f"ignores {name}: it reads JOBFLAGS, and QFLAGS on a QOS"
            elif name == "ALIST":
                yield "ignores ALIST"
            elif name.endswith(("WC", "QTTARGET")) and ":" in value:
                yield f"reads {attribute} as {value.partition(':')[0]} seconds"
