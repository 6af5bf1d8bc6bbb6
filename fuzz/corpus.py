"""The inputs that are kept: seeds, and every input that ever broke a harness."""

from pathlib import Path

ROOT = Path(__file__).parent
WORK = ROOT.parent / "build" / "fuzz"


def seeds(harness: str) -> Path:
    return ROOT / "seeds" / harness


def findings(harness: str) -> Path:
    return ROOT / "findings" / harness


def grown(harness: str) -> Path:
    """What the fuzzer has gathered here. It is not kept, but the next run starts from it."""
    return WORK / harness


def kept_inputs(harness: str) -> list[Path]:
    return sorted([*seeds(harness).glob("*"), *findings(harness).glob("*")])
