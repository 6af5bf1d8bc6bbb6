"""Settings for job priority and fairshare."""

from typing import Annotated, Literal

from msgspec import Struct

from wikibridge.config.parameters.declare import Count, Param, Seconds


class Factor(Struct, frozen=True):
    """Contributes weight * min(value, cap). Set by <NAME>WEIGHT and <NAME>CAP."""

    weight: float = 0
    cap: float = 0
    """0 for none."""


OFF = Factor(0)
ON = Factor(1)


class PrioritySettings(Struct, frozen=True):
    """A component's value is the sum of its weighted subcomponents."""

    cred: Annotated[Factor, Param("CRED", "the credential component")] = ON
    user: Annotated[Factor, Param("USER", "the user's PRIORITY (credential)")] = OFF
    group: Annotated[Factor, Param("GROUP", "the group's PRIORITY (credential)")] = OFF
    account: Annotated[Factor, Param("ACCOUNT", "the account's PRIORITY (credential)")] = OFF
    qos: Annotated[Factor, Param("QOS", "the QOS's PRIORITY (credential)")] = OFF
    job_class: Annotated[Factor, Param("CLASS", "the class's PRIORITY (credential)")] = OFF

    fs: Annotated[Factor, Param("FS", "the fairshare component")] = ON
    fs_user: Annotated[Factor, Param("FSUSER UFS", "the user's target less usage, in %")] = OFF
    fs_group: Annotated[Factor, Param("FSGROUP GFS", "the group's target less usage, in %")] = OFF
    fs_account: Annotated[Factor, Param("FSACCOUNT AFS", "the account's target less usage")] = OFF
    fs_qos: Annotated[Factor, Param("FSQOS", "the QOS's target less usage, in %")] = OFF
    fs_class: Annotated[Factor, Param("FSCLASS", "the class's target less usage, in %")] = OFF

    res: Annotated[Factor, Param("RES", "the resource component")] = ON
    node: Annotated[Factor, Param("NODE", "nodes requested (resource)")] = OFF
    proc: Annotated[Factor, Param("PROC", "processors requested (resource)")] = OFF
    memory: Annotated[Factor, Param("MEM", "memory requested, in MB (resource)")] = OFF
    swap: Annotated[Factor, Param("SWAP", "swap requested, in MB (resource)")] = OFF
    disk: Annotated[Factor, Param("DISK", "disk requested, in MB (resource)")] = OFF
    ps: Annotated[Factor, Param("PS", "processor-seconds requested (resource)")] = OFF
    pe: Annotated[Factor, Param("PE", "processor equivalents requested (resource)")] = OFF
    walltime: Annotated[Factor, Param("WALLTIME", "seconds requested (resource)")] = OFF

    service: Annotated[Factor, Param("SERVICE", "the service component")] = ON
    queue_time: Annotated[Factor, Param("QUEUETIME", "minutes queued (service)")] = ON
    xfactor: Annotated[Factor, Param("XFACTOR", "1 + time queued / limit (service)")] = OFF
    bypass: Annotated[Factor, Param("BYPASS", "times overtaken by backfill (service)")] = OFF
    soft_violation: Annotated[Factor, Param("SPVIOLATION", "1 over a soft limit (service)")] = OFF

    target: Annotated[Factor, Param("TARGET", "the target component")] = ON
    target_queue_time: Annotated[Factor, Param("TARGETQUEUETIME", "nearness to QTTARGET")] = OFF
    target_xfactor: Annotated[Factor, Param("TARGETXFACTOR", "nearness to XFTARGET")] = OFF

    usage: Annotated[Factor, Param("USAGE", "the usage component, for started jobs")] = ON
    consumed: Annotated[Factor, Param("CONSUMED", "processor-seconds used (usage)")] = OFF
    remaining: Annotated[Factor, Param("REMAINING", "processor-seconds left (usage)")] = OFF
    percent: Annotated[Factor, Param("PERCENT USAGEPERCENT", "% of the limit used (usage)")] = OFF
    execution_time: Annotated[Factor, Param("USAGEEXECUTIONTIME", "seconds run (usage)")] = OFF

    attr: Annotated[Factor, Param("ATTR", "the attribute component, which is 0")] = ON
    attr_attr: Annotated[Factor, Param("ATTRATTR", "job attributes, which score 0")] = OFF
    attr_state: Annotated[Factor, Param("ATTRSTATE", "job states, which score 0")] = OFF

    xfactor_min_wclimit: Annotated[
        Seconds, Param("XFMINWCLIMIT", "The shortest time limit that XFACTOR divides by.")
    ] = 120
    allow_negative: Annotated[
        bool, Param("ENABLENEGJOBPRIORITY", "Let a priority fall below 1.")
    ] = False
    reject_negative: Annotated[
        bool, Param("REJECTNEGPRIOJOBS", "Start no job whose priority is negative.")
    ] = False
    accrual: Annotated[
        Literal["ALWAYS", "QUEUEPOLICY", "FULLPOLICY"],
        Param(
            "JOBPRIOACCRUALPOLICY",
            "When a job gains queue time: ALWAYS, only while it is within the idle limits"
            " (QUEUEPOLICY), or only while it is within all limits (FULLPOLICY).",
        ),
    ] = "QUEUEPOLICY"
    use_system_queue_time: Annotated[
        bool, Param("USESYSTEMQUEUETIME", "Count queue time from when a job became eligible.")
    ] = True


class FairshareSettings(Struct, frozen=True):
    policy: Annotated[
        Literal["NONE", "DEDICATEDPS", "DEDICATEDPES", "UTILIZEDPS"],
        Param(
            "FSPOLICY",
            "What counts as usage: processors held (DEDICATEDPS), processor equivalents held"
            " (DEDICATEDPES), or CPU time (UTILIZEDPS).",
            synonyms={"ON": "DEDICATEDPS", "OFF": "NONE"},
        ),
    ] = "NONE"
    depth: Annotated[
        Count, Param("FSDEPTH", "How many windows of past usage count.", low=1, high=10_000)
    ] = 8
    interval: Annotated[Seconds, Param("FSINTERVAL", "Length of a window.", low=1)] = 43200
    decay: Annotated[
        float, Param("FSDECAY", "Weight of a window relative to the next newer.", low=0, high=1)
    ] = 1.0
    ratio: Annotated[
        bool,
        Param("FSRATIO", "Weigh usage relative to its target. `FSPOLICY DEDICATEDPS%` sets it."),
    ] = False
    by_speed: Annotated[
        bool, Param("USEMACHINESPEEDFORFS", "Multiply a job's usage by its nodes' mean SPEED.")
    ] = False
    secondary_groups: Annotated[
        bool,
        Param("FSSECONDARYGROUPS", "Give a job the group with an FSTARGET that lists its user."),
    ] = False
