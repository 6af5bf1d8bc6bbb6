import json
import os

import pytest
import structlog

from wikibridge.logs import Log

HOSTILE = "a\nb\x1b[2J\udcff"


@pytest.fixture(autouse=True)
def _reset():
    yield
    structlog.reset_defaults()


def test_events_are_json_lines_off_a_terminal(capfd):
    Log().install()
    structlog.get_logger().info("start", job="1\n2", tasks=3)
    structlog.get_logger().warning("odd", name=HOSTILE)
    first, second = map(json.loads, capfd.readouterr().err.splitlines())
    assert first.pop("timestamp").endswith("Z")
    assert first == {"level": "info", "event": "start", "job": "1\n2", "tasks": 3}
    assert second["name"] == r"a\nb\x1b[2J\udcff"


def test_a_terminal_gets_readable_text_that_it_cannot_obey(capfd, monkeypatch):
    monkeypatch.setattr(os, "isatty", lambda _: True)
    monkeypatch.setenv("NO_COLOR", "1")
    Log().install()
    structlog.get_logger().error("start", job=HOSTILE, exc_info=ValueError(HOSTILE))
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
    assert json.loads(capfd.readouterr().err)["event"] == "shown"


def test_a_batch_is_written_at_its_end(capfd):
    with Log().install().batch():
        structlog.get_logger().info("one")
        structlog.get_logger().info("two")
        assert capfd.readouterr().err == ""
    assert len(capfd.readouterr().err.splitlines()) == 2


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_a_full_file_rolls_and_the_oldest_go(tmp_path, depth):
    log = Log().install()
    log.send_to(tmp_path / "log/maui.log", 1000, depth)
    with log.batch():
        for number in range(100):
            structlog.get_logger().info("count", number=number)
    log.send_to(None)
    files = sorted((tmp_path / "log").iterdir(), reverse=True)
    assert [file.name for file in files[:-1]] == [f"maui.log.{n}" for n in range(depth, 0, -1)]
    assert all(file.stat().st_size <= 1000 for file in files)
    kept = [json.loads(line)["number"] for file in files for line in file.read_text().splitlines()]
    assert kept == list(range(kept[0], 100))


def test_an_unusable_file_gives_way_to_standard_error(tmp_path, capfd):
    Log().install().send_to(tmp_path, 1000, 1)
    structlog.get_logger().info("next")
    events = [json.loads(line)["event"] for line in capfd.readouterr().err.splitlines()]
    assert events == ["cannot open the log file", "next"]
