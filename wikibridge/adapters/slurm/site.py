"""What scontrol shows of the cluster as a whole. Only administrators write any of it."""

import re

from msgspec import Struct

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.slurm.text import duration, number, read_fields, read_licences, words
from wikibridge.model import ManagerReservation
from wikibridge.protocol.errors import RemoteProtocolError
from wikibridge.protocol.hosts import expand_hosts

_SETTING = re.compile(r"^(\w+)(?:\[\d+\])? += (.*)$", re.MULTILINE)
_RECORD = re.compile(r"^(?:scontrol: )*((Partition|Reservation|License)Name=.*)", re.MULTILINE)
_SWITCH = re.compile(r"\b(?:Switch|Block)Name=.*")


class Config(Struct, frozen=True):
    version: str = ""
    path: str = ""
    slurm_uid: int = 0
    submit_plugins: tuple[str, ...] = ()
    scheduler_parameters: dict[str, str] = {}
    backfill_interval: int = 30
    """Seconds between the passes of Slurm's backfill; 0 if it is off."""
    prologs: tuple[str, ...] = ()
    """PrologSlurmctld."""
    preempts: bool = False
    has_site_factor: bool = False
    """Whether a job's SiteFactor counts in its priority, and is ours to set."""
    has_database: bool = False
    enforced: frozenset[str] = frozenset()
    """AccountingStorageEnforce."""
    has_topology: bool = False
    whole_nodes: bool = False
    whole_cores: bool = False
    """A job that gets one thread of a core is charged for them all."""
    counts_memory: bool = True

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.version)[:3]))


class AccessList(Struct, frozen=True):
    allowed: frozenset[str] = frozenset()
    """Empty for all."""
    denied: frozenset[str] = frozenset()

    def admits(self, names: frozenset[str]) -> bool:
        return bool(names & self.allowed) if self.allowed else not names & self.denied


class Partition(Struct, frozen=True):
    """Its limits are 0 for none."""

    state: str = "UP"
    cpus_per_node: int = 0
    max_time: int = 0
    min_nodes: int = 0
    max_nodes: int = 0
    accounts: AccessList = AccessList()
    qos_list: AccessList = AccessList()
    groups: AccessList = AccessList()
    qos: str = ""
    """The QOS whose limits apply to all its jobs."""
    needs_reservation: bool = False
    exclusive: str = ""
    """NODE or USER."""
    tier: int = 1

    @property
    def starts_jobs(self) -> bool:
        return self.state in ("UP", "DRAIN")


class Reservation(Struct, frozen=True):
    span: ManagerReservation
    licences: dict[str, int]
    magnetic: bool = False
    """It takes in the jobs that it admits, though they do not name it."""
    users: AccessList = AccessList()
    accounts: AccessList = AccessList()
    groups: AccessList = AccessList()


class Setup(Struct, frozen=True):
    partitions: dict[str, Partition] = {}
    reservations: dict[str, Reservation] = {}
    licences: dict[str, int] = {}
    """How many there are of each, less those in use outside the cluster."""
    unreadable: dict[str, str] = {}
    """What is wrong with each record that makes no sense, by a name such as `reservation x`."""

    def holders(self, licence: str, now: float) -> list[Reservation]:
        """The reservations that keep units of a licence now."""
        return [
            each
            for each in self.reservations.values()
            if licence in each.licences and each.span.start - 1 <= now < each.span.end
        ]


class Topology(Struct, frozen=True):
    """Switches and blocks. Each is a feature of the nodes below it."""

    nodes: dict[str, tuple[str, ...]] = {}
    leaves: tuple[str, ...] = ()
    islands: tuple[str, ...] = ()
    """The top switches, if there are several: no job may span them."""


def read_config(text: str) -> Config:
    settings = _SETTING.findall(text)
    values = {name: "" if value == "(null)" else value for name, value in settings}
    if "SLURM_VERSION" not in values:
        raise ManagerError("scontrol did not show Slurm's configuration")
    selection = values.get("SelectTypeParameters", "").upper()
    listed = values.get("SchedulerParameters", "").lower().split(",")
    parameters = dict(each.partition("=")[::2] for each in listed)
    backfills = values.get("SchedulerType", "").endswith("backfill")
    multifactor = values.get("PriorityType", "").endswith("multifactor")
    return Config(
        version=values["SLURM_VERSION"],
        path=values.get("SLURM_CONF", ""),
        slurm_uid=number(values.get("SlurmUser", "").rpartition("(")[2].rstrip(")")),
        submit_plugins=words(values.get("JobSubmitPlugins", "")),
        scheduler_parameters=parameters,
        backfill_interval=number(parameters.get("bf_interval", "30")) if backfills else 0,
        prologs=tuple(v for name, v in settings if name == "PrologSlurmctld" and v != "(null)"),
        preempts=values.get("PreemptMode", "OFF") != "OFF",
        has_site_factor=multifactor and not _is_set(values.get("PrioritySiteFactorPlugin", "")),
        has_database=values.get("AccountingStorageType", "").endswith("slurmdbd"),
        enforced=frozenset(words(values.get("AccountingStorageEnforce", ""))),
        has_topology=values.get("TopologyPlugin", "").endswith(("tree", "block")),
        whole_nodes=values.get("SelectType", "").endswith("linear"),
        whole_cores=bool(re.search(r"\bCR_(CORE|SOCKET)(_MEMORY)?\b", selection)),
        counts_memory="MEMORY" in selection,
    )


def _is_set(plugin: str) -> bool:
    return bool(plugin) and not plugin.endswith("none")


def read_site(text: str, before: Setup) -> Setup:
    """Read partitions, reservations and licences, one on each line.

    A reservation that makes no sense keeps what it had `before`, since Slurm still enforces it.
    """
    site, lines = Setup(), _RECORD.findall(text)
    if not any(kind == "Partition" for _, kind in lines):
        raise ManagerError("scontrol showed no partitions")
    for line, kind in lines:
        fields = read_fields(line)
        name = fields[f"{kind}Name"]
        try:
            if kind == "Partition":
                site.partitions[name] = _read_partition(fields)
            elif kind == "License":
                total = int(fields["Total"]) - number(fields.get("LastDeficit", ""))
                # A hierarchical resource has a line for each of its layers.
                site.licences[name] = site.licences.get(name, 0) + max(total, 0)
            else:
                site.reservations[name] = _read_reservation(name, fields)
        except (KeyError, ValueError, RemoteProtocolError) as error:
            problem = f"it has no {error.args[0]}" if isinstance(error, KeyError) else str(error)
            site.unreadable[f"{kind.lower().replace('license', 'licence')} {name}"] = problem
            if kind == "Reservation" and name in before.reservations:
                site.reservations[name] = before.reservations[name]
    return site


def _read_partition(fields: dict[str, str]) -> Partition:
    def access(kind: str) -> AccessList:
        allowed, denied = (words(fields.get(f"{way}{kind}", "")) for way in ("Allow", "Deny"))
        return AccessList(frozenset(allowed) - {"ALL"}, frozenset(denied))

    whole = fields.get("OverSubscribe") == "EXCLUSIVE" or fields.get("Exclusive") in (
        "NODE",
        "TOPO",
    )
    by_user = fields.get("ExclusiveUser") == "YES" or fields.get("Exclusive") == "USER"
    return Partition(
        state=fields["State"],
        cpus_per_node=number(fields.get("MaxCPUsPerNode", "")),
        max_time=duration(fields.get("MaxTime", "")),
        min_nodes=number(fields.get("MinNodes", "")),
        max_nodes=number(fields.get("MaxNodes", "")),
        accounts=access("Accounts"),
        qos_list=access("Qos"),
        groups=access("Groups"),
        qos=fields.get("QoS", ""),
        needs_reservation=fields.get("ReqResv") == "YES",
        exclusive="NODE" if whole else "USER" if by_user else "",
        tier=number(fields.get("PriorityTier", "1")),
    )


def _read_reservation(name: str, fields: dict[str, str]) -> Reservation:
    def access(kind: str) -> AccessList:
        names = words(fields.get(kind, ""))
        denied = frozenset(each[1:] for each in names if each.startswith("-"))
        return AccessList(frozenset() if denied else frozenset(names), denied)

    start, end = int(fields["StartTime"]), int(fields["EndTime"])
    return Reservation(
        ManagerReservation(name, tuple(expand_hosts(fields.get("Nodes", ""))), start, end),
        read_licences(fields.get("Licenses", "")),
        "MAGNETIC" in words(fields.get("Flags", "")),
        *map(access, ("Users", "Accounts", "Groups")),
    )


def read_topology(text: str) -> Topology:
    nodes, leaves, tops, below = {}, [], [], set[str]()
    for line in _SWITCH.findall(text):
        fields = read_fields(line)
        kind = "switch" if "SwitchName" in fields else "block"
        name = f"{kind}-{fields[f'{kind.title()}Name']}"
        try:
            children = expand_hosts(fields.get("Switches", ""))
            nodes[name] = tuple(expand_hosts(fields.get("Nodes", "")))
        except RemoteProtocolError:
            continue  # Its nodes still run jobs, as if under no switch.
        below.update(f"switch-{child}" for child in children)
        if kind == "switch":
            tops.append(name)
            leaves += [] if children else [name]
    islands = tuple(name for name in tops if name not in below)
    return Topology(nodes, tuple(leaves), islands if len(islands) > 1 else ())
