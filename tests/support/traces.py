"""Builds small workload traces."""

import random

MAUI_JOB = (
    "{id} 0 {tasks} {user} staff {limit} {state} [{queue}:1] {submit} {start} {start} {end}"
    " [NONE] [NONE] [NONE] >= 0M >= 0M {features} {submit} {tasks} 0 {qos} {flags} [NONE]"
    " job.sh [NONE] 0 0.00 DEFAULT 1 {memory} 0M 0M 0 0 n1 base {hosts} [NONE] [NONE] [NONE] [NONE]"
)
MAUI_NODE = (
    "COMPUTENODE {state} 0 {name} base 1000 {memory} 1000 {procs} -1 -1 1 LINUX x86"
    " {features} [batch:{procs}] [ethernet] 1.0 [NONE] [NONE] [NONE]"
)
MONDAY = 1_704_067_200


def swf_job(number, submit, run, procs, limit=None, user=1, allocated=-1):
    limit = run if limit is None else limit
    return f"{number} {submit} 0 {run} {allocated} -1 -1 {procs} {limit} -1 1 {user} 1" + " -1" * 5


def swf(procs, jobs):
    """Each job is a line, or the arguments of `swf_job` after its number."""
    lines = [
        job if isinstance(job, str) else swf_job(number, *job) for number, job in enumerate(jobs, 1)
    ]
    return "\n".join([f"; MaxProcs: {procs}", *lines, ""])


def busy_swf(seed, count, procs=32, tick=1):
    """A loaded cluster whose users overstate their limits. A large `tick` makes many ties."""
    rng = random.Random(seed)
    habits = {user: rng.choice((20, 200, 2000, 8000)) for user in range(1, 13)}
    jobs, now = [], 0
    for _ in range(count):
        now += int(rng.expovariate(1 / 1100)) // tick * tick
        user = rng.choice(list(habits))
        run = (int(habits[user] * rng.lognormvariate(0, 0.7)) // tick + 1) * tick
        limit = next(limit for limit in (3600, 14400, 86400, run) if limit >= run)
        jobs.append((now, run, max(procs >> rng.randrange(6), 1), limit, user))
    return swf(procs, jobs)


def maui_job(id, submit=0, run=100, **fields):
    start = MONDAY + submit
    defaults = {"tasks": 1, "user": "alice", "limit": 3600, "state": "Completed", "queue": "batch"}
    defaults |= dict.fromkeys(("features", "qos", "flags", "hosts"), "[NONE]")
    defaults |= {"memory": "0M", "submit": start, "start": start, "end": start + run}
    return MAUI_JOB.format(id=id, **defaults | fields)


def maui_node(name, procs=2, memory=1000, features="[NONE]", state="AVAILABLE"):
    return MAUI_NODE.format(name=name, procs=procs, memory=memory, features=features, state=state)
