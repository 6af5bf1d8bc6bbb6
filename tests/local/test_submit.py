"""`wikibridge submit` and a real daemon."""

import json
import os
import subprocess
from types import SimpleNamespace

import pytest

from tests.support.daemon import WIKIBRIDGE, DaemonProcess, eventually
from tests.support.queues import UNTIL_TOLD, lines
from wikibridge.adapters.local.desk import check_caller
from wikibridge.cli.main import main
from wikibridge.client import Client
from wikibridge.errors import WikibridgeError

CONFIG = "RMCFG[here] TYPE=LOCAL PROCS=4 MEMORY=2048\n"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with DaemonProcess(tmp_path_factory.mktemp("daemon"), CONFIG) as daemon:
        yield daemon.until_up()


@pytest.fixture
def submit(daemon, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(options, *command):
        words = ["submit", "--config", str(daemon.config), *options.split(), "--", *command]
        try:
            status = main(words)
        except SystemExit as refusal:
            status = refusal.code
        return SimpleNamespace(status=status, **capsys.readouterr()._asdict())

    return run


def test_each_copy_runs_once_in_the_submitters_setting(submit, tmp_path, monkeypatch):
    monkeypatch.setenv("GREETING", "hello")
    done = submit("--count 40 --wait --output log", "sh", "-c", "echo $GREETING $WIKIBRIDGE_INDEX")
    assert done.status == 0 and len(set(done.out.split())) == 40
    assert sorted(lines(tmp_path / "log")) == sorted(f"hello {index}" for index in range(40))


def test_waiting_tells_which_jobs_failed(submit):
    done = submit("--count 3 --wait --json", "sh", "-c", "exit $((WIKIBRIDGE_INDEX / 2 * 5))")
    last = json.loads(done.out)["ids"][-1]
    assert done.status == 1
    assert done.err == f"wikibridge submit: 1 of 3 jobs failed\njob {last}: exit code 5\n"


def test_dependencies_order_the_jobs(submit, tmp_path):
    first = submit("", "sh", "-c", "sleep 0.3; echo first >>log").out.strip()
    assert submit(f"--wait --depend {first}", "sh", "-c", "echo second >>log").status == 0
    assert lines(tmp_path / "log") == ["first", "second"]


@pytest.mark.parametrize(
    ("options", "command", "cause"),
    [
        ("", (), "give the command"),
        ("--count 0", ("true",), "not between 1 and"),
        ("--count many", ("true",), "not a whole number"),
        ("--time 5m", ("true",), "not a duration"),
        ("--memory lots", ("true",), "not a size"),
        ("--memory 2.5gb", ("true",), "asks for 2560 MB"),
        ("--procs 5", ("true",), "asks for 5 processors"),
        ("--depend before:1", ("true",), "no job id"),
        ("--depend 999999", ("true",), "no job '999999'"),
        ("--manager there", ("true",), "takes no jobs here"),
    ],
)
def test_refusals_name_their_cause(submit, options, command, cause):
    done = submit(options, *command)
    assert done.status and not done.out and cause in done.err


def test_other_users_are_refused_at_both_ends(submit, monkeypatch):
    stranger = os.geteuid() + 1
    with pytest.raises(WikibridgeError, match="who runs this queue"):
        check_caller(SimpleNamespace(uid=stranger))
    monkeypatch.setattr(os, "geteuid", lambda: stranger)
    assert "only the user who runs this queue" in submit("", "true").err


def test_every_job_runs_once_though_the_daemon_is_killed_again_and_again(tmp_path):
    log = tmp_path / "log"
    with DaemonProcess(tmp_path, f"RMCFG[here] TIMEOUT=1\n{CONFIG}") as daemon:
        daemon.until_up().command("submit", "--", "sh", "-c", UNTIL_TOLD, cwd=tmp_path)
        words = ["submit", "--config", daemon.config, "--count", "150", "--wait", "--"]
        words += ["sh", "-c", "echo $WIKIBRIDGE_INDEX >>log"]
        with subprocess.Popen([*WIKIBRIDGE, *words], cwd=tmp_path, stdout=subprocess.PIPE) as user:
            user.stdout.readline()
            for enough in (20, 80):
                eventually(lambda enough=enough: len(lines(log)) >= enough)
                daemon.kill()
                daemon.start().until_up()
        assert user.returncode == 0
        (tmp_path / "end.1").touch()
        last = daemon.command("submit", "--wait", "--depend", "1", "--", "true", cwd=tmp_path)
    assert (last.returncode, last.stdout) == (0, "152\n")
    assert sorted(map(int, lines(log))) == list(range(150))
    assert len(lines(tmp_path / "pid.1")) == 1


def test_submit_waits_for_a_daemon_that_is_slow_to_start(tmp_path, monkeypatch):
    (config := tmp_path / "maui.cfg").write_text("RMCFG[here] TYPE=LOCAL\n")
    monkeypatch.setattr("wikibridge.client.START_PATIENCE", 0)
    with subprocess.Popen([*WIKIBRIDGE, "serve", "--config", config], cwd=tmp_path) as daemon:
        try:
            assert Client(config).submit(["true"], directory=tmp_path).sweep == "s1"
        finally:
            daemon.terminate()


def test_a_job_gets_no_setting_that_the_command_made_for_itself(submit, monkeypatch):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    assert submit("--wait", "sh", "-c", 'test -z "$OPENBLAS_NUM_THREADS"').status == 0
