"""Node records of Slurm's sched/wiki and sched/wiki2."""

import re

from msgspec.structs import replace

from wikibridge.model import Counts, Node, NodeState
from wikibridge.protocol.errors import RecordError, RemoteProtocolError, excerpt
from wikibridge.protocol.escapes import escape_list
from wikibridge.protocol.limits import MAX_SIZE
from wikibridge.protocol.nodes import parse_node, spread_node
from wikibridge.protocol.records import join_record

_RECORD = re.compile(
    r'([^:;]++):STATE=(\w++);(CPULOAD=[^;]*+;)?(?:CAT="([^"]*+)";)?(.*)', re.DOTALL
)
_AMOUNT = re.compile(r"([0-9]{1,12})([KMG]?)", re.IGNORECASE)


def parse_nodes(record: bytes) -> list[Node]:
    """The nodes of one record: with HostFormat=2 its id is a range. Raises RecordError."""
    found = _RECORD.fullmatch(record.decode(errors="replace"))
    if found is None:
        raise RecordError(f"the record {excerpt(record)} does not begin with <nodes>:STATE=")
    names, state, load, reason, rest = found.groups("")
    items = f"STATE={state};{load}{rest}".split(";")
    gres = [item.removeprefix("GRES=") for item in items if item.startswith("GRES=")]
    standard = [escape_list(item) for item in items if not item.startswith("GRES=")]
    try:
        node = replace(
            parse_node(join_record("-", standard)), note=reason, gres=read_gres(",".join(gres))
        )
        if state == "Unknown":  # Here it means that the node has not been heard from.
            node = replace(node, state=NodeState.UNKNOWN)
    except RemoteProtocolError as error:
        raise RecordError(str(error), names) from None
    return spread_node(node, names)


def read_gres(text: str) -> Counts:
    """Read `<name>[:<type>][:<count>],...`. One with a type also counts under its plain name."""
    counts: dict[str, int] = {}
    for item in text.split(","):
        name, *parts = item.strip().split(":")
        amount = _AMOUNT.fullmatch(parts[-1]) if parts else None
        count = 1
        if amount:
            count = int(amount[1]) << 10 * " KMG".index(amount[2].upper() or " ")
            parts.pop()
        if name in ("", "none", "(null)") or not count:
            continue
        for key in [name, *(f"{name}:{kind}" for kind in parts if kind != "no_consume")]:
            # What is never used up is there in any quantity.
            total = MAX_SIZE if "no_consume" in parts else counts.get(key, 0) + count
            counts[key] = min(total, MAX_SIZE)
    return tuple(counts.items())
