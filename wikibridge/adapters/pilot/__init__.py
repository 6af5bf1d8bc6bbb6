"""TYPE=PILOT: the local queue, with workers that run inside other systems' batch jobs."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from wikibridge.adapters.base import Adapter
    from wikibridge.adapters.registry import Context
    from wikibridge.config import ManagerSettings


def create(manager: ManagerSettings, context: Context) -> Adapter:
    # Imported late because a worker needs little of this package, and must start quickly.
    from wikibridge.adapters.pilot.adapter import PilotAdapter

    return PilotAdapter(manager, context)
