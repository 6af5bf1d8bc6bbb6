"""maui.cfg with its private file, and PRIORITYF."""

from wikibridge.config import ConfigError, parse_settings, show_settings
from wikibridge.config.parameters.formula import MAX_LENGTH, VARIABLES, parse_formula


def check_config(data: bytes) -> None:
    """A NUL parts the config from its private file."""
    text, _, private = data.decode(errors="replace").partition("\0")
    try:
        settings = parse_settings(text, private)
    except ConfigError as error:
        assert all(line and line.isprintable() for line in str(error).split("\n"))
        return
    assert all(warning.isprintable() for warning in settings.warnings)
    shown = show_settings(settings)
    written = "".join(f"{name} {value}\n" for name, value in shown)
    assert show_settings(parse_settings(written, private)) == shown
    if "\r" not in text:
        assert show_settings(parse_settings(text.replace("\n", "\r\n"), private)) == shown


def check_formula(data: bytes) -> None:
    try:
        formula = parse_formula(data.decode(errors="replace"))
    except ValueError as error:
        assert str(error).isprintable()
        return
    for value in (0.0, 1.0, 1e9):
        assert isinstance(formula.evaluate(dict.fromkeys(VARIABLES, value)), float)
    if len(formula.text) <= MAX_LENGTH:
        assert parse_formula(formula.text) == formula
