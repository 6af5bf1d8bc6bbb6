"""The formats of values. Readers take unescaped text and raise ValueError."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, get_args, get_type_hints

from wikibridge.model import (
    Bound,
    Counts,
    Dependency,
    JobState,
    Layout,
    Node,
    NodeSet,
    NodeState,
    Share,
)
from wikibridge.model.jobs import Placement
from wikibridge.protocol import limits
from wikibridge.protocol.escapes import escape, escape_list, protect, unprotect
from wikibridge.protocol.hosts import format_task_list
from wikibridge.text import parse_duration


class Format(NamedTuple):
    name: str
    read: Callable[[str], Any]
    write: Callable[[Any], str]
    """Gives escaped text."""


def whole(highest: int, lowest: int = 0) -> Callable[[str], int]:
    def read(text: str) -> int:
        digits = text.strip().removeprefix("-")
        if not (digits.isascii() and digits.isdigit()):
            raise ValueError("not a whole number")
        if len(digits) > 20 or not lowest <= (number := int(text)) <= highest:
            raise ValueError(f"not between {lowest} and {highest}")
        return number

    return read


read_count = whole(limits.MAX_COUNT)
read_size = whole(limits.MAX_SIZE)
read_time = whole(limits.MAX_TIME)
_read_seconds = whole(limits.MAX_DURATION)
_read_balance = whole(limits.MAX_SIZE, -limits.MAX_SIZE)


def _read_duration(text: str) -> int:
    try:
        seconds = str(parse_duration(text.strip())) if ":" in text else text
    except ValueError:
        raise ValueError("not seconds or [[D:]H:]M:S") from None
    return _read_seconds(seconds)


def _read_real(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        raise ValueError("not a number") from None
    if not 0 <= number <= limits.MAX_REAL:
        raise ValueError(f"not between 0 and {limits.MAX_REAL:.0f}")
    return number


def choice(meanings: Mapping[str, Any]) -> Callable[[str], Any]:
    """A reader of the words given, in any letter case."""
    folded = {word.upper(): meaning for word, meaning in meanings.items()}

    def read(text: str) -> Any:
        try:
            return folded[text.strip().upper()]
        except KeyError:
            raise ValueError(f"not one of {', '.join(meanings)}") from None

    return read


def _literal(struct: type, attribute: str, **aliases: str) -> Callable[[str], Any]:
    """A reader of the words that the model allows for an attribute."""
    words = get_args(get_type_hints(struct)[attribute])
    return choice({word: word for word in words} | aliases)


_read_comparison = choice({word: word for word in (">=", ">", "==", "!=", "<", "<=")} | {"=": "=="})
_read_resource = _literal(Bound, "resource")
_read_set_policy = _literal(NodeSet, "policy")
_read_set_attribute = _literal(NodeSet, "attribute")
_read_arrangement = _literal(Layout, "arrangement")
_read_layout_sharing = _literal(Layout, "sharing")
_read_dependency_kind = _literal(
    Dependency,
    "kind",
    jobstart="after",
    jobcomplete="afterany",
    jobsuccessfulcomplete="afterok",
    jobfailure="afternotok",
)


def read_names(text: str) -> tuple[str, ...]:
    """Names that colons or commas separate, or that stand in brackets."""
    items = (item.strip(" ") for item in re.split(r"[:,\[\]]", text))
    return tuple(unprotect(item) for item in items if item)


def _write_names(names: Iterable[str]) -> str:
    return escape_list(":".join(map(protect, names)))


def _write_set(names: Iterable[str]) -> str:
    return _write_names(sorted(names))


def _read_alternatives(text: str) -> tuple[frozenset[str], ...]:
    alternatives = tuple(frozenset(read_names(part)) for part in text.split("|"))
    return alternatives if any(alternatives) else ()


_TYPED = re.compile(r"(?<![^, ])([A-Za-z][\w.-]*+):([\w.-]++)(?=:[0-9]++(?![^, ]))")
"""The name and type of `gpu:a100:2`, which would otherwise be two resources."""


def _typed(read: Callable[[str], Counts]) -> Callable[[str], Counts]:
    return lambda text: read(_TYPED.sub(r"\1%3A\2", text))


def _counts(read_number: Callable[[str], int]) -> Callable[[str], Counts]:
    """Names, each with a count or else 1. Maui and its guide punctuate these differently."""

    def read(text: str) -> Counts:
        counts: dict[str, int] = {}
        items = [item for item in re.split(r"[:,@\[\] ]", text) if item][::-1]
        while items:
            name = unprotect(items.pop())
            counted = items and items[-1].removeprefix("-").isdigit()
            number = read_number(items.pop()) if counted else 1
            counts[name] = read_number(str(counts.get(name, 0) + number))
        return tuple(counts.items())

    return read


def _write_resources(counts: Counts) -> str:
    return escape_list(",".join(f"{protect(name)}:{count}" for name, count in counts))


def _write_classes(counts: Counts) -> str:
    return escape_list("".join(f"[{protect(name)}:{count}]" for name, count in counts))


def _read_bounds(text: str) -> tuple[Bound, ...]:
    bounds = []
    for item in text.split(","):
        found = re.fullmatch(r"(\w++)([<>=!]++)(\w++)", item)
        if found is None:
            raise ValueError("not a list like memory>=512,procs==8")
        resource, comparison, amount = found.groups()
        bounds.append(
            Bound(_read_resource(resource), _read_comparison(comparison), read_size(amount))
        )
    return tuple(bounds)


def _write_bounds(bounds: Iterable[Bound]) -> str:
    return ",".join(f"{bound.resource}{bound.comparison}{bound.amount}" for bound in bounds)


def _read_dependencies(text: str) -> tuple[Dependency, ...]:
    depends: list[Dependency] = []
    for item in text.replace(" ", ",").split(","):
        kind, colon, jobs = item.partition(":")
        if not colon:
            kind, jobs = "afterok", item
        depends += [Dependency(_read_dependency_kind(kind), job) for job in read_names(jobs)]
    return tuple(depends)


def _write_dependencies(depends: Iterable[Dependency]) -> str:
    return escape_list(",".join(f"{one.kind}:{protect(one.job)}" for one in depends))


def _read_node_set(text: str) -> NodeSet:
    policy, attribute, *names = (*read_names(text), "", "")
    return NodeSet(_read_set_policy(policy), _read_set_attribute(attribute), tuple(names[:-2]))


def _write_node_set(node_set: NodeSet) -> str:
    return _write_names((node_set.policy, node_set.attribute, *node_set.values))


def _read_layout(text: str) -> Layout:
    arrangement, *items = read_names(text) or ("",)
    switches = ("ungrouped", "outgrows_groups")
    groups = tuple(item.removeprefix("group=") for item in items if item.startswith("group="))
    rest = [item for item in items if not item.startswith("group=") and item not in switches]
    sharing = _read_layout_sharing(":".join(rest))
    return Layout(_read_arrangement(arrangement), sharing, groups, *(s in items for s in switches))


def _write_layout(layout: Layout) -> str:
    items = [layout.arrangement, layout.sharing, *(f"group={name}" for name in layout.groups)]
    items += ["ungrouped"] * layout.ungrouped + ["outgrows_groups"] * layout.outgrows_groups
    return _write_names(filter(None, items))


def _read_shares(text: str) -> Placement:
    shares = []
    for item in text.split(":"):
        node, *numbers = item.split(",")
        if (
            len(numbers) < 4
            or len(numbers) % 2
            or not 0 < len(unprotect(node)) <= limits.MAX_ID_LENGTH
        ):
            raise ValueError("not a list of <node>,<tasks>,<request>,<processors>,<memory>")
        tasks, request, procs = map(read_count, numbers[:3])
        amounts = zip(map(unprotect, numbers[4::2]), map(read_size, numbers[5::2]), strict=True)
        memory = read_size(numbers[3])
        shares.append(Share(unprotect(node), tasks, request, procs, memory, tuple(amounts)))
    if sum(share.tasks for share in shares) > limits.MAX_COUNT:
        raise ValueError(f"more than {limits.MAX_COUNT} tasks")
    return tuple(shares)


def _write_shares(shares: Placement) -> str:
    items = (
        f"{protect(s.node)},{s.tasks},{s.request},{s.procs},{s.memory}"
        + "".join(f",{protect(name)},{amount}" for name, amount in s.amounts)
        for s in shares
    )
    return escape_list(":".join(items))


def needs_shares(placement: Placement) -> bool:
    """Whether a placement says more than its task list does."""
    for share in placement:
        if share.request or share.procs or share.memory or share.amounts or not share.tasks:
            return True
    return len(placement) > 1 and len({share.node for share in placement}) < len(placement)


def _write_text(text: str) -> str:
    # Bare, these two mean that there is no value.
    return "\\" + text if text in ("[NONE]", "[ANY]") else escape(text)


_read_job_state = choice(
    {state.value: state for state in JobState}
    | {"Starting": JobState.RUNNING, "Staged": JobState.IDLE}
    | dict.fromkeys(("Cancelled", "Canceled", "Vacated", "NotRun", "SubmitErr"), JobState.REMOVED)
    | dict.fromkeys(
        ("BatchHold", "UserHold", "SystemHold", "Deferred", "NotQueued", "Staging"), JobState.HOLD
    )
)
_read_node_state = choice(
    {state.value: state for state in NodeState}
    | dict.fromkeys(("Drain", "Flush", "Reserved"), NodeState.DRAINING)
    # The specification's Unknown is a working node whose manager does not count its jobs.
    | {"Unknown": NodeState.IDLE}
)
_read_access = choice(
    {word: word for word in ("SHARED", "SINGLEUSER", "SINGLEJOB", "SINGLETASK")}
    | {"DEDICATED": "SINGLEJOB"}
)
_read_truth = choice({"TRUE": True, "FALSE": False})

TEXT = Format("text", str, _write_text)
COUNT = Format("count", read_count, str)
SIZE = Format("size", read_size, str)
FREE = Format("free amount", lambda text: max(0, _read_balance(text)), str)
TIME = Format("time", read_time, str)
DURATION = Format("duration", _read_duration, str)
TOTAL = Format("integer", whole(limits.MAX_TOTAL), str)
SIGNED = Format("integer", whole(2**32, -(2**32)), str)
REAL = Format("real", _read_real, repr)
TRUTH = Format("truth", _read_truth, lambda truth: str(truth).upper())
JOB_STATE = Format("job state", _read_job_state, str)
NODE_STATE = Format("node state", _read_node_state, str)
COMPARISON = Format("comparison", _read_comparison, str)
ACCESS = Format("access policy", _read_access, str)
NAMES = Format("names", read_names, _write_names)
NAME_SET = Format("names", lambda text: frozenset(read_names(text)), _write_set)
FLAGS = Format("names", lambda text: frozenset(map(str.upper, read_names(text))), _write_set)
ALTERNATIVES = Format(
    "alternatives", _read_alternatives, lambda sets: "|".join(map(_write_set, sets))
)
RESOURCES = Format("resources", _typed(_counts(read_size)), _write_resources)
FREE_RESOURCES = Format("resources", _typed(_counts(FREE.read)), _write_resources)
CLASSES = Format("classes", _counts(read_count), _write_classes)
BOUNDS = Format("bounds", _read_bounds, _write_bounds)
DEPENDENCIES = Format("dependencies", _read_dependencies, _write_dependencies)
NODE_SET = Format("node set", _read_node_set, _write_node_set)
LAYOUT = Format("layout", _read_layout, _write_layout)
SHARING = Format("sharing", _literal(Node, "sharing"), str)
SHARES = Format("shares", _read_shares, _write_shares)
# A short range can stand for many hosts, so these stay text until past the caches.
TASKS = Format("task list", str, lambda tasks: escape_list(format_task_list(tasks)))
HOSTS = Format("hosts", str, _write_set)
