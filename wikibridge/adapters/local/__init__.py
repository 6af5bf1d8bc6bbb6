"""TYPE=LOCAL: a durable queue of commands, run on this machine. TYPE=PILOT shares most of it.

`submit` sends a request (`requests`) to the `desk` of a `Pool`, the adapter. Its `JobQueue` holds
the jobs in memory (`arrays`) and in `jobs.db` (`store`), and `sweeps` answers questions about them.
To start a job, the pool sends an order (`orders`) to one of its `workers`, whose `Runner` has a
`supervisor` process start it (`spawn`) and note its end (`records`). Each run is a process `group`.
`machine` is the pool whose one worker is this process.

A job is never run twice or given a false result, because of the order of writes:

1. A start is committed before its order is sent. If the disk refuses it, the start is undone.
2. The run's record file, with room for the exit code, is on disk before the command begins.
3. The record is removed only after the job's end is committed, and only then is that reported.

So after a crash, a started job that has no record has not run, unless the machine has restarted or
a backup was restored. Then it is reported as lost. Durations are measured on the monotonic clock;
the wall clock only labels events.
"""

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
