"""First contact: which PBS this is, and whether wikibridge can schedule it."""

import os
import socket

from msgspec import Struct

from wikibridge.adapters.base import ManagerError, UnfitManagerError
from wikibridge.adapters.pbs.client import Client, outcome_of
from wikibridge.adapters.pbs.flavour import Flavour
from wikibridge.adapters.pbs.openpbs import OpenPbs
from wikibridge.adapters.pbs.torque import Torque
from wikibridge.adapters.pbs.values import Attributes, flag, stanzas, words
from wikibridge.config import Settings
from wikibridge.control.users import user_name
from wikibridge.model import Status


class Server(Struct, frozen=True):
    flavour: Flavour
    host: str
    version: str
    scheduling: bool


async def meet_server(client: Client, settings: Settings) -> Server:
    """Raises ManagerError if it does not answer, and UnfitManagerError if it will not do."""
    flavour = await _recognise(client)
    check_flavour(flavour.name, settings)
    described = stanzas((await client.run(("qstat", "-B", "-f"))).stdout, "Server")
    host, attributes = next(described, (socket.gethostname(), {}))
    if attributes:
        _check_sight(attributes)
    return Server(
        flavour,
        host.partition(":")[0],
        attributes.get("pbs_version", ""),
        flag(attributes.get("scheduling")),
    )


def check_flavour(name: str, settings: Settings) -> None:
    """Raises UnfitManagerError if the settings ask for what the PBS of this name cannot do."""
    flavour = Torque if name == Torque.name else OpenPbs
    if not flavour.suspends and (asker := settings.suspend_parameter):
        raise UnfitManagerError(
            f"{asker} SUSPEND cannot be used with {name}, which resumes a job only "
            "for its own scheduler: use REQUEUE or CANCEL"
        )


async def _recognise(client: Client) -> Flavour:
    """Each PBS refuses the options with which the other lists its nodes."""
    torque = await client.run(Torque.list_nodes)
    if b"<Data" in torque.stdout:
        return Torque()
    if outcome_of(torque).status is Status.UNSENT:
        raise ManagerError(f"pbsnodes failed: {torque.complaint}")
    other = await client.run(OpenPbs.list_nodes)
    if other.stdout.lstrip().startswith(b"{"):
        return OpenPbs()
    telling = other if b"usage" in torque.stderr.lower() else torque
    raise ManagerError(f"pbsnodes listed no nodes: {telling.complaint}")


def _check_sight(attributes: Attributes) -> None:
    """A plain user is shown only their own jobs, with no word that there are others."""
    if os.geteuid() == 0 or flag(attributes.get("query_other_jobs")):
        return
    user = user_name(os.geteuid())
    trusted = words(f"{attributes.get('managers', '')},{attributes.get('operators', '')}")
    if not {user, "*"} & {entry.partition("@")[0] for entry in trusted}:
        raise UnfitManagerError(
            f"PBS hides other users' jobs from {user}, who is not an operator. As root, run: "
            f"qmgr -c 'set server operators += {user}@{socket.gethostname()}'"
        )
