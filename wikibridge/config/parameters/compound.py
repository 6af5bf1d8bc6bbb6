"""How the values that have a grammar of their own are read and written."""

import re
import warnings
from collections.abc import Mapping
from typing import Any, get_args

from msgspec.structs import asdict

from wikibridge.config.errors import hint
from wikibridge.config.parameters.credentials import (
    FLAGS,
    UNLIMITED,
    AccessList,
    FairshareTarget,
    Flags,
    Limit,
)
from wikibridge.config.parameters.formula import Formula, parse_formula
from wikibridge.config.parameters.kinds import (
    Kind,
    Place,
    count,
    duration,
    is_unlimited,
    items,
    keyword,
    number,
    show_duration,
    show_number,
)
from wikibridge.config.parameters.nodes import Availability, AvailabilityPolicy
from wikibridge.config.parameters.policy import ResourceLimit
from wikibridge.config.parameters.standing import Grant
from wikibridge.model import Counts
from wikibridge.model.gres import common_name
from wikibridge.text import parse_duration

_DAYS = ("MONDAY", "TUESDAY", "WEDNESDAY", "THURSDAY", "FRIDAY", "SATURDAY", "SUNDAY")
_RESOURCES = {"PROCS": "procs", "PROC": "procs", "MEM": "memory", "SWAP": "swap", "DISK": "disk"}
_RESOURCE_WORDS = {"procs": "PROCS", "memory": "MEM", "swap": "SWAP", "disk": "DISK"}
_TARGET_MARKS: Mapping[str, Any] = {"+": "floor", "-": "ceiling", "%": "cap", "^": "cap"}
_FLAG_SYNONYMS = {"DEDICATEDNODE": "DEDICATED", "ADVRES": "USERESERVED", "PREEMPT": "PREEMPTOR"}
_MISSING_FLAGS = (
    *("NTR", "RUNNOW", "PREEMPTSPV", "IGNHOSTLIST", "IGNNODEPOLICIES", "BESTEFFORT", "NOQUEUE"),
    *("SHAREDRESOURCES", "NASINGLETASK", "BYNAME", "PRESTART", "NORMSTART", "GLOBALQUEUE"),
)
_MISSPELT_FLAGS = ("IGNMAXJOB", "IGNMAXJOBPERUSER")
"""They stand in Maui's own examples, and Maui ignores them."""
_HIGHEST_RATE = 1_000_000
_POSIX_CLASSES = {"[:digit:]": "0-9", "[:alpha:]": "a-z", "[:alnum:]": "a-z0-9"}


def _limit(text: str, place: Place, is_duration: bool) -> Limit | None:
    """Read `[soft,]hard`. As in Maui, 0 leaves it unset and -1 lifts it."""
    parts = [part.strip() for part in text.split(",")]
    if len(parts) > 2:
        raise ValueError(f"{text!r} is not a limit: write HARD or SOFT,HARD")
    amounts = [
        UNLIMITED if is_unlimited(part) else duration(part, place) if is_duration else count(part)
        for part in parts
    ]
    if not any(amounts):
        place.warn("0 sets no limit, as in Maui; write -1 to lift one that DEFAULT sets")
        return None
    hard = amounts[-1] or UNLIMITED
    return _soft_and_hard(amounts[0] or hard, hard, place)


def _soft_and_hard(soft: int, hard: int, place: Place) -> Limit:
    if hard < soft < UNLIMITED:
        place.warn("the soft limit is above the hard one, and so has no effect: write SOFT,HARD")
    return Limit(min(soft, hard), hard)


def limit_kind(is_duration: bool) -> Kind:
    def show(limit: Limit) -> str:
        write = show_duration if is_duration else str
        amounts = dict.fromkeys((limit.soft, limit.hard))
        return ",".join("-1" if amount == UNLIMITED else write(amount) for amount in amounts)

    return Kind("[soft,]hard", lambda text, place: _limit(text, place, is_duration), show)


def _target(text: str, place: Place) -> FairshareTarget | None:
    mark = text[-1:] if text[-1:] in _TARGET_MARKS else ""
    if (amount := number(text.removesuffix(mark))) < 0:
        raise ValueError(f"{text!r} is below 0")
    if mark == "%":
        place.warn(f"{text} is a hard cap, as in Maui; for a target, leave out the %")
    if not amount and not mark:
        return None
    return FairshareTarget(amount, _TARGET_MARKS.get(mark, "target"), absolute=mark == "^")


def _show_target(target: FairshareTarget) -> str:
    marks = {"target": "", "floor": "+", "ceiling": "-", "cap": "^" if target.absolute else "%"}
    return show_number(target.percent) + marks[target.kind]


def _access_list(text: str, place: Place) -> AccessList:
    names = tuple(dict.fromkeys(items(re.sub("[&^]", " ", text))))
    return AccessList(names, "&" if "&" in text else "^" if "^" in text else "")


def _flags(text: str, place: Place) -> Flags:
    names: set[str] = set()
    reservation = previous = ""
    for item in items(text):
        flag = _FLAG_SYNONYMS.get(item.upper(), item.upper())
        if flag in FLAGS:
            names.add(flag)
        elif flag in _MISSING_FLAGS:
            raise ValueError(f"the flag {flag} is not implemented")
        elif flag in _MISSPELT_FLAGS:
            place.warn(f"unknown flag {item} is ignored; the nearest name is IGNJOBPERUSER")
        elif previous == "USERESERVED":
            reservation = item
        elif flag != "NONE":
            place.warn(f"unknown flag {item[:60]} is ignored, as in Maui{hint(item, FLAGS)}")
        previous = flag
    return Flags(frozenset(names), reservation)


def _show_flags(flags: Flags) -> list[str]:
    suffix = f":{flags.reservation}" if flags.reservation else ""
    return [name + suffix if name == "USERESERVED" else name for name in sorted(flags.names)]


def _hosts(text: str, place: Place) -> tuple[str, ...]:
    for posix, characters in _POSIX_CLASSES.items():
        text = text.replace(posix, characters)
    patterns = re.findall(r"(?:\[[^\[\]\s]*+\]|\{[0-9,]*+\}|[^\s,])+", text)
    if any(pattern.upper() in ("ALL", "[ALL]") for pattern in patterns):
        return ("ALL",)
    for pattern in patterns:
        if not re.fullmatch(r"[\w.-]+", pattern):
            _check_pattern(pattern, place)
    return tuple(dict.fromkeys(patterns))


def _check_pattern(pattern: str, place: Place) -> None:
    try:
        with warnings.catch_warnings(action="error"):
            re.compile(pattern, re.IGNORECASE)
    except (re.error, Warning, OverflowError, RecursionError) as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
    if found := re.search(r"\[(?:[0-9]{2,}+-[0-9]+|[0-9]-[0-9]{2,})\]", pattern):
        place.warn(f"{found[0]} matches one digit, since hosts are regular expressions")


def _counts(text: str, place: Place) -> Counts:
    pairs = (_name_and_amount(item, place, "1") for item in re.findall(r"[^\s,;]+", text))
    return tuple({name: count(amount) for name, amount in pairs}.items())


def _name_and_amount(item: str, place: Place, default: str = "") -> tuple[str, str]:
    """Split `gpu:2` or `gpu:a100:2`."""
    name, _, amount = item.rpartition(":") if ":" in item else (item, "", default)
    if not (amount and re.fullmatch(r"[^:]+(:[^:]+)?", name)):
        raise ValueError(f"{item!r} is not NAME:NUMBER or NAME:TYPE:NUMBER, such as gpu:2")
    # These are how Slurm and Torque write a request.
    if (meant := re.sub(r"(?i)^gres[/:](?=\D)", "", re.sub(r"[=@](?=\d+$)", ":", item))) != item:
        place.warn(f"{name!r} is taken as the name of a resource: write {meant}")
    return name, amount


def _rates(text: str, place: Place) -> tuple[tuple[str, float], ...]:
    pairs = (_name_and_amount(item, place) for item in re.findall(r"[^\s,;]+", text))
    rates = {common_name(name): number(amount) for name, amount in pairs}
    if not all(0 <= rate <= _HIGHEST_RATE for rate in rates.values()):
        raise ValueError(f"a rate must be between 0 and {_HIGHEST_RATE}")
    return tuple(rates.items())


def _gres_limits(text: str, place: Place) -> dict[str, Limit]:
    """Read `gpu:2,4,gpu:a100:1`: a second number for a name is its hard limit. 0 allows none."""
    amounts: dict[str, list[int]] = {}
    name = ""
    for item in re.findall(r"[^\s,;]+", text) or [""]:
        continues = name and ":" not in item and (item.isdecimal() or is_unlimited(item))
        name, amount = (name, item) if continues else _name_and_amount(item, place)
        given = amounts.setdefault(common_name(name), [])
        given.append(UNLIMITED if is_unlimited(amount) else count(amount))
        if len(given) > 2:
            raise ValueError(f"{name} has three limits: write {name}:HARD or {name}:SOFT,HARD")
    return {name: _soft_and_hard(given[0], given[-1], place) for name, given in amounts.items()}


def _show_gres_limits(limits: Mapping[str, Limit]) -> list[str]:
    return [f"{name}:{limit_kind(False).show(limit)}" for name, limit in limits.items()]


def _resources(text: str, place: Place) -> Counts:
    amounts: dict[str, int] = {}
    for item in re.findall(r"[^\s,;+]+", text):
        name, _, amount = item.replace("=", ":").partition(":")
        resource = _RESOURCES[keyword(name, _RESOURCES)]
        whole = resource == "procs" and amount.upper() in ("-1", "ALL", "[ALL]")
        amounts[resource] = -1 if whole else count(amount)
    return tuple(amounts.items())


def _days(text: str, place: Place) -> frozenset[int]:
    words = [day[:3] for day in _DAYS]
    days: set[int] = set()
    for item in items(text) or [""]:
        if item.upper() in ("ALL", "[ALL]"):
            days.update(range(7))
        else:
            days.add(words.index(keyword(item[:3] if item.upper() in _DAYS else item, words)))
    return frozenset(days)


def _grants(text: str, place: Place) -> tuple[Grant, ...]:
    return tuple(dict.fromkeys(map(_grant, items(text))))


def _grant(item: str) -> Grant:
    found = re.fullmatch(r"([!*]?)([^!*^<>=%]*[^!*^<>=%+-])([!*]?)([+=-]?)", item)
    if not found:
        raise ValueError(f"{item!r} is not a name with any of the marks + - = ! *")
    marks = found[1] + found[3]
    affinity: Any = found[4] or "+"
    name = "ALL" if found[2].upper() in ("ALL", "[ALL]") else found[2]
    return Grant(name, affinity, "deny" if "!" in marks else "require" if marks else "allow")


def _credential(text: str, place: Place) -> tuple[str, str]:
    kind, _, name = text.replace("=", ":").partition(":")
    if not name.strip(":"):
        raise ValueError(f"{text!r} is not a credential such as USER:alice")
    kinds = ("USER", "GROUP", "ACCOUNT", "CLASS", "QOS")
    return keyword({"ACCT": "ACCOUNT"}.get(kind.upper(), kind), kinds).lower(), name.strip(":")


def _show_grant(grant: Grant) -> str:
    form = {"allow": "{}", "deny": "!{}", "require": "{}*"}[grant.rule]
    return form.format(grant.name) + grant.affinity.strip("+")


def _availability(text: str, place: Place) -> Availability:
    general: dict[str, Any] = {}
    particular: dict[str, Any] = {}
    for item in re.findall(r"[^\s,]+", text) or [""]:
        name, colon, resource = item.partition(":")
        policy = keyword(name, get_args(AvailabilityPolicy))
        if colon:
            particular[_RESOURCES[keyword(resource, _RESOURCES)]] = policy
        else:
            general = dict.fromkeys(_RESOURCE_WORDS, policy)
    return Availability(**general | particular)


def _show_availability(availability: Availability) -> list[str]:
    return [f"{policy}:{_RESOURCE_WORDS[name]}" for name, policy in asdict(availability).items()]


def _resource_limits(text: str, place: Place) -> tuple[ResourceLimit, ...]:
    limits: dict[str, ResourceLimit] = {}
    for item in re.findall(r"[^\s,]+", text):
        parts = item.split(":", 3)
        if len(parts) < 3:
            raise ValueError(f"{item!r} is not RESOURCE:POLICY:ACTION[:TIME]")
        words: Any = (
            keyword(parts[0], _RESOURCES).removesuffix("S"),
            keyword(parts[1], ("ALWAYS", "EXTENDEDVIOLATION")),
            keyword(parts[2], ("CANCEL", "REQUEUE", "SUSPEND")),
            duration(parts[3], place) if len(parts) > 3 else 0,
        )
        limits[words[0]] = ResourceLimit(*words)
    return tuple(limits.values())


def _show_resource_limit(limit: ResourceLimit) -> str:
    grace = f":{show_duration(limit.grace)}" if limit.grace else ""
    return f"{limit.resource}:{limit.policy}:{limit.action}{grace}"


def _clock(text: str, place: Place) -> int:
    """Unlike a duration, 8:30 is hours and minutes."""
    if re.fullmatch("[0-9]{1,2}", text) and 0 < int(text) <= 24:
        place.warn(f"{text} is read as seconds: for the hour, write {text}:00")
    return parse_duration(f"{text}:00" if text.count(":") == 1 else text)


COMPOUND: Mapping[object, Kind] = {
    FairshareTarget: Kind("number[+-%^]", _target, _show_target),
    AccessList: Kind("list[&^]", _access_list, lambda got: ",".join(got.names) + got.mark),
    Flags: Kind("flags", _flags, _show_flags),
    Formula: Kind("formula", lambda text, _: parse_formula(text), lambda formula: formula.text),
    Availability: Kind(
        "COMBINED, DEDICATED or UTILIZED[:resource] ...", _availability, _show_availability
    ),
    "hosts": Kind("hosts", _hosts, list),
    "counts": Kind("name:count,...", _counts, lambda got: [f"{n}:{c}" for n, c in got]),
    "rates": Kind("name:number,...", _rates, lambda got: [f"{n}:{show_number(r)}" for n, r in got]),
    "gres limits": Kind("name:[soft,]hard,...", _gres_limits, _show_gres_limits),
    "resources": Kind(
        "PROCS:n,MEM:n,DISK:n,SWAP:n",
        _resources,
        lambda got: [f"{_RESOURCE_WORDS[name]}:{amount}" for name, amount in got],
    ),
    "days": Kind("MON,TUE,... or ALL", _days, lambda got: [_DAYS[day][:3] for day in sorted(got)]),
    "clock": Kind("[D:]HH:MM:SS", _clock, show_duration),
    "credential": Kind("KIND:name", _credential, lambda got: f"{got[0].upper()}:{got[1]}"),
    "grants": Kind("access list", _grants, lambda got: map(_show_grant, got)),
    "resource limits": Kind(
        "RESOURCE:POLICY:ACTION[:time] ...",
        _resource_limits,
        lambda got: map(_show_resource_limit, got),
    ),
}
