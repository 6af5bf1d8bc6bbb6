"""What is wrong with a configuration, and where."""

from collections.abc import Collection

from wikibridge.errors import WikibridgeError
from wikibridge.text import printable

MAX_ERRORS = 50
MAX_HINTS = 200


class ConfigError(WikibridgeError):
    """One problem a line, each naming its file and line."""


class Problems:
    """Collects what is wrong, so that one run shows all of it."""

    def __init__(self) -> None:
        self.errors: list[str] = []
        self.warnings: list[str] = []
        self._hints: dict[tuple[str, int], str] = {}

    def warn(self, where: str, text: str) -> None:
        self.warnings.append(_message(where, text))

    def error(self, where: str, text: str) -> None:
        self.errors.append(_message(where, text))
        if len(self.errors) >= MAX_ERRORS:
            raise ConfigError("\n".join([*self.errors, f"stopped after {MAX_ERRORS} errors"]))

    def check(self) -> None:
        if self.errors:
            raise ConfigError("\n".join(self.errors))

    def unknown(self, where: str, what: str, name: str, known: Collection[str]) -> None:
        """Warn of a name that Maui ignores too."""
        asked = name.upper(), len(known)
        # Each search takes milliseconds, and the wrong file altogether has a name on every line.
        if asked not in self._hints and len(self._hints) < MAX_HINTS:
            self._hints[asked] = f"; the nearest name is {nearest(name, known)}"
        self.warn(where, f"unknown {what} {name[:60]} is ignored{self._hints.get(asked, '')}")


def nearest(name: str, known: Collection[str]) -> str:
    from difflib import get_close_matches

    return get_close_matches(name[:60].upper(), known, n=1, cutoff=0)[0]


def _message(where: str, text: str) -> str:
    if len(text) > 600:
        text = f"{text[:200]} ... {text[-300:]}"
    return printable(f"{where}: {text}")
