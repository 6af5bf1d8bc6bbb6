"""Reads all of Slurm but its jobs."""

import contextlib

import structlog
from msgspec import Struct
from msgspec.structs import replace

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.slurm.accounting import (
    QOS_COLUMNS,
    Accounting,
    read_associations,
    read_qos,
)
from wikibridge.adapters.slurm.client import Client
from wikibridge.adapters.slurm.nodes import NodeReader
from wikibridge.adapters.slurm.site import (
    Config,
    Setup,
    Topology,
    read_config,
    read_site,
    read_topology,
)
from wikibridge.model import Node

_SITE = ("partition", "reservation", "licenses")

log = structlog.get_logger()


class Rules(Struct, frozen=True):
    """What the cluster contributes to the meaning of a job's record."""

    config: Config = Config()
    site: Setup = Setup()
    accounting: Accounting = Accounting()
    topology: Topology = Topology()
    threads: dict[str, int] = {}
    """CPUs that Slurm hands out at a time, by partition."""
    hardware: dict[str, tuple[Node, ...]] = {}
    """The nodes of each partition, as they would be if all were up and idle."""

    def timeless(self) -> "Rules":
        """Without the times of reservations, which for a floating one move every second."""
        reservations = {
            name: replace(each, span=replace(each.span, start=0, end=0))
            for name, each in self.site.reservations.items()
        }
        return replace(self, site=replace(self.site, reservations=reservations))


class Cluster:
    """What was last read. Each reader raises ManagerError."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self.config, self.site = Config(), Setup()
        self.nodes: dict[str, Node] = {}
        self._accounting, self._topology = Accounting(), Topology()
        self._reader = NodeReader({}, self._topology)
        self._hardware: dict[str, tuple[Node, ...]] = {}
        self._sizes: list[tuple[object, ...]] = []
        self._database_failed = False

    def rules(self) -> Rules:
        threads = dict(self._reader.threads) if self.config.whole_cores else {}
        return Rules(
            self.config, self.site, self._accounting, self._topology, threads, self._hardware
        )

    async def read_setup(self) -> None:
        text = await self._client.show("config", *_SITE)
        self.config = read_config(text)
        self._client.release = self.config.release
        self._take_site(read_site(text, self.site))

    async def read_limits(self) -> None:
        """Read the topology, and the limits of the accounting database."""
        topology = Topology()
        if self.config.has_topology:
            # With no switches defined, the command fails.
            with contextlib.suppress(ManagerError):
                topology = read_topology(await self._client.show("topology"))
        if topology != self._topology:
            self._topology, self._reader = topology, NodeReader(self.site.partitions, topology)
        if not (self.config.has_database and "associations" in self.config.enforced):
            self._accounting = Accounting()
            return
        associations = read_associations(await self._client.show("assoc_mgr flags=assoc"))
        qos = self._accounting.qos
        try:
            argv = ("sacctmgr", "--noheader", "--parsable2", "show", "qos", f"format={QOS_COLUMNS}")
            qos, self._database_failed = read_qos(await self._client.read(*argv)), False
        except ManagerError as error:
            # Slurm goes on without its database, with the limits that it last had. So do we.
            if not self._database_failed:
                log.warning("cannot read the limits of Slurm's QOS", cause=str(error))
            self._database_failed = True
        self._accounting = Accounting(qos, *associations)

    async def read_nodes(self, *, with_site: bool = False) -> None:
        text = await self._client.show(*(_SITE if with_site else ()), "nodes")
        if with_site:
            self._take_site(read_site(text, self.site))
        self.nodes = self._reader.read(text, self.nodes)
        sizes: list[tuple[object, ...]] = [
            (node.name, node.procs, node.memory, node.disk, node.gres, node.classes, node.features)
            for node in self.nodes.values()
        ]
        if sizes != self._sizes:
            self._sizes, self._hardware = sizes, _idle_by_partition(self.nodes)

    def _take_site(self, site: Setup) -> None:
        for subject in site.unreadable.keys() - self.site.unreadable.keys():
            log.warning(f"cannot read Slurm's {subject}", cause=site.unreadable[subject])
        if site.partitions != self.site.partitions:
            self._reader = NodeReader(site.partitions, self._topology)
        self.site = site


def _idle_by_partition(nodes: dict[str, Node]) -> dict[str, tuple[Node, ...]]:
    found: dict[str, list[Node]] = {}
    for node in nodes.values():
        for partition, slots in node.classes:
            idle = Node(
                node.name,
                procs=slots,
                memory=node.memory,
                disk=node.disk,
                gres=node.gres,
                features=node.features,
            )
            found.setdefault(partition, []).append(idle)
    return {partition: tuple(each) for partition, each in found.items()}
