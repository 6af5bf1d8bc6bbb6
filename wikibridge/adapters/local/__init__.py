"""TYPE=LOCAL: a durable queue of commands, run on this machine."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from wikibridge.adapters.base import Adapter
    from wikibridge.adapters.registry import Context
    from wikibridge.config import ManagerSettings


def create(manager: ManagerSettings, context: Context) -> Adapter:
    # Imported late because `submit` uses this package's requests, and must start quickly.
    from wikibridge.adapters.local.machine import MachineAdapter

    return MachineAdapter(manager, context)
