"""The checks that `serve`, a reload and `check-config` all make beyond reading the file."""

from collections.abc import Mapping

from wikibridge.adapters.registry import find_factory
from wikibridge.adapters.wiki.listener import Listener
from wikibridge.config import Settings
from wikibridge.daemon.plugins import load_plugins
from wikibridge.errors import WikibridgeError


def preflight(settings: Settings, loaded: Mapping[str, object] | None = None) -> dict[str, object]:
    """Return the plugins, or raise a WikibridgeError if a daemon cannot run on these settings."""
    if settings.server.mode == "SIMULATION":
        raise WikibridgeError(
            "SERVERMODE SIMULATION is not served: run `wikibridge simulate --config FILE`"
        )
    for manager in settings.managers:
        find_factory(manager.type)
    Listener.from_settings(settings)
    return load_plugins(settings.server.plugins, loaded or {})
