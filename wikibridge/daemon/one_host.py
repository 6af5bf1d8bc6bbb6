"""A local or pilot queue is a file in one state folder, so it cannot follow the lead to a standby.

A second queue of the same name would number its jobs from 1 again, and they would inherit the holds
and charges of the first one's. So on any other host the manager is down.
"""

from pathlib import Path

from wikibridge.config import ManagerSettings, Settings
from wikibridge.daemon.store import Store

ON_ONE_HOST = {"LOCAL": "local queue", "PILOT": "pilot pool"}


def claim_queue(store: Store, manager: ManagerSettings, state: Path) -> None:
    """Raise StoreError if the manager's queue is in another daemon's state folder."""
    if manager.type in ON_ONE_HOST:
        store.claim_queue(manager.name, is_here=(state / f"queue-{manager.name}").exists())


def one_host_warnings(settings: Settings) -> list[str]:
    """Say which managers a standby could not take over."""
    return [
        f"the {ON_ONE_HOST[manager.type]} {manager.name} stays on one host, the first to lead, and"
        " is down while a standby leads. To have it follow the leader, run it there as"
        f" `wikibridge agent {manager.type}`"
        for manager in settings.managers
        if settings.server.state_db and manager.type in ON_ONE_HOST
    ]
