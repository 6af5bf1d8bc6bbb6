"""The inputs that are kept: seeds, and every input that ever broke a harness."""

from pathlib import Path

ROOT = Path(__file__).parent


def seeds(harness: str) -> Path:
    return ROOT / "seeds" / harness


def findings(harness: str) -> Path:
    return ROOT / "findings" / harness


def kept_inputs(harness: str) -> list[Path]:
    return sorted([*seeds(harness).glob("*"), *findings(harness).glob("*")])
