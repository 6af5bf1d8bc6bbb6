"""How much of the time each node has been up, and in use, for `showstats -n`."""

from typing import TYPE_CHECKING

import trio

if TYPE_CHECKING:
    from wikibridge.daemon.service import Daemon

SAMPLE_INTERVAL = 30


async def sample_nodes(daemon: "Daemon", task_status: trio.TaskStatus[None]) -> None:
    task_status.started()
    while True:
        await trio.sleep(SAMPLE_INTERVAL)
        daemon.scheduler.questions.node_use.sample()
