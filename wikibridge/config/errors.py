"""The error that reading a configuration raises."""

from wikibridge.errors import WikibridgeError


class ConfigError(WikibridgeError):
    """One problem a line, each naming its file and line."""
