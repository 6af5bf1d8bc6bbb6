"""STRANDINGWAIT: a job waits a while for other nodes, rather than strand GPUs that are in demand.

Choosing nodes well is not enough. Once the plain nodes are full, the next job would take a GPU
node, often minutes before a plain one comes free, and keep its GPUs idle for hours.
"""

from typing import TYPE_CHECKING

import numpy as np

from wikibridge.config import Settings
from wikibridge.scheduler.arrays import Mask
from wikibridge.scheduler.placement.stranding import Scarce, stranded_by
from wikibridge.scheduler.results import Refusal
from wikibridge.scheduler.state import queue
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.nodes import NodeTable
from wikibridge.scheduler.state.queue import Jobs
from wikibridge.scheduler.state.requests import Allocation
from wikibridge.text import format_duration

if TYPE_CHECKING:
    from wikibridge.scheduler.placement.placer import Attempt, Placer

RULE = "STRANDINGWAIT"
_NEGLIGIBLE = 0.01
"""Of one unit."""


def stranding_wait(settings: Settings, chooses_nodes: bool) -> int:
    """The setting, or 0 where the site ranks nodes itself, or a waiting job would block all."""
    every = [(own.backfill, own.allocation) for own in settings.partitions.values()]
    every.append((settings.queue.backfill, settings.nodes.allocation))
    ruled_out = any(backfill == "NONE" or nodes == "PRIORITY" for backfill, nodes in every)
    applies = settings.queue.policy == "RECOMMENDED" and not (ruled_out or chooses_nodes)
    return settings.queue.stranding_wait if applies else 0


def patient_until(placer: "Placer", record: JobRecord) -> int:
    """When the job stops waiting for nodes on which it strands nothing; 0 if it does not wait."""
    if not (placer.stranding_wait and record.arrived and placer.table.has_gres):
        return 0
    until = record.arrived + placer.stranding_wait
    if until <= placer.planner.now or record.is_hurried:
        return 0
    return until if _has_a_choice(placer, record) else 0


def _has_a_choice(placer: "Placer", record: JobRecord) -> bool:
    """Whether it could strand something that is in use, and could run where there is none."""
    if record.context.queue_class.preempts or record.context.access.grants:
        return False
    return bool(_at_risk(record, placer.table)) and placer.feasible(record, harmless=True)


def _at_risk(record: JobRecord, table: NodeTable) -> list[str]:
    """The generic resources that running jobs hold, and that this one does not need."""
    planner, needs = table.planner, record.shape.needs
    return [
        name
        for name in table.derived(Scarce).sizes
        if all(name not in need.families for need in needs)
        and (row := table.resources.get(f"gres:{name}")) is not None
        and (planner.free[row] + planner.outside[row] < planner.capacity[row]).any()
    ]


def unexposed(record: JobRecord, table: NodeTable) -> Mask:
    """The nodes on which the job has nothing to strand. A site's PDEF narrows them."""
    home, scarce = record.context.queue_class.first_partition, table.derived(Scarce)
    nodes = table.having("partition", home) if home else table.present
    exposed = scarce.exposed(frozenset().union(*(need.families for need in record.shape.needs)))
    return nodes if exposed is None else nodes & ~exposed


def refusal_to_strand(
    placer: "Placer", attempt: "Attempt", allocation: Allocation
) -> Refusal | None:
    record = attempt.record
    if not attempt.patient or attempt.start >= (until := patient_until(placer, record)):
        return None
    names = [
        name
        for name in _at_risk(record, placer.table)
        if stranded_by(allocation, record.shape, attempt.level, placer.table, name) >= _NEGLIGIBLE
    ]
    if not names:
        return None
    text = f"where it fits now it would leave a free {' or '.join(names)} unusable, so it"
    wait = format_duration(placer.stranding_wait)
    text += f" waits for other nodes until it has been queued for {wait}"
    return Refusal(RULE, text, retry_at=until)


def patient_jobs(placer: "Placer", jobs: Jobs) -> Mask:
    """As `patient_until`, judging by one job of each footprint, and length if that matters."""
    patient: Mask = jobs.column(queue.ARRIVED) > jobs.now - placer.stranding_wait
    patient &= jobs.column(queue.HURRIED) == 0
    young = jobs.where(patient)
    kinds = young.column(queue.FOOTPRINT)
    if placer.planner.windows.lasting:
        kinds = kinds * len(young) + np.unique(young.wclimit, return_inverse=True)[1]
    _, first, same = np.unique(kinds, True, True)
    choices = [_has_a_choice(placer, young.record(position)) for position in first.tolist()]
    patient[patient] = np.array(choices, np.bool_).take(same)
    return patient
