"""The two Wiki connections as adapters, and the agent that puts any adapter behind them.

On a classic connection the daemon dials the manager once for each request. On an inbound one the
manager dials the daemon, proves its key, stays connected, and may push changes. Both carry the
same requests and records, which `wikibridge.protocol` reads and writes.

    client/   the daemon's side: turns a Wiki manager into an adapter
    agent/    the manager's side: turns an adapter into a Wiki manager
    slurm/    the quirks of Slurm's Wiki plugins, used by the classic client
    facts     what an agent tells a client beyond nodes and jobs

A pilot worker needs only `agent.dial`, so this module imports none of them.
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
