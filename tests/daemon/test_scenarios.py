"""The daemon decides as Maui did in each recorded scenario."""

import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support import replay
from tests.support.daemon import PATIENCE, WIKIBRIDGE

SCENARIOS = sorted((Path(__file__).parents[1] / "data/daemon/scenarios").glob("*.json"))
COMMAND = shlex.join(WIKIBRIDGE) + " serve --config {config}"


def test_every_scenario_ends_as_it_did_under_maui():
    # One test, since each scenario spends three seconds waiting for polls.
    with ThreadPoolExecutor(12) as pool:
        problems = pool.map(lambda path: replay.check(path, COMMAND, PATIENCE), SCENARIOS)
    assert len(SCENARIOS) == 55
    assert {
        path.stem: found for path, found in zip(SCENARIOS, problems, strict=True) if found
    } == {}
