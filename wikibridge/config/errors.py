"""What is wrong with a configuration, and where."""

import re
from collections.abc import Collection, Sequence

from wikibridge.errors import WikibridgeError
from wikibridge.text import printable

MAX_ERRORS = 50
MAX_HINTS = 200
_LIKENESS = 0.78
_AFFIXES = re.compile(r"^MAX|(?:WEIGHT|POLICY|CAP|TIME|LIST|CFG)$")
_MEANT = {
    "CPUWEIGHT": "PROCWEIGHT",
    "MAXCPU": "MAXPROC",
    "MAXGPU": "MAXGRES",
    "MAXGPUS": "MAXGRES",
    "GPUS": "GRES",
    "LICENSES": "GRES",
    "ENFORCERESOURCELIMITS": "RESOURCELIMITPOLICY",
}
"""Names that sites write, whose spelling does not lead to the real one."""


class ConfigError(WikibridgeError):
    """One problem a line, each naming its file and line."""

    warnings: Sequence[str] = ()
    """What else is doubtful in the same config."""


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
            self.errors.append(f"stopped after {MAX_ERRORS} errors")
            self.check()

    def check(self) -> None:
        if self.errors:
            error = ConfigError("\n".join(self.errors))
            error.warnings = tuple(dict.fromkeys(self.warnings))
            raise error

    def unknown(self, where: str, what: str, name: str, known: Collection[str]) -> None:
        """Warn of a name that Maui ignores too."""
        asked = name.upper(), len(known)
        # Each search takes milliseconds, and the wrong file altogether has a name on every line.
        if asked not in self._hints and len(self._hints) < MAX_HINTS:
            self._hints[asked] = hint(name, known)
        self.warn(where, f"unknown {what} {name[:60]} is ignored{self._hints.get(asked, '')}")


def hint(name: str, known: Collection[str]) -> str:
    """The end of a message that offers the nearest name; empty if none is near."""
    from difflib import SequenceMatcher, get_close_matches

    name = name[:60].upper()
    if _MEANT.get(name) in known:
        return f"; the nearest name is {_MEANT[name]}"
    for other in get_close_matches(name, known, cutoff=_LIKENESS):
        # Any two weights look alike, so what they share must not count.
        shared = set(_AFFIXES.findall(name)) & set(_AFFIXES.findall(other))
        ours, theirs = (re.sub("|".join(shared), "", each) for each in (name, other))
        if SequenceMatcher(None, ours, theirs).ratio() >= _LIKENESS:
            return f"; the nearest name is {other}"
    return ""


def _message(where: str, text: str) -> str:
    if len(text) > 600:
        text = f"{text[:200]} ... {text[-300:]}"
    return printable(f"{where}: {text}")
