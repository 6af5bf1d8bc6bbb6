"""Maui's resource manager extensions: what a job asks for in a Wiki COMMENT or PBS `-W x=`.

The text is `<NAME>:<value>` items that `;` or `?` separate. It is the user's own, so it can add
to what a job consumes but never take away.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from wikibridge.model import Job
from wikibridge.protocol import values
from wikibridge.protocol.errors import RemoteProtocolError, excerpt
from wikibridge.protocol.hosts import parse_task_list

_ITEM = re.compile(r"\s*+([A-Za-z]++)\s*+(?:[:=](.*))?", re.DOTALL)
_USER_FLAGS = frozenset(("RESTARTABLE", "PREEMPTEE", "PREEMPTOR", "NOQUEUE"))


def apply_extensions(job: Job, text: str) -> Job:
    """Return the job with what the text asks for. Never raises.

    Unknown items are ordinary comment. A known one that is malformed blocks the job, since
    running it without would not be what its owner asked for.
    """
    for name, value in _items(text).items():
        try:
            job = _EXTENSIONS[name](job, value)
        except (ValueError, RemoteProtocolError) as error:
            problem = f"its extension {name}:{excerpt(value)} cannot be read: {error}"
            job = replace(job, blocked=job.blocked or problem)
    return job


def has_extensions(text: str) -> bool:
    return bool(_items(text))


def _items(text: str) -> dict[str, str]:
    """The value of each extension. Repeats of a list add up; of the others, the last counts."""
    items: dict[str, list[str]] = {}
    for name, value in _known_items(text):
        items.setdefault(name, []).append(value)
    lists = ("DEPEND", "FLAGS", "JOBFLAGS", "GRES")
    return {name: ",".join(given) if name in lists else given[-1] for name, given in items.items()}


def _known_items(text: str) -> Iterator[tuple[str, str]]:
    for item in re.split(r"[;?]", text.strip().strip("\"'")):
        found = _ITEM.fullmatch(item.removeprefix("x=").replace("PREF(", "PREF:(", 1))
        name = found[1].upper() if found else ""
        if found and name in _EXTENSIONS and (found[2] is not None or name == "ADVRES"):
            yield name, (found[2] or "").strip()


def _change_requests(job: Job, change: Callable[[Any], dict[str, Any]]) -> Job:
    return replace(job, requests=tuple(replace(one, **change(one)) for one in job.requests))


def _reservation(job: Job, name: str) -> Job:
    return replace(job, flags=job.flags | {"ADVRES"}, reservation=name or job.reservation)


def _flags(job: Job, text: str) -> Job:
    for item in text.split(","):
        first, _, rest = item.strip().partition(":")
        if first.upper() == "ADVRES":
            job = _reservation(job, rest)
        else:
            job = replace(job, flags=job.flags | (values.FLAGS.read(item) & _USER_FLAGS))
    return job


def _memory(job: Job, text: str) -> Job:
    memory = values.read_size(text)
    return _change_requests(job, lambda request: {"memory": max(request.memory, memory)})


def _generic_resources(job: Job, text: str) -> Job:
    asked = values.RESOURCES.read(text)

    def add(request: Any) -> dict[str, Any]:
        counts = dict(request.gres)
        counts |= {name: max(count, counts.get(name, 0)) for name, count in asked}
        return {"gres": tuple(counts.items())}

    return _change_requests(job, add)


def _tasks_per_node(job: Job, text: str) -> Job:
    tasks = values.read_count(text)
    return _change_requests(job, lambda one: {"tasks_per_node": one.tasks_per_node or tasks})


def _hosts(job: Job, text: str) -> Job:
    first = replace(job.requests[0], hosts=parse_task_list(text.replace("+", ",")))
    return replace(job, requests=(first, *job.requests[1:]))


def _partitions(job: Job, text: str) -> Job:
    asked = values.read_names(text)
    allowed = tuple(name for name in asked if not job.partitions or name in job.partitions)
    if not allowed:
        raise ValueError("none of the partitions that its manager allows")
    return replace(job, partitions=allowed)


def _access(job: Job, text: str) -> Job:
    order = ("", "SHARED", "SINGLEUSER", "SINGLEJOB", "SINGLETASK")
    stricter: Any = max(job.node_access, values.ACCESS.read(text), key=order.index)
    return replace(job, node_access=stricter)


def _preferences(job: Job, text: str) -> Job:
    items = (item.strip().partition(":") for item in text.strip("()").split(","))
    names = ":".join(value for kind, _, value in items if kind.upper() == "FEATURE")
    return replace(job, preferred_features=values.read_names(names))


def _queue(job: Job, text: str) -> Job:
    return job if values.TRUTH.read(text) else replace(job, flags=job.flags | {"NOQUEUE"})


def _kept(name: str) -> Callable[[Job, str], Job]:
    return lambda job, text: replace(job, extra=(*job.extra, (name, text)))


_EXTENSIONS: dict[str, Callable[[Job, str], Job]] = {
    "ADVRES": _reservation,
    "DEPEND": lambda job, text: replace(job, depends=job.depends + values.DEPENDENCIES.read(text)),
    "DMEM": _memory,
    "FLAGS": _flags,
    "GRES": _generic_resources,
    "HOSTLIST": _hosts,
    "JOBFLAGS": _flags,
    "NACCESSPOLICY": _access,
    "NALLOCPOLICY": _kept("NALLOCPOLICY"),
    "NODESET": lambda job, text: replace(job, node_set=values.NODE_SET.read(text)),
    "PARTITION": _partitions,
    "PREF": _preferences,
    "QOS": lambda job, text: replace(job, qos=text),
    "QUEUEJOB": _queue,
    "SGE": _kept("SGE"),
    "SID": _kept("SID"),
    "TPN": _tasks_per_node,
    "TRL": _kept("TRL"),
}
