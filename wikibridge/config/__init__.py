"""maui.cfg, read into typed settings."""

from wikibridge.config.errors import ConfigError
from wikibridge.config.parameters.managers import ManagerSettings, Secret, SiteSettings
from wikibridge.config.parameters.settings import Settings
from wikibridge.config.parser.files import Location, locate
from wikibridge.config.parser.load import (
    change_parameter,
    load_settings,
    parse_settings,
    restart_changes,
)
from wikibridge.config.show import show_settings

__all__ = [
    "ConfigError",
    "Location",
    "ManagerSettings",
    "Secret",
    "Settings",
    "SiteSettings",
    "change_parameter",
    "load_settings",
    "locate",
    "parse_settings",
    "restart_changes",
    "show_settings",
]
