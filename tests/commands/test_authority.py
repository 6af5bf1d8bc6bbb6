"""Who may do what. An unprivileged user cannot change another's job or any policy."""

import contextlib
import os
import pwd
import subprocess
import sys
import tempfile

import pytest
import trio

from tests.support.daemon import job
from tests.support.office import open_office
from tests.support.virtual import PuppetManager, ask, virtual_daemon
from wikibridge.control import requests as r
from wikibridge.daemon.commands.table import handlers
from wikibridge.daemon.handlers import ForbiddenError
from wikibridge.model import Outcome, Status

# Numbers that name no account, so that each is its own user name.
OWNER, STRANGER, HELP_DESK, OPERATOR, ADMINISTRATOR = range(3_900_001, 3_900_006)
CONFIG = f"""
RMCFG[base] TYPE=WIKI HOST=127.0.0.1 PORT=1
ADMIN1 {ADMINISTRATOR}
ADMIN2 {OPERATOR}
ADMIN3 {HELP_DESK}
QOSCFG[high] PRIORITY=10
QOSCFG[low] PRIORITY=1
USERCFG[DEFAULT] QLIST=low
"""
JOB = ("waits",)
LEAST = [
    (r.CancelJobs(JOB), OWNER),
    (r.SetHold(JOB), OWNER),
    (r.ReleaseHold(JOB), OWNER),
    (r.SetQos(JOB, "low"), OWNER),
    (r.SetQos(("runs",), "low"), OPERATOR),
    (r.SetQos(JOB, "high"), OPERATOR),
    (r.SetHold(JOB, frozenset(["system"])), OPERATOR),
    (r.SetPriority(JOB, 10), OPERATOR),
    (r.RunJob(JOB, ignore_policies=True), OPERATOR),
    (r.ControlJobs(("runs",), "suspend"), OPERATOR),
    (r.SetReservation(), OPERATOR),
    (r.ReleaseReservations(("old.0",)), OPERATOR),
    (r.Deposit("lab", 1), ADMINISTRATOR),
    (r.ChangeParameter(f"ADMIN1 {OWNER}"), ADMINISTRATOR),
    (r.ControlScheduler("pause"), ADMINISTRATOR),
]


class Desk:
    """Asks a daemon as any user, through all that lies behind the socket."""

    def __init__(self, daemon, manager):
        self.daemon, self.manager = daemon, manager

    async def ask(self, uid, request):
        return await ask(self.daemon, request, uid)

    async def may(self, uid, request):
        try:
            answer = await self.ask(uid, request)
        except ForbiddenError:
            return False
        return not isinstance(answer, list) or all(getattr(each, "ok", True) for each in answer)

    def state(self):
        scheduler = self.daemon.scheduler
        cluster = scheduler.clusters["base"]
        stored = (cluster.overrides, cluster.calendar.administrative, cluster.site.ledger.balances)
        return [*map(dict, stored), scheduler.paused, self.daemon.settings, len(self.manager.sent)]


@contextlib.asynccontextmanager
async def open_desk(home, config=""):
    manager = PuppetManager()
    manager.add("runs", user=str(OWNER))
    manager.add("waits", user=str(OWNER), start_date=1 << 36, extra=(("ENV", "TOKEN=x"),))
    async with virtual_daemon(home, CONFIG + config, {"base": manager}) as daemon:
        while not manager.started:
            await trio.sleep(0.005)
        desk = Desk(daemon, manager)
        await desk.ask(0, r.SetReservation(name="old", start=1 << 36))
        yield desk


def test_the_table_covers_every_request_that_changes_anything():
    assert {type(request) for request, _ in LEAST} == {h.request for h in handlers() if h.changes}


@pytest.mark.parametrize(("request_", "least"), LEAST, ids=lambda value: type(value).__name__)
async def test_a_change_needs_its_authority(tmp_path, request_, least):
    async with open_desk(tmp_path) as desk:
        before, ranks = desk.state(), [STRANGER, HELP_DESK, OWNER, OPERATOR, ADMINISTRATOR]
        for uid in ranks[: ranks.index(least)]:
            assert not await desk.may(uid, request_)
        assert desk.state() == before
        assert await desk.may(least, request_)


async def test_all_and_patterns_reach_only_ones_own_jobs(tmp_path):
    async with open_desk(tmp_path) as desk:
        before = desk.state()
        assert await desk.ask(STRANGER, r.CancelJobs(("ALL",))) == []
        assert not await desk.may(STRANGER, r.SetHold(("*",)))
        assert desk.state() == before
        assert len(await desk.ask(OWNER, r.CancelJobs(("ALL",)))) == 2


async def test_an_owner_neither_lifts_nor_rewords_an_administrators_hold(tmp_path):
    async with open_desk(tmp_path) as desk:
        await desk.ask(OPERATOR, r.SetHold(JOB, message="see me"))
        await desk.ask(OWNER, r.SetHold(JOB, message="mine"))
        assert not await desk.may(OWNER, r.ReleaseHold(JOB))
        detail = await desk.ask(OWNER, r.CheckJob("waits"))
        assert detail.holds == ["batch"]
        assert "see me" in detail.reason


async def test_a_jobs_environment_is_for_its_owner_and_administrators(tmp_path):
    async with open_desk(tmp_path) as desk:
        seen = [
            (await desk.ask(uid, r.CheckJob("waits"))).extra for uid in (OWNER, HELP_DESK, STRANGER)
        ]
        assert seen == [{"ENV": "TOKEN=x"}, {"ENV": "TOKEN=x"}, {}]


async def test_resctlpolicy_any_lets_users_make_and_release_their_own(tmp_path):
    async with open_desk(tmp_path, "RESCTLPOLICY ANY") as desk:
        assert await desk.may(OWNER, r.SetReservation(("n1",), name="mine"))
        assert not await desk.may(OWNER, r.SetReservation(charge_account="lab"))
        assert not await desk.may(STRANGER, r.ReleaseReservations(("mine",)))
        assert not await desk.may(OWNER, r.ReleaseReservations(("old",)))
        assert await desk.may(OWNER, r.ReleaseReservations(("mine",)))


@pytest.mark.parametrize(("status", "starts"), [(Status.DONE, False), (Status.REFUSED, True)])
async def test_a_cancelled_job_does_not_start_before_its_manager_reports(tmp_path, status, starts):
    async with open_desk(tmp_path) as desk:
        await desk.ask(0, r.ControlScheduler("pause"))
        desk.manager.add("next", user=str(OWNER))
        while "next" not in desk.daemon.scheduler.clusters["base"].jobs:
            await trio.sleep(0.005)
        desk.manager.outcome = Outcome(status, "no")
        assert await desk.may(OWNER, r.CancelJobs(("next",))) != starts
        desk.daemon.scheduler.operations(desk.daemon.core.now()).pause(False)
        assert bool(desk.daemon.scheduler.decide("base", desk.daemon.core.now())) == starts


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run commands as another user")
def test_the_kernel_says_who_asks():
    nobody = pwd.getpwnam("nobody")
    jobs = [job(1, STARTDATE="{now+600}"), job(2, UNAME="nobody", STARTDATE="{now+600}")]
    # The modules are loaded first, since that user may be unable to read them.
    script = (
        "import importlib, locale, os, shutil, sys, encodings.utf_8_sig, wikibridge.config\n"
        "from wikibridge.cli.main import _built_in, main\n"
        "importlib.import_module(_built_in(sys.argv[1]))\n"
        f"os.setgid({nobody.pw_gid}); os.setuid({nobody.pw_uid})\n"
        "sys.exit(main(sys.argv[1:]))"
    )
    with (
        tempfile.TemporaryDirectory() as home,
        open_office(home, "", ["n1:STATE=Idle;"], jobs) as office,
    ):
        os.chmod(home, 0o755)

        def run(line):
            env = os.environ | {"MAUIHOMEDIR": home, "USER": "root", "LOGNAME": "root"}
            argv = [sys.executable, "-c", script, *line.split()]
            return subprocess.run(argv, env=env, capture_output=True, text=True)

        for line in ("canceljob 1", "setspri 9 2", "changeparam ADMIN1 nobody", "schedctl -k"):
            refused = run(line)
            assert refused.returncode == 1
            assert "nobody may not do this" in refused.stderr
        assert run("sethold 2").returncode == 0
        assert "Total Jobs: 2" in run("showq").stdout
        assert [row["state"] for row in office.json("showq")] == ["Idle", "UserHold"]
