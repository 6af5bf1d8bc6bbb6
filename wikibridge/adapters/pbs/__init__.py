"""`TYPE=PBS`: Torque and OpenPBS, driven through their own commands."""

from wikibridge.adapters.base import Adapter
from wikibridge.adapters.pbs.adapter import PbsAdapter
from wikibridge.adapters.registry import Context
from wikibridge.config import ManagerSettings


def create(manager: ManagerSettings, context: Context) -> Adapter:
    return PbsAdapter(manager, context.settings)
