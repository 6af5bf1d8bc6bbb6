"""The table of parameters, gathered from the fields that declare them."""

from collections.abc import Iterator, Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from wikibridge.config.parameters.compound import COMPOUND, limit_kind
from wikibridge.config.parameters.credentials import (
    GRES,
    Credential,
    CredentialKind,
    Member,
    Metric,
    Scope,
)
from wikibridge.config.parameters.declare import Format, Param
from wikibridge.config.parameters.kinds import PLAIN, Kind, Place, one_of, some_of
from wikibridge.config.parameters.managers import ManagerSettings, SiteSettings
from wikibridge.config.parameters.nodes import NodeConfig, NodeSettings
from wikibridge.config.parameters.policy import BankSettings, JobSettings, QueueSettings
from wikibridge.config.parameters.priority import Factor, FairshareSettings, PrioritySettings
from wikibridge.config.parameters.server import LogSettings, ServerSettings, SimulationSettings
from wikibridge.config.parameters.standing import StandingReservation
from wikibridge.config.parser.syntax import read_value

SECTIONS: Mapping[str, type] = {
    "server": ServerSettings,
    "log": LogSettings,
    "queue": QueueSettings,
    "jobs": JobSettings,
    "priority": PrioritySettings,
    "fairshare": FairshareSettings,
    "nodes": NodeSettings,
    "simulation": SimulationSettings,
}
"""The fields of Settings that hold plain `NAME value` parameters."""

CREDENTIALS: Mapping[str, CredentialKind] = {
    "USERCFG": "user",
    "GROUPCFG": "group",
    "ACCOUNTCFG": "account",
    "CLASSCFG": "class",
    "QOSCFG": "qos",
}
OBJECTS: Mapping[str, type] = {
    "RMCFG": ManagerSettings,
    "SITECFG": SiteSettings,
    "AMCFG": BankSettings,
    "SYSCFG": Credential,
    **dict.fromkeys(CREDENTIALS, Credential),
    "NODECFG": NodeConfig,
    "SRCFG": StandingReservation,
}
"""The `NAME[index] ATTRIBUTE=value` parameters."""


class Row(NamedTuple):
    names: tuple[str, ...]
    path: tuple[Any, ...]
    """The field that it sets, then the field or keys within that."""
    kind: Kind
    param: Param

    def read(self, text: str, place: Place) -> Any:
        """Raises ValueError."""
        text = read_value(text)
        value = self.kind.read("" if text.upper() == "[NONE]" else text, place)
        if self.param.low is not None and value < self.param.low:
            raise ValueError(f"{text!r} is below {self.param.low}")
        if self.param.high is not None and value > self.param.high:
            raise ValueError(f"{text!r} is above {self.param.high}")
        return value

    def get(self, holder: Any) -> Any:
        for step in self.path[:-1] if self._by_resource else self.path:
            if holder is not None:
                holder = holder.get(step) if isinstance(holder, dict) else getattr(holder, step)
        if not (holder is not None and self._by_resource):
            return holder
        own = (key for key in holder if key[0] == self.path[-1][0] and key[1].startswith(GRES))
        return {key[1].removeprefix(GRES): holder[key] for key in own} or None

    @property
    def _by_resource(self) -> bool:
        return self.kind is COMPOUND["gres limits"]

    def entries(self, value: Any) -> list[tuple[tuple[Any, ...], Any]]:
        """The paths that a value sets. MAXGRES is a limit of its own for each resource."""
        if not self._by_resource:
            return [(self.path, value)]
        *holder, (scope, _) = self.path
        return [((*holder, (scope, GRES + name)), limit) for name, limit in value.items()]

    def show(self, value: Any, separator: str) -> str:
        if value is None:
            return ""
        shown = self.kind.show(value)
        return shown if isinstance(shown, str) else separator.join(shown)


@cache
def rows(struct: type) -> tuple[Row, ...]:
    """The parameters that set the fields of one of the settings' types."""
    found: list[Row] = []
    for field, hint in get_type_hints(struct, include_extras=True).items():
        extras = {type(extra): extra for extra in getattr(hint, "__metadata__", ())}
        if param := extras.get(Param):
            base = get_args(hint)[0]
            if base is Factor:
                found += _factor_rows(field, param)
            else:
                kind = _kind(extras[Format].name if Format in extras else base, param)
                found.append(Row(tuple(param.names.split()), (field,), kind, param))
    if struct is Credential:
        found += _limit_rows()
    return tuple(found)


@cache
def attributes(struct: type) -> Mapping[str, Row]:
    return {name: row for row in rows(struct) for name in row.names}


@cache
def parameters() -> Mapping[str, Row]:
    """The plain parameters by each of their names, with paths that start at Settings."""
    return {
        name: row._replace(path=(section, *row.path))
        for section, struct in SECTIONS.items()
        for name, row in attributes(struct).items()
    }


def member_row(limit: Row, member: Member) -> Row:
    """Turn MAXJOB into MAXJOB[USER] or MAXJOB[USER:alice]."""
    index = ":".join(filter(None, (member[0].upper(), member[1])))
    return limit._replace(
        names=(f"{limit.names[0]}[{index}]",), path=("member_limits", member, limit.path[-1])
    )


def _kind(hint: Any, param: Param, optional: bool = False) -> Kind:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return _kind(next(part for part in arguments if part is not NoneType), param, True)
    if origin is Literal:
        return one_of(arguments, param, optional)
    if origin is frozenset:
        return some_of(get_args(arguments[0]), param)
    return PLAIN.get(hint) or COMPOUND[hint]


def _factor_rows(field: str, param: Param) -> Iterator[Row]:
    for part in Factor.__struct_fields__:
        names = tuple(stem + part.upper() for stem in param.names.split())
        yield Row(names, (field, part), PLAIN[float], param)


def _limit_rows() -> Iterator[Row]:
    families: tuple[tuple[str, str, Scope], ...] = (
        ("MAX", "limits", "active"),
        ("MAXI", "limits", "idle"),
        ("OMAX", "overrides", "active"),
        ("OMAXI", "overrides", "idle"),
        ("OMAXJ", "overrides", "job"),
    )
    for prefix, field, scope in families:
        param = Param(prefix, "", only="QOS" if field == "overrides" else "")
        for metric in get_args(Metric):
            if (scope, metric) != ("job", "JOB"):
                path = (field, (scope, metric))
                yield Row((prefix + metric,), path, limit_kind(metric == "WC"), param)
        if scope != "job":
            yield Row((f"{prefix}GRES",), (field, (scope, GRES)), COMPOUND["gres limits"], param)
