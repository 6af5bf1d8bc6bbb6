"""Writes settings as the lines of a config, for `showconfig`. Keys are never among them."""

from collections.abc import Iterator, Mapping
from typing import Any

from wikibridge.config.parameters.credentials import Credential
from wikibridge.config.parameters.managers import BUILT_IN_TYPES, ManagerSettings, SiteSettings
from wikibridge.config.parameters.nodes import NodeConfig
from wikibridge.config.parameters.policy import BankSettings, ReservationBucket
from wikibridge.config.parameters.settings import Settings
from wikibridge.config.parameters.standing import StandingReservation
from wikibridge.config.parameters.table import CREDENTIALS, Row, member_row, parameters, rows
from wikibridge.config.parser.syntax import quote


def show_settings(settings: Settings, everything: bool = False) -> list[tuple[str, str]]:
    """Give names and values. Only `everything` has what is off by default and still is."""
    shown = *_plain(settings, everything), *_buckets(settings), *_objects(settings)
    # The first = of a line is read as a separator, so a value that begins with one needs another.
    return [(name, f"= {value}" if value.startswith("=") else value) for name, value in shown]


def _plain(settings: Settings, everything: bool) -> Iterator[tuple[str, str]]:
    defaults = Settings()
    for name, row in parameters().items():
        value = row.get(settings)
        if name == row.names[0] and (everything or value or row.get(defaults)):
            yield name, row.show(value, " ") or "[NONE]"
        for partition, own in settings.partitions.items() if name == row.names[0] else ():
            if value := getattr(own, row.path[-1], None):
                yield f"{name}[{partition}]", row.show(value, " ")


def _buckets(settings: Settings) -> Iterator[tuple[str, str]]:
    *listed, rest = settings.queue.buckets
    for number, bucket in enumerate((rest, *listed)):
        for row in rows(ReservationBucket):
            if shown := row.show(row.get(bucket), " "):
                index = f"[{number}]" if number else ""
                yield row.names[0] + index, shown


def _objects(settings: Settings) -> Iterator[tuple[str, str]]:
    for manager in settings.managers:
        yield f"RMCFG[{manager.name}]", _manager(manager)
    for site in settings.sites:
        yield f"SITECFG[{site.name}]", _attributes(site, SiteSettings(), always="PROVIDER")
    if settings.bank != BankSettings():
        yield "AMCFG[bank]", _attributes(settings.bank, BankSettings())
    if settings.credentials.system != Credential():
        yield "SYSCFG", _attributes(settings.credentials.system, Credential())
    for parameter, kind in CREDENTIALS.items():
        named = {name: one for (of, name), one in settings.credentials.named.items() if of == kind}
        yield from _family(parameter, named, Credential())
    yield from _family("NODECFG", settings.nodes.named, NodeConfig())
    for standing in settings.standing:
        shown = _attributes(standing, StandingReservation(), always="PERIOD")
        yield f"SRCFG[{standing.name}]", shown


def _manager(manager: ManagerSettings) -> str:
    unlike = ManagerSettings(event_port=-1) if manager.type == "PBS" else ManagerSettings()
    # A plugin's options may be passwords, and anyone may run showconfig.
    hidden = [] if manager.type in BUILT_IN_TYPES else [f"{n}=<hidden>" for n in manager.options]
    return " ".join([_attributes(manager, unlike, always="TYPE"), *hidden])


def _family(parameter: str, named: Mapping[str, Any], unset: Any) -> Iterator[tuple[str, str]]:
    """Each line holds what differs from DEFAULT."""
    for name, one in named.items():
        base = unset if name == "DEFAULT" else named.get("DEFAULT", unset)
        yield f"{parameter}[{name}]", _attributes(one, base)


def _attributes(one: Any, base: Any, always: str = "") -> str:
    return " ".join(
        f"{row.names[0]}={quote(row.show(value, ','))}"
        for row in _rows_of(one)
        if (value := row.get(one)) != row.get(base) or row.names[0] == always
    )


def _rows_of(one: Any) -> Iterator[Row]:
    struct: type = type(one)
    table = rows(struct)
    yield from table
    for member in getattr(one, "member_limits", ()):
        yield from (member_row(row, member) for row in table if row.path[0] == "limits")
