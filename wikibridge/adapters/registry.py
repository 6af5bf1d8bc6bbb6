"""Finds the adapter for a resource manager's TYPE, importing only that one."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, cast

from msgspec import Struct

from wikibridge.adapters.base import Adapter, UnfitManagerError

if TYPE_CHECKING:
    from wikibridge.adapters.wiki.client.listener import Listener
    from wikibridge.config import ManagerSettings, Settings

BUILT_IN = ("WIKI", "LOCAL", "PBS", "SLURM", "PILOT")
PLUGIN_GROUP = "wikibridge.adapters"


class Context(Struct, frozen=True):
    """What the process that hosts an adapter lends to it."""

    settings: Settings
    state: Path
    """A folder that survives restarts. Adapters share it, so each uses its manager's name."""
    listener: Listener | None = None
    """Where managers and workers dial in."""


Factory: TypeAlias = Callable[["ManagerSettings", Context], Adapter]


def open_adapter(manager: ManagerSettings, context: Context) -> Adapter:
    """Make the adapter, which touches nothing until it is run. Raises UnfitManagerError."""
    return find_factory(manager.type)(manager, context)


def find_factory(kind: str) -> Factory:
    """Return the `create` function of a type. Raises UnfitManagerError."""
    kind = kind.upper()
    if kind in BUILT_IN:
        return cast(Factory, importlib.import_module(f"wikibridge.adapters.{kind.lower()}").create)
    from importlib.metadata import entry_points

    plugins = {entry.name.upper(): entry for entry in entry_points(group=PLUGIN_GROUP)}
    if kind not in plugins:
        known = ", ".join([*BUILT_IN, *sorted(plugins)])
        raise UnfitManagerError(f"no adapter for TYPE={kind} is installed; there are {known}")
    try:
        return cast(Factory, plugins[kind].load())
    except Exception as error:
        raise UnfitManagerError(f"the adapter for TYPE={kind} does not load: {error}") from error
