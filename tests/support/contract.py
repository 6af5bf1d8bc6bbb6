"""What every adapter must do, in each of the three ways that it can run.

Subclass `AdapterContract` and give it a `cluster` fixture that returns a `Cluster`:

    class TestMine(AdapterContract):
        @pytest.fixture
        def cluster(self, tmp_path):
            return MyCluster(tmp_path)
"""

from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import trio

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.registry import Context, open_adapter
from wikibridge.adapters.tracker import Tracker
from wikibridge.adapters.wiki.agent.connections import serve_classic, serve_inbound
from wikibridge.adapters.wiki.client.listener import Listener
from wikibridge.config import ManagerSettings, Settings
from wikibridge.config.parameters.managers import Secret
from wikibridge.model import (
    Cancel,
    JobState,
    Report,
    Requeue,
    Resume,
    Share,
    Start,
    Status,
    Suspend,
)

WAYS = ("in-process", "inbound", "classic")
INBOUND_KEY = "a key of sufficient length"
PATIENCE = 60


class Cluster:
    """A resource manager with no jobs, and a usable node with at least two processors."""

    adapter = None
    """Made, but not yet running."""
    suspends = True
    requeues = True

    async def submit(self):
        """Queue a one-processor job that runs until it is ended. Return the adapter's id for it."""
        raise NotImplementedError

    async def finish(self, job_id):
        """Make a running job end by itself, with success."""
        pytest.skip("this cluster cannot make a job end")

    async def break_down(self):
        """Make the manager unreadable until `recover`."""
        pytest.skip("this cluster cannot break down")

    async def recover(self):
        raise NotImplementedError


def wiki_adapter(listener=None, settings=None, state=Path("/nonexistent"), **attributes):
    """The daemon's side of a Wiki connection: inbound if there is a listener."""
    usual = {"name": "rm", "type": "WIKI", "host": "127.0.0.1", "timeout": PATIENCE}
    if listener:
        usual |= {"direction": "IN", "key": Secret(INBOUND_KEY)}
    else:
        usual |= {"key": Secret("42")}
    manager = ManagerSettings(**usual | attributes)
    return open_adapter(manager, Context(settings or Settings(), state, listener))


@asynccontextmanager
async def background():
    """A nursery that ends with its block, and lets a lone failure through unwrapped."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
            nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        if len(group.exceptions) == 1:
            raise group.exceptions[0] from None
        raise


@asynccontextmanager
async def reach(adapter, way):
    """Run an adapter in one of the ways, and yield a `Watcher` of what the daemon would see."""
    async with background() as nursery:
        if way == "inbound":
            listener = Listener("127.0.0.1", 0)
            await nursery.start(listener.run)
            near = wiki_adapter(listener)
            await nursery.start(near.run)
            await nursery.start(
                serve_inbound, adapter, "127.0.0.1", listener.port, "rm", INBOUND_KEY
            )
            with trio.fail_after(PATIENCE):
                await near.changed()
        else:
            near = adapter
            if way == "classic":
                port = await nursery.start(serve_classic, adapter, "127.0.0.1", 0, "42")
                near = wiki_adapter(port=port)
            await nursery.start(near.run)
        yield Watcher(near)


class Watcher:
    """Follows an adapter's reports as the daemon does."""

    def __init__(self, adapter):
        self.adapter = adapter
        self.view = Tracker()

    async def poll(self, full=False):
        report = await self.adapter.poll(full=full)
        self.view.apply(report)
        return report

    async def until(self, condition):
        with trio.fail_after(PATIENCE):
            while True:
                await self.poll()
                if condition():
                    return
                with trio.move_on_after(0.05):
                    await self.adapter.changed()
                    self.view.apply(self.adapter.pushed() or Report())

    async def job(self, job_id, state):
        jobs = self.view.jobs
        await self.until(lambda: job_id in jobs and jobs[job_id].state is state)
        return jobs[job_id]

    async def ended(self, job_id):
        jobs = self.view.jobs
        await self.until(lambda: job_id not in jobs or jobs[job_id].state.finished)

    async def node(self):
        def fitting():
            return [n for n in self.view.nodes.values() if n.state.usable and n.procs >= 2]

        await self.until(fitting)
        return fitting()[-1].name

    async def do(self, *commands):
        return [outcome.status for outcome in await self.adapter.execute(commands)]

    async def waiting_job(self, cluster):
        """Submit a job and return the command that would start it."""
        job_id = await cluster.submit()
        await self.job(job_id, JobState.IDLE)
        return Start(job_id, (Share(await self.node(), 1),))

    async def running_job(self, cluster):
        start = await self.waiting_job(cluster)
        assert await self.do(start) == [Status.DONE]
        await self.job(start.job, JobState.RUNNING)
        return start


@pytest.mark.parametrize("way", WAYS)
class AdapterContract:
    async def test_a_job_runs_where_it_is_told_until_it_is_cancelled(self, cluster, way):
        async with reach(cluster.adapter, way) as watcher:
            start = await watcher.waiting_job(cluster)
            job = watcher.view.jobs[start.job]
            assert job.user and job.queue_time > 0
            assert (job.procs, job.placement, job.blocked) == (1, (), "")

            assert await watcher.do(start) == [Status.DONE]
            job = await watcher.job(start.job, JobState.RUNNING)
            assert [(s.node, s.tasks) for s in job.placement] == [(start.placement[0].node, 1)]
            assert job.start_time >= job.queue_time

            assert await watcher.do(Cancel(start.job)) == [Status.DONE]
            await watcher.ended(start.job)

    async def test_a_report_holds_only_what_changed(self, cluster, way):
        async with reach(cluster.adapter, way) as watcher:
            start = await watcher.waiting_job(cluster)
            for full in (False, True):
                report = await watcher.poll(full)
                assert not (report.jobs or report.gone_jobs or report.gone_nodes)
            assert await watcher.do() == []
            assert await watcher.do(Cancel(start.job)) == [Status.DONE]
            await watcher.ended(start.job)

    async def test_each_command_of_a_batch_has_its_own_outcome(self, cluster, way):
        async with reach(cluster.adapter, way) as watcher:
            running = await watcher.running_job(cluster)
            waiting = await watcher.waiting_job(cluster)
            outcomes = await watcher.adapter.execute(
                [running, Start("987654", waiting.placement), waiting]
            )
            assert [o.status for o in outcomes] == [Status.REFUSED, Status.REFUSED, Status.DONE]
            assert outcomes[0].message and outcomes[1].message
            await watcher.job(waiting.job, JobState.RUNNING)
            assert watcher.view.jobs[running.job].state is JobState.RUNNING
            assert await watcher.do(Cancel(running.job), Cancel(waiting.job)) == [Status.DONE] * 2

    async def test_a_start_on_an_unknown_node_leaves_the_job_waiting(self, cluster, way):
        async with reach(cluster.adapter, way) as watcher:
            start = await watcher.waiting_job(cluster)
            assert await watcher.do(Start(start.job, (Share("nowhere", 1),))) == [Status.REFUSED]
            await watcher.poll(full=True)
            assert watcher.view.jobs[start.job].state is JobState.IDLE
            assert await watcher.do(start) == [Status.DONE]
            await watcher.job(start.job, JobState.RUNNING)
            assert await watcher.do(Cancel(start.job)) == [Status.DONE]

    async def test_a_job_that_ends_is_reported(self, cluster, way):
        async with reach(cluster.adapter, way) as watcher:
            start = await watcher.running_job(cluster)
            await cluster.finish(start.job)
            await watcher.ended(start.job)
            if job := watcher.view.jobs.get(start.job):
                assert (job.state, job.exit_code or 0) == (JobState.COMPLETED, 0)

    async def test_suspend_and_resume(self, cluster, way):
        async with reach(cluster.adapter, way) as watcher:
            start = await watcher.running_job(cluster)
            if cluster.suspends:
                assert await watcher.do(Suspend(start.job)) == [Status.DONE]
                await watcher.job(start.job, JobState.SUSPENDED)
                assert await watcher.do(Resume(start.job)) == [Status.DONE]
            else:
                assert await watcher.do(Suspend(start.job)) == [Status.REFUSED]
            await watcher.job(start.job, JobState.RUNNING)
            assert await watcher.do(Cancel(start.job)) == [Status.DONE]

    async def test_requeue(self, cluster, way):
        async with reach(cluster.adapter, way) as watcher:
            start = await watcher.running_job(cluster)
            if cluster.requeues:
                assert await watcher.do(Requeue(start.job)) == [Status.DONE]
                await watcher.job(start.job, JobState.IDLE)
            else:
                assert await watcher.do(Requeue(start.job)) == [Status.REFUSED]
            assert await watcher.do(Cancel(start.job)) == [Status.DONE]

    async def test_a_failed_poll_is_not_an_empty_cluster(self, cluster, way):
        async with reach(cluster.adapter, way) as watcher:
            start = await watcher.waiting_job(cluster)
            await cluster.break_down()
            with pytest.raises(ManagerError):
                await watcher.poll(full=True)
            await cluster.recover()
            report = await watcher.poll(full=True)
            assert not (report.gone_jobs or report.gone_nodes)
            assert await watcher.do(Cancel(start.job)) == [Status.DONE]
