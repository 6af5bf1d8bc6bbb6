"""A local or pilot queue is a file in one state folder, so it cannot follow the lead to a standby.

A copy of it would run its jobs again. A new one would number its jobs from 1, and they would
inherit the holds and charges of the first one's. So on any other host the manager is down.
"""

from wikibridge.config import Settings

ON_ONE_HOST = {"LOCAL": "local queue", "PILOT": "pilot pool"}


def one_host_warnings(settings: Settings) -> list[str]:
    """Say which managers a standby could not take over."""
    return [
        f"the {ON_ONE_HOST[manager.type]} {manager.name} stays on one host, the first to lead, and"
        " is down while a standby leads. To have it follow the leader, run it there as"
        f" `wikibridge agent {manager.type}`"
        for manager in settings.managers
        if settings.server.state_db and manager.type in ON_ONE_HOST
    ]
