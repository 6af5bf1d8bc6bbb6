"""Whatever Slurm's commands print, a poll succeeds or fails as a poll may."""

import contextlib
from functools import lru_cache
from typing import Any

import trio
from msgspec.structs import replace

from fuzz.harnesses.outputs import with_input
from wikibridge.adapters.slurm import comments
from wikibridge.adapters.slurm.accounting import Accounting, read_associations, read_qos
from wikibridge.adapters.slurm.cluster import Cluster, Rules
from wikibridge.adapters.slurm.gate import Gate
from wikibridge.adapters.slurm.jobs import Translator
from wikibridge.adapters.slurm.records import Details, read_details, read_record
from wikibridge.adapters.slurm.site import read_topology
from wikibridge.errors import ManagerError
from wikibridge.protocol.jobs import format_job
from wikibridge.protocol.nodes import format_node


class _Client:
    def __init__(self, texts: dict[str, str]) -> None:
        self._texts = texts

    async def show(self, *subjects: str) -> str:
        return "".join(self._texts[subject] for subject in subjects)


@lru_cache(maxsize=2)
def _rules(outputs: tuple[tuple[str, str], ...]) -> Rules:
    texts = dict(outputs)
    client: Any = _Client(texts)
    cluster = Cluster(client)
    trio.run(cluster.read_setup)
    trio.run(cluster.read_nodes)
    for node in cluster.nodes.values():
        format_node(node)
    accounting = Accounting(read_qos(texts["qos"]), *read_associations(texts["associations"]))
    rules = replace(cluster.rules(), accounting=accounting)
    with contextlib.suppress(ManagerError):
        rules = replace(rules, topology=read_topology(texts["topology"]))
    return rules


def _check_job(text: str, rules: Rules) -> None:
    """The text is squeue's row, with tabs between the columns, and then scontrol's line."""
    row, _, shown = text.partition("\n")
    details = read_details(shown)
    try:
        record = read_record(row.split("\t"))
    except ValueError:
        return
    translator = Translator(rules, Gate("gate", ()))
    entry = translator.entry(replace(record, details=details.get(record.number, Details())))
    for job in (entry.job, *(translator.offer(entry, choice) for choice in entry.choices)):
        format_job(job)
    # A reason may quote what a user wrote, which must not pass for our note of the request.
    assert not comments.ORIGINAL.read(comments.with_reason("", record.name))


def check_commands(data: bytes) -> None:
    outputs = with_input("slurm", data)
    texts = {
        name.decode("latin-1"): text.decode(errors="replace") for name, text in outputs.items()
    }
    job = texts.pop("job")
    try:
        rules = _rules(tuple(texts.items()))
    except ManagerError:
        return
    _check_job(job, rules)
