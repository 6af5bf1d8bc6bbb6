import time

import pytest
import trio
from structlog.testing import capture_logs

from tests.support.contract import wiki_adapter
from tests.support.daemon import free_port
from tests.support.wiki_peers import NODE, ClassicPeer, classic, job, listing, signed, start
from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.wiki.client.cursor import FULL_POLLS, FULL_SECONDS
from wikibridge.model import JobState, NodeState, Report, Status
from wikibridge.protocol.frames import encode_frame
from wikibridge.protocol.records import update_time


class FilteringPeer(ClassicPeer):
    """Lists the jobs whose time is later than the one asked for."""

    def __init__(self, skew=0):
        super().__init__()
        self.skew = skew
        self.jobs = [job(name, updated=self.now() - 100) for name in range(9)]
        self.jobs.append(job(9, updated=self.now()))
        self.script["GETJOBS"] = self.filter

    def now(self):
        return int(time.time()) + self.skew

    async def filter(self, request):
        since = self.times()[-1]
        return listing(*(record for record in self.jobs if update_time(record.encode()) > since))


@pytest.fixture
def peer():
    return ClassicPeer()


async def test_a_poll_is_one_getnodes_and_one_getjobs(peer):
    peer.jobs = [job(1), job(2)]
    async with classic(peer) as adapter:
        report = await adapter.poll()
        assert peer.requests == ["GETNODES ARG=0:ALL", "GETJOBS ARG=0:ALL"]
        assert [each.id for each in report.jobs] == ["1", "2"]
        assert await adapter.poll(full=True) == Report()
        peer.jobs = [job(2, "Running")]
        report = await adapter.poll(full=True)
        assert ([each.state for each in report.jobs], report.gone_jobs) == (["Running"], ("1",))


@pytest.mark.parametrize("skew", [0, -900, 900])
async def test_a_change_in_the_second_of_the_last_poll_is_not_missed(skew):
    peer = FilteringPeer(skew)
    async with classic(peer) as adapter:
        second = peer.now()
        await adapter.poll()
        peer.jobs.append(job("new", updated=second))
        assert [each.id for each in (await adapter.poll()).jobs] == ["new"]
        assert peer.times()[-1] > second - 100


async def test_records_may_keep_another_clock_than_envelopes():
    peer = FilteringPeer(skew=-5000)
    peer.now, peer.skew = lambda: int(time.time()) - 5000, 0
    async with classic(peer) as adapter:
        await adapter.poll()
        peer.jobs.append(job("new", updated=peer.now()))
        assert [each.id for each in (await adapter.poll()).jobs] == ["new"]


async def test_every_tenth_poll_is_full_and_finds_what_vanished():
    peer = FilteringPeer()
    async with classic(peer) as adapter:
        await adapter.poll()
        del peer.jobs[0]
        gone = [(await adapter.poll()).gone_jobs for _ in range(FULL_POLLS)]
        assert gone == [()] * (FULL_POLLS - 1) + [("0",)]


async def test_a_full_poll_comes_at_least_once_a_minute(mock_clock):
    peer = FilteringPeer()
    async with classic(peer) as adapter:
        await adapter.poll()
        mock_clock.jump(FULL_SECONDS)
        await adapter.poll()
        assert peer.times() == [0, 0]


@pytest.mark.parametrize("step", [-600, -5, 600])
async def test_the_poll_after_a_step_of_the_managers_clock_misses_nothing(step):
    peer = FilteringPeer()
    async with classic(peer) as adapter:
        await adapter.poll()
        peer.skew = step
        peer.jobs.append(job("new", updated=peer.now()))
        assert [each.id for each in (await adapter.poll()).jobs] == ["new"]


async def test_a_start_that_no_poll_shows_brings_a_full_one():
    peer = FilteringPeer()
    async with classic(peer) as adapter:
        await adapter.poll()
        await adapter.execute([start(0)])
        peer.jobs[0] = job(0, "Running", updated=1)
        await adapter.poll()
        assert [each.state for each in (await adapter.poll()).jobs] == [JobState.RUNNING]


async def test_a_manager_that_ignores_the_time_is_soon_seen_to_drop_a_job(peer):
    peer.jobs = [job(name) for name in range(5)]
    async with classic(peer) as adapter:
        await adapter.poll()
        del peer.jobs[0]
        assert (await adapter.poll()).gone_jobs + (await adapter.poll()).gone_jobs == ("0",)


async def test_a_partial_record_is_laid_over_the_last_or_asked_for_in_full(peer):
    peer.jobs = [job(1, more="TASKS=3;"), job(2), job(3), job(4)]
    async with classic(peer) as adapter:
        await adapter.poll()
        peer.script = {"GETJOBS ARG=1": listing("1:STATE=Hold;")}
        [held] = (await adapter.poll()).jobs
        assert (held.state, held.user, held.tasks) == (JobState.HOLD, "alice", 3)
        peer.jobs = [job(5, more="TASKS=2;")]
        peer.script = {"GETJOBS ARG=1": listing("5:STATE=Idle;")}
        assert [(each.id, each.tasks) for each in (await adapter.poll()).jobs] == [("5", 2)]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (f"SC=0 ARG=2#{job(2)}", "announces 2"),
        (f"SC=0 ARG=0#{job(2)}", "announces 0"),
        ("SC=-140 RESPONSE=starting up", "starting up"),
        ("SC=0 RESPONSE=fine", "no listing"),
        (b"", "hung up"),
        (b"00000500\nCK=", "cut short"),
        (b"HTTP/1.1 400 Bad Request\r\n", "8 digits"),
        (encode_frame(b"SC=0 ARG=0#"), "not signed"),
        (signed("SC=0 ARG=0#", key=43), "checksum"),
        (signed("SC=0 ARG=0#", skew=-9000), "clock"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_reply_fails_the_poll_and_loses_nothing(peer, reply, cause):
    peer.jobs = [job(1, "Running")]
    async with classic(peer) as adapter:
        await adapter.poll()
        peer.nodes, peer.script = ["n1:STATE=Down;CPROC=4;"], {"GETJOBS": reply}
        with pytest.raises(ManagerError, match=cause):
            await adapter.poll(full=True)
        peer.script = {}
        report = await adapter.poll()
        assert peer.times()[-1] == 0
        assert (report.nodes[0].state, report.jobs, report.gone_jobs) == (NodeState.DOWN, (), ())


async def test_without_checksums_a_bare_reply_will_do(peer):
    peer.script = {"GET": encode_frame(listing(NODE).encode())}
    async with classic(peer, auth="NONE") as adapter:
        assert [node.name for node in (await adapter.poll()).nodes] == ["n1"]


async def test_a_bad_record_is_logged_once_and_the_others_are_used(peer):
    async with classic(peer) as adapter:
        with capture_logs() as logs:
            for second in range(3):
                peer.jobs = [job(1, updated=second, more="TASKS=many;"), "junk", job(2)]
                report = await adapter.poll(full=True)
                shown = {each.id: "TASKS" in each.blocked for each in report.jobs}
                assert shown == ({} if second else {"1": True, "2": False})
        assert [(log["id"], "TASKS" in log["cause"]) for log in logs] == [("1", True), ("", False)]
        assert adapter.details()["records_set_aside"] == 2
        peer.jobs = [job(1)]
        report = await adapter.poll(full=True)
        assert (report.jobs[0].id, report.gone_jobs) == ("1", ("2",))
        assert adapter.details()["records_set_aside"] == 0


@pytest.mark.parametrize("spoilt", [job(1, "Running", more="TASKS=x;"), "no id here"])
async def test_a_running_job_whose_record_goes_bad_is_not_gone(peer, spoilt):
    peer.jobs = [job(1, "Running"), job(2)]
    async with classic(peer) as adapter:
        await adapter.poll()
        peer.jobs = [job(2), spoilt] if ":" in spoilt else [spoilt, job(2)]
        for _ in range(2):
            assert await adapter.poll(full=True) == Report()
        peer.jobs = [job(2)]
        assert (await adapter.poll(full=True)).gone_jobs == ("1",)


async def test_a_job_ends_even_if_its_last_record_has_a_bad_field(peer):
    peer.jobs = [job(1, "Running")]
    async with classic(peer) as adapter:
        await adapter.poll()
        peer.jobs = [job(1, "Completed", more="TASKS=x;EXITCODE=3;")]
        [ended] = (await adapter.poll(full=True)).jobs
        assert (ended.state, ended.exit_code) == (JobState.COMPLETED, 3)


async def test_what_cannot_be_read_gets_no_starts_until_it_can(peer):
    peer.jobs = [job(1)]
    async with classic(peer) as adapter:
        first = await adapter.poll()
        peer.nodes, peer.jobs = ["n1:STATE=Idle;CPROC=-;"], [job(1, "Dancing")]
        report = await adapter.poll(full=True)
        assert "Dancing" in report.jobs[0].blocked and not report.nodes[0].state.usable
        peer.nodes, peer.jobs = [NODE], [job(1)]
        assert await adapter.poll(full=True) == first


async def test_a_job_that_is_listed_twice_is_not_started(peer):
    peer.jobs = [job(1), job(1, more="TASKS=2;"), job(2), job(2, "Running")]
    async with classic(peer) as adapter:
        with capture_logs() as logs:
            for _ in range(2):
                twice, running = (await adapter.poll(full=True)).jobs
                assert "twice" in twice.blocked and running.state is JobState.RUNNING
        assert len(logs) == 2
        peer.jobs = [job(1)]
        assert (await adapter.poll(full=True)).jobs[0].blocked == ""


async def test_outcomes_tell_what_the_manager_may_have_done(peer):
    peer.script = {
        "STARTJOB ARG=2": "SC=-700 RESPONSE=no such job",
        "STARTJOB ARG=3": b"",
        "STARTJOB ARG=4": signed("SC=0 RESPONSE=ok", key=43),
        "STARTJOB ARG=5": "what?",
    }
    async with classic(peer) as adapter:
        outcomes = await adapter.execute([start(name) for name in range(1, 7)])
    statuses = [Status.DONE, Status.REFUSED, *[Status.UNKNOWN] * 3, Status.DONE]
    assert [outcome.status for outcome in outcomes] == statuses
    assert peer.requests == [f"STARTJOB ARG={name} TASKLIST=n1" for name in range(1, 7)]


async def test_a_batch_waits_out_one_timeout_only(peer, mock_clock):
    async def hang(request):
        mock_clock.jump(9)
        await trio.sleep_forever()

    peer.script = {"STARTJOB ARG=2": hang}
    async with classic(peer, timeout=9) as adapter:
        outcomes = await adapter.execute([start(name) for name in range(1, 5)])
    statuses = [Status.DONE, Status.UNKNOWN, Status.UNSENT, Status.UNSENT]
    assert [outcome.status for outcome in outcomes] == statuses
    assert len(peer.requests) == 2


async def test_nothing_is_sent_to_a_manager_that_is_down():
    with trio.socket.socket() as closed:
        await closed.bind(("127.0.0.1", 0))
        adapter = wiki_adapter(port=closed.getsockname()[1])
        with pytest.raises(ManagerError, match="cannot connect"):
            await adapter.poll()
        assert {o.status for o in await adapter.execute([start(1), start(2)])} == {Status.UNSENT}


async def test_an_event_is_news_until_the_next_poll(peer):
    port = free_port()
    async with classic(peer, event_port=port) as adapter:
        async with await trio.open_tcp_stream("127.0.0.1", port) as event:
            await event.send_all(b"1234\0")
        await adapter.changed()
        assert adapter.pushed() is None
        await adapter.poll()
        with trio.move_on_after(0.01) as quiet:
            await adapter.changed()
        assert quiet.cancelled_caught


async def test_polls_go_on_if_the_event_port_is_taken(peer):
    [taken] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    with taken.socket, capture_logs() as logs:
        async with classic(peer, event_port=taken.socket.getsockname()[1]) as adapter:
            assert (await adapter.poll()).nodes
    assert [log["event"] for log in logs] == ["event port unavailable"]


async def test_a_range_in_an_id_names_several_nodes_up_to_a_limit(peer, monkeypatch):
    monkeypatch.setattr("wikibridge.adapters.wiki.client.mirror.MAX_HOSTS", 4)
    names = "n[1-3]", "huge[1-999999999]", "more[1-2]", r"plain\[1]"
    peer.nodes = [f"{name}:STATE=Idle;CPROC=4;" for name in names]
    async with classic(peer) as adapter:
        assert [node.name for node in (await adapter.poll()).nodes] == [
            "n1",
            "n2",
            "n3",
            "plain[1]",
        ]
        assert adapter.details()["records_set_aside"] == 2


async def test_with_no_key_a_reply_need_not_be_signed(peer):
    peer.script["GETNODES"] = encode_frame(listing(NODE).encode())
    peer.script["GETJOBS"] = signed(listing(job(1)), key=0)
    async with classic(peer, key=None) as adapter:
        assert len((await adapter.poll()).jobs) == 1
        peer.script["GETJOBS"] = signed(listing(), key=42)
        with pytest.raises(ManagerError, match="keys differ"):
            await adapter.poll()


async def test_the_ranges_of_all_jobs_share_a_budget_that_those_who_leave_give_back(
    peer, monkeypatch
):
    monkeypatch.setattr("wikibridge.adapters.wiki.client.mirror.JOB_RANGES", 1500)
    sizes = {"vast": 1400, "first": 1000, "second": 1000, "third": 500, "small": 8}
    peer.jobs = [job(name, more=f"HOSTLIST=n[1-{size}];") for name, size in sizes.items()]
    async with classic(peer) as adapter:
        read = [each.id for each in (await adapter.poll()).jobs if not each.blocked]
        assert read == ["first", "third", "small"]
        del peer.jobs[1], peer.jobs[-1]
        assert [each.id for each in (await adapter.poll(full=True)).jobs] == ["second"]
