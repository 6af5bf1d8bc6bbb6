"""The limits of associations and QOS, as the quotas that a job draws on.

Of the partition's QOS, the job's QOS and its association, the first that sets a limit has the
say, as in Slurm. Limits on nodes and on minutes used are left to Slurm, whose reason then shows.
"""

import re
from collections.abc import Iterator, Mapping

from msgspec import Struct

from wikibridge.adapters.slurm.text import duration, number, read_fields, read_tres, words
from wikibridge.model import Quota

_JOBS = "jobs"
_NODES = "node"
_SHARED = (
    ("GrpJobs", "GrpTRES", "group"),
    ("MaxJobsPerUser", "MaxTRESPerUser", "user"),
    ("MaxJobsPerAccount", "MaxTRESPerAccount", "account"),
)
QOS_COLUMNS = "Name,Flags,MaxWall,MaxTRES," + ",".join(",".join(row[:2]) for row in _SHARED)
_ASSOCIATION = re.compile(r"\bClusterName=.*")


class Limits(Struct, frozen=True):
    """Those of one QOS or association. Amounts go by the name of a TRES, or `jobs`."""

    label: str
    shared: dict[str, dict[str, int]]
    """By whom they are shared: the whole `group`, each `user`, or each `account`."""
    max_time: int = 0
    per_job: dict[str, int] = {}
    flags: frozenset[str] = frozenset()
    account: str = ""
    parent: str = ""
    """The account above an association."""


class Accounting(Struct, frozen=True):
    qos: dict[str, Limits] = {}
    associations: dict[int, Limits] = {}
    accounts: dict[str, Limits] = {}

    def lineage(self, association: int) -> list[Limits]:
        """An association and those above it."""
        chain = [own] if (own := self.associations.get(association)) else []
        while chain and (above := self.accounts.get(chain[-1].parent)) and above not in chain:
            chain.append(above)
        return chain

    def for_job(self, association: int, qos: str, partition_qos: str) -> list[Limits]:
        """The limits that bear on a job, in their order of precedence."""
        both = [self.qos[name] for name in dict.fromkeys([partition_qos, qos]) if name in self.qos]
        if qos in self.qos and "OverPartQOS" in self.qos[qos].flags:
            both.reverse()
        return both + self.lineage(association)


def quotas_of(
    limits: list[Limits], user: str, account: str, amounts: Mapping[str, int]
) -> Iterator[tuple[Quota, int]]:
    """Each quota that a job with these TRES draws on, and how much."""
    settled: set[tuple[str, str]] = set()
    for each in limits:
        for jobs_rule, tres_rule, sharers in _SHARED:
            for name, size in each.shared.get(sharers, {}).items():
                amount = 1 if name == _JOBS else amounts.get(name, 0)
                if (sharers, name) in settled or name == _NODES or not amount:
                    continue
                # The limits of the accounts above an association all hold at once.
                if not (each.account and sharers == "group"):
                    settled.add((sharers, name))
                rule = jobs_rule if name == _JOBS else tres_rule
                rule = "MaxJobs" if each.account and sharers == "user" else rule
                whose = {"user": f" for user {user}", "account": f" for account {account}"}
                scope = "" if each.account else whose.get(sharers, "")
                what = "" if name == _JOBS else f" {name}"
                yield Quota(f"Slurm's {rule}{what}{scope} in {each.label}", size, rule), amount


def excess(limits: list[Limits], time_limit: int, amounts: Mapping[str, int]) -> str:
    """Say which limit on a single job this one is over, if any."""
    timed = next((each for each in limits if each.max_time), None)
    if timed and time_limit > timed.max_time:
        return f"its time limit is over the MaxWall of {timed.label}"
    for name, amount in amounts.items():
        first = next((each for each in limits if name in each.per_job), None)
        if first and amount > first.per_job[name]:
            return f"it needs {amount} {name}, and {first.label} allows {first.per_job[name]}"
    return ""


def read_qos(text: str) -> dict[str, Limits]:
    """Read sacctmgr's rows of QOS_COLUMNS."""
    found = {}
    for line in text.splitlines():
        if len(values := line.split("|")) == QOS_COLUMNS.count(",") + 1:
            name, flags, wall, per_job, *rest = values
            shared = {
                row[2]: _amounts(*rest[2 * at : 2 * at + 2]) for at, row in enumerate(_SHARED)
            }
            found[name] = Limits(
                f"QOS {name}", shared, duration(wall), read_tres(per_job), frozenset(words(flags))
            )
    return found


def read_associations(text: str) -> tuple[dict[int, Limits], dict[str, Limits]]:
    """Read `scontrol show assoc_mgr`. Return all by id, and the accounts' own by name."""
    associations, accounts = {}, {}
    for line in _ASSOCIATION.findall(text):
        # A limit is followed by its use in brackets, and a name by its number.
        fields = read_fields(re.sub(r"\([\d.]*\)", "", line))
        account, user = fields.get("Account", ""), fields.get("UserName", "")
        shared = {"group": _amounts(fields.get("GrpJobs", ""), fields.get("GrpTRES", ""))}
        label = f"account {account}"
        if user:
            shared["user"] = _amounts(fields.get("MaxJobs", ""), "")
            label = f"user {user}'s association with {label}"
            label += f" in partition {fields['Partition']}" if fields.get("Partition") else ""
        limits = associations[number(fields.get("ID", ""))] = Limits(
            label,
            shared,
            max_time=60 * number(fields.get("MaxWallPJ", "")) if user else 0,
            per_job=read_tres(fields.get("MaxTRESPJ", "")) if user else {},
            account=account,
            parent=account if user else fields.get("ParentAccount", ""),
        )
        if not user:
            accounts[account] = limits
    return associations, accounts


def _amounts(jobs: str, tres: str) -> dict[str, int]:
    return read_tres(f"{_JOBS}={jobs},{tres}")
