"""Sweeps on a real daemon, through the commands and the Python client."""

import json
import os
import pty
import subprocess

import pytest

from tests.support.daemon import WIKIBRIDGE, DaemonProcess, eventually
from tests.support.queues import UNTIL_TOLD, lines
from wikibridge.cli.main import main
from wikibridge.cli.tools.submit import read_lines
from wikibridge.client import Client, WikibridgeError


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "4, GPU-ab,-1,6")
        with DaemonProcess(tmp_path_factory.mktemp("daemon"), "RMCFG[q] TYPE=LOCAL PROCS=3") as it:
            patch.undo()
            yield it.until_up()


@pytest.fixture
def client(daemon, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Client(daemon.config)


def shell(text):
    return ["sh", "-c", text, "-"]


@pytest.mark.parametrize(
    "content",
    [b"a b\nc", b"\xef\xbb\xbfa b\r\nc\r\n\r\n", b"a b\rc\r", b"\na b\n \t\n\xef\xbb\xbfc\n"],
)
def test_a_file_gives_the_same_lines_however_it_was_saved(tmp_path, content):
    (tmp_path / "lines").write_bytes(content)
    assert read_lines(str(tmp_path / "lines")) == [b"a b", b"c"]


def test_each_line_is_one_argument_and_has_its_own_files(client, tmp_path):
    texts = ["a  b", "$(touch bad); '", "{} %i", os.fsdecode(b"\xff"), "-n"]
    command = ["printf", "%s|%s", "{}", "x{}.y"]
    sweep = client.submit(command, lines=texts, output="a/%i/out", error="b/%i").sweep
    assert not client.wait(sweep).failed
    for index, (task, text) in enumerate(zip(client.tasks(sweep), texts, strict=True)):
        assert (task.index, task.argument, task.exit_code) == (index, text, 0)
        assert (task.output, task.error) == (f"{tmp_path}/a/{index}/out", f"{tmp_path}/b/{index}")
        assert (tmp_path / task.output).read_bytes() == os.fsencode(f"{text}|x{text}.y")


@pytest.mark.parametrize(
    ("command", "options", "cause"),
    [
        (["sh", "-c", "echo {}"], {"lines": ["a"]}, "run as code"),
        (["env", "/bin/bash", "-euo", "pipefail", "-cx", "ls {}"], {"lines": ["a"]}, "run as code"),
        (["python3", "-c", "print('{}')"], {"lines": ["a"]}, "run as code"),
        (["ls"], {"lines": ["a".encode("utf-16")]}, "UTF-16"),
        (["ls"], {"lines": ["a" * 200_000]}, "too long"),
        (["flock", "l", "-c", "echo {}"], {"lines": ["a"]}, "run as code"),
        (["sh", "-c", "cat {} >$1", "-", "{}.out"], {"lines": ["a"]}, "run as code"),
        (["sh", "-c"], {"lines": ["a"]}, "run as code"),
        (["ls"], {"lines": ["a"], "output": "{}.out"}, "use %i"),
        (["ls"], {"lines": []}, "no tasks"),
        (["ls"], {"lines": "abc"}, "not strings"),
        (["ls"], {"lines": ["a"], "indices": [1]}, "indices 0 to 0"),
        (["ls"], {"lines": ["a"], "count": 2}, "--count"),
        (["ls"], {"depend": ["s999999"]}, "no sweep"),
        (["ls"], {"gpus": 3}, "has 2"),
    ],
)
def test_refusals_name_their_cause(client, command, options, cause):
    with pytest.raises(WikibridgeError, match=cause):
        client.submit(command, **options)


def test_an_array_picks_lines_from_standard_input(daemon, tmp_path):
    words = ["submit", "--config", daemon.config, "--each-line", "-", "--array", "1-5:2,0,1"]
    words += ["--wait", "--json", "--", *shell('exit "$1"')]
    done = subprocess.run(
        [*WIKIBRIDGE, *words], input=b"0\n10\n20\n30\n40\n0\n", cwd=tmp_path, capture_output=True
    )
    tasks = json.loads(done.stdout)["tasks"]
    assert done.returncode == 1
    assert [(it["index"], it["exit_code"]) for it in tasks] == [(1, 10), (3, 30), (5, 0), (0, 0)]


def test_failed_tasks_are_listed_and_only_they_run_again(daemon, client, tmp_path):
    text = 'echo "$1 $WIKIBRIDGE_INDEX" >>log; [ -e "$1" ] || exit 3'
    (tmp_path / "b").touch()
    sweep = client.submit(shell(text), lines=["a", "b", "c"], output="%i.out").sweep
    assert daemon.command("wait", sweep).returncode == 1
    listing = daemon.command("tasks", "--failed", sweep).stdout.splitlines()[1:]
    assert [(row.split()[0], *row.split()[3:]) for row in listing] == [
        ("0", "3", "a", f"{tmp_path}/0.out"),
        ("2", "3", "c", f"{tmp_path}/2.out"),
    ]
    for name, status in (("c", 1), ("a", 0), ("a", 0)):
        (tmp_path / name).touch()
        assert daemon.command("retry", "--wait", sweep).returncode == status
    assert sorted(lines(tmp_path / "log")) == ["a 0"] * 3 + ["b 1"] + ["c 2"] * 2
    assert [task.state for task in client.tasks(sweep)] == ["succeeded"] * 3
    assert not client.wait(client.submit(["true"], depend=[sweep]).sweep).failed


def test_a_job_depends_on_a_range_of_a_sweep(client):
    sweep = client.submit(shell("exit $((WIKIBRIDGE_INDEX % 2))"), count=4).sweep
    after = client.submit(["true"], depend=[f"afterok:{sweep}[0-3:2],afternotok:{sweep}[1]"])
    assert not client.wait(after.sweep).failed
    assert client.wait(f"{sweep}[0-1]").failed == 1
    for depend, refusal in (("{}[0,1]", "can never be met"), ("afternotok:{}[1,3]", "one task")):
        with pytest.raises(WikibridgeError, match=refusal):
            client.submit(["true"], depend=[depend.format(sweep)])


def test_retries_follow_each_other_without_being_taken_for_failed_starts(daemon, client, tmp_path):
    sweep = client.submit(shell("echo $WIKIBRIDGE_ATTEMPT >>log; exit 2"), retries=11).sweep
    assert client.wait(sweep).failures[0].exit_code == 2
    assert lines(tmp_path / "log") == [str(attempt) for attempt in range(1, 13)]
    assert not daemon.events("job deferred")


def test_too_many_failures_stop_a_sweep(client, tmp_path):
    sweep = client.submit(shell("echo >>log; exit 1"), count=200, max_fails=4, procs=3).sweep
    assert client.wait(sweep).failed == 200
    assert len(lines(tmp_path / "log")) == 4
    assert "--max-fails 4" in client.tasks(sweep)[-1].failure
    client.wait(client.retry(sweep, max_fails=6).sweep)
    assert len(lines(tmp_path / "log")) == 4 + 6


def test_a_sweep_is_held_awaited_and_cancelled_as_one(daemon, client, tmp_path):
    receipt = client.submit(shell(UNTIL_TOLD), count=5)
    kinds = ("afterok", "afterany", "afternotok")
    later = [client.submit(["true"], depend=[f"{kind}:{receipt.sweep}"]) for kind in kinds]
    eventually(lambda: len(list(tmp_path.glob("pid.*"))) == 3)
    assert len(daemon.command("sethold", receipt.sweep, check=True).stdout.splitlines()) == 5
    reasons = {job.id: job.reason for job in client.queue()}
    assert f"waits for sweep {receipt.sweep}" in reasons[later[0].ids[0]]
    with pytest.raises(WikibridgeError, match="yet to finish"):
        client.retry(receipt.sweep)
    (tmp_path / f"end.{receipt.first}").touch()
    assert not client.wait(receipt.ids[0]).failed
    client.cancel(receipt.sweep)
    assert client.wait(receipt.sweep).failed == 4
    assert [client.wait(each.sweep).failed for each in later] == [1, 0, 0]
    with pytest.raises(WikibridgeError, match="can never be met"):
        client.retry(later[0].sweep)
    client.cancel(receipt.sweep)


def test_no_two_tasks_have_one_gpu(client, tmp_path):
    text = 'gpu=$CUDA_VISIBLE_DEVICES; echo $gpu >>log; mkdir "$gpu" && sleep 0.2 && rmdir "$gpu"'
    assert not client.wait(client.submit(shell(text), count=6, gpus=1).sweep).failed
    assert set(lines(tmp_path / "log")) == {"4", "GPU-ab"}


def test_lines_may_be_more_than_one_request_holds(client):
    texts = [f"{number:0100000}" for number in range(25)]
    sweep = client.submit(["true"], lines=texts).sweep
    assert not client.wait(sweep).failed
    assert [task.argument for task in client.tasks(sweep)] == texts


def test_a_terminal_gets_a_progress_bar(daemon, tmp_path):
    screen, terminal = pty.openpty()
    words = ["submit", "--config", daemon.config, "--array", "1-3", "--wait", "--", "true"]
    subprocess.run([*WIKIBRIDGE, *words], cwd=tmp_path, stderr=terminal, check=True)
    assert b"3/3" in os.read(screen, 1 << 16)
    os.close(screen)
    os.close(terminal)


def test_retries_do_not_put_off_the_stop_of_a_sweep(client, tmp_path):
    command = shell("echo >>log; exit 1")
    client.wait(client.submit(command, count=30, retries=1, max_fails=2, procs=3).sweep)
    assert 4 <= len(lines(tmp_path / "log")) < 30


def test_another_placeholder_leaves_braces_as_they_are(daemon, client, tmp_path):
    (tmp_path / "lines").write_text("a {}\n")
    options = "--each-line", tmp_path / "lines", "--output", tmp_path / "out", "--wait"
    command = *shell('echo "{}" "$@"; exit 1'), "{}", "@.x"
    assert "--placeholder" in daemon.command("submit", *options, "--", *command).stderr
    sweep = daemon.command("submit", *options, "--placeholder=@@", "--", *command, "@@").stdout
    client.wait(client.retry(sweep.strip()).sweep)
    assert lines(tmp_path / "out") == ["{} {} @.x a {}"] * 2
    for options in ({"placeholder": "", "lines": ["a"]}, {"placeholder": "@"}):
        with pytest.raises(WikibridgeError, match="--placeholder"):
            client.submit(["true"], **options)
    with pytest.raises(WikibridgeError, match="run as code"):
        client.submit(shell("echo @"), lines=["a"], placeholder="@")


def test_wait_outlasts_an_unknown_id(daemon, client, tmp_path):
    sweep = client.submit(shell("sleep 0.5; exit 3")).sweep
    done = daemon.command("wait", "s99999", sweep)
    assert done.returncode == 1 and "no sweep s99999" in done.stderr and "code 3" in done.stderr


def test_a_daemon_that_is_away_is_told_from_a_failure(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for patience in ("START_PATIENCE", "RESTART_PATIENCE"):
        monkeypatch.setattr(f"wikibridge.client.{patience}", 0)
    with DaemonProcess(tmp_path, "RMCFG[q] TYPE=LOCAL") as daemon:
        config, wait = ["--config", str(daemon.until_up().config)], Client.wait
        monkeypatch.setattr(Client, "wait", lambda *call: (daemon.kill(), wait(*call)))
        assert main(["submit", *config, "--wait", "--", "true"]) == 75
        monkeypatch.setattr(Client, "wait", wait)
        assert main(["wait", *config, "s1"]) == 75
    assert capsys.readouterr().err.count("the outcome of s1 is not known") == 2
