import pytest

from tests.support.queues import outcome, script
from wikibridge.adapters.local import queue as queues
from wikibridge.adapters.local import store as stores
from wikibridge.adapters.local.requests import Failure, Result, Retry
from wikibridge.adapters.local.sweeps import Subject
from wikibridge.adapters.tracker import Tracker
from wikibridge.errors import WikibridgeError
from wikibridge.model import Dependency, JobState


class Bench:
    """A queue with no worker, whose jobs end when the test says."""

    def __init__(self, folder):
        self.folder = folder
        self.open()

    def open(self):
        self.store, self.tracker = stores.Store(self.folder / "jobs.db"), Tracker()
        self.queue = queues.JobQueue(self.store, self.tracker)

    def restart(self):
        self.queue.commit()
        self.store.close()
        self.open()

    def add(self, *depends, count=1):
        depends = tuple(Dependency(*text.split(":")) for text in depends)
        return self.queue.add(script(self.folder, "true", count=count, depends=depends), "u", "g")

    def end(self, job, failure=""):
        self.queue.finish(self.queue.entries[job], JobState.COMPLETED, failure)
        self.queue.commit()
        self.queue.drop_old()

    def standing(self, job):
        job = self.tracker.jobs[job]
        return "doomed" if job.state.finished else "waits" if job.depends else "free"


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path)
    yield bench
    bench.store.close()


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    ("kind", "once_started", "after_success", "after_failure"),
    [
        ("after", "free", "free", "free"),
        ("afterany", "waits", "free", "free"),
        ("afterok", "waits", "free", "doomed"),
        ("afternotok", "waits", "doomed", "free"),
    ],
)
def test_dependencies(bench, restart, kind, once_started, after_success, after_failure):
    bench.add(count=2)
    bench.add(f"{kind}:1")
    bench.add(f"{kind}:2")
    assert bench.standing("3") == "waits"
    bench.queue.start(bench.queue.entries["1"], "node")
    if restart:
        bench.restart()
    assert bench.standing("3") == once_started
    bench.end("1")
    bench.end("2", "exit code 1")
    assert [bench.standing("3"), bench.standing("4")] == [after_success, after_failure]


@pytest.mark.parametrize("shown", [0, 100])
@pytest.mark.parametrize("order", ["123", "321", "231"])
def test_a_job_waits_for_the_last_of_many_across_restarts(bench, monkeypatch, order, shown):
    monkeypatch.setattr(queues, "FINISHED_SHOWN", shown)
    bench.add(count=3)
    bench.add("afterok:1", "afterok:2", "after:3", "afterany:3")
    for done, job in enumerate(order):
        assert bench.tracker.jobs["4"].depends[0].job in order[done:]
        bench.end(job)
        bench.restart()
    assert bench.standing("4") == "free"
    assert not bench.queue.submission(bench.queue.entries["4"]).depends


async def test_one_failure_brings_down_a_long_chain(bench):
    last = bench.add()
    for _ in range(1100):
        last = bench.add(f"afterok:{last.first}")
    bench.end("1", "exit code 1")
    [failure] = (await outcome(bench.queue, last)).failures
    assert failure.why == "afterok:1100 can never be met: job 1100 failed"


@pytest.mark.parametrize("job", ["2", "0", "01", "x", "9" * 5000])
def test_a_dependency_on_no_job_is_refused(bench, job):
    bench.add()
    with pytest.raises(WikibridgeError, match="no job"):
        bench.add(f"afterok:{job}")


async def test_results_and_ids_outlast_the_jobs(bench, monkeypatch):
    monkeypatch.setattr(queues, "FINISHED_SHOWN", 0)
    receipt = bench.add(count=3)
    for job, failure in zip(receipt.ids, ["", "exit code 2", ""], strict=True):
        bench.end(job, failure)
    bench.restart()
    assert not bench.tracker.jobs and bench.store.load() == ({}, {})
    assert await outcome(bench.queue, receipt) == Result(3, 1, [Failure("2", "exit code 2")])
    assert bench.add("afterok:1", "afternotok:2").ids == ["4"]
    assert bench.standing("4") == "free"
    with pytest.raises(WikibridgeError, match="job 2 failed"):
        bench.add("afterok:2")


async def test_a_forgotten_failure_is_not_taken_for_a_success(bench, monkeypatch):
    monkeypatch.setattr(queues, "FINISHED_SHOWN", 0)
    monkeypatch.setattr(stores, "FAILURES_KEPT", 2)
    receipts = [bench.add() for _ in range(3)]
    for receipt in receipts:
        bench.end(receipt.ids[0], "exit code 1")
    bench.restart()
    assert bench.store.failures(1, 3, 0)[0] == 2
    with pytest.raises(WikibridgeError, match="so long ago"):
        await outcome(bench.queue, receipts[0])
    with pytest.raises(WikibridgeError, match="so long ago"):
        bench.add("afterok:1")


def test_the_environment_goes_when_the_last_job_ends(bench):
    bench.end(bench.add().ids[0])
    [batch] = bench.store.load()[0].values()
    assert batch.submit.program.environment == ()
    assert (bench.folder / "jobs.db").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("shown", [0, 100])
@pytest.mark.parametrize("failure", ["", "exit code 1"])
def test_a_dependency_on_a_sweep_is_settled_by_all_its_tasks(bench, monkeypatch, shown, failure):
    monkeypatch.setattr(queues, "FINISHED_SHOWN", shown)
    bench.add(count=2)
    for kind in ("afterok", "afternotok", "afterany"):
        bench.add(f"{kind}:s1")
    bench.end("1", failure)
    bench.restart()
    assert all(bench.tracker.jobs[job].blocked for job in "345")
    bench.end("2")
    bench.restart()
    free = [job.id for job in bench.tracker.jobs.values() if not job.state.finished]
    assert free == ["4" if failure else "3", "5"]
    assert not any(bench.tracker.jobs[job].blocked for job in free)


def test_a_sweep_is_listed_and_retried_after_it_has_left_the_queue(bench, monkeypatch):
    monkeypatch.setattr(queues, "FINISHED_SHOWN", 0)
    submit = script(bench.folder, "true", count=2, indices=(7, 9), lines=(b"a", b"b"))
    bench.queue.add(submit, "u", "g")
    bench.end("1")
    bench.end("2", "exit code 1")
    bench.restart()
    again = Subject(bench.queue, "s1").retry(Retry("s1", ((b"A", b"1"),), wclimit=5))
    assert (again.indices, again.lines, again.wclimit) == ((9,), (b"b",), 5)
    assert bench.queue.add(again, "u", "g", retry_of=1).sweep == "s1"
    bench.end("3")
    [tasks] = Subject(bench.queue, "s1").tasks(only_failed=False)
    assert [(task.job, task.state) for task in tasks] == [("1", "succeeded"), ("3", "succeeded")]
    assert not any(batch.submit.program.environment for batch in bench.queue.batches_of(1))


@pytest.mark.parametrize("shown", [0, 100])
def test_what_a_retry_of_a_range_leaves_out_stays_failed(bench, monkeypatch, shown):
    def retry(**request):
        again = Subject(bench.queue, "s1").retry(Retry("s1", (), **request))
        bench.queue.add(again, "u", "g", retry_of=1)
        return again.indices, again.lines, again.memory

    def failed():
        subject = Subject(bench.queue, "s1")
        [tasks] = subject.tasks(only_failed=True)
        assert subject.progress().failed == len(tasks)
        assert bool(bench.queue.look_up("s1").failure) == bool(tasks)
        return [task.job for task in tasks]

    monkeypatch.setattr(queues, "FINISHED_SHOWN", shown)
    submit = script(bench.folder, "true", count=4, lines=(b"a", b"b", b"c", b"d"), memory=1)
    bench.queue.add(submit, "u", "g")
    for job in "1234":
        bench.end(job, "exit code 1" * (job != "3"))
    assert retry(spans=((1, 3, 1),), memory=8) == ((1,), (b"b",), 8)
    dependent = bench.add("afterok:s1").ids[0]
    bench.end("5")
    bench.restart()
    assert "can never be met" in bench.queue.look_up(dependent).failure
    assert failed() == ["1", "4"]
    assert retry(spans=((3, 4, 1),)) == ((3,), (b"d",), 1)
    bench.end("7", "exit code 2")
    assert failed() == ["1", "7"]
    assert retry() == ((0, 3), (b"a", b"d"), 1)
    bench.end("8")
    bench.end("9")
    assert failed() == []


def test_a_restart_after_a_retry_dooms_no_job(bench):
    bench.add()
    bench.add()
    bench.add("afternotok:s1", "afterok:2")
    bench.add("afterany:1", "afterok:2")
    bench.end("1", "exit code 1")
    retry = bench.queue.add(script(bench.folder, "true"), "u", "g", retry_of=1)
    bench.add("afterok:s1")
    bench.restart()
    bench.end(retry.ids[0])
    bench.restart()
    assert [bench.standing(job) for job in "346"] == ["waits", "waits", "free"]


def test_the_sweeps_that_left_longest_ago_are_forgotten(bench, monkeypatch):
    monkeypatch.setattr(queues, "FINISHED_SHOWN", 0)
    monkeypatch.setattr(stores, "PAST_BATCHES_KEPT", 2)
    bench.add()
    for _ in range(5):
        bench.end(bench.add().ids[0])
    bench.end("1")
    assert bench.queue.batches_of(1)
    with pytest.raises(WikibridgeError, match="too long ago"):
        bench.queue.batches_of(2)


def test_a_stopped_sweep_does_not_hide_a_failed_run(bench):
    queue = bench.queue
    queue.add(script(bench.folder, "true", count=3, retries=1, max_fails=1), "u", "g")
    queue.start(queue.entries["1"], "node")
    assert queue.retry(queue.entries["1"], 7)
    bench.end("2", "exit code 1")
    assert [queue.entries[job].failure[:11] for job in "13"] == ["exit code 7", "not run: th"]
