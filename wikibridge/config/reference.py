"""Writes the reference page: `python -m wikibridge.config.reference > docs/parameters.md`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from wikibridge.config.parameters import legacy
from wikibridge.config.parameters.credentials import FLAGS
from wikibridge.config.parameters.formula import VARIABLES
from wikibridge.config.parameters.policy import ReservationBucket
from wikibridge.config.parameters.priority import PrioritySettings
from wikibridge.config.parameters.table import OBJECTS, SECTIONS, Row, rows

_INTRODUCTION = """\
# Parameters

This page lists every setting of `maui.cfg`, with its default. A *parameter* has a line to itself.
An *attribute* describes one user, node, resource manager or the like, and follows its name:

    RESERVATIONDEPTH  2
    USERCFG[alice]    MAXJOB=10 PRIORITY=100

[Configuration](configuration.md) explains the syntax and the kinds of value,
[Policies](policies.md) how the settings work together, and the [glossary](glossary.md) the terms.

In the tables, a name in parentheses is another spelling, and * marks a parameter that changes only
at a restart. A meaning that begins like "PBS:" or "QOS:" applies only to that type of manager or
credential. "Lines add up" means that a second line adds to the first instead of replacing it.

<!-- Generated: python -m wikibridge.config.reference > docs/parameters.md -->
"""
_TITLES = {
    "server": "Daemon",
    "log": "Log",
    "queue": "Queue, backfill and preemption",
    "jobs": "Jobs",
    "priority": "Priority",
    "fairshare": "Fairshare",
    "nodes": "Nodes",
    "simulation": "Simulation",
}
_OBJECT_TITLES = {
    "RMCFG": "Resource managers: `RMCFG[name]`",
    "SITECFG": "Pilot sites: `SITECFG[name]`",
    "USERCFG": "Credentials: `USERCFG`, `GROUPCFG`, `ACCOUNTCFG`, `CLASSCFG`, `QOSCFG`, `SYSCFG`",
    "NODECFG": "Single nodes: `NODECFG[name]`",
    "SRCFG": "Standing reservations: `SRCFG[name]`",
    "AMCFG": "Allocation bank: `AMCFG[name]`",
}


def reference() -> str:
    return "\n".join([_INTRODUCTION, *_sections(), *_objects(), *_others()])


def _sections() -> Iterator[str]:
    for section, struct in SECTIONS.items():
        yield f"## {_TITLES[section]}\n"
        if struct is PrioritySettings:
            yield _factors()
        lines = [*_describe(struct), *(_describe(ReservationBucket) if section == "queue" else ())]
        yield _table(("Parameter", "Value", "Default", "Meaning"), lines)


def _objects() -> Iterator[str]:
    for parameter, title in _OBJECT_TITLES.items():
        yield f"## {title}\n"
        yield _table(("Attribute", "Value", "Default", "Meaning"), _describe(OBJECTS[parameter]))
        if parameter == "USERCFG":
            limits = [row.names[0] for row in rows(OBJECTS[parameter]) if len(row.path) > 1]
            yield f"These attributes set [limits](configuration.md#limits): {_code(limits)}.\n"
            yield f"`FLAGS` takes: {_code(sorted(FLAGS))}.\n"
        elif parameter == "NODECFG":
            yield f"Variables of PRIORITYF: {_code(VARIABLES)}.\n"


def _others() -> Iterator[str]:
    yield "## Old spellings\n\nThese names from older versions of Maui still work.\n"
    old = [(_code([name]), _code([new])) for name, new in legacy.RENAMED.items()]
    for parameter, _ in legacy.OLD_ATTRIBUTES:
        names = [name for name, (of, _) in legacy.old_attributes().items() if of == parameter]
        old.append((_code(names), f"Attributes of `{parameter}`"))
    yield _table(("Old", "Stands for"), old)
    yield "## Names that have no effect\n\nA config may have these. Each draws a warning.\n"
    yield _reasons("Why", legacy.NO_EFFECT)
    yield "## Policies that are not implemented\n\nTurning one on is an error.\n"
    yield _reasons("Instead", legacy.MISSING)


def _factors() -> str:
    defaults = PrioritySettings()
    factors = [row for row in rows(PrioritySettings) if len(row.path) > 1]
    lines = [
        (_names(weight), _names(cap), weight.show(weight.get(defaults), ""), weight.param.doc)
        for weight, cap in zip(factors[::2], factors[1::2], strict=True)
    ]
    rule = (
        "Each factor adds weight * min(value, cap) to its component of a job's"
        " [priority](policies.md#priority).\nA cap of 0, the default, means none.\n\n"
    )
    return rule + _table(("Weight", "Cap", "Default weight", "Value"), lines)


def _describe(struct: type) -> Iterator[tuple[str, ...]]:
    defaults = struct()
    for row in rows(struct):
        if len(row.path) == 1:
            only = f"{row.param.only.replace(' ', ', ')}: " if row.param.only else ""
            adds = " Lines add up." if row.param.adds else ""
            synonyms = [f" {old} means {new}." for old, new in (row.param.synonyms or {}).items()]
            meaning = only + row.param.doc + adds + "".join(synonyms)
            yield _names(row), row.kind.syntax, row.show(row.get(defaults), " "), meaning


def _names(row: Row) -> str:
    others = f" ({_code(row.names[1:])})" if row.names[1:] else ""
    return f"`{row.names[0]}`{others}{' *' if row.param.restart else ''}"


def _reasons(heading: str, names: Mapping[str, str]) -> str:
    lines = [
        (_code(name.replace(".", " ") for name in group.split()), why)
        for why, group in names.items()
    ]
    return _table(("Names", heading), lines)


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _table(headings: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "".join(
        f"| {' | '.join(cells)} |\n" for cells in (headings, ["---"] * len(headings), *lines)
    )


if __name__ == "__main__":
    print(reference(), end="")
