"""Reads statements against the table, into values that are not yet settings."""

import re
from collections.abc import Iterable
from typing import Any

from wikibridge.config.errors import Problems
from wikibridge.config.parameters import legacy
from wikibridge.config.parameters.credentials import Credential, Flags, Limit
from wikibridge.config.parameters.kinds import Place, keyword
from wikibridge.config.parameters.managers import BUILT_IN_TYPES
from wikibridge.config.parameters.nodes import GLOBAL
from wikibridge.config.parameters.partitions import PartitionSettings
from wikibridge.config.parameters.policy import ReservationBucket
from wikibridge.config.parameters.table import (
    CREDENTIALS,
    OBJECTS,
    Row,
    attributes,
    member_row,
    parameters,
)
from wikibridge.config.parser.syntax import Statement, read_value, split_attributes, unquote

_MEMBER_KINDS = {kind.upper(): kind for kind in CREDENTIALS.values()}
_SCHEDCFG = {"MODE": "SERVERMODE", "HOST": "SERVERHOST", "PORT": "SERVERPORT", "NAME": "SERVERNAME"}


class Entry:
    """The values of one object, or of all the plain parameters, by the paths of their rows."""

    def __init__(self, where: str) -> None:
        self.where = where
        self.values: dict[tuple[Any, ...], Any] = {}
        self.places: dict[tuple[Any, ...], str] = {}
        self.unknown: list[tuple[str, str, str]] = []
        """A manager's other attributes (where, name, value), which its type may know."""

    def place(self, *path: Any) -> str:
        return self.places.get(path, self.where)


class Draft:
    def __init__(self, path: str, folder: str, problems: Problems) -> None:
        self.folder = folder
        self.problems = problems
        self.plain = Entry(path)
        self.objects: dict[str, dict[str, Entry]] = {name: {} for name in OBJECTS}
        self.buckets: dict[str, Entry] = {}
        self.partitions: dict[str, Entry] = {}

    def read(self, statements: Iterable[Statement]) -> None:
        for statement in statements:
            name, where = statement.name, statement.where
            if name in OBJECTS or name == "SCHEDCFG":
                self._object(statement)
            elif row := parameters().get(name):
                self._plain(row, statement)
            elif row := attributes(ReservationBucket).get(name):
                entry = self.buckets.setdefault(statement.subject or "0", Entry(where))
                self._set(entry, row, statement.value, statement, name)
            elif not self._lacking(name, name, statement.value, where):
                known = [*parameters(), *OBJECTS, *attributes(ReservationBucket)]
                known += [n for n in (*legacy.no_effect(), *legacy.missing()) if "." not in n]
                self.problems.unknown(where, "parameter", name, [*known, *legacy.old_attributes()])

    def _plain(self, row: Row, statement: Statement) -> None:
        if statement.subject.upper() in ("", "0", "ALL"):
            self._set(self.plain, row, statement.value, statement, statement.name)
        elif row.path[-1] in PartitionSettings.__struct_fields__:
            entry = self.partitions.setdefault(statement.subject, Entry(statement.where))
            label = f"{statement.name}[{statement.subject}]"
            self._set(entry, row, statement.value, statement, label)
        else:
            self.problems.warn(
                statement.where,
                f"{statement.name}[{statement.subject}] has no effect, as in Maui: it holds for"
                " all partitions alike, so leave out the index",
            )

    def _object(self, statement: Statement) -> None:
        name, where = statement.name, statement.where
        try:
            index = self._index(statement)
            pairs = [
                pair
                for attribute, value in split_attributes(statement.value)
                for pair in _spell_out(name, attribute, value)
            ]
        except ValueError as error:
            self.problems.error(where, f"{name}: {error}")
            return
        if name == "SCHEDCFG":
            self._scheduler(statement, pairs)
            return
        entry = self.objects[name].get(index) or self.objects[name].setdefault(index, Entry(where))
        for attribute, value in pairs:
            label = f"{name}[{index}] {attribute}" if index else f"{name} {attribute}"
            try:
                row, text = _find(name, attribute), read_value(value)
            except ValueError as error:
                self.problems.error(where, f"{label}: {error}")
                continue
            only = [f"{kind}CFG" for kind in row.param.only.split()] if row else []
            if only and name not in ("RMCFG", *only):
                self.problems.warn(where, f"{label} is ignored: only {' or '.join(only)} has it")
            elif row:
                self._set(entry, row, value, statement, label)
            elif name == "RMCFG" and attribute.upper() != "CSKEY":
                entry.unknown.append((where, attribute.upper(), text))
            else:
                self.other_attribute(name, attribute, value, where)

    def _index(self, statement: Statement) -> str:
        name, index = statement.name, statement.subject
        if name in ("SYSCFG", "AMCFG", "SCHEDCFG"):
            return ""
        if not re.fullmatch(r"""[^\s'"#]+""", index):
            raise ValueError(f"write {name}[name], with one name")
        if name in (*CREDENTIALS, "NODECFG") and re.search("[,*]", index):
            message = f"{name}[{index}] is one name, not a list or a pattern: write a line for each"
            self.problems.warn(statement.where, message)
        if name == "NODECFG" and index != GLOBAL and index.upper() == GLOBAL:
            message = f"NODECFG[{index}] is a node: floating resources go in NODECFG[{GLOBAL}]"
            self.problems.warn(statement.where, message)
        if index != "DEFAULT" and index.upper() == "DEFAULT":
            if name in ("USERCFG", "GROUPCFG", "NODECFG"):
                return "DEFAULT"
            if name in CREDENTIALS:
                self.problems.warn(
                    statement.where,
                    f"{name}[{index}] is the {CREDENTIALS[name]} of that name, as in Maui;"
                    f" {name}[DEFAULT] would apply to every {CREDENTIALS[name]}",
                )
        return index

    def _scheduler(self, statement: Statement, pairs: list[tuple[str, str]]) -> None:
        for attribute, value in pairs:
            if name := _SCHEDCFG.get(attribute.upper()):
                self._set(self.plain, parameters()[name], value, statement, name)
            else:
                self.problems.unknown(statement.where, "SCHEDCFG attribute", attribute, _SCHEDCFG)

    def other_attribute(self, name: str, attribute: str, value: str, where: str) -> None:
        """Say what becomes of an attribute that no row reads."""
        key = f"{name}.{attribute.upper()}"
        if not self._lacking(key, f"{name} {attribute}", value, where):
            base = attribute.partition("[")[0]
            self.problems.unknown(where, f"{name} attribute", base, attributes(OBJECTS[name]))

    def _lacking(self, key: str, label: str, value: str, where: str) -> bool:
        """Report one of Maui's names that wikibridge lacks, if that is what this is."""
        if why := legacy.no_effect().get(key):
            self.problems.warn(where, f"{label} has no effect: {why}")
        elif why := legacy.missing().get(key):
            if value.upper() in legacy.OFF:
                self.problems.warn(where, f"{label} is not implemented, so it is always off")
            else:
                self.problems.error(where, f"{label} is not implemented: {why}")
        return why is not None

    def _set(self, entry: Entry, row: Row, text: str, statement: Statement, label: str) -> None:
        def warn(message: str) -> None:
            self.problems.warn(statement.where, f"{label}: {message}")

        try:
            value = row.read(text, Place(self.folder, warn))
        except ValueError as error:
            self.problems.error(statement.where, f"{label}: {error if text else 'needs a value'}")
            return
        for path, part in row.entries(value):
            if isinstance(part, Limit) and path[-1][0] != "active" and part.soft != part.hard:
                warn("the soft limit is ignored: only running jobs have one")
                part = Limit(part.hard, part.hard)
            if path in entry.values and not statement.replaces:
                earlier = entry.values[path]
                if row.param.adds:
                    part = _combine(earlier, part)
                elif earlier != part:
                    warn(f"replaces the value given at {entry.places[path]}")
            entry.values[path] = part
            entry.places[path] = statement.where

    def settle_manager(self, name: str, entry: Entry) -> dict[str, str]:
        """Once a manager's type is known, warn of what it lacks, or give a plugin its options."""
        kind = entry.values.get(("type",), "PBS")
        if kind not in BUILT_IN_TYPES:
            return {attribute: value for _, attribute, value in entry.unknown}
        for where, attribute, value in entry.unknown:
            self.other_attribute("RMCFG", attribute, value, where)
        for attribute, row in attributes(OBJECTS["RMCFG"]).items():
            if row.path in entry.values and row.param.only and kind not in row.param.only.split():
                del entry.values[row.path]
                message = f"RMCFG[{name}] {attribute} has no effect on TYPE={kind}"
                self.problems.warn(entry.places[row.path], message)
        return {}


def _find(parameter: str, attribute: str) -> Row | None:
    """The row of an attribute, which may be a limit such as MAXJOB[USER:alice]."""
    table = attributes(OBJECTS[parameter])
    if (row := table.get(attribute.upper())) or OBJECTS[parameter] is not Credential:
        return row
    found = re.fullmatch(r"(\w+)\[(.*)\]|(MAX(?:JOB|NODE|PROC))PER(USER)", attribute, re.IGNORECASE)
    if not found or not (row := table.get((found[1] or found[3]).upper())):
        return None
    if row.path[0] != "limits":
        raise ValueError("only a MAX limit may name a credential")
    kind, _, name = (found[4] or found[2]).partition(":")
    member = _MEMBER_KINDS[keyword(kind.strip(), _MEMBER_KINDS)]
    return member_row(row, (member, "" if name.strip().upper() == "DEFAULT" else name.strip()))


def _spell_out(parameter: str, attribute: str, value: str) -> list[tuple[str, str]]:
    """Turn the attributes that say several things at once into those that say one."""
    upper = attribute.upper()
    if upper == "SERVER" and parameter in ("RMCFG", "AMCFG", "SCHEDCFG"):
        url = re.fullmatch(r"(?:(\w+)://)?([^:/]*)(?::(\w+))?/?", unquote(value))
        if not url:
            raise ValueError("write SERVER=[type://]host[:port]")
        pairs = zip(("TYPE", "HOST", "PORT"), url.groups(), strict=True)
        return [(name, part) for name, part in pairs if part]
    if (parameter, upper) == ("AMCFG", "DEFERJOBONFAILURE"):
        return [("JFACTION", "NONE" if value.upper() in legacy.OFF else "DEFER")]
    if parameter == "SRCFG" and upper in ("TIMELIMIT", "MAXTIME") and value.endswith("*"):
        return [(attribute, value[:-1]), ("TIMELOGIC", "AND")]
    return [(attribute, value)]


def _combine(earlier: Any, later: Any) -> Any:
    if isinstance(later, Flags):
        return Flags(earlier.names | later.names, later.reservation or earlier.reservation)
    if later and isinstance(later[0], tuple):
        return tuple((dict(earlier) | dict(later)).items())
    return tuple(dict.fromkeys(earlier + later))
