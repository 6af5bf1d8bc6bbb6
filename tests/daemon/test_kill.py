"""The daemon is killed again and again under load. WIKIBRIDGE_KILLS sets how often."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

from tests.support.load import (
    CONFIG,
    FUNDS,
    Administrator,
    BusyManager,
    check_state,
    wait_for_a_moment,
)
from wikibridge.cli import client
from wikibridge.control.requests import Deposit
from wikibridge.daemon import store
from wikibridge.daemon.history import read_history

KILLS = int(os.environ.get("WIKIBRIDGE_KILLS", 4))


def test_nothing_acknowledged_is_lost_and_nothing_happens_twice(tmp_path):
    pick = random.Random(1)
    with (
        BusyManager() as manager,
        ThreadPoolExecutor(1) as pool,
        manager.daemon(tmp_path, CONFIG) as daemon,
    ):
        admin = Administrator(daemon.server, manager)
        client.tell(daemon.server, Deposit("lab", FUNDS))
        daemon.until_up()
        admin.work()
        for _ in range(KILLS):
            commands = pool.submit(admin.work_until_the_daemon_dies)
            wait_for_a_moment(pick, manager)
            daemon.kill()
            commands.result()
            daemon.start()
        manager.submitting = False
        history = tmp_path / "wikibridge.db"
        daemon.until(lambda: {it.id for it in read_history(history)} >= set(manager.work))

    check_state(list(read_history(history)), store.load(tmp_path).records, manager, admin)
