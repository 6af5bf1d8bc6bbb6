"""The layouts of `diagnose -u`, `-g`, `-a`, `-c` and `-Q`.

As in Maui, a row has what its own lines set. The row of DEFAULT has the rest.
"""

from collections.abc import Iterable, Iterator

from wikibridge.control.formats import NONE, field
from wikibridge.control.views import CredentialRow

_MEMBERS = {"user": "Users:", "group": "Groups:", "account": "Accounts:", "class": "Classes:"}


def _own(row: CredentialRow, attribute: str, value: object, otherwise: str = NONE) -> str:
    return str(value) if value and attribute not in row.inherited else otherwise


def _limits(row: CredentialRow) -> str:
    def order(name: str) -> tuple[bool, str]:
        return name.startswith(("MAXI", "O")), name

    def shown(name: str) -> str:
        if row.kind == "class" and name in row.running:
            return f"{name}={row.running[name]}:{row.limits[name].rpartition(',')[2]}"
        return f"{name}={row.limits[name]}"

    return " ".join(map(shown, sorted(row.limits.keys() - row.inherited, key=order))) or NONE


def _cells(row: CredentialRow) -> tuple[str, ...]:
    qos_default = _own(row, "QDEF", row.qos_default)
    listed = row.qos_list != row.qos_default
    return (
        *(field(row.name), _own(row, "PRIORITY", row.priority, "0")),
        *(_own(row, "FLAGS", ":".join(row.flags)), qos_default),
        _own(row, "QLIST", row.qos_list * listed, qos_default),
        _own(row, "PLIST", row.partition_list),
        *(_own(row, "FSTARGET", f"{row.target:.2f}", "0.00"), _limits(row)),
    )


def people(kind: str, rows: Iterable[CredentialRow]) -> Iterator[str]:
    yield f"Displaying {kind} information..."
    yield (
        "Name         Priority        Flags         QDef      QOSList*        PartitionList"
        " Target  Limits"
    )
    yield ""
    for row in rows:
        yield "{:<12} {:>8} {:>12} {:>12} {:>12}  {:>20} {:>6}  {}".format(*_cells(row))


def classes(rows: Iterable[CredentialRow]) -> Iterator[str]:
    yield from ("Class/Queue Status", "")
    yield (
        "Name           Priority Flags        QDef              QOSList* PartitionList       "
        " Target Limits"
    )
    yield ""
    for row in rows:
        yield "{:<14} {:>8} {:<12} {:<12} {:>12}  {:<20} {:>5}  {}".format(*_cells(row))


def qos(rows: Iterable[CredentialRow]) -> Iterator[str]:
    yield from ("QOS Status", "")
    yield (
        "Name                * Priority QTWeight QTTarget XFWeight XFTarget     QFlags   JobFlags"
        " Limits"
    )
    yield ""
    for row in rows:
        wait_weight, wait, xfactor_weight, xfactor = row.service
        yield (
            f"{field(row.name):<21} {row.priority:>8} {wait_weight:>8g} {wait:>8}"
            f" {xfactor_weight:>8g} {xfactor:>8.2f} {':'.join(row.flags) or NONE:>10} {NONE:>10}"
            f" {_limits(row)}"
        )
        for kind, heading in _MEMBERS.items():
            if names := [name for of, name in row.admits if of == kind]:
                yield f"  {heading:<10} {', '.join(names)}"
