"""In a long queue, what is slow keeps no new job waiting. Recordings, in virtual time."""

import re

import pytest
import trio

from tests.slurm.recorded import RecordedSlurm
from tests.slurm.test_commands import accept, start
from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.slurm import reader
from wikibridge.model import DONE, Annotate, JobState


class Slow(RecordedSlurm):
    """A listing of all jobs takes 1 s, or 5 s with every column, and an update `lag` seconds."""

    lag = 0
    listings = 0

    async def run(self, argv, stdin, timeout, **env):
        done = await super().run(argv, stdin, timeout, **env)
        if "SQUEUE_FORMAT2" in env and not any("--jobs" in word for word in argv):
            self.listings += 1
            await trio.sleep(5 if "Name:" in env["SQUEUE_FORMAT2"] else 1)
        await trio.sleep(self.lag * stdin.count("update"))
        return done

    def count(self, name):
        self.counters[name] = self.counters.get(name, 0) + 1

    def submit(self, number):
        self.count("Jobs submitted")
        return self.copy("plain", number)

    def _print(self, argv, stdin, env):
        return super()._print(argv, stdin, env).replace(" ( 1) count:", ": ")


@pytest.fixture
async def long(nursery, monkeypatch):
    monkeypatch.setattr(reader, "LONG_QUEUE", 50)
    slurm = Slow().only("plain")
    slurm.counters |= {
        f"Jobs {kind}": 0 for kind in ("submitted", "started", "completed", "canceled")
    }
    for number in range(100, 200):
        slurm.copy("plain", number)
    adapter, slurm.calm = slurm.adapter(), True
    await nursery.start(adapter.run)
    await adapter.poll()
    await trio.sleep(60)
    slurm.listings = 0
    return slurm, adapter


async def next_jobs(adapter, within):
    with trio.fail_after(within):
        while True:
            await adapter.changed()
            report = await adapter.poll()
            if report.jobs or report.gone_jobs:
                return {job.id: job for job in report.jobs} | dict.fromkeys(report.gone_jobs)


@pytest.mark.parametrize(("number", "listings"), [(200, 0), (202, 0), (900, 1), (3, 1)])
async def test_a_new_job_is_looked_for_by_the_next_numbers(autojump_clock, long, number, listings):
    slurm, adapter = long
    slurm.submit(number)
    assert list(await next_jobs(adapter, 3)) == [str(number)]
    assert slurm.listings == listings


async def test_only_a_start_that_is_not_ours_takes_a_listing(autojump_clock, long):
    slurm, adapter = long
    running = {"State": "RUNNING", "NodeList": "n2"}
    await adapter.execute([start("150")])
    accept(slurm, "150", **running)
    slurm.count("Jobs started")
    await adapter.poll()
    assert (adapter.details()["unconfirmed starts"], slurm.listings) == (0, 0)
    slurm.records["160"] |= running
    slurm.count("Jobs started")
    assert (await next_jobs(adapter, 3))["160"].state is JobState.RUNNING


async def test_endless_submissions_do_not_hide_an_end(autojump_clock, long):
    slurm, adapter = long
    del slurm.records["150"]
    slurm.count("Jobs canceled")
    gone = []
    for number in range(200, 205):
        slurm.submit(number)
        gone += (await adapter.poll()).gone_jobs
        await trio.sleep(0.3)
    assert gone == ["150"]


@pytest.mark.parametrize(("in_use", "listings"), [(0, 0), (1, 1)], ids=["freed", "refilled"])
async def test_an_end_takes_a_listing_only_if_no_node_shows_it(
    autojump_clock, long, in_use, listings
):
    slurm, adapter = long
    slurm.records["150"] |= {"State": "RUNNING", "NodeList": "n2"}
    slurm.set_node("n2", CPUAlloc=1)
    await adapter.poll(full=True)
    slurm.records["150"]["State"], slurm.listings = "COMPLETED", 0
    slurm.set_node("n2", CPUAlloc=in_use)
    slurm.count("Jobs completed")
    assert (await next_jobs(adapter, 3))["150"].state is JobState.COMPLETED
    await trio.sleep(20)
    assert slurm.listings == listings


async def test_a_listing_holds_up_no_job_and_undoes_no_later_news(autojump_clock, long):
    slurm, adapter = long
    del slurm.records["120"]
    slurm.count("Jobs canceled")
    with trio.fail_after(0.5):
        await adapter.poll()
        await trio.sleep(0.1)
        slurm.submit(200)
        assert [job.id for job in (await adapter.poll()).jobs] == ["200"]
        await adapter.execute([start("150")])
        accept(slurm, "150", State="RUNNING", NodeList="n2")
        await adapter.poll()
    assert await next_jobs(adapter, 2) == {"120": None}


async def test_a_scan_holds_up_no_job_and_undoes_no_later_news(autojump_clock, long):
    slurm, adapter = long
    slurm.records["110"]["TimeLimit"] = "7:00"
    slurm.count("REQUEST_UPDATE_JOB")
    assert not (await adapter.poll()).jobs
    await trio.sleep(0.1)
    slurm.submit(200)
    assert list(await next_jobs(adapter, 1.5)) == ["200"]
    del slurm.records["120"]
    slurm.count("Jobs canceled")
    await adapter.execute([start("150")])
    accept(slurm, "150")
    assert (await adapter.poll()).jobs[0].state is JobState.RUNNING
    [(number, edited)] = (await next_jobs(adapter, 6)).items()
    assert (number, edited.wclimit, adapter.details()["unconfirmed starts"]) == ("110", 420, 1)
    assert await next_jobs(adapter, 3) == {"120": None}


async def test_a_scan_that_fails_is_a_failed_poll(autojump_clock, long):
    slurm, adapter = long
    slurm.records["110"]["TimeLimit"] = "7:00"
    slurm.count("REQUEST_UPDATE_JOB")
    slurm.answers["squeue"] = (1, b"", b"Socket timed out")
    with pytest.raises(ManagerError):
        await next_jobs(adapter, 20)
    slurm.answers.clear()
    assert list(await next_jobs(adapter, 20)) == ["110"]


async def test_reasons_give_way_to_starts_while_slurm_is_slow(autojump_clock, long):
    slurm, adapter = long
    slurm.lag = 0.4
    await adapter.execute([Annotate(str(number), "it waits") for number in range(100, 190)])
    await trio.sleep(10)
    with trio.fail_after(1.3):
        await adapter.execute([start("199")])
    await trio.sleep(200)
    assert sum("it waits" in line for line in slurm.sent) == 90


async def test_a_full_poll_overtakes_a_scan(autojump_clock, long):
    slurm, adapter = long
    slurm.count("REQUEST_UPDATE_JOB")
    await adapter.poll()
    await trio.sleep(0.1)
    del slurm.records["120"]
    assert (await adapter.poll(full=True)).gone_jobs == ("120",)
    await trio.sleep(60)
    slurm.records["110"]["TimeLimit"] = "7:00"
    slurm.count("REQUEST_UPDATE_JOB")
    assert list(await next_jobs(adapter, 10)) == ["110"]


async def test_an_end_that_slurm_does_not_count_is_seen_on_a_full_node(autojump_clock, long):
    slurm, adapter = long
    for number in ("150", "151", "152"):
        slurm.records[number] |= {"State": "RUNNING", "NodeList": "n2"}
    slurm.set_node("n2", CPUAlloc=3)
    await adapter.poll(full=True)
    slurm.records["150"]["State"] = "TIMEOUT"
    slurm.set_node("n2", CPUAlloc=2)
    slurm.count("REQUEST_COMPLETE_BATCH_SCRIPT")
    assert (await next_jobs(adapter, 5))["150"].state is JobState.REMOVED


async def test_a_scan_undoes_nothing_that_a_later_listing_saw(autojump_clock, long):
    slurm, adapter = long
    slurm.records["array"] = RecordedSlurm().records["array"]
    slurm.records["150"] |= {"State": "RUNNING", "NodeList": "n2"}
    slurm.set_node("n2", CPUAlloc=1)
    await adapter.poll(full=True)
    await trio.sleep(60)
    slurm.records["150"]["State"] = "SUSPENDED"
    slurm.count("REQUEST_UPDATE_JOB")
    await adapter.poll()
    await trio.sleep(0.1)
    slurm.records["150"]["State"] = "RUNNING"
    slurm.count("REQUEST_SUSPEND")
    # The start of an array's task has the poll itself list the queue.
    [outcome] = await adapter.execute([start(f"{slurm.id('array')}_1")])
    assert outcome == DONE
    jobs = {}
    for _ in range(15):
        jobs |= {job.id: job.state for job in (await adapter.poll()).jobs}
        await trio.sleep(1)
    assert jobs.get("150", JobState.RUNNING) is JobState.RUNNING


def explained(slurm):
    return [int(re.search(r"JobId=(\d+)", line)[1]) for line in slurm.sent]


async def test_a_backlog_of_reasons_delays_no_new_job_and_no_correction(autojump_clock, long):
    slurm, adapter = long
    for record in slurm.records.values():
        record["SubmitTime"] = record["EligibleTime"] = "1000"
    await adapter.poll(full=True)
    slurm.lag = 1
    await adapter.execute([Annotate(str(number), "it waits") for number in range(100, 200)])
    await trio.sleep(10)
    slurm.submit(200)["SubmitTime"] = re.search(r"\((\d+)\)", slurm.texts["sdiag"])[1]
    await next_jobs(adapter, 5)
    done = len(slurm.sent)
    await adapter.execute([Annotate("200", "it is new"), Annotate("100", "it is held")])
    await trio.sleep(20)
    assert {100, 200} < set(explained(slurm)[done:][:5])


async def test_a_flood_of_urgent_reasons_does_not_bury_the_newest_job(autojump_clock, long):
    slurm, adapter = long
    for record in slurm.records.values():
        record["admin_comment"] = 'wikibridge:"it was held"'
    await adapter.poll(full=True)
    numbers = [*range(100, 150), 199, *range(150, 199)]
    await adapter.execute([Annotate(str(number), "it waits") for number in numbers])
    await trio.sleep(20)
    assert {100, 199} < set(explained(slurm)[:4])


async def test_reasons_keep_their_order_while_they_wait_for_a_scan(autojump_clock, long):
    slurm, adapter = long
    for record in slurm.records.values():
        record["SubmitTime"] = record["EligibleTime"] = "1000"
    await adapter.poll(full=True)
    await trio.sleep(60)
    slurm.count("REQUEST_UPDATE_JOB")
    await adapter.poll()
    await adapter.execute([Annotate(str(number), "it waits") for number in range(100, 200)])
    await trio.sleep(10)
    await adapter.poll()
    await trio.sleep(60)
    assert explained(slurm) == list(range(100, 200))
