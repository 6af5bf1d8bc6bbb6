"""Settings for users, groups, accounts, classes and QOS."""

from collections.abc import Mapping
from typing import Annotated, Literal, TypeAlias

from msgspec import Struct

from wikibridge.config.parameters.declare import (
    Count,
    Format,
    Hosts,
    MaxCount,
    MaxSeconds,
    Names,
    Param,
)

CredentialKind: TypeAlias = Literal["user", "group", "account", "class", "qos"]
Scope: TypeAlias = Literal["active", "idle", "job"]
"""All running jobs, all eligible jobs, or (in overrides only) any one job."""
Metric: TypeAlias = Literal["JOB", "PROC", "NODE", "PS", "PE", "WC", "MEM"]
GRES = "GRES:"
LimitKey: TypeAlias = tuple[Scope, str]
"""The second is a Metric, or GRES followed by the name of a generic resource."""
Member: TypeAlias = tuple[CredentialKind, str]
"""One user, group and so on; with an empty name, each of that kind."""
NodeAccess: TypeAlias = Literal["SHARED", "SINGLEUSER", "SINGLEJOB", "SINGLETASK"]

_FLAG_NAMES = """
    PREEMPTOR PREEMPTEE RESTARTABLE RESTARTPREEMPT DEDICATED NOBF NORESERVATION RESERVEALWAYS
    USERESERVED SPAN IGNALL IGNUSER IGNGROUP IGNACCOUNT IGNSYSTEM IGNSYSMAXPROC IGNSYSMAXTIME
    IGNSYSMAXPS IGNSRMAXTIME IGNJOBPERUSER IGNPROCPERUSER IGNNODEPERUSER IGNPSPERUSER
    IGNJOBQUEUEDPERUSER IGNJOBPERGROUP IGNPROCPERGROUP IGNPSPERGROUP IGNJOBQUEUEDPERGROUP
    IGNJOBPERACCOUNT IGNPROCPERACCOUNT IGNPSPERACCOUNT IGNJOBQUEUEDPERACCOUNT
"""
FLAGS = frozenset(_FLAG_NAMES.split())
UNLIMITED = 2**53


class Limit(Struct, frozen=True):
    """Soft <= hard, and only a generic resource's may be 0. A limit of -1 is UNLIMITED."""

    soft: int
    hard: int


class FairshareTarget(Struct, frozen=True):
    percent: float
    kind: Literal["target", "floor", "ceiling", "cap"] = "target"
    absolute: bool = False
    """The cap is on decayed usage in FSPOLICY's unit, and `percent` holds that amount."""


class AccessList(Struct, frozen=True):
    """What a credential may use. It adds to the lists of a job's other credentials, unless marked.

    `&` intersects with them, and `^` replaces them.
    """

    names: Names = ()
    mark: Literal["", "&", "^"] = ""


class Flags(Struct, frozen=True):
    names: frozenset[str] = frozenset()
    """Members of FLAGS."""
    reservation: str = ""
    """The only one that USERESERVED allows, if it names one."""

    def __contains__(self, name: str) -> bool:
        return name in self.names


class Credential(Struct, frozen=True):
    """One *CFG[name], with whatever it leaves unset taken from *CFG[DEFAULT]."""

    priority: Annotated[int, Param("PRIORITY", "Its value in the credential component.")] = 0
    fs_target: Annotated[
        FairshareTarget | None,
        Param(
            "FSTARGET",
            "Its fairshare target in percent. `5+` only raises priority, and `5-` only lowers it."
            " `5%` blocks its jobs at that share, and `5^` at that usage.",
        ),
    ] = None
    fs_scaling: Annotated[
        float,
        Param(
            "FSSCALINGFACTOR",
            "Multiplies what its jobs add to fairshare usage; 0 makes them free.",
            only="QOS CLASS",
            low=0,
        ),
    ] = 1
    qos_list: Annotated[AccessList | None, Param("QLIST", "The QOS that it may ask for.")] = None
    qos_default: Annotated[str, Param("QDEF", "The QOS of jobs that ask for none.")] = ""
    partition_list: Annotated[AccessList | None, Param("PLIST", "Partitions it may use.")] = None
    partition_default: Annotated[str, Param("PDEF", "The partition that it tries first.")] = ""
    account_list: Annotated[AccessList | None, Param("ALIST", "Accounts it may use.")] = None
    account_default: Annotated[str, Param("ADEF", "The account of jobs that name none.")] = ""
    flags: Annotated[Flags, Param("FLAGS QFLAGS JOBFLAGS", "Flags for its jobs.", adds=True)] = (
        Flags()
    )

    queue_time_weight: Annotated[
        float, Param("QTWEIGHT", "Adds to QUEUETIMEWEIGHT.", only="QOS")
    ] = 0
    xfactor_weight: Annotated[float, Param("XFWEIGHT", "Adds to XFACTORWEIGHT.", only="QOS")] = 0
    queue_time_target: Annotated[
        MaxSeconds, Param("QTTARGET", "The wait to aim for.", only="QOS")
    ] = 0
    xfactor_target: Annotated[
        float, Param("XFTARGET", "The expansion factor to aim for.", only="QOS", low=0)
    ] = 0

    default_features: Annotated[
        Names, Param("DEFAULT.FEATURES", "Features for jobs that ask for none.", only="CLASS")
    ] = ()
    hosts: Annotated[Hosts, Param("HOSTLIST", "The only nodes that it may use.", only="CLASS")] = ()
    node_access: Annotated[
        NodeAccess | None, Param("NODEACCESSPOLICY", "How its jobs share nodes.", only="CLASS")
    ] = None
    max_procs_per_node: Annotated[
        MaxCount, Param("MAXPROCPERNODE", "Processors that it may hold on one node.", only="CLASS")
    ] = 0
    default_wclimit: Annotated[
        MaxSeconds, Param("DEFAULT.WCLIMIT", "The limit of jobs that give none.")
    ] = 0
    max_wclimit: Annotated[MaxSeconds, Param("MAX.WCLIMIT", "The longest job allowed.")] = 0
    min_procs_per_job: Annotated[
        Count, Param("MINPROC", "The fewest processors that a job may ask for.")
    ] = 0
    max_procs_per_job: Annotated[MaxCount, Param("MAXPROCPERJOB", "Processors in one job.")] = 0
    max_nodes_per_job: Annotated[MaxCount, Param("MAXNODEPERJOB", "Nodes in one job.")] = 0
    overrun: Annotated[
        int | None, Format("duration"), Param("OVERRUN WCOVERRUN", "Replaces JOBMAXOVERRUN.")
    ] = None

    limits: Mapping[LimitKey, Limit] = {}
    """MAXJOB, MAXIPROC and their like. A missing key means no limit."""
    member_limits: Mapping[Member, Mapping[LimitKey, Limit]] = {}
    """MAXJOB[USER] and their like: see `limits_for`."""
    overrides: Mapping[LimitKey, Limit] = {}
    """A QOS's OMAXJOB and their like."""

    def limits_for(self, kind: CredentialKind, name: str) -> Mapping[LimitKey, Limit]:
        """The limits on the jobs of, say, one user within this class."""
        return {
            **self.member_limits.get((kind, ""), {}),
            **self.member_limits.get((kind, name), {}),
        }


UNSET = Credential()


class Credentials(Struct, frozen=True):
    named: Mapping[Member, Credential] = {}
    """Those that have a line, DEFAULT among them."""
    system: Credential = UNSET
    """SYSCFG. Its limits are on all jobs together."""

    def get(self, kind: CredentialKind, name: str) -> Credential:
        return self.named.get((kind, name)) or self.named.get((kind, "DEFAULT"), UNSET)
