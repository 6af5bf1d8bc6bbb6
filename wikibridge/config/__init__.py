"""maui.cfg, read into typed settings."""

from wikibridge.config.errors import ConfigError
from wikibridge.config.managers import ManagerSettings, Secret, SiteSettings
from wikibridge.config.settings import Settings

__all__ = ["ConfigError", "ManagerSettings", "Secret", "Settings", "SiteSettings"]
