"""First contact: which PBS this is, and whether wikibridge can schedule it."""

import socket

import structlog
from msgspec import Struct

from wikibridge.adapters.base import ManagerError, UnfitManagerError
from wikibridge.adapters.pbs.client import Client, not_a_manager, outcome_of
from wikibridge.adapters.pbs.endings import ServerLog
from wikibridge.adapters.pbs.flavour import Flavour
from wikibridge.adapters.pbs.openpbs import OpenPbs
from wikibridge.adapters.pbs.reader import LIST_SERVER
from wikibridge.adapters.pbs.torque import Torque
from wikibridge.adapters.pbs.values import Attributes, flag, stanzas
from wikibridge.config import Settings
from wikibridge.model import Status

log = structlog.get_logger()


class Server(Struct, frozen=True):
    flavour: Flavour
    host: str
    version: str
    scheduling: bool
    log: ServerLog


async def meet_server(client: Client, settings: Settings) -> Server:
    """Raises ManagerError if it does not answer, and UnfitManagerError if it will not do."""
    flavour = await _recognise(client)
    check_flavour(flavour, settings)
    described = stanzas(await client.listing(LIST_SERVER), "Server:")
    host, attributes = next(described, (socket.gethostname(), {}))
    if not await flavour.is_manager(attributes):
        raise not_a_manager(flavour.hidden)
    server = Server(
        flavour,
        host.partition(":")[0],
        attributes.get("pbs_version", ""),
        flag(attributes.get("scheduling")),
        ServerLog(await flavour.home()),
    )
    _warn(server, attributes, settings)
    return server


def check_flavour(flavour: Flavour, settings: Settings) -> None:
    """Raises UnfitManagerError if the settings ask for what this PBS cannot do."""
    if not flavour.suspends and (asker := settings.suspend_parameter):
        raise UnfitManagerError(
            f"{asker} SUSPEND cannot be used with {flavour.name}, which resumes a job only "
            "for its own scheduler: use REQUEUE or CANCEL"
        )


async def _recognise(client: Client) -> Flavour:
    """Each PBS refuses the options with which the other lists its nodes."""
    torque = await client.run(Torque.list_nodes)
    if b"<Data" in torque.stdout:
        return Torque(client)
    if outcome_of(torque).status is Status.UNSENT:
        raise ManagerError(f"pbsnodes failed: {torque.complaint}")
    other = await client.run(OpenPbs.list_nodes)
    if other.stdout.lstrip().startswith(b"{"):
        return OpenPbs(client)
    telling = other if b"usage" in torque.stderr.lower() else torque
    raise ManagerError(f"pbsnodes listed no nodes: {telling.complaint}")


def _warn(server: Server, attributes: Attributes, settings: Settings) -> None:
    flavour = server.flavour
    for shortcoming in flavour.shortcomings():
        log.warning(shortcoming)
    if not (flavour.keeps_finished_jobs(attributes) or server.log.readable):
        log.warning(
            "PBS keeps no finished jobs and its log cannot be read here, so how a job ended "
            f"stays unknown; run: qmgr -c 'set server {flavour.history_setting}'"
        )
    if server.scheduling and not flavour.calls_scheduler and settings.server.mode != "TEST":
        log.warning(
            f"{flavour.name} still calls its own scheduler, which would start jobs too; "
            "run: qmgr -c 'set server scheduling = False'"
        )
