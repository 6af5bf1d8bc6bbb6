"""Makes settings from a file, from text, or from other settings and a change."""

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from wikibridge.config.errors import ConfigError, Problems
from wikibridge.config.parameters.settings import Settings
from wikibridge.config.parameters.table import parameters
from wikibridge.config.parser.assemble import assemble
from wikibridge.config.parser.files import (
    CONFIG_FILE,
    find_config,
    read_config,
    read_text,
    user_config,
)
from wikibridge.config.parser.keys import PRIVATE_FILE
from wikibridge.config.parser.syntax import INCLUDE, Source, Statement, split_statements

_CHANGE = "changeparam"


def load_settings(path: str | Path | None = None, *, keys: bool = True) -> Settings:
    """Read a config and the maui-private.cfg beside it. Raises ConfigError.

    With no config at all, the settings schedule this machine. Without `keys`, for those who may
    not read them, the settings have no managers.
    """
    config, problems = find_config(path), Problems()
    if config == user_config() and not config.exists():
        statements = [Statement(str(config), "RMCFG", "local", "TYPE=LOCAL")]
    else:
        statements = read_config(config, problems)
    if not keys:
        statements = [s for s in statements if not s.name.startswith(("RM", "SITECFG"))]
        return assemble(Source(statements), str(config), problems)
    private = _read_private(config.parent / PRIVATE_FILE, problems)
    settings = assemble(Source(statements, private), str(config), problems)
    if settings.managers or settings.server.mode == "SIMULATION":
        return settings
    problems.warn(
        str(config),
        "names no resource manager, so it gets Maui's default, RMCFG[base] TYPE=PBS;"
        " to schedule this machine, add RMCFG[local] TYPE=LOCAL",
    )
    statements.append(Statement(str(config), "RMCFG", "base", "TYPE=PBS"))
    return assemble(Source(statements, private), str(config), problems)


def parse_settings(text: str, private: str = "", path: str | Path = CONFIG_FILE) -> Settings:
    """Read the text of a config and of its private file, as if from `path`. Raises ConfigError."""
    problems = Problems()
    statements: list[Statement] = []
    for statement in split_statements(text, str(path), problems):
        if statement.name == INCLUDE:
            problems.warn(statement.where, f"{INCLUDE} is followed only in a file")
        else:
            statements.append(statement)
    secrets = list(split_statements(private, PRIVATE_FILE, problems, private=True))
    return assemble(Source(statements, secrets), str(path), problems)


def change_parameter(settings: Settings, *lines: str) -> Settings:
    """Apply lines of maui.cfg to loaded settings. Raises ConfigError unless all take effect."""
    source = Source([*settings.source.statements, *map(_change, lines)], settings.source.private)
    changed = assemble(source, settings.path or CONFIG_FILE, Problems())
    doubts = [text for text in changed.warnings if text.startswith(f"{_CHANGE}: ")]
    if doubts:
        raise ConfigError("\n".join(doubts))
    if names := restart_changes(settings, changed):
        raise ConfigError(f"{', '.join(names)} can change only in the file, with a restart")
    if changed.server.plugins != settings.server.plugins or _runs(changed) != _runs(settings):
        raise ConfigError("programs, plugins, managers and sites can change only in the file")
    return replace(changed, warnings=settings.warnings)


def changed_lines(settings: Settings) -> list[str]:
    """The lines that `change_parameter` has applied. A repeated one stands in its last place."""
    latest_first = (
        f"{each.name}[{each.subject}] = {each.value}"
        for each in reversed(settings.source.statements)
        if each.replaces
    )
    return list(dict.fromkeys(latest_first))[::-1]


def restart_changes(old: Settings, new: Settings) -> list[str]:
    """The names of the parameters that differ, and that a running daemon cannot change."""
    return [
        name
        for name, row in parameters().items()
        if row.param.restart and name == row.names[0] and row.get(old) != row.get(new)
    ]


def _change(line: str) -> Statement:
    problems = Problems()
    statements = list(split_statements(line, _CHANGE, problems))
    problems.check()
    if len(statements) != 1:
        raise ConfigError("give one parameter and its value, such as QUEUETIMEWEIGHT 10")
    if statements[0].name == "STATEDB":  # A command that succeeds is logged, password and all.
        raise ConfigError("STATEDB can change only in the file, with a restart")
    return statements[0]._replace(where=_CHANGE, replaces=True)


def _runs(settings: Settings) -> object:
    """What names the programs that the daemon runs, and the hosts that get its keys."""
    server = settings.server
    return settings.managers, settings.sites, server.notification_program, server.feedback_program


def _read_private(path: Path, problems: Problems) -> Sequence[Statement]:
    try:
        text, mode = read_text(path), os.stat(path).st_mode
    except FileNotFoundError:
        return ()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    statements = list(split_statements(text, str(path), problems, private=True))
    if statements and mode & 0o006:
        problems.warn(str(path), f"every user has access to its keys: run chmod 600 {path}")
    return statements
