"""GPUs in the metrics."""

from tests.status.test_http import samples
from tests.support.daemon import ScriptedManager, job
from tests.support.status import StatusPort


def test_gpus_of_all_types_are_counted_once(tmp_path):
    nodes = ["g1:STATE=Idle;CPROC=8;CRES=gpu:a100:2,gpu:v100:1;"]
    jobs = [job("runs", TASKS=2, DGRES="gpu:1"), job("waits", TASKS=3, DGRES="gpu:1")]
    port = StatusPort()
    with ScriptedManager(nodes, jobs) as manager, manager.daemon(tmp_path, port.config) as daemon:
        daemon.until(lambda: "runs" in manager.started)
        found = samples(port)
    assert [found[f"wikibridge_gpus{end}",] for end in ("", "_used", "_wanted")] == [3, 2, 3]
