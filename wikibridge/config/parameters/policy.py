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

    depth: Annotated[
        Count, Param("RESERVATIONDEPTH", "How many waiting jobs get nodes reserved for them.")
    ] = 1
    qos: Annotated[
        Names,
        Param(
            "RESERVATIONQOSLIST",
            "The QOS to which the RESERVATIONDEPTH with the same [index] applies; all by default.",
        ),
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
        Param(
            "BACKFILLMETRIC SCHEDULINGCRITERIA",
            "The measure of a job's size for BESTFIT and GREEDY.",
        ),
    ] = "PROCS"
    backfill_depth: Annotated[MaxCount, Param("BACKFILLDEPTH", "How many jobs backfill tries.")] = 0
    backfill_max_schedules: Annotated[
        Count, Param("BACKFILLMAXSCHEDULES", "Combinations that GREEDY tries.", low=1)
    ] = 10_000
    reservation_policy: Annotated[
        Literal["CURRENTHIGHEST", "HIGHEST", "NEVER"],
        Param(
            "RESERVATIONPOLICY",
            "CURRENTHIGHEST reserves nodes for the jobs now first in the queue. HIGHEST lets a"
            " job keep its reservation until it starts. NEVER reserves none.",
            synonyms={"DEFAULT": "CURRENTHIGHEST"},
        ),
    ] = "CURRENTHIGHEST"
    overtake_time: Annotated[
        int,
        Format("grace"),
        Param("LIMITOVERTAKETIME", "How long later jobs may overtake one that waits for a limit."),
    ] = 86400
    stranding_wait: Annotated[
        Seconds,
        Param(
            "STRANDINGWAIT",
            "Under RECOMMENDED, how long a job that needs no GPU waits for other nodes before it"
            " takes processors that a free GPU needs.",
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
        Seconds,
        Param("DEFERTIME", "How long a job is deferred after a refused start; 0 defers none."),
    ] = 3600
    defer_count: Annotated[Count, Param("DEFERCOUNT", "Deferrals before a batch hold.")] = 24
    defer_start_count: Annotated[
        Count, Param("DEFERSTARTCOUNT", "Refused starts before a deferral.")
    ] = 1
    max_overrun: Annotated[
        int, Format("grace"), Param("JOBMAXOVERRUN", "How long a job may outrun its limit.")
    ] = 600
    overrun_action: Annotated[
        Literal["CANCEL", "PREEMPT"],
        Param("WCVIOLATIONACTION", "What happens to a job after JOBMAXOVERRUN."),
    ] = "CANCEL"
    max_start_time: Annotated[
        int,
        Format("grace"),
        Param(
            "JOBMAXSTARTTIME",
            "A job that has run for longer than this is cancelled if its node stays down.",
        ),
    ] = FOREVER
    resource_limits: Annotated[
        tuple[ResourceLimit, ...],
        Format("resource limits"),
        Param("RESOURCELIMITPOLICY", "What happens to a job that uses more than it asked for."),
    ] = ()
    sync_time: Annotated[
        Seconds,
        Param(
            "JOBSYNCTIME",
            "How long to wait for the manager to confirm that a job has started or ended.",
        ),
    ] = 600
    multi_request: Annotated[
        bool, Param("ENABLEMULTIREQJOBS", "Allow jobs with several kinds of task.")
    ] = True
    multi_node: Annotated[bool, Param("ENABLEMULTINODEJOBS", "Let a job span nodes.")] = True
    default_wclimit: Annotated[
        Seconds,
        Param(
            "SYSTEMDEFAULTJOBWALLTIME", "The time planned for a job that has no time limit.", low=1
        ),
    ] = 864_000
    max_wclimit: Annotated[
        MaxSeconds, Param("SYSTEMMAXJOBWALLTIME", "The longest time limit that a job may have.")
    ] = 0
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
        Param(
            "CHARGEPOLICY",
            "Whether all or only successful jobs pay, and whether for processors held (WC), CPU"
            " time (CPU) or processor equivalents (PE).",
        ),
    ] = "DEBITSUCCESSFULWC"
    fallback_account: Annotated[
        str,
        Param(
            "FALLBACKACCOUNT",
            "The account that pays when a job's own cannot. `+x` means the job's account with x"
            " appended.",
        ),
    ] = ""
    failure_action: Annotated[
        Literal["NONE", "DEFER", "CANCEL"],
        Param(
            "JFACTION",
            "What happens to a job when the bank fails. CANCEL also cancels jobs that lack funds.",
        ),
    ] = "NONE"
