"""Load for a daemon that is about to fail, and the check that nothing was lost or done twice."""

import contextlib
import itertools
import threading
import time

from tests.support.daemon import ScriptedManager, job
from wikibridge.cli import client
from wikibridge.control.requests import Deposit, SetHold, SetReservation
from wikibridge.scheduler.state.stored import AdminReservation, Balance, Lien, Overrides, StoredRun

NODES = [f"n{number}:STATE=Idle;CPROC=16;" for number in range(8)]
CONFIG = "RMCFG[base] TIMEOUT=1\nAMCFG[bank] TYPE=BUILTIN\nFSPOLICY DEDICATEDPS\n"
FUNDS = 10**12


class BusyManager(ScriptedManager):
    """At each poll it ends the jobs that have run for a second, and gets new ones."""

    def __init__(self, lists_ended_for=20):
        super().__init__(NODES)
        self._kept = lists_ended_for
        self.submitting = True
        self.work, self.parked = [], []
        self.starts_left = None
        self.tripped = threading.Event()

    def answer(self, request):
        with self.lock:
            if "GETNODES" in request:
                self._churn()
            reply = super().answer(request)
        if "STARTJOB" in request and self.starts_left is not None:
            self.starts_left -= 1
            if self.starts_left <= 0:
                self.tripped.set()
        return reply

    def _churn(self):
        now = time.time()
        for name, fields in list(self.jobs.items()):
            if fields["STATE"] == "Running" and int(fields["STARTTIME"]) + 1 <= now:
                self.finish(name)
            elif fields["STATE"] == "Completed" and int(fields["COMPLETETIME"]) + self._kept < now:
                del self.jobs[name]
        if self.submitting:
            for _ in range(40 - (len(self.work) - len(self.seen["started"]))):
                self.work.append(f"w{len(self.work)}")
                self.add(job(self.work[-1], TASKS=1 + len(self.work) % 3, ACCOUNT="lab"))
            for _ in range(5):
                self.parked.append(f"p{len(self.parked)}")
                self.add(job(self.parked[-1], STARTDATE="{now+99999}", ACCOUNT="lab"))


class Administrator:
    """Gives commands without pause, and remembers those that were acknowledged."""

    def __init__(self, server, manager):
        self.holds, self.reservations, self.deposits = set(), set(), set()
        self.server, self._manager = server, manager
        self._numbers = itertools.count()

    def work_until_the_daemon_dies(self):
        with contextlib.suppress(client.HungUpError, client.NotRunningError):
            while True:
                self.work()

    def work(self):
        number = next(self._numbers)
        client.tell(self.server, Deposit(f"account{number}", 7))
        self.deposits.add(f"account{number}")
        if number % 8 == 0:
            self._hold_and_reserve(number)

    def _hold_and_reserve(self, number):
        for name in [name for name in self._manager.parked if name not in self.holds][:1]:
            (result,) = client.ask(self.server, SetHold((name,)), list)
            if result["ok"]:
                self.holds.add(name)
        if self.holds:
            start = int(time.time()) + 10**6 + 100 * number
            request = SetReservation(("n0",), start=start, duration=10, name=f"r{number}")
            (reserved,) = client.ask(self.server, request, list)
            self.reservations.add(reserved["name"])


def wait_for_a_moment(pick, manager):
    """Half of the moments fall amid a run of starts, where a clock would seldom land."""
    manager.tripped.clear()
    manager.starts_left = pick.randint(1, 30) if pick.random() < 0.5 else None
    manager.tripped.wait(3 if manager.starts_left else pick.uniform(0, 1.5) ** 2)


def check_state(ended, records, manager, admin):
    assert manager.violations == []
    assert sorted(each.id for each in ended) == sorted(manager.work) == sorted(manager.started)
    assert not [each for each in records if isinstance(each, StoredRun | Lien)]
    balances = {each.account: each for each in records if isinstance(each, Balance)}
    assert all(each.charge == each.procs * (each.end - each.start) for each in ended)
    assert balances.pop("lab") == Balance("lab", FUNDS, sum(each.charge for each in ended))
    assert {each.deposited for each in balances.values()} == {7}
    assert set() < admin.deposits <= set(balances)
    assert (
        set() < admin.holds <= {it.job for it in records if isinstance(it, Overrides) and it.holds}
    )
    reserved = {each.name for each in records if isinstance(each, AdminReservation)}
    assert set() < admin.reservations <= reserved
    print(len(ended), "jobs;", *map(len, (admin.deposits, admin.holds, admin.reservations)))
