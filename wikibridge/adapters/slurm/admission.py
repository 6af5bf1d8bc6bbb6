"""Which partitions and reservations Slurm would let a job use."""

import contextlib
import grp
import os
import pwd
from collections.abc import Callable

import trio
from msgspec.structs import replace

from wikibridge.adapters.slurm.accounting import excess
from wikibridge.adapters.slurm.cluster import Rules
from wikibridge.adapters.slurm.records import JobRecord
from wikibridge.adapters.slurm.site import AccessList, Partition
from wikibridge.adapters.slurm.text import read_licences, read_tres, words
from wikibridge.text import format_duration

_LIFTS = {
    "PartitionTimeLimit": "max_time",
    "PartitionMaxNodes": "max_nodes",
    "PartitionMinNodes": "min_nodes",
}
"""The flags of a QOS that set a limit of the partition's aside."""


class Admission:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._groups: dict[str, frozenset[str]] = {}

    def refusal(self, record: JobRecord, name: str, nodes: int) -> str:
        """Say why the job, which needs this many nodes, cannot start in a partition."""
        accounting = self._rules.accounting
        partition = self.partition(record, name)
        if problem := self.unreadable(record, name):
            return problem
        if not partition.starts_jobs:
            return f"its partition {name} is not up"
        if partition.max_time and (record.least_time or record.time_limit) > partition.max_time:
            return f"partition {name} allows a job only {format_duration(partition.max_time)}"
        if partition.max_nodes and nodes > partition.max_nodes:
            return f"partition {name} allows a job at most {partition.max_nodes} nodes"
        if partition.needs_reservation and not record.reservation:
            return f"partition {name} takes only jobs that name a reservation"
        if not self._admits_user(partition.groups, record):
            return f"partition {name} admits none of the groups of {record.user}"
        if not accounting.associations:
            return ""
        if not partition.accounts.admits(self._accounts(record)):
            return f"partition {name} does not admit account {record.account}"
        if not any(partition.qos_list.admits(frozenset([qos])) for qos in record.qos.split(",")):
            return f"partition {name} does not admit QOS {record.qos}"
        return self.excess(record, name)

    def unreadable(self, record: JobRecord, name: str) -> str:
        """Say which of the things that the job needs in a partition cannot be read, if any."""
        if not (problems := self._rules.site.unreadable):
            return ""
        named = [f"partition {name}", *(f"reservation {n}" for n in words(record.reservation))]
        named += [f"licence {each}" for each in read_licences(record.licences)]
        subject = next(filter(problems.__contains__, named), "")
        return subject and f"its {subject} cannot be read from Slurm: {problems[subject]}"

    def excess(self, record: JobRecord, name: str) -> str:
        """Say which limit of its QOS or association the job is over by itself, if any."""
        if "limits" not in self._rules.config.enforced:
            return ""
        own = self.partition(record, name).qos
        limits = self._rules.accounting.for_job(record.association, record.qos, own)
        return excess(limits, record.least_time or record.time_limit, read_tres(record.ask.tres))

    def partition(self, record: JobRecord, name: str) -> Partition:
        """The partition, less the limits that the job's QOS lifts."""
        partition = self._rules.site.partitions.get(name, Partition())
        qos = self._rules.accounting.qos.get(record.qos)
        lifted = {field: 0 for flag, field in _LIFTS.items() if qos and flag in qos.flags}
        return replace(partition, **lifted) if lifted else partition

    def reservations(self, record: JobRecord) -> tuple[str, ...]:
        """The reservations of nodes that it may run in. An empty name is for outside them all."""
        known = self._rules.site.reservations
        if record.reservation:
            named = [name for name in words(record.reservation) if name in known]
            return tuple(name for name in named if known[name].span.nodes) or ("",)
        magnets = (
            name
            for name, each in known.items()
            if each.magnetic
            and each.span.nodes
            and each.users.admits(frozenset([record.user]))
            and each.accounts.admits(self._accounts(record))
            and self._admits_user(each.groups, record)
        )
        return (*magnets, "")

    def _accounts(self, record: JobRecord) -> frozenset[str]:
        lineage = self._rules.accounting.lineage(record.association)
        return frozenset([record.account, *(each.account for each in lineage)])

    def _admits_user(self, groups: AccessList, record: JobRecord) -> bool:
        if not (groups.allowed or groups.denied) or record.user == "root":
            return True
        if record.user not in self._groups:
            self._groups[record.user] = _groups_of(record.user)
        return groups.admits(self._groups[record.user] | {record.group})


class Excuses:
    """Finds the jobs that an administrator has let past a limit, which only Slurm's reason shows.

    A new or changed job has one of these reasons too, until Slurm's scheduler tests its limits.
    So the reason counts only once a pass has been made since the job was first seen refused.
    """

    _ADMITTED = ("Licenses", "Resources", "Priority")

    def __init__(self, last_pass: Callable[[], float]) -> None:
        """`last_pass` gives a time after which Slurm's scheduler is known to have run."""
        self._last_pass = last_pass
        self._refusals: dict[int, tuple[str, float]] = {}
        self._untested: set[int] = set()

    def excuses(self, record: JobRecord, refusal: str) -> bool:
        """`refusal` says why, by the limits as we read them, the job cannot start."""
        if record.reason not in self._ADMITTED:
            self.forget(record.number)
            return False
        known, since = self._refusals.get(record.number, ("", 0))
        if known != refusal:
            self._refusals[record.number] = refusal, (since := trio.current_time())
            self._untested.add(record.number)
        return since < self._last_pass()

    def take_tested(self) -> set[int]:
        """Return the jobs that a pass has tested since this was last called."""
        last_pass = self._last_pass()
        tested = {number for number in self._untested if self._refusals[number][1] < last_pass}
        self._untested -= tested
        return tested

    def forget(self, number: int) -> None:
        self._refusals.pop(number, None)
        self._untested.discard(number)


def _groups_of(user: str) -> frozenset[str]:
    names = set()
    with contextlib.suppress(KeyError):
        for number in os.getgrouplist(user, pwd.getpwnam(user).pw_gid):
            with contextlib.suppress(KeyError):
                names.add(grp.getgrgid(number).gr_name)
    return frozenset(names)
