"""Runs one harness under atheris: `python -m fuzz.worker HARNESS [libFuzzer options]`."""

import sys
import time

import atheris

CPU_SECONDS = 5
"""For one input of at most 4 kB, with instrumentation."""


def main() -> None:
    with atheris.instrument_imports(include=["wikibridge"]):
        from fuzz.harnesses import HARNESSES
    harness = HARNESSES[sys.argv.pop(1)]

    def test_one(data: bytes) -> None:
        # libFuzzer's own timeout is by the wall clock, which a busy machine would trip.
        began = time.process_time()
        harness(data)
        assert time.process_time() - began < CPU_SECONDS, "too slow"

    atheris.Setup(sys.argv, test_one)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
