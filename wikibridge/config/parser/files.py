"""Finds a config's files and reads their statements."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from wikibridge.config.errors import ConfigError, Problems
from wikibridge.config.parameters.server import ServerSettings
from wikibridge.config.parser.as_maui import read_as_maui
from wikibridge.config.parser.draft import Draft
from wikibridge.config.parser.syntax import INCLUDE, MAX_SIZE, Statement, split_statements, unquote

CONFIG_FILE = "maui.cfg"
SYSTEM_CONFIG = "/etc/wikibridge/maui.cfg"
MAX_FILES = 100
LONGEST_WAIT = 14 * 86400
"""A socket cannot wait for as long as INFINITY stands for."""
_FOR_CLIENTS = (
    *("STATEDIR", "CLIENTTIMEOUT", "CLIENTAUTH", "MUNGESOCKET", "TLSCERTFILE"),
    *("SERVERHOST", "SERVERPORT", "SCHEDCFG", "SERVERBIND", "TLSKEYFILE", "SERVERMODE"),
)


class Location(NamedTuple):
    """All that a client command needs to reach the daemon."""

    config: Path
    state_dir: Path
    timeout: int
    server: ServerSettings
    """Only the settings of SERVERPORT are read."""


def user_config() -> Path:
    """The config of this user's own daemon. It need not exist."""
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state, "wikibridge", CONFIG_FILE)


def find_config(path: str | Path | None = None) -> Path:
    """Give the config that was named, or the default one."""
    if path is not None:
        return Path(path, CONFIG_FILE) if os.path.isdir(path) else Path(path)
    if home := os.environ.get("MAUIHOMEDIR"):
        return Path(home, CONFIG_FILE)
    if os.path.exists(SYSTEM_CONFIG) and not os.path.exists(user_config()):
        return Path(SYSTEM_CONFIG)
    return user_config()


def read_text(path: Path) -> str:
    """Raises OSError."""
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        return file.read(MAX_SIZE + 1)


def read_config(config: Path, problems: Problems) -> list[Statement]:
    """Read a config and then, as Maui does, the files that it includes."""
    statements: list[Statement] = []
    files = [(config, "")]
    for path, included_at in files:
        try:
            text = read_text(path)
        except OSError as error:
            message = f"cannot read {path}: {error.strerror}"
            if not included_at:
                raise ConfigError(message) from None
            absent = isinstance(error, FileNotFoundError)
            (problems.warn if absent else problems.error)(included_at, message)
            continue
        for statement in split_statements(text, str(path), problems):
            if statement.name != INCLUDE:
                statements.append(statement)
                continue
            other = config.parent / unquote(statement.value.partition(" #")[0].strip())
            if any(other == known for known, _ in files):
                problems.warn(statement.where, f"{other} is read only once")
            elif len(files) >= MAX_FILES:
                problems.error(statement.where, f"a config may span at most {MAX_FILES} files")
            else:
                files.append((other, statement.where))
    return statements


def locate(path: str | Path | None = None) -> Location:
    """Find the daemon's folder without judging the config, which may be half edited."""
    config = find_config(path)
    folder = os.path.dirname(os.path.abspath(config))
    draft = Draft(str(config), folder, Problems())
    if config != user_config() or config.exists():
        statements = read_config(config, Problems())
        with suppress(ConfigError):
            wanted = (each for each in statements if each.name in _FOR_CLIENTS)
            draft.read(read_as_maui(wanted, Problems()))
    server = ServerSettings(**{path[1]: value for path, value in draft.plain.values.items()})
    server = replace(server, client_timeout=min(server.client_timeout, LONGEST_WAIT))
    state_dir = Path(draft.plain.values.get(("server", "state_dir")) or folder)
    return Location(config, state_dir, server.client_timeout, server)
