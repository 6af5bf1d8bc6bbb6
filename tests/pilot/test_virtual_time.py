"""The pool against pretended sites and workers, so that minutes pass in no time."""

import time
from contextlib import asynccontextmanager
from itertools import pairwise

import pytest
import trio
import trio.testing

from tests.support.contract import background
from tests.support.queues import outcome, script
from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.local.orders import Ended, Launch
from wikibridge.adapters.pilot import fleet, messages
from wikibridge.adapters.pilot.adapter import RERUN_DELAY
from wikibridge.adapters.pilot.provisioner import LAST_RESULTS_DELAY
from wikibridge.adapters.pilot.sites import Site
from wikibridge.adapters.pilot.sizing import Need
from wikibridge.adapters.pilot.worker import WorkerSession
from wikibridge.adapters.registry import Context, open_adapter
from wikibridge.adapters.wiki.client.channel import Channel
from wikibridge.config import ManagerSettings, Settings, SiteSettings
from wikibridge.errors import WikibridgeError
from wikibridge.model import Cancel, JobState, Share, Start, Status
from wikibridge.net.link import Link


class World:
    """The listener, the batch systems and the workers. A site's name says how it behaves."""

    port = 1

    def __init__(self):
        self.handlers, self.channels, self.logs = {}, {}, {}
        self.blocks = set()
        self.submissions, self.launches = [], []
        self.job_seconds, self.exit_code = 1, 0
        self.reachable = self.answering = True

    async def admit(self, name, key, handler, family):
        self.handlers[name] = handler

    def revoke(self, name):
        if name in self.channels:
            self.channels.pop(name).close("revoked")

    def lose_worker(self):
        [name] = self.channels
        self.blocks.remove(name)
        self.revoke(name)

    def times(self, site):
        return [when for name, when in self.submissions if name == site]


class PretendedGateway:
    def __init__(self, world, site):
        self.world, self.site = world, site.name

    async def submit(self, block, ticket):
        world = self.world
        world.submissions.append((self.site, trio.current_time()))
        if self.site == "refusing":
            raise ManagerError("invalid partition")
        if self.site == "down":
            raise ManagerError("ssh: connect to host login port 22: Connection refused")
        if self.site != "crashing":
            world.blocks.add(block.name)
        if self.site not in ("crashing", "busy"):
            link = PretendedWorker(world, self.site)
            world.channels[block.name] = channel = Channel(link, f"{block.name}.1", "peer")
            world.nursery.start_soon(world.handlers[block.name], channel)

    async def cancel(self, names):
        await self.alive(names)
        self.world.blocks -= set(names)

    async def alive(self, names):
        if not self.world.reachable:
            raise ManagerError("no route to host")
        return self.world.blocks & set(names)

    async def log_lines(self, name):
        return self.world.logs.get(name, [])

    async def last_words(self, name):
        return "python: not found"

    async def clean(self, names):
        pass


class PretendedWorker:
    def __init__(self, world, site):
        self.world, self.site = world, site
        self.say, self.said = trio.open_memory_channel(10_000)
        self.say.send_nowait(messages.encode(messages.Ready("host")))

    async def receive(self):
        return [await self.said.receive()]

    async def send(self, payloads):
        for payload in payloads if self.world.answering else ():
            if (order := messages.decode(payload, messages.ToWorker)) == messages.Ping():
                self.say.send_nowait(messages.ACKNOWLEDGED)
            elif isinstance(order, Launch):
                self.world.launches.append((self.site, trio.current_time()))
                self.world.nursery.start_soon(self.run, order)

    async def run(self, order):
        await trio.sleep(self.world.job_seconds)
        self.say.send_nowait(messages.encode(Ended(order.job, order.attempt, self.world.exit_code)))


async def first_fit(pool):
    while True:
        await pool.changed()
        await pool.poll()
        waiting = [
            job.id
            for job in pool.tracker.jobs.values()
            if job.state is JobState.IDLE and not job.requests[0].features
        ]
        slots = [
            node.name
            for node in pool.tracker.nodes.values()
            if node.state.usable
            for _ in range((node.max_tasks or node.procs) - len(pool.workers[node.name].jobs))
        ]
        pairs = zip(waiting, slots, strict=False)
        await pool.execute([Start(job, (Share(node, 1),)) for job, node in pairs])


@pytest.fixture
def world(monkeypatch, tmp_path):
    world = World()
    monkeypatch.setattr(fleet, "Gateway", lambda site, _: PretendedGateway(world, site))

    @asynccontextmanager
    async def pool(*names, **attributes):
        usual = {"provider": "SLURM", "jobs_per_node": 4}
        settings = Settings(sites=tuple(SiteSettings(name, **usual | attributes) for name in names))
        pool = open_adapter(ManagerSettings("pool", "PILOT"), Context(settings, tmp_path, world))
        async with background() as world.nursery:
            await world.nursery.start(pool.run)
            world.nursery.start_soon(first_fit, pool)
            yield pool

    world.pool = pool
    world.submit = lambda pool, **attributes: pool.submit(script(tmp_path, "true", **attributes))
    return world


def gaps(times):
    return [later - earlier for earlier, later in pairwise(times)]


@pytest.mark.parametrize("bad", ["refusing", "crashing"])
@pytest.mark.parametrize("base", [2, 1.5])
async def test_all_work_ends_on_the_good_site_while_the_bad_one_rests(
    autojump_clock, world, bad, base
):
    world.job_seconds = 60
    async with world.pool(bad, "good", max_blocks=1, delay_base=base) as pool:
        result = await outcome(pool.queue, world.submit(pool, count=40))
        worse, better = pool.details()["sites"]
    assert result.failed == 0
    assert [site for site, _ in world.launches] == ["good"] * 40
    assert (worse["score"], better["score"]) == (-10, 8)
    assert worse["last_problem"].endswith(("invalid partition", "python: not found"))

    rests = gaps(world.times(bad))
    swifts = [0.1 * base ** min(10, 0.6 * failures) for failures in range(1, len(rests) + 1)]
    assert len(rests) >= 18
    # The first failure comes after the next round has been timed.
    assert rests == pytest.approx([fleet.ROUND, *swifts[1:]])


async def test_a_refused_connection_costs_the_longest_rest_at_once(autojump_clock, world):
    async with world.pool("down") as pool:
        world.submit(pool)
        await trio.sleep(250)
        assert list(pool.troubles()) == ["site down"]
    assert gaps(world.times("down")) == pytest.approx([102.4, 102.4])


async def test_the_load_grows_with_the_score(autojump_clock, world):
    world.job_seconds = 10
    async with world.pool("good", jobs_per_node=100, job_throttle=2) as pool:
        world.submit(pool, count=100)
        loads = []
        for _ in range(3):
            await trio.sleep(5)
            loads.append(pool.sites[0].load)
            await trio.sleep(5)
    # 2 * weight + 1, rounded up, at scores of 0, 0.6 and 1.4.
    assert loads == [3, 4, 6]


async def test_a_site_in_disgrace_rests_after_each_job(autojump_clock, world):
    world.job_seconds = 1000
    async with world.pool("good", initial_score=-9) as pool:
        world.submit(pool, count=5)
        await trio.sleep(500)
    selections = world.times("good") + [when for _, when in world.launches]
    assert gaps(selections) == pytest.approx([51.2, 51.2])


async def test_jobs_that_fail_are_neither_retried_nor_held_against_the_site(autojump_clock, world):
    world.exit_code = 1
    async with world.pool("good") as pool:
        assert (await outcome(pool.queue, world.submit(pool, count=9))).failed == 9
        assert (len(world.launches), pool.sites[0].score.value) == (9, 0)


async def test_idle_blocks_are_released_whether_running_or_queued(autojump_clock, world):
    async with world.pool("good", "busy", idle_time=100) as pool:
        await outcome(pool.queue, world.submit(pool, count=20))
        await trio.sleep(90)
        assert pool.tracker.nodes and world.times("busy")
        await trio.sleep(15)
        assert not world.blocks and not pool.tracker.nodes


async def test_held_jobs_get_no_block(autojump_clock, world):
    async with world.pool("good") as pool:
        pool.held_back = lambda: {"1"}
        receipt = world.submit(pool)
        await trio.sleep(100)
        assert not world.submissions
        pool.held_back = set
        assert (await outcome(pool.queue, receipt)).failed == 0


async def test_a_job_whose_workers_fall_silent_fails_after_its_tries(autojump_clock, world):
    world.answering = False
    async with world.pool("good") as pool:
        [failure] = (await outcome(pool.queue, world.submit(pool))).failures
        assert failure.why == "lost its worker in each of 3 tries"
        assert trio.current_time() >= 3 * (messages.POOL_SILENCE + 300)


@pytest.mark.parametrize("reachable_at_the_stop", [True, False])
async def test_no_block_is_forgotten_at_a_stop(autojump_clock, world, reachable_at_the_stop):
    world.job_seconds = 1000
    async with world.pool("good", "busy", max_blocks=1) as pool:
        world.submit(pool, count=20)
        await trio.sleep(5)
        assert len(world.blocks) == 2
        world.reachable = reachable_at_the_stop
    assert len(world.blocks) == (1 if reachable_at_the_stop else 2)

    old, world.job_seconds = set(world.blocks), 1
    async with world.pool("renamed") as pool:
        await trio.sleep(100)
        world.reachable = True
        await trio.sleep(400)
        assert not old & world.blocks
        assert [job.exit_code for job in pool.tracker.jobs.values()] == [0] * 20


async def test_the_default_time_limit_fits_the_blocks(autojump_clock, world):
    async with world.pool("good") as pool:
        assert world.submit(pool).wclimit == 600
    async with world.pool("good", max_time=300) as pool:
        assert world.submit(pool).wclimit == 100
        for size in ({"wclimit": 201}, {"procs": 5}, {"memory": 1}, {"features": frozenset("x")}):
            with pytest.raises(WikibridgeError, match=r"MAXTIME|JOBSPERNODE|feature"):
                world.submit(pool, **size)


@pytest.mark.parametrize(("seconds", "cause"), [(9999, "out of reach for 20 s"), (7, "time is up")])
async def test_a_worker_leaves_in_time(autojump_clock, tmp_path, seconds, cause):
    @asynccontextmanager
    async def connect():
        yield Link(trio.testing.memory_stream_pair()[0])

    async with trio.open_nursery() as nursery:
        ticket = messages.Ticket("wb-0", "key", "localhost", 1, "", seconds, patience=20)
        session = WorkerSession("wb-0.1", ticket, nursery, tmp_path, start_lock=-1)
        nursery.start_soon(session.stay_in_touch, connect, tmp_path)
        assert cause in await session.over()
    assert trio.current_time() == min(seconds, 20)


async def test_a_sound_site_is_filled_at_once(autojump_clock, world):
    world.job_seconds = 1000
    async with world.pool("good", jobs_per_node=8, max_blocks=3) as pool:
        world.submit(pool, count=100)
        await trio.sleep(10)
        assert len(world.launches) == 24
        assert not any(node.note for node in pool.tracker.nodes.values())


async def test_a_job_waits_for_a_worker_that_is_out_of_touch(autojump_clock, world):
    world.job_seconds = 1000
    async with world.pool("good", reconnect_time=200) as pool:
        world.submit(pool, wclimit=2000)
        await trio.sleep(10)
        world.revoke(*world.channels)
        await trio.sleep(200 + messages.LEAVING_GRACE)
        assert pool.tracker.jobs["1"].state is JobState.RUNNING
        [answer] = await pool.execute([Cancel("1", wallclock=True)])
        assert (answer.status, answer.passing) == (Status.REFUSED, True)
        await trio.sleep(40)
        assert len(world.launches) == 2


async def test_results_are_taken_from_the_log_of_a_block_that_ended_meanwhile(
    autojump_clock, world
):
    world.job_seconds = 1000
    async with world.pool("good") as pool:
        receipt = world.submit(pool, count=2)
        await trio.sleep(10)
    [block], world.blocks, world.job_seconds = world.blocks, set(), 1
    world.logs[block] = [messages.Unreported(f"{block}.1", int(time.time()), Ended("1", 0, 7))]
    async with world.pool("good") as pool:
        [failure] = (await outcome(pool.queue, receipt)).failures
        assert (failure.job, failure.exit_code, len(world.launches)) == ("1", 7, 3)
        assert pool.sites[0].score.value > 0


async def test_only_jobs_that_want_gpus_open_blocks_where_they_are(autojump_clock, world):
    async with world.pool("good", gpus=2) as pool:
        with pytest.raises(WikibridgeError, match="--gpus"):
            world.submit(pool)
        pool.sites.append(Site(SiteSettings("busy", provider="SLURM", max_blocks=0)))
        need = Need(60, 1, 0)
        assert [need.fits(site) for site in pool.sites] == [False, True]
        assert [need._replace(gpus=2).fits(site) for site in pool.sites] == [True, False]
        pool.sites.pop()
        assert not (await outcome(pool.queue, world.submit(pool, gpus=2))).failed


STEPS = pytest.mark.parametrize("step", [-86400, -3, 3, 86400])


@pytest.fixture
async def wall(monkeypatch):
    """The wall clock follows virtual time, `wall[0]` seconds ahead."""
    ahead = [1_800_000_000]
    monkeypatch.setattr(time, "time", lambda: ahead[0] + trio.current_time())
    yield ahead
    monkeypatch.undo()


@STEPS
async def test_a_step_of_the_clock_changes_no_blocks_life(autojump_clock, wall, world, step):
    world.job_seconds = 100
    async with world.pool("good", idle_time=50) as pool:
        receipt = world.submit(pool)
        await trio.sleep(10)
        [before] = pool.tracker.nodes.values()
        wall[0] += step
        await trio.sleep(2)
        [after] = pool.tracker.nodes.values()
        assert after.available_until == before.available_until + step
        assert (await outcome(pool.queue, receipt)).failed == 0
        assert (len(world.launches), len(world.submissions)) == (1, 1)
        wall[0] += step
        await trio.sleep(45)
        assert world.blocks
        await trio.sleep(10)
        assert not world.blocks


@STEPS
@pytest.mark.parametrize("order", ["step first", "loss first"])
async def test_a_job_that_loses_its_worker_around_a_step_runs_again_after_the_usual_delay(
    autojump_clock, wall, world, step, order
):
    world.job_seconds = 100
    async with world.pool("good") as pool:
        world.submit(pool)
        await trio.sleep(10)
        wall[0] += step * (order == "step first")
        world.lose_worker()
        await trio.sleep(LAST_RESULTS_DELAY + 0.1)
        wall[0] += step * (order == "loss first")
        await pool.poll()
        [job] = pool.tracker.jobs.values()
        assert job.state is JobState.IDLE
        assert RERUN_DELAY - 1.5 < job.start_date - time.time() <= RERUN_DELAY


async def test_a_job_that_outlives_its_limit_and_its_worker_is_not_run_again(
    autojump_clock, wall, world
):
    world.job_seconds = 1000
    async with world.pool("good") as pool:
        receipt = world.submit(pool, wclimit=60)
        await trio.sleep(70)
        world.lose_worker()
        [failure] = (await outcome(pool.queue, receipt)).failures
        assert failure.why == "cancelled at its time limit"


async def test_a_damaged_block_file_stops_no_pool(autojump_clock, world, tmp_path):
    folder = tmp_path / "queue-pool" / "ledger"
    folder.mkdir(parents=True)
    (folder / "wb-0.json").write_bytes(b"\0\xff")
    async with world.pool("good") as pool:
        assert (await outcome(pool.queue, world.submit(pool))).failed == 0


async def test_a_job_that_had_succeeded_when_it_was_cancelled_is_no_failure(autojump_clock, world):
    world.job_seconds = 20
    async with world.pool("good") as pool:
        receipt = world.submit(pool)
        await trio.sleep(10)
        await pool.execute([Cancel("1")])
        assert not (await outcome(pool.queue, receipt)).failed


async def test_a_job_that_cannot_start_does_not_wait_for_a_dead_site(
    autojump_clock, world, monkeypatch
):
    async def run(self, order):
        ended = Ended(order.job, order.attempt, 127, note="no program", unfit=True)
        self.say.send_nowait(messages.encode(ended))

    monkeypatch.setattr(PretendedWorker, "run", run)
    async with world.pool("good", "refusing", max_blocks=1) as pool:
        with trio.fail_after(600):
            result = await outcome(pool.queue, world.submit(pool, count=3))
    assert [failure.why[:10] for failure in result.failures] == ["no program"] * 3
