"""The fuzzers' seeds and findings, replayed without atheris."""

import pytest

from fuzz.corpus import kept_inputs
from fuzz.harnesses import HARNESSES


@pytest.mark.parametrize("harness", HARNESSES)
def test_seeds_and_findings(harness):
    inputs = kept_inputs(harness)
    assert inputs
    for path in inputs:
        print(path)
        HARNESSES[harness](path.read_bytes())
