"""The types that the protocol, the adapters and the scheduler share.

Times are epoch seconds, durations seconds, and memory, disk and swap MB. Values are frozen:
derive a changed one with `msgspec.structs.replace`.
"""

from wikibridge.model.commands import (
    DONE,
    Annotate,
    Cancel,
    Command,
    Outcome,
    Requeue,
    Resume,
    Start,
    Status,
    Suspend,
)
from wikibridge.model.gres import GPU_NAMES, Counts, count_gpus, with_totals
from wikibridge.model.jobs import (
    Bound,
    Dependency,
    Job,
    JobState,
    Layout,
    NodeSet,
    Placement,
    Request,
    Share,
    Sharing,
)
from wikibridge.model.nodes import Node, NodeState
from wikibridge.model.reports import Capabilities, ClassLimits, ManagerReservation, Quota, Report

__all__ = [
    "DONE",
    "GPU_NAMES",
    "Annotate",
    "Bound",
    "Cancel",
    "Capabilities",
    "ClassLimits",
    "Command",
    "Counts",
    "Dependency",
    "Job",
    "JobState",
    "Layout",
    "ManagerReservation",
    "Node",
    "NodeSet",
    "NodeState",
    "Outcome",
    "Placement",
    "Quota",
    "Report",
    "Request",
    "Requeue",
    "Resume",
    "Share",
    "Sharing",
    "Start",
    "Status",
    "Suspend",
    "count_gpus",
    "with_totals",
]
