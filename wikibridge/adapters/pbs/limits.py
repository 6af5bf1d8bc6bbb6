"""The run limits of a queue or the server, which PBS leaves to its scheduler to enforce.

Each becomes a `Quota` for whom it covers: one for everybody, or one for each user, group or
project. A job claims 1 of a limit on jobs, and what it asks for of a limit on a resource.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

from msgspec import Struct

from wikibridge.adapters.pbs.resources import Resource
from wikibridge.adapters.pbs.values import Attributes, listed_values
from wikibridge.model import Quota

Claim: TypeAlias = tuple[Quota, int]

_JOBS = Resource("long")
_ENTITIES = {"o": "", "u": "user", "g": "group", "p": "project"}
_EVERYONE_ELSE = ("PBS_ALL", "PBS_GENERIC")
_PLAIN = {
    "max_running": "",
    "max_user_run": "user",
    "max_group_run": "group",
    "max_user_res": "user",
    "max_group_res": "group",
    "resources_available": "",
}
_BY_ENTITY = ("max_run", "max_run_res")
_ENTRY = re.compile(
    r"""\s*\[\s*([ougp])\s*:\s*("[^"]*"|'[^']*'|[^=\]]+?)\s*=\s*([^\]]+?)\s*\]\s*,?"""
)
_RUN_LIMIT = re.compile(r"max_(\w+_)?(run|running|res)(_\w+)?")


class Limit(Struct, frozen=True):
    attribute: str
    """Such as `max_run_res`."""
    resource: str
    """Empty if it counts jobs."""
    kind: Resource
    entity: str
    """`user`, `group` or `project`; empty for all jobs together."""
    sizes: dict[str, int]
    """By name, and under the empty name for each who has no entry."""


class Limits(Struct, frozen=True):
    where: str = ""
    """Such as `in queue workq`."""
    shared: tuple[Limit, ...] = ()
    offers: tuple[tuple[str, Resource, str], ...] = ()
    """What `resources_available` has that jobs do not consume: a job may not ask for other."""
    fault: str = ""
    """Names a limit that cannot be read."""

    def claims(self, owners: Mapping[str, str], asked: Callable[[str], str]) -> Iterator[Claim]:
        """`owners` has the job's user, group and project; `asked` gives its text for a resource."""
        for limit in self.shared:
            whose = owners.get(limit.entity, "")
            size = limit.sizes.get(whose, limit.sizes.get(""))
            text = asked(limit.resource) if limit.resource else "1"
            if size is None or not text or (amount := limit.kind.amount(text)) <= 0:
                continue
            unit = limit.kind.unit(size)
            name = limit.attribute + (f".{limit.resource}{unit.suffix}" if limit.resource else "")
            name += f" for {limit.entity} {whose}" if limit.entity else ""
            planned = limit.attribute == "resources_available"
            quota = Quota(f"{name} {self.where}", unit.offered(size), limit.attribute, planned)
            yield quota, unit.needed(amount)

    def objection(self, asked: Callable[[str], str]) -> str:
        """Say why the job cannot run here, however little else does."""
        for name, kind, offered in self.offers:
            if text := asked(name):
                if kind.numeric:
                    suits = kind.amount(text) <= kind.amount(offered)
                else:
                    suits = text in listed_values(offered)
                if not suits:
                    return f"it asks for {name}={text}, and {offered} is available {self.where}"
        return self.fault


def read_limits(attributes: Attributes, where: str, kinds: Mapping[str, Resource]) -> Limits:
    """Read a queue's or the server's attributes. Never raises: see `Limits.fault`."""
    shared: list[Limit] = []
    offers, fault = [], ""
    for key, text in attributes.items():
        attribute, _, resource = key.partition(".")
        known = attribute in _PLAIN or attribute in _BY_ENTITY
        # The server enforces limits on what is queued. A soft one only guides its own scheduler.
        elsewhere = attribute.startswith("max_queued") or attribute.endswith("_soft")
        if elsewhere or not (known or _RUN_LIMIT.fullmatch(attribute)):
            continue
        try:
            if not known:
                raise ValueError("it is of an unknown kind")
            if (kind := kinds.get(resource) if resource else _JOBS) is None:
                raise ValueError(f"nothing defines the resource {resource}")
            if attribute == "resources_available" and not kind.consumed:
                if kind.numeric:
                    kind.amount(text)
                offers.append((resource, kind, text))
            else:
                sizes = _sizes(attribute, text, kind).items()
                shared += [Limit(attribute, resource, kind, whom, each) for whom, each in sizes]
        except ValueError as error:
            fault = f"the limit {key} = {text} {where} cannot be enforced: {error}"
    return Limits(where, tuple(shared), tuple(offers), fault)


def _sizes(attribute: str, text: str, kind: Resource) -> dict[str, dict[str, int]]:
    if attribute in _PLAIN:
        return {_PLAIN[attribute]: {"": kind.amount(text)}}
    if _ENTRY.sub("", text):
        raise ValueError("it is not a list like [u:alice=2]")
    sizes: dict[str, dict[str, int]] = {}
    for letter, name, amount in _ENTRY.findall(text):
        whose = "" if name in _EVERYONE_ELSE else name.strip("\"'")
        sizes.setdefault(_ENTITIES[letter], {})[whose] = kind.amount(amount)
    return sizes
