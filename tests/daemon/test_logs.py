import json
import os
import pty
import subprocess
import sys
import termios
import threading

import pytest
import structlog

from tests.support.daemon import PATIENCE, eventually
from wikibridge import logs
from wikibridge.logs import Log

HOSTILE = "a\nb\x1b[2J\udcff"


@pytest.fixture(autouse=True)
def _reset():
    yield
    structlog.reset_defaults()


def count_to(end, start=0):
    for number in range(start, end):
        structlog.get_logger().info("count", number=number)


def events_in(text):
    return [json.loads(line) for line in text.splitlines()]


def test_events_are_json_lines_off_a_terminal(capfd):
    log = Log().install()
    structlog.get_logger().info("start", job="1\n2", tasks=3)
    structlog.get_logger().warning("odd", name=HOSTILE)
    log.flush()
    first, second = map(json.loads, capfd.readouterr().err.splitlines())
    assert first.pop("timestamp").endswith("Z")
    assert first == {"level": "info", "event": "start", "job": "1\n2", "tasks": 3}
    assert second["name"] == r"a\nb\x1b[2J\udcff"


def test_a_terminal_gets_readable_text_that_it_cannot_obey(capfd, monkeypatch):
    monkeypatch.setattr(os, "isatty", lambda _: True)
    monkeypatch.setenv("NO_COLOR", "1")
    log = Log().install()
    structlog.get_logger().error("start", job=HOSTILE, exc_info=ValueError(HOSTILE))
    log.flush()
    shown = capfd.readouterr().err
    assert r"job=a\nb\x1b[2J\udcff" in shown.splitlines()[0]
    assert "ValueError" in shown
    assert "\x1b" not in shown


def test_debug_events_need_level_four(capfd):
    log = Log(3).install()
    logger = structlog.get_logger().bind()
    logger.debug("hidden")
    log.level = 4
    logger.debug("shown")
    log.flush()
    assert json.loads(capfd.readouterr().err)["event"] == "shown"


def test_context_variables_are_merged(capfd):
    log = Log().install()
    with structlog.contextvars.bound_contextvars(manager="base", job="outer"):
        structlog.get_logger().info("one", job="7")
    log.flush()
    assert json.loads(capfd.readouterr().err).items() >= {("manager", "base"), ("job", "7")}


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_a_full_file_rolls_and_the_oldest_go(tmp_path, depth):
    log = Log().install()
    log.send_to(tmp_path / "log/maui.log", 1000, depth)
    count_to(100)
    log.flush(PATIENCE)
    files = sorted((tmp_path / "log").iterdir(), reverse=True)
    assert [file.name for file in files[:-1]] == [f"maui.log.{n}" for n in range(depth, 0, -1)]
    assert all(file.stat().st_size <= 1000 for file in files)
    kept = [json.loads(line)["number"] for file in files for line in file.read_text().splitlines()]
    assert kept == list(range(kept[0], 100))


def test_an_unusable_file_gives_way_to_standard_error(tmp_path, capfd):
    log = Log().install()
    log.send_to(tmp_path, 1000, 1)
    structlog.get_logger().info("next")
    log.flush()
    events = [json.loads(line)["event"] for line in capfd.readouterr().err.splitlines()]
    assert events == ["cannot write the log file", "next"]


def test_a_renamed_file_is_opened_again(tmp_path):
    log, path = Log().install(), tmp_path / "maui.log"
    log.send_to(path)
    count_to(1)
    log.flush(PATIENCE)
    path.rename(tmp_path / "old")
    log.reopen()
    eventually(path.exists)
    count_to(2, start=1)
    log.flush(PATIENCE)
    assert [events_in(f.read_text())[0]["number"] for f in (tmp_path / "old", path)] == [0, 1]


def test_lines_keep_their_order_when_the_settings_change(tmp_path):
    log = Log().install()
    for start in range(0, 3000, 1000):
        log.send_to(tmp_path / "log")
        count_to(start + 1000, start)
    log.flush(PATIENCE)
    assert [it["number"] for it in events_in((tmp_path / "log").read_text())] == list(range(3000))


def test_a_stuck_fifo_drops_lines_and_says_how_many_once_it_flows(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "MAX_BACKLOG", 100_000)
    os.mkfifo(tmp_path / "fifo")
    with open(os.open(tmp_path / "fifo", os.O_RDWR), "rb") as reader:
        log = Log().install()
        log.send_to(tmp_path / "fifo", 1000, 1)
        count_to(5000)
        assert log.dropped > 2000
        seen = reported = 0
        while seen + reported < 5000:
            event = json.loads(reader.readline())
            seen += event["event"] == "count"
            reported += event.get("count", 0)
        assert reported == log.dropped == 5000 - seen


def test_a_fifo_is_used_once_it_has_a_reader(tmp_path, capfd):
    os.mkfifo(tmp_path / "fifo")
    log = Log().install()
    log.send_to(tmp_path / "fifo")
    count_to(1)
    log.flush(PATIENCE)
    assert events_in(capfd.readouterr().err)[-1]["number"] == 0
    with open(os.open(tmp_path / "fifo", os.O_RDWR), "rb") as reader:
        count_to(2, start=1)
        assert json.loads(reader.readline())["number"] == 1


def test_a_stuck_disk_holds_up_neither_the_caller_nor_the_next_file(tmp_path, monkeypatch):
    freed, real_open = threading.Event(), os.open

    def slow_open(path, *rest):
        if path == tmp_path / "stuck":
            freed.wait(PATIENCE)
        return real_open(path, *rest)

    monkeypatch.setattr(os, "open", slow_open)
    monkeypatch.setattr(logs, "EXIT_PATIENCE", 0.01)
    log = Log().install()
    for name in ("stuck", "sound"):
        log.send_to(tmp_path / name)
        count_to(10)
        log.reopen()
    log.flush(PATIENCE)
    assert [file.name for file in tmp_path.iterdir()] == ["sound"]
    freed.set()


FLOOD = """
import sys, structlog
from wikibridge import logs
logs.EXIT_PATIENCE = float(sys.argv[1])
logs.Log().install()
for number in range(5000):
    structlog.get_logger().info("count", number=number)
print("last words", file=sys.stderr)
sys.exit(3)
"""


def flood(patience, stderr):
    argv = [sys.executable, "-c", FLOOD, str(patience)]
    return subprocess.run(argv, stderr=stderr, timeout=PATIENCE)


def test_an_exit_loses_nothing():
    *lines, last = flood(PATIENCE, subprocess.PIPE).stderr.splitlines()
    assert [json.loads(line)["number"] for line in lines] == list(range(5000))
    assert last == b"last words"


@pytest.mark.parametrize("make", [os.pipe, pty.openpty])
def test_an_exit_does_not_wait_for_a_reader_or_a_stopped_terminal(make):
    reader, writer = make()
    if os.isatty(writer):
        termios.tcflow(writer, termios.TCOOFF)
    assert flood(0.1, writer).returncode == 3
    os.close(reader)
    os.close(writer)
