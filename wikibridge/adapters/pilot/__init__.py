"""TYPE=PILOT: the local queue, with workers that run inside other systems' batch jobs.

A site is a batch system, and a block is one batch job there, with a worker on each of its nodes.
Jobs wait in the pool's durable queue. Every second the `fleet` asks `sizing` which blocks those
jobs need, and each site's `provisioner` submits, watches and cancels them through a `gateway`.
A `worker` dials the daemon with its block's ticket and becomes a node, on which the scheduler
starts jobs as on any other. If its connection ends, the worker keeps its jobs and dials again; the
`roster` decides when it is lost, and the `ledger` lets a restarted daemon expect it.
Each site has a score, which sets how many jobs it gets and how long it backs
off after failures.

Lifetimes, idle times and back-off are measured on trio's clock, which never steps. Only what is
reported to the scheduler is in wall-clock time, and it is reported anew after a step.
"""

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
