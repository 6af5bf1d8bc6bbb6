"""`TYPE=PBS`: Torque and OpenPBS, driven through their own commands.

A poll lists every job, queue and node (`reader`), and parses the records that changed. A job's
meaning depends on the `PbsSite`: the queues, their limits and the server's resources. PBS leaves
its run limits to the scheduler, so `limits` restates them as quotas. A job that leaves the
listing is looked up in `endings`.

`control` carries out commands. The servers check little, so `starts` looks again before each
start. All that differs between the two servers is behind `flavour.Flavour`.
"""

from wikibridge.adapters.base import Adapter
from wikibridge.adapters.pbs.adapter import PbsAdapter
from wikibridge.adapters.registry import Context
from wikibridge.config import ManagerSettings


def create(manager: ManagerSettings, context: Context) -> Adapter:
    return PbsAdapter(manager, context.settings)
