"""The two Wiki connections as adapters, and the agent that puts any adapter behind them.

    daemon's side    classic, inbound; both keep a `mirror` of the manager's records
    manager's side   agent, service
    transport        dialler (classic); listener, channel, dial and link (inbound); gate

A pilot worker needs only the transport, so this module imports none of them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from wikibridge.adapters.base import Adapter
    from wikibridge.adapters.registry import Context
    from wikibridge.config import ManagerSettings


def create(manager: ManagerSettings, context: Context) -> Adapter:
    from wikibridge.adapters.wiki.client.classic import ClassicAdapter
    from wikibridge.adapters.wiki.client.inbound import InboundAdapter

    return (InboundAdapter if manager.direction == "IN" else ClassicAdapter)(manager, context)
