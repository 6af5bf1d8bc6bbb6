"""What scontrol shows of the cluster as a whole. Only administrators write any of it."""

import re

from msgspec import Struct

from wikibridge.adapters.base import ManagerError
from wikibridge.model import ManagerReservation
from wikibridge.protocol.errors import RemoteProtocolError
from wikibridge.protocol.hosts import expand_hosts

_SETTING = re.compile(r"^(\w+) += (.*)$", re.MULTILINE)
_RECORD = re.compile(r"\b(Partition|Reservation|License)Name=.*")
_FIELD = re.compile(r"(\w+)=(.*?)(?= +\w+=| *$)")
_LICENCE = re.compile(r"([^,;:*=]+)(?:[:*=](\d+))?")


class Config(Struct, frozen=True):
    version: str = ""
    path: str = ""
    submit_plugins: tuple[str, ...] = ()
    scheduler_parameters: dict[str, str] = {}
    whole_nodes: bool = False
    whole_cores: bool = False
    """A job that gets one thread of a core is charged for them all."""
    counts_memory: bool = True


class Partition(Struct, frozen=True):
    state: str = "UP"
    cpus_per_node: int = 0
    """MaxCPUsPerNode; 0 for no limit."""

    @property
    def starts_jobs(self) -> bool:
        return self.state in ("UP", "DRAIN")


class Reservation(Struct, frozen=True):
    span: ManagerReservation
    licences: dict[str, int]


class Licence(Struct, frozen=True):
    total: int
    free: int


class Site(Struct, frozen=True):
    partitions: dict[str, Partition] = {}
    reservations: dict[str, Reservation] = {}
    licences: dict[str, Licence] = {}

    def holders(self, licence: str, now: float) -> list[Reservation]:
        """The reservations that keep units of a licence now."""
        # This machine's clock may lag slurmctld's.
        return [
            each
            for each in self.reservations.values()
            if licence in each.licences and each.span.start - 300 <= now < each.span.end
        ]


def read_config(text: str) -> Config:
    values = dict(_SETTING.findall(text))
    if "SLURM_VERSION" not in values:
        raise ManagerError("scontrol did not show Slurm's configuration")
    selection = values.get("SelectTypeParameters", "").upper()
    parameters = values.get("SchedulerParameters", "").lower().split(",")
    return Config(
        version=values["SLURM_VERSION"],
        path=values.get("SLURM_CONF", ""),
        submit_plugins=tuple(values.get("JobSubmitPlugins", "").split(",")),
        scheduler_parameters=dict(each.partition("=")[::2] for each in parameters),
        whole_nodes=values.get("SelectType", "").endswith("linear"),
        whole_cores=bool(re.search(r"\bCR_(CORE|SOCKET)(_MEMORY)?\b", selection)),
        counts_memory="MEMORY" in selection,
    )


def read_site(text: str) -> Site:
    """Read partitions, reservations and licences, one on each line."""
    site = Site()
    for line in _RECORD.finditer(text):
        # A reservation's comment comes last, and must not override what precedes it.
        fields = dict(reversed(_FIELD.findall(line[0])))
        kind = line[1]
        name = fields[f"{kind}Name"]
        try:
            if kind == "Partition":
                most = fields.get("MaxCPUsPerNode", "")
                site.partitions[name] = Partition(
                    fields["State"], int(most) if most.isdigit() else 0
                )
            elif kind == "License":
                site.licences[name] = Licence(int(fields["Total"]), int(fields["Free"]))
            else:
                site.reservations[name] = _read_reservation(name, fields)
        except (KeyError, ValueError, RemoteProtocolError) as error:
            raise ManagerError(f"cannot read scontrol's {kind.lower()} {name}: {error}") from None
    if not site.partitions:
        raise ManagerError("scontrol showed no partitions")
    return site


def _read_reservation(name: str, fields: dict[str, str]) -> Reservation:
    nodes, licences = (fields.get(key, "").replace("(null)", "") for key in ("Nodes", "Licenses"))
    start, end = int(fields["StartTime"]), int(fields["EndTime"])
    span = ManagerReservation(name, tuple(expand_hosts(nodes)), start, end)
    return Reservation(span, read_licences(licences))


def read_licences(text: str) -> dict[str, int]:
    counts: dict[str, int] = {}
    for name, count in _LICENCE.findall(text):
        counts[name] = counts.get(name, 0) + int(count or 1)
    return counts
