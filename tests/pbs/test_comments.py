from tests.support.pbs import watching
from wikibridge.model import Annotate, JobState, Share, Start, Status


async def test_a_reason_shows_until_the_job_starts(idle):
    job = idle.submit()
    async with watching(idle) as watcher:
        assert await watcher.do(Annotate(job, 'MAXJOB=2, of "café"\n')) == [Status.DONE]
        await watcher.until(lambda: idle.field(job, "comment"))
        assert idle.field(job, "comment") == "wikibridge: MAXJOB=2, of 'caf?'/n "
        assert not (await watcher.poll()).jobs
        await watcher.do(Start(job, (Share("node01", 1),)))
        await watcher.until(lambda: not idle.field(job, "comment"))


async def test_one_qalter_serves_many_jobs_and_only_changes_are_written(idle):
    written = idle.submit(comment="wikibridge: no room ")
    running = idle.submit(comment="the operator's", job_state="R", exec_host="node01/0")
    jobs = [idle.submit() for _ in range(3)]
    async with watching(idle) as watcher:
        stale = [Annotate(job, "held") for job in jobs]
        await watcher.do(*stale, *(Annotate(job, "no room") for job in (written, running, *jobs)))
        await watcher.until(lambda: idle.field(jobs[-1], "comment"))
    assert idle.calls("qalter") == [["qalter", "-W", 'comment="wikibridge: no room"', *jobs]]


async def test_a_slow_qalter_holds_up_no_start(idle):
    waiting, starting = idle.submit(), idle.submit()
    idle.first("exec sleep 600", "qalter")
    async with watching(idle) as watcher:
        await watcher.do(Annotate(waiting, "no room"))
        await watcher.until(lambda: idle.calls("qalter"))
        assert await watcher.do(Start(starting, (Share("node01", 1),))) == [Status.DONE]
        await watcher.job(starting, JobState.RUNNING)


async def test_comments_can_be_turned_off(idle):
    assert idle.adapter().annotates
    assert not idle.adapter(attributes="COMMENTS=FALSE").annotates
