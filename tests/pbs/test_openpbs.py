import json
import re

import pytest

from tests.support.pbs import read, recorded, watching
from wikibridge.adapters.base import ManagerError, UnfitManagerError
from wikibridge.model import (
    Annotate,
    Cancel,
    JobState,
    Layout,
    NodeState,
    Request,
    Requeue,
    Share,
    Start,
    Status,
    Suspend,
)

FAST = frozenset({"fast"})


def start(job, node="node01"):
    return Start(f"{job}.localhost", (Share(node, 1),))


async def test_the_recorded_nodes(openpbs):
    one, two, three = (await read(openpbs)).nodes.values()
    assert (one.state, one.procs, one.free_procs) == (NodeState.RUNNING, 8, 3)
    assert (one.memory, one.free_memory, one.features) == (
        16384,
        15360,
        {"fast", "host=node01", "arch=linux"},
    )
    assert (two.gres, two.free_gres) == ((("ngpus", 2),), (("ngpus", 1),))
    assert (three.state, three.note) == (NodeState.DOWN, "node down: could not send job to mom")


async def test_the_recorded_jobs(openpbs):
    jobs = {i.removesuffix(".localhost"): job for i, job in (await read(openpbs)).jobs.items()}
    assert list(jobs) == ["0", "1", "2", "6", "14", "17", "18[1]", "18[2]", "18[3]"]
    assert "".join(job.state[0] for job in jobs.values()) == "RIRRIHRII"
    mpi = jobs["0"]
    assert (mpi.user, mpi.account, mpi.wclimit) == ("alice", "proj1", 3600)
    assert (mpi.queue_time, mpi.start_time) == (1798883269, 1798883270)
    assert mpi.placement == (Share("node01", 1), Share("node02", 1))
    assert jobs["1"].requests == (Request(2, 2, 1707, features=(FAST,)), Request(1, 1, 1707))
    assert jobs["1"].layout == Layout("scatter")
    assert jobs["2"].requests == (Request(gres=(("ngpus", 1),)),)
    assert (jobs["14"].attempts, jobs["14"].exit_code, jobs["18[2]"].start_time) == (2, None, 0)
    assert jobs["17"].blocked == "waits for its dependency afterok:0.localhost@localhost"


async def test_no_jobs_and_a_finished_job(openpbs):
    openpbs.show(jobs=recorded("openpbs/qstat-f-json.empty.json"))
    assert (await read(openpbs)).jobs == {}
    openpbs.show(jobs=recorded("openpbs/qstat-finished.json"))
    (job,) = (await read(openpbs)).jobs.values()
    assert (job.state, job.exit_code, job.completion_time) == (JobState.COMPLETED, 7, 1798883298)


async def test_the_recorded_invalid_listing(openpbs):
    openpbs.show(jobs=recorded("openpbs/qstat-f-json.invalid.txt"))
    (job,) = (await read(openpbs)).jobs.values()
    assert (job.id, job.name, job.user, job.blocked) == ("29.localhost", "1.", "alice", "")


@pytest.mark.parametrize(
    ("printed", "name"),
    [
        (b"nan", "nan"),
        (b"1e5", "1e5"),
        (b'"a\\q"', "a\\q"),
        (b'"a\\"', "a\\"),
        (b'"caf\xe9"', "caf\ufffd"),
        (b'"a","euser":"root\\"', 'a","euser":"root\\'),
    ],
)
async def test_one_name_that_is_not_json_spoils_nothing(openpbs, printed, name):
    before = (await read(openpbs)).jobs
    openpbs.show(jobs=recorded("openpbs/qstat-f-t-json.json").replace(b'"oldstyle"', printed))
    after = (await read(openpbs)).jobs
    odd = after.pop("1.localhost")
    assert (odd.name, odd.user, odd.requests) == (name, "bob", before.pop(odd.id).requests)
    assert after == before


@pytest.mark.parametrize("output", [b"{}", b"[]", recorded("openpbs/qstat-f-t-json.json")[:9000]])
async def test_part_of_a_listing_is_a_failed_poll(openpbs, output):
    openpbs.show(jobs=output)
    with pytest.raises(ManagerError, match="cannot be read"):
        await read(openpbs)


@pytest.mark.parametrize(
    ("select", "place", "expected"),
    [
        ("2:ncpus=1:vmem=1gb", "pack", Request(2)),
        ("ncpus=2:vnode=node02", "free", Request(1, 2, hosts=(("node02", 1),))),
        ("1:host=Node02", "free", Request(features=(frozenset({"host=node02"}),))),
        ('1:vntype="a+b:c"', "free", Request(features=(frozenset({"vntype=a+b:c"}),))),
        ("1:ncpus=-1", "free", "is negative"),
        ("1:rack=5", "free", "does not define the resource rack"),
        ("5000000:ncpus=0", "free", "above the limit"),
        ("1", "sideways", "not known"),
    ],
)
async def test_other_requests(openpbs, select, place, expected):
    listing = json.loads(recorded("openpbs/qstat-f-t-json.json"))
    listing["Jobs"]["14.localhost"] |= {"schedselect": select, "Resource_List": {"place": place}}
    openpbs.show(jobs=json.dumps(listing).encode())
    job = (await read(openpbs)).jobs["14.localhost"]
    assert expected in (job.blocked or job.requests)


async def test_a_node_kept_for_one_queue(openpbs):
    openpbs.change("nodes", '"Mom"', '"queue":"closed","Mom"')
    view = await read(openpbs)
    assert [node.classes for node in view.nodes.values()][:2] == [(("closed", 8),), (("workq", 4),)]


@pytest.mark.parametrize(
    "limit",
    [
        "max_run = [x:alice=2]",
        "max_run = [u:alice=2] and more",
        "max_run_res.fast = [u:alice=True]",
        "max_run_res.unknown = [u:alice=1]",
        "max_project_run = 3",
    ],
)
async def test_a_limit_that_cannot_be_read_stops_start_up_and_later_its_queue(openpbs, limit):
    async with watching(openpbs) as watcher:
        openpbs.change("queues", "enabled", f"{limit}\n    enabled")
        await watcher.poll()
        assert limit in watcher.view.jobs["14.localhost"].blocked
    with pytest.raises(UnfitManagerError, match=f"{re.escape(limit)} in queue workq"):
        await read(openpbs)


async def test_start_cancel_and_requeue(openpbs):
    openpbs.change("nodes", '"ncpus":3', '"ncpus":0')
    shares = (Share("node02", 1, request=1), Share("node01", 1), Share("node02", 1))
    async with watching(openpbs) as watcher:
        commands = Start("1.localhost", shares), Cancel("2.localhost"), Requeue("6.localhost")
        assert await watcher.do(*commands) == [Status.DONE] * 3
    chunks = ("node01:ncpus=2", "node02:ncpus=2", "node02:ncpus=1")
    hosts = "+".join(f"({chunk}:mem=1747626kb)" for chunk in chunks)
    assert openpbs.calls("qrun", "qdel", "qrerun") == [
        ["qrun", "-H", hosts, "1.localhost"],
        ["qdel", "2.localhost"],
        ["qrerun", "6.localhost"],
    ]


async def test_a_batch_cannot_overcommit_a_node(openpbs):
    async with watching(openpbs) as watcher:
        outcomes = await watcher.do(start("14"), start("18[2]"), start("18[3]"))
    assert outcomes == [Status.DONE, Status.DONE, Status.REFUSED]


@pytest.mark.parametrize(
    ("listing", "old", "new", "cause"),
    [
        ("nodes", '"state":"free"', '"state":"offline"', "node node01 is draining"),
        (
            "nodes",
            '"ncpus":5',
            '"ncpus":7',
            "node node01 has 1 free processors, and the job needs 2",
        ),
        ("queues", "started = True", "started = False", "its queue workq is stopped"),
    ],
)
async def test_the_checks_that_the_server_leaves_out(openpbs, listing, old, new, cause):
    async with watching(openpbs) as watcher:
        openpbs.change(listing, old, new)
        outcomes = await watcher.adapter.execute([start("14"), start("17"), start("18[]")])
    assert outcomes[0].message == cause
    assert openpbs.calls("qrun") == []


async def test_suspension_is_refused(openpbs):
    with pytest.raises(
        UnfitManagerError, match="PREEMPTPOLICY SUSPEND cannot be used with OpenPBS"
    ):
        await read(openpbs, "PREEMPTPOLICY SUSPEND")
    async with watching(openpbs) as watcher:
        assert await watcher.do(Suspend("0.localhost")) == [Status.REFUSED]
    assert openpbs.calls("qsig") == []


async def test_only_a_job_outside_an_array_gets_a_comment(openpbs):
    async with watching(openpbs) as watcher:
        await watcher.do(
            Annotate("18[2].localhost", "no room"), Annotate("14.localhost", "no room")
        )
        await watcher.until(lambda: openpbs.calls("qalter"))
    assert [call[3:] for call in openpbs.calls("qalter")] == [["14.localhost"]]


async def test_limits_that_are_not_the_schedulers_stop_nothing(openpbs):
    limits = "max_queued_res.ncpus = [u:PBS_GENERIC=1]\n    max_run_soft = [u:PBS_GENERIC=1]"
    openpbs.change("queues", "enabled", f"{limits}\n    enabled")
    assert (await read(openpbs)).quotas == ()


async def test_a_start_must_have_every_chunk(openpbs):
    async with watching(openpbs) as watcher:
        assert await watcher.do(start("1")) == [Status.REFUSED]
