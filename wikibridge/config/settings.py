"""Everything that a maui.cfg sets."""

from msgspec import Struct

from wikibridge.config.credentials import Credentials
from wikibridge.config.managers import ManagerSettings, SiteSettings
from wikibridge.config.nodes import NodeSettings
from wikibridge.config.policy import BankSettings, JobSettings, QueueSettings
from wikibridge.config.priority import FairshareSettings, PrioritySettings
from wikibridge.config.server import LogSettings, ServerSettings, SimulationSettings
from wikibridge.config.standing import StandingReservation


class Settings(Struct, frozen=True):
    server: ServerSettings = ServerSettings()
    log: LogSettings = LogSettings()
    queue: QueueSettings = QueueSettings()
    jobs: JobSettings = JobSettings()
    priority: PrioritySettings = PrioritySettings()
    fairshare: FairshareSettings = FairshareSettings()
    nodes: NodeSettings = NodeSettings()
    simulation: SimulationSettings = SimulationSettings()
    credentials: Credentials = Credentials()
    standing: tuple[StandingReservation, ...] = ()
    bank: BankSettings = BankSettings()
    managers: tuple[ManagerSettings, ...] = ()
    sites: tuple[SiteSettings, ...] = ()
    path: str = ""
    """The file that they came from, or would have if it existed."""
    warnings: tuple[str, ...] = ()
