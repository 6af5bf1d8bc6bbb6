"""Two daemons that take turns to lead write one STATDIR."""

import signal

from tests.daemon.test_outputs import NODES, ids
from tests.support.daemon import ScriptedManager, eventually, job
from tests.support.pair import pair, thorough


@thorough
def test_no_workload_line_is_lost_or_doubled_by_a_take_over(server, tmp_path):
    names, stats = [str(100 + number) for number in range(16)], tmp_path / "stats"

    def end(batch):
        eventually(lambda: manager.started.keys() >= set(batch))
        for name in batch:
            manager.finish(name)

    with ScriptedManager(NODES, map(job, names)) as manager:
        config = f"{manager.config}TAKEOVERTIME 3\nSTATDIR {stats}\n"
        with pair(tmp_path, server, config, manager.private) as (_, first, second):
            end(names[:8])
            eventually(lambda: len(manager.started) == 16)
            first.process.send_signal(signal.SIGSTOP)
            second.becomes("leader")
            end(names[8:])
            eventually(lambda: len(ids(stats)) >= 16)
            first.process.send_signal(signal.SIGCONT)
            first.becomes("standby")
    assert ids(stats) == names
