"""Generic resources, such as GPUs.

A name may carry a type: `gpu:a100`. Each of those is also one `gpu`, whether or not its manager
lists that total.
"""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

Counts: TypeAlias = tuple[tuple[str, int], ...]
"""Names with a number each, such as generic resources. A name appears once."""

GPU_NAMES = ("gpu", "gpus", "ngpus")
"""What Slurm, Torque and OpenPBS call a GPU."""


def with_totals(counts: Iterable[tuple[str, int]]) -> dict[str, int]:
    """Return the counts, where each name without a type covers at least all of its types."""
    whole, typed = dict(counts), dict[str, int]()
    for name, count in whole.items():
        if ":" in name:
            family = family_of(name)
            typed[family] = typed.get(family, 0) + count
    return whole | {name: max(count, whole.get(name, 0)) for name, count in typed.items()}


def count_gpus(counts: Iterable[tuple[str, int]]) -> int:
    """The GPUs of all types among these generic resources."""
    totals = with_totals(counts)
    return max(totals.get(name, 0) for name in GPU_NAMES)


def family_of(name: str) -> str:
    """The name without its type."""
    return name.partition(":")[0]


def common_name(name: str) -> str:
    """The name by which limits and rates know a resource: any manager's GPU is `gpu`.

    It is in lower case, or a limit on `gpu:a100` would silently miss a node's `gpu:A100`.
    """
    family, colon, kind = name.lower().partition(":")
    return f"{'gpu' if family in GPU_NAMES else family}{colon}{kind}"


def worth(counts: Mapping[str, int], rates: Mapping[str, float]) -> dict[str, float]:
    """What each family comes to. A type that has no rate of its own takes its family's."""
    sums: dict[str, float] = {}
    for name, count in counts.items():
        family = family_of(name)
        usual = rates.get(family, 0)
        rate = usual if name == family else rates.get(name, usual) - usual
        sums[family] = sums.get(family, 0) + rate * count
    return sums
