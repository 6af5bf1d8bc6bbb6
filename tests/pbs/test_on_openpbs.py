"""The adapter and the scheduler on real OpenPBS, and on recordings of the same."""

import re

import pytest

from wikibridge.adapters.base import UnfitManagerError
from wikibridge.model import Status

MINUTE = "-l walltime=60"
SOON = "-R $(date -d '+{} sec' +%Y%m%d%H%M.%S)"


def subjobs(array, count):
    return [array.replace("[]", f"[{index}]") for index in range(1, count + 1)]


def reserve(pbs, options, seconds, user="alice"):
    return pbs.sh(f"pbs_rsub {SOON.format(seconds)} {options}", user).split()[0]


def reservation(pbs, name, attribute):
    return pbs.sh(f"pbs_rstat -f {name} 2>&1 | sed -n 's/^{attribute} = //p'")


async def test_a_very_wide_job_and_those_behind_it(on_openpbs):
    pbs = on_openpbs
    pbs.qmgr("set node n1 resources_available.ncpus = 8000, resources_available.mem = 16tb")
    wide = pbs.qsub("-l select=6000:ncpus=1:mem=2gb")
    small = [pbs.qsub() for _ in range(3)]
    async with pbs.scheduling():
        assert await pbs.cycle() == [wide, *small]
    assert pbs.running() == [wide, *small]
    assert pbs.sh("pbsnodes -v n1 | sed -n 's/.*assigned.ncpus = //p'") == "6003"


async def test_only_a_manager_may_run_it(on_openpbs):
    pbs = on_openpbs
    pbs.qmgr("set server default_chunk.ncpus = 4, default_chunk.mem = 3gb")
    pbs.qmgr("set server operators = maui@*")
    jobs = [pbs.qsub("-l select=1:mpiprocs=4") for _ in range(3)]
    pbs.user = "maui"
    with pytest.raises(UnfitManagerError, match=r"set server managers \+= maui@"):
        async with pbs.scheduling():
            pass
    pbs.qmgr("set server managers = maui@n1")
    async with pbs.scheduling():
        with pytest.raises(UnfitManagerError, match="not a manager"):
            await pbs.poll()
    pbs.qmgr("set server managers = maui@head")
    async with pbs.scheduling("GROUPCFG[physics] MAXJOB=1"):
        assert await pbs.cycle() == jobs[:1]
    assert pbs.field(jobs[0], "exec_vnode") == "(n1:ncpus=4:mem=3145728kb)"


async def test_runone_and_array_throttles(on_openpbs):
    pbs = on_openpbs
    first = pbs.qsub()
    others = [pbs.qsub(f"-W depend=runone:{first}") for _ in range(2)]
    array = pbs.qsub("-J 1-8%2")
    parts = subjobs(array, 8)
    async with pbs.scheduling():
        assert await pbs.cycle() == [first, *parts[:2]]
        assert await pbs.cycle() == []
        assert "runone" in pbs.reason(others[0]) and "max_run_subjobs" in pbs.reason(parts[2])
        pbs.delete(parts[0])
        assert await pbs.cycle() == parts[2:3]
        pbs.sh(f"qalter -W max_run_subjobs=4 '{array}'")
        assert await pbs.cycle() == parts[3:5]


async def test_resources_have_the_types_that_the_server_defines(on_openpbs):
    pbs = on_openpbs
    kinds = {"rack": "string,flag=h", "scratch": "size,flag=nh", "iops": "long,flag=nh"}
    kinds |= {"share": "float,flag=nh", "speed": "long,flag=h", "label": "string,flag=h"}
    pbs.qmgr(*(f"create resource {name} type={kind}" for name, kind in kinds.items()))
    values = ("rack=7", "scratch=100gb", "iops=500000000000", "share=1.5", "speed=30", "label=True")
    pbs.qmgr(*(f"set node n2 resources_available.{value}" for value in values))
    pbs.qmgr("set node n2 resources_available.ncpus = 32")

    def ask(chunk, count=1):
        return [pbs.qsub(f"-l select=1:{chunk}") for _ in range(count)]

    async with pbs.scheduling():
        never = [job for chunk in ("rack=5", "speed=31", "label=true") for job in ask(chunk)]
        fit = [*ask("rack=7:label=True", 2), *ask("speed=20", 2), *ask("scratch=10gb")]
        limited = [*ask("share=0.75", 3), *ask("iops=300000000000", 2)]
        assert await pbs.cycle() == [*fit, *limited[:2], limited[3]]
        assert "no node has feature rack=5" in pbs.reason(never[0])
        assert pbs.field(limited[0], "exec_vnode") == "(n2:ncpus=1:share=0.75)"
        whole = ask("scratch=100gb", 3)
        assert await pbs.cycle() == []
        pbs.delete(fit[-1])
        assert await pbs.cycle() == whole[:1]


async def test_vnodes_belong_to_hosts(on_openpbs):
    pbs = on_openpbs
    pbs.qmgr("set node n1,n2 state = offline")
    async with pbs.scheduling("BACKFILLPOLICY FIRSTFIT\nRESERVATIONPOLICY NEVER"):
        scattered = pbs.qsub("-l select=2:ncpus=1 -l place=scatter")
        whole, other = pbs.qsub("-l select=1:ncpus=1 -l place=exclhost"), pbs.qsub()
        assert await pbs.cycle() == [whole]
        assert "n1 is Drained" in pbs.reason(scattered)
        assert pbs.sh("pbsnodes -av | grep -c job-exclusive") == "3"
        pbs.delete(whole)
        spanning, last = pbs.qsub("-l select=1:ncpus=7"), pbs.qsub()
        assert await pbs.cycle() == [other, spanning]
        assert pbs.field(spanning, "exec_vnode") == "(n3[1]:ncpus=4+n3[0]:ncpus=3)"
    async with pbs.scheduling():
        assert await pbs.cycle() == []
        assert "with 0 free" in pbs.reason(last)


async def test_the_settings_of_vnodes_and_placement_sets(on_openpbs):
    pbs = on_openpbs
    kinds = {"rack": "string,flag=h", "scratch": "size,flag=nh", "seat": "long,flag=fh"}
    pbs.qmgr(*(f"create resource {name} type={kind}" for name, kind in kinds.items()))
    pbs.qmgr("create queue own queue_type = execution, enabled = True, started = True")
    racks = "node n1 resources_available.rack = a", "node n2,n3[0] resources_available.rack = b"
    shared = [f"node n3[{part}] resources_available.scratch = @n3" for part in (0, 1)]
    cases = [
        (["node n1 no_multinode_jobs = True"], ["-l select=2:ncpus=1", ""], ["n2 n2", "n1"]),
        (["node n1 queue = own"], ["", "-q own", "-q own -l ncpus=4"], ["n2", "n1", ""]),
        (["node n2 resources_available.vmem = 1gb"], ["-l vmem=1gb"] * 2, ["n2", ""]),
        (["node n2 resources_available.seat = 1"], ["-l select=1:seat=1"] * 2, ["n2", ""]),
        (
            ["node n3 resources_available.scratch = 10gb", *shared],
            ["-l select=1:scratch=6gb"] * 2,
            ["n3[0] n3", ""],
        ),
        (
            [*racks, "server node_group_key = rack", "server node_group_enable = True"],
            ["-l select=2:ncpus=3", "-l select=3:ncpus=2", "-l select=1:ncpus=1"],
            ["n2 n3[0]", "", "n1"],
        ),
        (["sched default do_not_span_psets = True"], ["-l select=3:ncpus=4"], [""]),
        (["sched default do_not_span_psets = False"], ["-l select=3:ncpus=4"], ["n1 n2 n3[0]"]),
    ]
    # Without priorities, jobs would keep off n2 once it has the only seat.
    in_order = "NODEALLOCATIONPOLICY PRIORITY\nNODECFG[n1] PRIORITY=2\nNODECFG[n2] PRIORITY=1"
    async with pbs.scheduling(f"RESERVATIONPOLICY NEVER\n{in_order}"):
        for settings, requests, expected in cases:
            pbs.qmgr(*(f"set {setting}" for setting in settings))
            jobs = [pbs.qsub(options) for options in requests]
            await pbs.cycle()
            await pbs.cycle()
            got = [re.findall(r"n\d(?:\[\d\])?", pbs.field(job, "exec_vnode")) for job in jobs]
            assert [" ".join(vnodes) for vnodes in got] == expected, settings
            pbs.purge(*jobs)
            pbs.qmgr("unset node n1 queue", "unset node n1 no_multinode_jobs")
        # Only a mom can set a vnode's sharing.
        pbs.sh("echo 'n3[0]: sharing = force_excl' >>/var/spool/n3/mom_priv/config.d/vnodes")
        pbs.sh("kill -HUP $(cat /var/spool/n3/mom_priv/mom.lock)")
        pbs.until("pbsnodes -av | grep force_excl")
        pair = [pbs.qsub("-l select=1:vnode=n3[0]") for _ in range(2)]
        assert await pbs.cycle() == pair[:1]
        assert all(outcome.status is Status.DONE for outcome in pbs.outcomes.values())


LIMITS = {
    "server max_run = '[o:PBS_ALL=3]'": "aab",
    "server max_run = '[u:PBS_GENERIC=1],[u:bob=2]'": "abb",
    "queue workq max_run = '[g:physics=1],[o:PBS_ALL=3]'": "abb",
    "queue workq max_run = '[p:PBS_GENERIC=1]'": "ab",
    "queue workq max_run = '[u:alice=0]'": "bbb",
    "server max_run_res.ncpus = '[u:alice=2]'": "abbb",
    "queue workq max_run_res.mem = '[g:PBS_GENERIC=1gb]'": "aabb",
    "queue workq resources_available.ncpus = 6": "aab",
    "server resources_available.licence = 3": "aab",
    "server resources_available.mem = 1500mb": "aa",
    "server max_running = 1": "a",
    "server max_user_run = 1": "ab",
    "queue workq max_group_res.ncpus = 4": "aabb",
}


async def test_every_form_of_run_limit(on_openpbs):
    pbs = on_openpbs
    pbs.qmgr("create resource licence type=long,flag=q")
    each = "-l select=1:ncpus=2:mem=512mb -l licence=1"
    async with pbs.scheduling():
        for limit, expected in LIMITS.items():
            pbs.qmgr(f"set {limit}".replace("'", '"'))
            users = ["alice"] * 2 + ["bob"] * 3
            jobs = {pbs.qsub(f"{each} -P {user}", user): user[0] for user in users}
            started = await pbs.cycle()
            assert "".join(jobs[job] for job in started) == expected, limit
            assert await pbs.cycle() == []
            attribute = limit.partition(" = ")[0]
            assert attribute.split()[-1] in pbs.reason(min(jobs.keys() - started))
            pbs.purge(*jobs)
            pbs.qmgr(f"unset {attribute}")


async def test_a_limit_that_cannot_be_enforced_is_never_ignored(on_openpbs):
    pbs = on_openpbs
    pbs.qmgr("set node n1 max_user_run = 1")
    async with pbs.scheduling():
        with pytest.raises(UnfitManagerError, match="max_user_run on vnode n1"):
            await pbs.poll()
    pbs.qmgr("unset node n1 max_user_run")
    async with pbs.scheduling():
        await pbs.poll()
        pbs.qmgr("set node n1 max_running = 1")
        job = pbs.qsub()
        assert await pbs.cycle() == [job]
    assert pbs.field(job, "exec_vnode") == "(n2:ncpus=1)"


async def test_reservations_are_answered_kept_and_used(on_openpbs):
    pbs = on_openpbs
    pbs.qmgr("set node n3,n3[0],n3[1] state = offline")
    async with pbs.scheduling():
        granted = reserve(pbs, "-D 600 -l select=2:ncpus=3", 12)
        denied = reserve(pbs, "-D 600 -l select=1:ncpus=2", 60)
        queue = granted.partition(".")[0]
        long = pbs.qsub("-l select=1:ncpus=2,walltime=3600")
        beside = pbs.qsub("-l select=1:ncpus=1,walltime=3600")
        asked = ("-l select=1:ncpus=3", "-l select=1:ncpus=2,walltime=3600", "-l select=1:ncpus=2")
        inside = [pbs.qsub(f"-q {queue} {each}") for each in asked if await pbs.cycle() is not None]
        assert reservation(pbs, granted, "resv_nodes") == "(n1:ncpus=3)+(n2:ncpus=3)"
        assert not reservation(pbs, denied, "queue")
        assert pbs.running() == [beside]
        assert "reservation" in pbs.reason(long)
        pbs.until(f"pbs_rstat -f {granted} | grep RESV_RUNNING")
        assert await pbs.cycle() == inside[:2]
        outside = pbs.qsub(f"-l select=1:ncpus=1 {MINUTE}"), pbs.qsub(MINUTE)
        assert await pbs.cycle() == [outside[0]]
        assert pbs.scheduler.questions.glance("pbs", inside[1]).job.wclimit > 540
        pbs.sh(f"pbs_rdel {granted}")
        pbs.until_ended(*inside)
        pbs.until("! pbs_rstat | grep R")
        assert await pbs.cycle() == [long, outside[1]]


async def test_a_maintenance_reservation(on_openpbs):
    pbs = on_openpbs
    pbs.qmgr("set server managers = maui@*", "set node n1,n2 state = offline")
    made = []
    async with pbs.scheduling():
        hour = pbs.qsub("-l walltime=3600")

        def make():
            made.append(reserve(pbs, "-D 600 --hosts n3", 8, "maui"))

        assert await pbs.cycle(between=make) == []
        assert "has just been made" in pbs.outcomes[hour].message
        own = pbs.qsub(f"-q {made[0].partition('.')[0]} -l select=1:ncpus=6", "maui")
        pbs.qmgr("set node n1 state = free")
        pbs.qmgr("set node n1 resources_available.ncpus = 8")
        assert own not in await pbs.cycle()
        pbs.until(f"pbs_rstat -f {made[0]} | grep RESV_RUNNING")
        assert own in await pbs.cycle()
    assert pbs.field(own, "exec_vnode") == "(n3[0]:ncpus=4+n3[1]:ncpus=2)"
    assert pbs.field(hour, "exec_vnode") == "(n1:ncpus=1)"


async def test_standing_and_altered_reservations(on_openpbs):
    pbs = on_openpbs
    pbs.qmgr("set node n2,n3,n3[0],n3[1] state = offline")
    async with pbs.scheduling():
        rule = "-D 600 -r 'FREQ=HOURLY;COUNT=3' -l select=1:ncpus=4"
        standing = pbs.sh(
            f"PBS_TZID=UTC TZ=UTC; export PBS_TZID TZ; pbs_rsub {SOON.format(600)} {rule}", "alice"
        )
        standing = standing.split()[0]
        assert await pbs.cycle() == [standing]
        clash, free = (reserve(pbs, "-D 300", seconds) for seconds in (7900, 12000))
        job = pbs.qsub("-l walltime=3300")
        assert await pbs.cycle() == [free]
        assert not reservation(pbs, clash, "queue")
        assert 8300 < pbs.estimate(job).start - pbs.now <= 8400
        for seconds, granted in ((900, [free]), (90_000, [])):
            pbs.sh(f"pbs_ralter -D {seconds} {free}", "alice")
            assert await pbs.cycle() == granted
            reserve(pbs, "-D 60 -l nodes=1:ppn=4,software=x,arch=linux", 50_000)
            await pbs.cycle()
    assert reservation(pbs, free, "reserve_state") == "RESV_CONFIRMED"
    assert reservation(pbs, free, "reserve_duration") == "900"


async def test_history_is_true(on_openpbs):
    pbs = on_openpbs
    async with pbs.scheduling():
        for history in (False, True):
            pbs.qmgr(f"set server job_history_enable = {history}")
            script = '[ "$PBS_ARRAY_INDEX" -gt 2 ] && sleep 600; exit $((PBS_ARRAY_INDEX - 1))'
            parts = subjobs(pbs.qsub("-J 1-4", script=script), 4)
            done, failed = pbs.qsub(script="true"), pbs.qsub(script="exit 3")
            deleted, held = pbs.qsub(), pbs.qsub("-h")
            trapped = pbs.qsub(script="trap 'exit 0' TERM; touch ready; sleep 600 & wait")
            await pbs.cycle()
            pbs.until("rm ~alice/ready")
            pbs.until_ended(done, failed, *parts[:2])
            pbs.delete(deleted, held, trapped, parts[2])
            await pbs.poll()
            pbs.delete(re.sub(r"\[.\]", "[]", parts[3]))
            await pbs.poll()
            rows = [pbs.history[job] for job in (*parts, done, failed, deleted, held, trapped)]
            assert [row.state[0] for row in rows] == list("CCRRCCRRR"), history
            assert [row.exit_code for row in rows if row.state == "Completed"] == [0, 1, 0, 3]


async def test_a_hook_refuses_one_job_in_any_words(on_openpbs):
    pbs = on_openpbs
    hook = "import pbs\ne = pbs.event()\nwhy = e.job.Account_Name\n"
    hook += "if why: e.reject(why.replace('_', ' '))"
    pbs.sh(f'echo "{hook}" >/var/tmp/hook')
    pbs.qmgr(
        "create hook h event=runjob", "import hook h application/x-python default /var/tmp/hook"
    )
    texts = ("the_licence_server_timed_out", "could_not_connect_to_server_flexlm", "protocol_error")
    refused, other = [pbs.qsub(f"-A {text}") for text in texts], pbs.qsub()
    async with pbs.scheduling(attributes="ASYNCJOBSTART=TRUE"):
        assert await pbs.cycle() == [other]
        assert {pbs.outcomes[job].status for job in refused} == {Status.REFUSED}
        # After several refusals and then a start, the scheduler gives them one more chance.
        assert await pbs.cycle() == []
        assert "the licence server timed out" in pbs.reason(refused[0])
