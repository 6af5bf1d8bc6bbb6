"""Everything that a maui.cfg sets."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from msgspec import Struct

from wikibridge.config.errors import ConfigError
from wikibridge.config.parameters.credentials import Credentials
from wikibridge.config.parameters.managers import ManagerSettings, SiteSettings
from wikibridge.config.parameters.nodes import NodeSettings
from wikibridge.config.parameters.partitions import PartitionSettings
from wikibridge.config.parameters.policy import BankSettings, JobSettings, QueueSettings
from wikibridge.config.parameters.priority import FairshareSettings, PrioritySettings
from wikibridge.config.parameters.server import LogSettings, ServerSettings, SimulationSettings
from wikibridge.config.parameters.standing import StandingReservation
from wikibridge.config.parser.syntax import Source
from wikibridge.errors import WikibridgeError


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
    partitions: Mapping[str, PartitionSettings] = {}
    bank: BankSettings = BankSettings()
    managers: tuple[ManagerSettings, ...] = ()
    sites: tuple[SiteSettings, ...] = ()
    path: str = ""
    """The file that they came from, or would have if it existed."""
    warnings: tuple[str, ...] = ()
    source: Source = Source()

    @contextmanager
    def blame(self, parameter: str | tuple[str, ...], word: str = "") -> Iterator[None]:
        """Make a failure name its line."""
        try:
            yield
        except WikibridgeError as error:
            raise ConfigError(f"{self.where(parameter, word)}: {error}") from error

    def where(self, parameter: str | tuple[str, ...], word: str = "") -> str:
        """Name the last line whose name begins so and that holds the word, or else the file."""
        places = [
            statement.where
            for statement in self.source.statements
            if statement.name.startswith(parameter) and word.upper() in statement.value.upper()
        ]
        return places[-1] if places else self.path

    @property
    def suspends(self) -> bool:
        """Whether some policy may ask a manager to suspend a job."""
        credentials = (self.credentials.system, *self.credentials.named.values())
        preempts = self.jobs.overrun_action == "PREEMPT" or any(
            "PREEMPTOR" in credential.flags for credential in credentials
        )
        preempts |= any("OWNERPREEMPT" in each.flags for each in self.standing)
        return (preempts and self.queue.preempt == "SUSPEND") or any(
            limit.action == "SUSPEND" for limit in self.jobs.resource_limits
        )

    @property
    def suspend_parameter(self) -> str:
        """The parameter that is set to SUSPEND, if any, even if no job can yet preempt."""
        if self.queue.preempt == "SUSPEND":
            return "PREEMPTPOLICY"
        return "RESOURCELIMITPOLICY" if self.suspends else ""
