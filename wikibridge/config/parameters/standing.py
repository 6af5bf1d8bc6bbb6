"""Settings for standing reservations."""

from typing import Annotated, Literal, TypeAlias

from msgspec import Struct

from wikibridge.config.parameters.declare import Count, Format, Hosts, MaxSeconds, Names, Param
from wikibridge.model import Counts

DAY = 86400


class Grant(Struct, frozen=True):
    """One name on an access list."""

    name: str
    affinity: Literal["+", "-", "="] = "+"
    """Its jobs use the reserved nodes first, last, or like any others."""
    rule: Literal["allow", "deny", "require"] = "allow"
    """`!name` keeps its jobs out whatever else admits them; `name*` admits no job without it."""


Clock: TypeAlias = Annotated[int, Format("clock")]
Grants: TypeAlias = Annotated[tuple[Grant, ...], Format("grants")]


class StandingReservation(Struct, frozen=True):
    name: str = ""
    period: Annotated[
        Literal["DAY", "WEEK", "INFINITY"],
        Param(
            "PERIOD",
            "How often it recurs.",
            synonyms={"DAILY": "DAY", "WEEKLY": "WEEK", "INFINITE": "INFINITY"},
        ),
    ] = "DAY"
    days: Annotated[
        frozenset[int], Format("days"), Param("DAYS", "The days on which a daily one begins.")
    ] = frozenset(range(7))
    """Monday is 0, as in `date.weekday`."""
    start: Annotated[
        Clock,
        Param(
            "STARTTIME WSTARTTIME",
            "When it begins, counted from midnight, or from Sunday 00:00 if weekly.",
        ),
    ] = 0
    """Wall-clock seconds from midnight; for WEEK, from the midnight that begins Sunday."""
    end: Annotated[
        Clock, Param("ENDTIME WENDTIME", "Its end, likewise; by default that of the period.")
    ] = 0
    """Once loaded it is after `start`, and beyond the period if it runs into the next."""
    depth: Annotated[
        Count, Param("DEPTH", "How many days or weeks ahead `showres` lists it.", low=1, high=1000)
    ] = 2
    hosts: Annotated[Hosts, Param("HOSTLIST", "The nodes to take it from; any by default.")] = ()
    """For `match_hosts`."""
    tasks: Annotated[Count, Param("TASKCOUNT", "Tasks to reserve; 0 for all of HOSTLIST.")] = 0
    resources: Annotated[
        Counts,
        Format("resources"),
        Param("RESOURCES", "The size of each reserved task; a whole node by default."),
    ] = ()
    """Of procs, memory, disk and swap. Procs of -1 are all that the node has."""
    tasks_per_node: Annotated[Count, Param("TPN", "The fewest tasks on any node.")] = 0
    features: Annotated[Names, Param("NODEFEATURES FEATURES", "Features its nodes need.")] = ()
    partition: Annotated[str, Param("PARTITION", "The partition of its nodes.")] = ""
    users: Annotated[Grants, Param("USERLIST", "Users whose jobs may enter.", adds=True)] = ()
    groups: Annotated[Grants, Param("GROUPLIST", "Groups whose jobs may enter.", adds=True)] = ()
    accounts: Annotated[
        Grants, Param("ACCOUNTLIST", "Accounts whose jobs may enter.", adds=True)
    ] = ()
    classes: Annotated[Grants, Param("CLASSLIST", "Classes whose jobs may enter.", adds=True)] = ()
    qos: Annotated[Grants, Param("QOSLIST", "QOS whose jobs may enter.", adds=True)] = ()
    job_flags: Annotated[
        Grants, Param("JOBATTRLIST", "Flags that let a job enter.", adds=True)
    ] = ()
    time_limit: Annotated[
        MaxSeconds, Param("TIMELIMIT MAXTIME", "Admits jobs that overlap it at most this long.")
    ] = 0
    """0 admits no job by its length."""
    time_logic: Annotated[
        Literal["OR", "AND"],
        Param("TIMELOGIC", "Whether a job needs TIMELIMIT or a list, or both."),
    ] = "OR"
    access: Annotated[
        Literal["DEDICATED", "SHARED"], Param("ACCESS", "SHARED may overlap other reservations.")
    ] = "DEDICATED"
    flags: Annotated[
        frozenset[Literal["BYNAME", "SPACEFLEX", "DEDICATEDRESOURCE", "OWNERPREEMPT"]],
        Param(
            "FLAGS",
            "BYNAME admits only the jobs that name it. OWNERPREEMPT lets its owner's jobs preempt"
            " the other PREEMPTEE jobs inside. The others are the default: it moves"
            " off nodes that go down, and shares nothing.",
            refused=dict.fromkeys(
                ("PREEMPTEE", "SINGLEUSE", "TIMEFLEX", "DEDICATEDNODE", "FORCE"),
                "leave the flag out",
            ),
        ),
    ] = frozenset()
    owner: Annotated[
        tuple[str, str] | None,
        Format("credential"),
        Param("OWNER", "Whose it is, as in ACCOUNT:lab, for OWNERPREEMPT."),
    ] = None
    priority: Annotated[
        int, Param("PRIORITY", "A reservation with a higher one chooses its nodes first.")
    ] = 0
    charge_account: Annotated[
        str, Param("CHARGEACCOUNT", "The account that pays for its idle time.")
    ] = ""
