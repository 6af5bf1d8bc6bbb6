"""USEMACHINESPEED: a job's limit is for a node of speed 1, and its slowest node sets its pace.

A waiting job is planned on the limit that it would have on the slowest node that suits it, so it
runs into no reservation wherever it goes. Once it has started, its own nodes count.
"""

import numpy as np

from wikibridge.config.parameters.policy import JobSettings
from wikibridge.model import Job
from wikibridge.scheduler.arrays import FOREVER, Floats
from wikibridge.scheduler.state.credentials import Profile
from wikibridge.scheduler.state.nodes import NodeTable
from wikibridge.scheduler.state.requests import Shape

_LONGEST_JOB = FOREVER >> 6


def asked_limit(job: Job, profile: Profile, settings: JobSettings) -> int:
    """The job's limit before any node's speed is counted."""
    wclimit = job.wclimit or profile.default_wclimit or settings.default_wclimit
    return min(max(wclimit, 1), _LONGEST_JOB)


def node_speeds(table: NodeTable) -> Floats:
    return table.column("speed", lambda node, _: node.speed)


def slowest_suited(table: NodeTable, shape: Shape, partitions: frozenset[str] | None) -> float:
    """The speed of the slowest node that a waiting job could be given."""
    suited, sizes = table.mask(()), table.planner.capacity
    for need in shape.needs:
        tests = [table.present, *(mask for _, mask in need.match.tests(table))]
        if not shape.layout:
            tests.append(need.demand.room(sizes, np.arange(len(suited)), sizes) > 0)
        suited |= np.logical_and.reduce(tests)
    if partitions is not None:
        suited &= table.mask(n for p in partitions for n in table.with_trait("partition", p))
    return float(node_speeds(table).compress(suited).min()) if suited.any() else 1.0


def at_speed(seconds: int, speed: float) -> int:
    return max(int(min(seconds / speed, _LONGEST_JOB)), 1) if speed > 0 else seconds
