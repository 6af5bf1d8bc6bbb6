"""Generic resources, as nodes offer them and jobs ask for them."""

import re

UNCOUNTED = 1 << 30
"""How many a node has of a resource that jobs need but do not use up."""

_DETAIL = re.compile(r"\([^)]*\)")
_COUNT = re.compile(r"(\d{1,20})([kmgtp]?)", re.IGNORECASE)


def read_gres(text: str | None, *, prefixed: bool = False) -> dict[str, int]:
    """Read `gpu:a100:2(S:0-1),mps:200` or, prefixed, `gres:gpu:2` and `cpu=2,gres/gpu=1`.

    One with a type counts under both `gpu:a100` and `gpu`.
    """
    counts: dict[str, int] = {}
    for item in _DETAIL.sub("", (text or "").replace("(null)", "")).split(","):
        if item.startswith(("gres:", "gres/")):
            item = item[5:]
        elif prefixed or item in ("", "N/A"):
            continue
        parts = [part for part in re.split("[:=]", item) if part]
        count = 1
        if len(parts) > 1 and (found := _COUNT.fullmatch(parts[-1])):
            count = int(found[1]) * 1024 ** " kmgtp".index(found[2].lower() or " ")
            parts.pop()
        if "no_consume" in parts:
            parts.remove("no_consume")
            count = max(count, UNCOUNTED)
        for name in dict.fromkeys([*parts[:1], ":".join(parts)]):
            if name and count:
                counts[name] = counts.get(name, 0) + count
    return counts
