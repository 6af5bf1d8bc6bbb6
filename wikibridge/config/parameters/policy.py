"""Settings for the order of the queue, the life of a job, and the bank."""

from collections.abc import Mapping
from typing import Annotated, Literal

from msgspec import Struct

from wikibridge.config.parameters.declare import (
    FOREVER,
    Count,
    Format,
    MaxCount,
    MaxSeconds,
    Names,
    Param,
    Seconds,
)


class ReservationBucket(Struct, frozen=True):
    """RESERVATIONDEPTH[x] with its RESERVATIONQOSLIST[x]."""

    depth: Annotated[Count, Param("RESERVATIONDEPTH", "Blocked jobs that get a reservation.")] = 1
    qos: Annotated[
        Names, Param("RESERVATIONQOSLIST", "The QOS that this depth is for; all by default.")
    ] = ()
    """Empty for every QOS that no other bucket lists."""


class QueueSettings(Struct, frozen=True):
    policy: Annotated[
        Literal["MAUI", "RECOMMENDED"],
        Param("QUEUEPOLICY", "Order the queue as Maui does, or for shorter waits."),
    ] = "MAUI"
    backfill: Annotated[
        Literal["FIRSTFIT", "BESTFIT", "GREEDY", "NONE"],
        Param(
            "BACKFILLPOLICY BACKFILLTYPE",
            "How jobs are chosen to fill gaps.",
            synonyms={"ON": "FIRSTFIT", "OFF": "NONE"},
        ),
    ] = "FIRSTFIT"
    backfill_metric: Annotated[
        Literal["PROCS", "NODES", "PROCSECONDS", "SECONDS", "PE", "PESECONDS"],
        Param("BACKFILLMETRIC SCHEDULINGCRITERIA", "What BESTFIT and GREEDY make largest."),
    ] = "PROCS"
    backfill_depth: Annotated[MaxCount, Param("BACKFILLDEPTH", "Jobs tried for backfill.")] = 0
    backfill_max_schedules: Annotated[
        Count, Param("BACKFILLMAXSCHEDULES", "Combinations that GREEDY tries.", low=1)
    ] = 10_000
    reservation_policy: Annotated[
        Literal["CURRENTHIGHEST", "HIGHEST", "NEVER"],
        Param(
            "RESERVATIONPOLICY",
            "Reserve for the jobs now on top, keep each reservation until it is used, or never.",
            synonyms={"DEFAULT": "CURRENTHIGHEST"},
        ),
    ] = "CURRENTHIGHEST"
    overtake_time: Annotated[
        int,
        Format("grace"),
        Param("LIMITOVERTAKETIME", "How long later jobs may pass one that a limit keeps waiting."),
    ] = 86400
    stranding_wait: Annotated[
        Seconds,
        Param(
            "STRANDINGWAIT",
            "Under RECOMMENDED, how long a job waits for nodes on which it strands no GPU.",
        ),
    ] = 4 * 3600
    preempt: Annotated[
        Literal["REQUEUE", "SUSPEND", "CANCEL"],
        Param(
            "PREEMPTPOLICY",
            "What happens to a preempted job.",
            refused=dict.fromkeys(("CHECKPOINT", "OVERCOMMIT"), "use REQUEUE, SUSPEND or CANCEL"),
        ),
    ] = "REQUEUE"
    buckets: tuple[ReservationBucket, ...] = (ReservationBucket(),)
    """A job counts against the first that takes its QOS. The last takes any."""


class ResourceLimit(Struct, frozen=True):
    """What happens to a job that uses more than it asked for."""

    resource: Literal["PROC", "MEM", "SWAP", "DISK"]
    policy: Literal["ALWAYS", "EXTENDEDVIOLATION"]
    action: Literal["CANCEL", "REQUEUE", "SUSPEND"]
    grace: int = 0
    """How long a violation may last under EXTENDEDVIOLATION."""


class JobSettings(Struct, frozen=True):
    defer_time: Annotated[
        Seconds, Param("DEFERTIME", "How long a job that cannot start is set aside; 0 for never.")
    ] = 3600
    defer_count: Annotated[Count, Param("DEFERCOUNT", "Deferrals before a batch hold.")] = 24
    defer_start_count: Annotated[
        Count, Param("DEFERSTARTCOUNT", "Refused starts before a deferral.")
    ] = 1
    max_overrun: Annotated[
        int, Format("grace"), Param("JOBMAXOVERRUN", "How long a job may outrun its limit.")
    ] = 600
    overrun_action: Annotated[
        Literal["CANCEL", "PREEMPT"], Param("WCVIOLATIONACTION", "What then happens to it.")
    ] = "CANCEL"
    max_start_time: Annotated[
        int,
        Format("grace"),
        Param("JOBMAXSTARTTIME", "A job that has run longer is cancelled if its node stays down."),
    ] = FOREVER
    resource_limits: Annotated[
        tuple[ResourceLimit, ...],
        Format("resource limits"),
        Param("RESOURCELIMITPOLICY", "What happens to a job that uses more than it asked for."),
    ] = ()
    sync_time: Annotated[
        Seconds, Param("JOBSYNCTIME", "How long to doubt a job's unexpected state.")
    ] = 600
    multi_request: Annotated[
        bool, Param("ENABLEMULTIREQJOBS", "Allow jobs with several kinds of task.")
    ] = True
    multi_node: Annotated[bool, Param("ENABLEMULTINODEJOBS", "Let a job span nodes.")] = True
    default_wclimit: Annotated[
        Seconds, Param("SYSTEMDEFAULTJOBWALLTIME", "The limit of a job that gives none.", low=1)
    ] = 864_000
    max_wclimit: Annotated[MaxSeconds, Param("SYSTEMMAXJOBWALLTIME", "The longest job.")] = 0
    max_procs: Annotated[MaxCount, Param("SYSTEMMAXPROCPERJOB", "Processors in one job.")] = 0
    max_proc_seconds: Annotated[
        MaxCount, Param("SYSTEMMAXPROCSECONDPERJOB", "Processor-seconds in one job.")
    ] = 0


_MOVE: Mapping[str, str] = dict.fromkeys(
    ("QBANK", "GOLD", "RESD", "FILE"),
    "write TYPE=BUILTIN and enter each balance with `wikibridge bank deposit`, or use a PLUGIN",
)


class BankSettings(Struct, frozen=True):
    type: Annotated[
        Literal["NONE", "BUILTIN"], Param("TYPE", "BUILTIN turns the bank on.", refused=_MOVE)
    ] = "NONE"
    charge_policy: Annotated[
        Literal[
            "DEBITALLWC",
            "DEBITALLCPU",
            "DEBITALLPE",
            "DEBITSUCCESSFULWC",
            "DEBITSUCCESSFULCPU",
            "DEBITSUCCESSFULPE",
        ],
        Param("CHARGEPOLICY", "Which jobs pay, and for time held, CPU time or equivalents."),
    ] = "DEBITSUCCESSFULWC"
    fallback_account: Annotated[
        str, Param("FALLBACKACCOUNT", "Pays when a job's own cannot; `+x` appends x to its name.")
    ] = ""
    failure_action: Annotated[
        Literal["NONE", "DEFER", "CANCEL"],
        Param("JFACTION", "What happens to a job when the bank fails; CANCEL also for no funds."),
    ] = "NONE"
