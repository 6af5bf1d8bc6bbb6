"""First contact, and the server's calls."""

import socket

import pytest
import trio
from structlog.testing import capture_logs

from tests.support.contract import reach
from tests.support.pbs import SERVER_DOWN, read, watching
from wikibridge.adapters.base import ManagerError
from wikibridge.config import parse_settings


async def call(port):
    """Do as the server does when a job is submitted."""
    while True:
        try:
            stream = await trio.open_tcp_stream("127.0.0.1", port)
        except OSError:
            await trio.sleep(0.01)
        else:
            async with stream:
                return await stream.send_all((1).to_bytes(4))


def test_a_stock_config_listens_on_the_scheduler_port():
    assert parse_settings("RMCFG[base] TYPE=PBS").managers[0].event_port == 15004


async def test_a_call_from_the_server_is_news_until_the_next_poll(idle):
    async with watching(idle) as watcher:
        await call(idle.event_port)
        with trio.fail_after(60):
            await watcher.adapter.changed()
            await watcher.adapter.changed()
        await watcher.poll()
        with trio.move_on_after(0.05) as quiet:
            await watcher.adapter.changed()
        assert quiet.cancelled_caught


async def test_only_the_servers_own_address_is_bound(idle):
    async with watching(idle):
        await call(idle.event_port)
        # This would fail if the port were bound on every address.
        socket.create_server(("127.0.0.2", idle.event_port)).close()


async def test_polling_goes_on_while_another_scheduler_has_the_port(idle):
    with socket.create_server(("127.0.0.1", idle.event_port)), capture_logs() as logs:
        async with watching(idle) as watcher:
            await watcher.until(lambda: any("cannot listen" in log["event"] for log in logs))
    assert any("set server scheduling = True" in log["event"] for log in logs)


async def test_watching_only_takes_no_port_and_changes_no_comment(idle):
    idle.submit(comment="wikibridge: no room", job_state="R", exec_host="node01/0")
    async with watching(idle, "SERVERMODE TEST") as watcher:
        await watcher.poll()
        socket.create_server(("127.0.0.1", idle.event_port)).close()
    assert idle.calls("qalter") == []


async def test_a_server_that_starts_later_is_found(idle):
    idle.first(SERVER_DOWN)
    async with reach(idle.adapter(), "in-process") as watcher:
        with pytest.raises(ManagerError, match="Connection refused"):
            await watcher.poll()
        idle.first("")
        assert len((await watcher.poll()).nodes) == 8
        assert watcher.adapter.details()["version"] == "6.1.3"


async def test_missing_commands_are_named(idle):
    (idle.bin / "pbsnodes").unlink()
    with pytest.raises(ManagerError, match=r"cannot run .*pbsnodes"):
        await read(idle)


async def test_the_commands_get_the_server_and_nothing_that_hides_jobs(idle, monkeypatch):
    monkeypatch.setenv("PBS_QSTAT_NO_COMPLETE", "1")
    idle.first('echo "$PBS_DEFAULT $PBS_QSTAT_NO_COMPLETE$TZ" > environment', "qstat")
    async with watching(idle, attributes="HOST=localhost PORT=15"):
        assert (idle.folder / "environment").read_text() == "localhost:15 UTC0\n"


async def test_what_cannot_be_done_is_said_at_start_up(openpbs, monkeypatch, tmp_path):
    monkeypatch.setenv("PBS_EXEC", str(tmp_path))
    monkeypatch.setenv("PBS_HOME", str(tmp_path))
    openpbs.change("server", "scheduling = False", "scheduling = True")
    with capture_logs() as logs:
        await read(openpbs)
    said = " ".join(log["event"] for log in logs)
    for words in ("neither read nor confirmed", "job_history_enable", "scheduling = False"):
        assert words in said
