"""The keys in maui-private.cfg. No message here quotes that file: any word of it may be a key."""

import re
from collections.abc import Mapping, Sequence

from wikibridge.config.errors import Problems
from wikibridge.config.parameters.database import split_password
from wikibridge.config.parameters.managers import ManagerSettings, Secret
from wikibridge.config.parser.draft import Entry
from wikibridge.config.parser.syntax import Source, Statement, split_attributes, unquote

PRIVATE_FILE = "maui-private.cfg"
MIN_INBOUND_KEY = 16


def read_keys(statements: Sequence[Statement], problems: Problems) -> dict[str, Secret]:
    """Give each manager's key by its name."""
    keys: dict[str, Secret] = {}
    for statement in statements:
        where, name = statement.where, _manager_name(statement)
        if _is_about_database(statement):
            continue
        if name is None:
            message = "only CLIENTCFG[RM:name], CLIENTCFG[STATEDB] and STATEDB have a meaning here"
            problems.warn(where, f"is ignored: {message}")
            continue
        try:
            pairs = split_attributes(statement.value)
        except ValueError:
            problems.error(where, "write CLIENTCFG[RM:name] CSKEY=key")
            continue
        for attribute, value in pairs:
            if attribute.upper() != "CSKEY":
                problems.warn(where, "every attribute but CSKEY is ignored")
            elif not unquote(value) or (unquote(value) == value and len(value.split()) > 1):
                problems.error(where, "CSKEY needs one word, or quotes around its value")
            else:
                if name in keys:
                    problems.warn(where, "replaces an earlier key for the same manager")
                keys[name] = Secret(unquote(value))
    return keys


def read_database(source: Source, problems: Problems) -> tuple[str, Secret | None]:
    """Give STATEDB without its password, and the password. The private file has the last word."""
    url = password = ""
    public = [statement for statement in source.statements if statement.name == "STATEDB"]
    for statement in (*public, *filter(_is_about_database, source.private)):
        where = statement.where
        if statement.name == "STATEDB":
            try:
                url, password_in_url = split_password(unquote(statement.value))
            except ValueError as error:
                if statement not in public:  # The table's reader has reported those.
                    problems.error(where, f"STATEDB: {error}")
                continue
            password = password_in_url or password
            if password_in_url and statement in public:
                problems.warn(
                    where,
                    "STATEDB holds a password, which every user can read here: move it to"
                    f" {PRIVATE_FILE}, as CLIENTCFG[STATEDB] PASSWORD=...",
                )
        elif found := re.fullmatch(
            r"""(?i:PASSWORD|CSKEY)\s*=\s*('.+'|".+"|\S+)""", statement.value
        ):
            password = unquote(found[1])
        else:
            problems.error(where, "write CLIENTCFG[STATEDB] PASSWORD=word, or PASSWORD='two words'")
    return url, Secret(password) if url and password else None


def _is_about_database(statement: Statement) -> bool:
    name = statement.subject.upper() if statement.name == "CLIENTCFG" else statement.name
    return name == "STATEDB"


def check_keys(
    managers: Sequence[ManagerSettings],
    entries: Mapping[str, Entry],
    statements: Sequence[Statement],
    problems: Problems,
) -> None:
    places = {_manager_name(statement): statement.where for statement in statements}
    for name, where in places.items():
        if name is not None and name not in entries:
            problems.warn(where, "has no effect: no RMCFG has this name")
    for manager in managers:
        if manager.type != "WIKI":
            continue
        name, where = manager.name, entries[manager.name].where
        needed = f"CLIENTCFG[RM:{name}] CSKEY=<key> in {PRIVATE_FILE}"
        if manager.direction == "OUT":
            if manager.auth == "CHECKSUM" and not manager.key:
                problems.warn(where, f"RMCFG[{name}] signs with the key 0 for want of {needed}")
        elif not manager.key:
            problems.error(where, f"RMCFG[{name}] dials in, so it needs {needed}")
        elif len(manager.key.reveal()) < MIN_INBOUND_KEY:
            message = (
                f"RMCFG[{name}] dials in, so its key needs {MIN_INBOUND_KEY} characters or more"
            )
            problems.error(places[name], message)


def _manager_name(statement: Statement) -> str | None:
    kind, _, name = statement.subject.partition(":")
    return name.strip() if statement.name == "CLIENTCFG" and kind.strip().upper() == "RM" else None
