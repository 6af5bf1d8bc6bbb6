"""The daemon decides as Maui did in each recorded scenario."""

import json
import os
import shlex
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import trio

from tests.support import replay
from tests.support.contract import background
from tests.support.daemon import PATIENCE, WIKIBRIDGE
from tests.support.virtual import EPOCH, virtual_daemon
from tests.support.wiki_peers import ClassicPeer

SCENARIOS = sorted((Path(__file__).parents[1] / "data/daemon/scenarios").glob("*.json"))
COMMAND = shlex.join(WIKIBRIDGE) + " serve --config {config}"


def test_all_the_recordings_are_there():
    assert len(SCENARIOS) == 55


@pytest.mark.parametrize("path", SCENARIOS, ids=lambda path: path.stem)
async def test_a_scenario_ends_as_it_did_under_maui(path, tmp_path, autojump_clock, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: EPOCH + autojump_clock.current_time())
    scenario = json.loads(path.read_text())
    cluster, peer = replay.Cluster(scenario), ClassicPeer()

    async def answer(request):
        return cluster.answer(f"CMD={request}")

    peer.script[""] = answer
    async with background() as nursery:
        await peer.listen(nursery)
        replay.write_home(tmp_path, peer.port, scenario["config"])
        async with virtual_daemon(tmp_path, (tmp_path / "maui.cfg").read_text()):
            await trio.sleep(replay.ITERATIONS - 0.5)
    cluster.refresh_nodes()
    assert cluster.polls >= replay.ITERATIONS
    assert replay.differences(scenario["expect"], cluster.seen) == []


@pytest.mark.skipif(
    not os.environ.get("WIKIBRIDGE_REQUIRE_PEERS"),
    reason="set WIKIBRIDGE_REQUIRE_PEERS, as CI does, to replay them against 55 real processes",
)
def test_the_real_process_agrees():
    # One test, since each scenario spends three seconds waiting for polls.
    with ThreadPoolExecutor(12) as pool:
        problems = pool.map(lambda path: replay.check(path, COMMAND, PATIENCE), SCENARIOS)
    assert {
        path.stem: found for path, found in zip(SCENARIOS, problems, strict=True) if found
    } == {}
