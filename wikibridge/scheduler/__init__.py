"""Decides which jobs start, where, and why the others wait. No I/O, no clock, no Wiki text.

This module is the way in. The daemon and the simulator drive a `Scheduler` in a loop:

    scheduler.apply(manager, report, now)         what the resource manager says has changed
    decisions = scheduler.decide(manager, now)    one scheduling cycle
    store(scheduler.take_changes())               so that a crash forgets no start
    scheduler.dispatch(manager, decisions, now)   the last moment to withdraw one
    scheduler.settle(manager, outcomes, now)      what the manager answered

Commands go through `scheduler.operations(now)`, and questions through `scheduler.questions`.
Plugins use `interfaces`. All else is private, and each part imports only those below it:

    queries      why a job waits, when it will start, what fits now
    cycle        order, start, reserve, backfill, preempt
    lifecycle    a job's states, from its first report to its charge
    cluster      one manager's nodes and jobs; `site` is what all managers share
    placement    fitting one job on nodes
    policy       priority, fairshare, limits, backfill order, node choice, the bank
    state        jobs, nodes, credentials, requests, usage, stored records
    planner      what is free, where and when
"""

from wikibridge.scheduler.arrays import FOREVER
from wikibridge.scheduler.operations import Operations
from wikibridge.scheduler.policy.plugins import FAILED as PLUGIN_FAILED
from wikibridge.scheduler.policy.plugins import PluginCalls, PluginInterrupted, plugin_name
from wikibridge.scheduler.queries.effort import Effort, Steps
from wikibridge.scheduler.queries.playback import Playback
from wikibridge.scheduler.queries.questions import Questions
from wikibridge.scheduler.queries.starts import Survey
from wikibridge.scheduler.results import (
    Decision,
    JobName,
    NoSuchJobError,
    Notice,
    Refusal,
    SchedulerError,
)
from wikibridge.scheduler.scheduler import Scheduler
from wikibridge.scheduler.state.job_arrays import Elements, read_elements
from wikibridge.scheduler.state.stored import (
    AdminReservation,
    Changes,
    ClockReading,
    FairshareWindow,
    FinishedJob,
    LastSeen,
    Record,
    Saved,
    StoredRun,
)

__all__ = [
    "FOREVER",
    "PLUGIN_FAILED",
    "AdminReservation",
    "Changes",
    "ClockReading",
    "Decision",
    "Effort",
    "Elements",
    "FairshareWindow",
    "FinishedJob",
    "JobName",
    "LastSeen",
    "NoSuchJobError",
    "Notice",
    "Operations",
    "Playback",
    "PluginCalls",
    "PluginInterrupted",
    "Questions",
    "Record",
    "Refusal",
    "Saved",
    "Scheduler",
    "SchedulerError",
    "Steps",
    "StoredRun",
    "Survey",
    "plugin_name",
    "read_elements",
]
