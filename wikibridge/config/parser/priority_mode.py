"""Refuses the policies that cannot be enforced where Slurm itself starts the jobs."""

from collections.abc import Iterator
from typing import Any

from wikibridge.config.parameters.credentials import Credential
from wikibridge.config.parameters.nodes import NodeConfig
from wikibridge.config.parameters.policy import ReservationBucket
from wikibridge.config.parameters.table import CREDENTIALS, attributes, parameters
from wikibridge.config.parser.draft import Draft, Entry

_SECTIONS = ("queue", "jobs", "nodes")
_HARMLESS = (
    ("queue", "policy"),
    ("jobs", "default_wclimit"),
    ("jobs", "sync_time"),
    ("nodes", "sync_time"),
)
_ORDERING = (
    *("priority", "fs_target", "qos_default", "account_default", "default_wclimit"),
    *("queue_time_weight", "xfactor_weight", "queue_time_target", "xfactor_target"),
)
"""The attributes of a credential that bear only on priority. Any other keeps jobs from starting."""


def check_priority_mode(draft: Draft) -> None:
    """Call before the draft is completed with values that nobody wrote."""
    managers = [
        name
        for name, entry in draft.objects["RMCFG"].items()
        if entry.values.get(("type",)) == "SLURM" and entry.values.get(("mode",)) == "PRIORITY"
    ]
    for name in managers:
        entry = draft.objects["RMCFG"][name]
        if entry.values.get(("partitions",)):
            message = f"RMCFG[{name}] PARTITIONS names those behind the gate, so it needs MODE=GATE"
            draft.problems.error(entry.place("partitions"), message)
    for where, label in _unenforceable(draft) if managers else ():
        draft.problems.error(
            where,
            f"{label} cannot be enforced with RMCFG[{managers[0]}] MODE=PRIORITY, where Slurm"
            " starts the jobs: remove it, or use MODE=GATE",
        )


def _unenforceable(draft: Draft) -> Iterator[tuple[str, str]]:
    names = {row.path: row.names[0] for row in parameters().values()}
    for path, value in draft.plain.values.items():
        refuses_jobs = path == ("priority", "reject_negative") and value
        if refuses_jobs or (path[0] in _SECTIONS and path not in _HARMLESS):
            yield draft.plain.place(*path), names[path]
    for entry in draft.buckets.values():
        yield from _attributes("", entry, ReservationBucket)
    for parameter in ("SYSCFG", *CREDENTIALS):
        for name, entry in draft.objects[parameter].items():
            label = f"{parameter}[{name}] " if name else f"{parameter} "
            yield from _attributes(label, entry, Credential)
    for name, entry in draft.objects["NODECFG"].items():
        yield from _attributes(f"NODECFG[{name}] ", entry, NodeConfig)
    for name, entry in draft.objects["SRCFG"].items():
        yield entry.where, f"SRCFG[{name}]"
    for entry in draft.objects["AMCFG"].values():
        if entry.values.get(("type",), "NONE") != "NONE":
            yield entry.where, "AMCFG"


def _attributes(label: str, entry: Entry, kind: type) -> Iterator[tuple[str, str]]:
    names = {row.path: row.names[0] for row in attributes(kind).values()}
    for path, value in entry.values.items():
        if kind is not Credential or not _only_orders(path[0], value):
            yield entry.place(*path), label + names.get(path, "limit for its members")


def _only_orders(field: str, value: Any) -> bool:
    if field == "fs_target":
        return value is None or value.kind != "cap"
    # A job that asks for a QOS outside its list is held, but no QOS counts without a list.
    return field in _ORDERING or field == "qos_list"
