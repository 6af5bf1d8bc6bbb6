"""What keeps a job from being considered, however many nodes are free."""

from collections.abc import Iterator

from wikibridge.config.parameters.policy import JobSettings
from wikibridge.model import JobState
from wikibridge.scheduler.policy.speeds import asked_limit
from wikibridge.scheduler.results import Refusal
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.stored import Overrides
from wikibridge.text import format_duration

_UNITS = {"WC": "", "PROC": " processors", "NODE": " nodes", "PS": " processor-seconds"}


def lasting_barrier(
    record: JobRecord, overrides: Overrides | None, settings: JobSettings
) -> Refusal | None:
    """One that only a change to the job or to the settings can lift."""
    job = record.job
    if job.blocked:
        return Refusal("manager", job.blocked)
    if refusal := record.rejection or record.context.profile.refusal or _too_big(record, settings):
        return refusal
    if job.state is JobState.HOLD:
        return Refusal("hold", "it is held in its resource manager")
    if overrides and overrides.holds:
        holds = " and a ".join(sorted(overrides.holds))
        cause = f": {overrides.hold_message}" if overrides.hold_message else ""
        return Refusal("hold", f"it has a {holds} hold{cause}")
    if len(job.requests) > 1 and not settings.multi_request:
        text = f"it makes {len(job.requests)} requests and ENABLEMULTIREQJOBS is off"
        return Refusal("ENABLEMULTIREQJOBS", text, never=True)
    if not settings.multi_node and (nodes := record.shape.totals.nodes) > 1:
        text = f"it needs {nodes} nodes and ENABLEMULTINODEJOBS is off"
        return Refusal("ENABLEMULTINODEJOBS", text, never=True)
    return None


def _too_big(record: JobRecord, settings: JobSettings) -> Refusal | None:
    profile = record.context.profile
    if profile.size_bounds is None:
        profile.size_bounds = tuple(bound for bound in _bounds(record, settings) if bound[2])
    if not profile.size_bounds:
        return None
    procs, nodes = record.shape.procs, record.shape.totals.nodes
    wclimit = asked_limit(record.job, profile, settings)
    sizes = {"WC": wclimit, "PROC": procs, "NODE": nodes, "PS": procs * wclimit}
    for rule, metric, bound, whose in profile.size_bounds:
        size = sizes[metric]
        if size < bound if rule == "MINPROC" else size > bound:
            asked, allowed = (format_duration(n) if metric == "WC" else n for n in (size, bound))
            text = f"it asks for {asked}{_UNITS[metric]} and {rule}{whose} is {allowed}"
            return Refusal(rule, text, never=True)
    return None


def _bounds(record: JobRecord, settings: JobSettings) -> Iterator[tuple[str, str, int, str]]:
    """The rule, the metric, the bound (0 for none) and whose it is."""
    profile, jobs = record.context.profile, settings
    overrides = {
        m: o.hard for (scope, m), o in profile.settings["qos"].overrides.items() if scope == "job"
    }
    for rule, metric, bound, flag in (
        ("SYSTEMMAXJOBWALLTIME", "WC", jobs.max_wclimit, "IGNSYSMAXTIME"),
        ("SYSTEMMAXPROCPERJOB", "PROC", jobs.max_procs, "IGNSYSMAXPROC"),
        ("SYSTEMMAXPROCSECONDPERJOB", "PS", jobs.max_proc_seconds, "IGNSYSMAXPS"),
        ("", "NODE", 0, ""),
    ):
        if metric in overrides:
            yield f"OMAXJ{metric}", metric, overrides[metric], f" for qos {profile.names['qos']}"
        elif flag not in profile.flags and "IGNSYSTEM" not in profile.flags:
            yield rule, metric, bound, ""
    for kind, name in profile.members:
        own, whose = profile.settings[kind], f" for {kind} {name}"
        yield "MAX.WCLIMIT", "WC", own.max_wclimit, whose
        yield "MINPROC", "PROC", own.min_procs_per_job, whose
        yield "MAXPROCPERJOB", "PROC", own.max_procs_per_job, whose
        yield "MAXNODEPERJOB", "NODE", own.max_nodes_per_job, whose


def timed_barrier(record: JobRecord, overrides: Overrides | None, now: int) -> Refusal | None:
    """One that lifts by itself."""
    if overrides and overrides.deferred_until > now:
        wait = format_duration(overrides.deferred_until - now)
        return Refusal("deferred", f"it is deferred for another {wait}: {overrides.defer_message}")
    if record.job.start_date > now:
        wait = format_duration(record.job.start_date - now)
        return Refusal("start date", f"its start date is {wait} away")
    return None
