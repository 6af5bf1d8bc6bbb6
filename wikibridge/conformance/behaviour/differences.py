"""Compares two views of one record."""

from msgspec.structs import replace

from wikibridge.conformance.behaviour.effects import task_list
from wikibridge.model import Job, JobState, Node, NodeState
from wikibridge.protocol.fields import JOB_FIELDS, NODE_FIELDS


def essence(value: Node | Job | None) -> Node | Job | None:
    """A node or job without what is measured, or is only for people: that changes all the time."""
    if isinstance(value, Node):
        return replace(value, free_memory=0, free_disk=0, free_swap=0, load=0, note="", extra=())
    if isinstance(value, Job):
        unused = dict.fromkeys(("used_procs", "used_memory", "used_swap", "used_disk"), 0)
        placement = tuple(sorted(value.placement, key=lambda share: (share.node, share.request)))
        job = replace(value, **unused, cpu_seconds=0, suspended_for=0, placement=placement)
        return replace(job, blocked="", extra=())
    return None


def difference(one: Node | Job | None, other: Node | Job | None, link: str = ", not") -> str:
    """The first way in which two values of a record differ in essence; empty if they do not."""
    if one is other or one is None or other is None:
        return ""
    pair = essence(one), essence(other)
    for attribute in one.__struct_fields__ if pair[0] != pair[1] else ():
        mine, theirs = (getattr(value, attribute) for value in pair)
        if mine != theirs:
            if attribute == "requests":
                return "it asks for other tasks or nodes"
            if attribute == "placement":
                return f"TASKLIST={task_list(mine)}{link} {task_list(theirs) or 'none'}"
            table = JOB_FIELDS if isinstance(one, Job) else NODE_FIELDS
            name = next((f.name for f in table if f.attribute == attribute), attribute)
            return f"{name}={mine}{link} {theirs}"
    return ""


def is_present(value: Node | Job | None) -> bool:
    """Whether a full listing must have it. What is gone may leave a last record in other views."""
    if isinstance(value, Node):
        return value.state is not NodeState.DOWN
    return value is not None and not value.state.finished


def details(value: Node | Job | None) -> dict[str, object]:
    """What `essence` leaves out though it is not measured, by the names of its fields."""
    if isinstance(value, Node):
        return {"MESSAGE": value.note} | dict(value.extra)
    if isinstance(value, Job):
        paused = 0 if value.state is JobState.SUSPENDED else value.suspended_for
        return {"SUSPENDTIME": paused} | dict(value.extra)
    return {}
