"""`mdiag`: Maui's other name for `diagnose`."""

from wikibridge.cli.maui.diagnose import configure, run

__all__ = ["configure", "run"]
