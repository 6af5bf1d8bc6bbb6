"""The adapter and the scheduler on real Torque, and on recordings of the same."""

import pytest

from tests.support.real_cluster import PREEMPTION
from wikibridge.adapters.base import UnfitManagerError
from wikibridge.model import Status


async def test_nodes_are_packed_unless_they_must_be_exact(on_torque):
    pbs = on_torque
    for policy, request, expected in (
        ("", "2:ppn=4", "node01/0-7"),
        ("", "3:ppn=4", "node01/0-7+node02/0-3"),
        ("", "3:ppn=3", "node01/0-5+node02/0-2"),
        ("", "2:ppn=2+1:ppn=2", "node01/0-3+node02/0-1"),
        ("JOBNODEMATCHPOLICY EXACTNODE", "2:ppn=4", "node01/0-3+node02/0-3"),
    ):
        async with pbs.scheduling(policy):
            job = pbs.qsub(f"-l nodes={request}")
            assert await pbs.cycle() == [job]
        assert pbs.field(job, "exec_host") == expected
        pbs.delete(job)


LIMITS = {
    "server max_running = 3": "aab",
    "server max_user_run = 1": "ab",
    "server max_group_run = 1": "ab",
    "queue batch max_running = 1": "a",
    "queue batch max_user_run = 1": "ab",
    "queue batch max_group_run = 1": "ab",
    "server resources_available.ncpus = 6": "aab",
    "queue batch resources_available.mem = 40mb": "aa",
}


async def test_every_form_of_run_limit(on_torque):
    pbs = on_torque
    pbs.qmgr("set server resources_available.nodect = 3", "set server keep_completed = 0")
    async with pbs.scheduling():
        for limit, expected in LIMITS.items():
            pbs.qmgr(f"set {limit}")
            users = ["alice"] * 2 + ["bob"] * 2
            jobs = {pbs.qsub("-l nodes=1:ppn=2,pmem=10mb", user): user[0] for user in users}
            started = await pbs.cycle()
            assert "".join(jobs[job] for job in started) == expected, limit
            attribute = limit.partition(" = ")[0]
            assert attribute.split()[-1] in pbs.reason(min(jobs.keys() - started))
            pbs.delete(*jobs)
            pbs.qmgr(f"unset {attribute}")
    pbs.qmgr("set queue batch resources_available.software = matlab")
    async with pbs.scheduling():
        with pytest.raises(UnfitManagerError, match=r"resources_available\.software"):
            await pbs.poll()


async def test_only_a_manager_may_run_it(on_torque):
    pbs = on_torque
    pbs.qmgr("set server operators = dave@localhost")
    pbs.user, job = "dave", pbs.qsub()
    with pytest.raises(UnfitManagerError, match=r"set server managers \+= dave@"):
        async with pbs.scheduling():
            pass
    pbs.qmgr("set server managers += dave@localhost")
    async with pbs.scheduling():
        assert await pbs.cycle() == [job]


async def test_short_ids_and_endings_that_only_the_log_has(on_torque):
    pbs = on_torque
    pbs.qmgr("set server keep_completed = 0")
    first, deleted = pbs.qsub(script="true"), pbs.qsub()
    after = [pbs.qsub(f"-W x=DEPEND:afterok:{job.partition('.')[0]}") for job in (first, deleted)]
    async with pbs.scheduling():
        assert await pbs.cycle() == [first, deleted]
        pbs.delete(deleted)
        pbs.until(f"! qstat {first} && ! qstat {deleted}")
        assert await pbs.cycle() == after[:1]
    assert [pbs.history[job].state for job in (first, deleted)] == ["Completed", "Removed"]


async def test_a_job_that_may_not_be_rerun_is_not_requeued(on_torque):
    pbs = on_torque
    rerunnable = pbs.qsub("-l nodes=node01:ppn=8,walltime=600")
    fixed = pbs.qsub("-r n -W x=FLAGS:RESTARTABLE -l procs=10,walltime=600")
    async with pbs.scheduling(f"{PREEMPTION}PREEMPTPOLICY REQUEUE"):
        assert await pbs.cycle() == [rerunnable, fixed]
        pbs.outcomes.clear()
        pbs.qsub("-l procs=4,walltime=600", "bob")
        await pbs.cycle()
    assert {job: each.status for job, each in pbs.outcomes.items()} == {rerunnable: Status.DONE}


async def test_a_start_time_is_forecast(on_torque):
    pbs = on_torque
    moment = int(pbs.sh("date -d '+2 hours' +%s"))
    job = pbs.qsub(f"-a $(date -d @{moment} +%Y%m%d%H%M.%S)")
    async with pbs.scheduling():
        assert await pbs.cycle() == []
        assert pbs.estimate(job).start == moment


async def test_an_asynchronous_start_that_fails_is_never_running(on_torque):
    pbs = on_torque
    lost, other = pbs.qsub("-l nodes=node03"), pbs.qsub("-l nodes=node01")
    pbs.sh("kill -9 $(tr -cd 0-9 <$(ls /var/spool/torque/moms/node03/mom_priv/mom*.lock))")
    async with pbs.scheduling(attributes="ASYNCJOBSTART=TRUE"):
        assert await pbs.cycle() == [other]
        assert pbs.outcomes[lost].status is Status.REFUSED
        assert not pbs.scheduler.questions.glance("pbs", lost).started
    assert lost not in pbs.history


async def test_a_suspended_job_is_forecast_to_resume_when_its_preemptor_ends(on_torque):
    pbs = on_torque
    victim = pbs.qsub("-l procs=18,walltime=3600")
    async with pbs.scheduling(f"{PREEMPTION}PREEMPTPOLICY SUSPEND"):
        assert await pbs.cycle() == [victim]
        urgent = pbs.qsub("-l procs=4,walltime=600", "bob")
        await pbs.cycle()
        pbs.until(f"qstat -f {victim} | grep 'job_state = S'")
        assert await pbs.cycle() == [urgent]
        assert 590 <= pbs.estimate(victim).start - pbs.now <= 601
