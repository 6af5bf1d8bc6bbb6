"""A mixed cluster: four kinds of node, GPUs, 500 users, fairshare, limits and reservations."""

import itertools

from benchmarks.policies import Workload
from wikibridge.model import Job, JobState, Node, Request, Share

KINDS = {
    "gpu": {"procs": 32, "memory": 256_000, "gres": (("gpu", 4),)},
    "bigmem": {"procs": 64, "memory": 1_024_000},
    "amd": {"procs": 64, "memory": 256_000},
    "intel": {"procs": 32, "memory": 128_000},
}
MIX = ["gpu"] * 2 + ["bigmem"] + ["amd"] * 6 + ["intel"] * 11
USERS = range(500)
# A few users submit most of the jobs.
ACTIVITY = list(itertools.accumulate(1 / (user + 1) for user in USERS))
HOURS = (0.5, 1, 2, 4, 8, 12, 24, 48)
POLICY = """
RESERVATIONDEPTH 10\nNODEALLOCATIONPOLICY MINRESOURCE\nBACKFILLPOLICY FIRSTFIT
FSPOLICY DEDICATEDPS\nFSUSERWEIGHT 100\nFSGROUPWEIGHT 20\nXFACTORWEIGHT 10\nQOSWEIGHT 1
USERCFG[DEFAULT] FSTARGET=1 MAXPROC={soft},{hard} MAXJOB={jobs}\nGROUPCFG[DEFAULT] FSTARGET=3
SYSCFG QLIST=normal,high,low QDEF=normal
QOSCFG[high] PRIORITY=500\nQOSCFG[normal] PRIORITY=100\nQOSCFG[low] PRIORITY=1
SRCFG[debug] HOSTLIST=^intel000 CLASSLIST=short STARTTIME=8:00:00 ENDTIME=17:00:00 DEPTH=7
SRCFG[owner] HOSTLIST=^amd000 GROUPLIST=g1 PERIOD=INFINITY
SRCFG[night] TASKCOUNT={night} QOSLIST=high STARTTIME=22:00:00 ENDTIME=6:00:00 DEPTH=3
"""


def policy_for(nodes):
    return POLICY.format(soft=2 * nodes, hard=4 * nodes, jobs=nodes // 2, night=nodes // 50 + 1)


def node(number):
    kind = MIX[number * 7 % len(MIX)]
    return Node(
        f"{kind}{number:05}", features=frozenset({kind, f"rack{number // 40}"}), **KINDS[kind]
    )


def request(pick):
    """A tenth use GPUs, a few need much memory, a quarter are parallel, and the rest are small."""
    draw = pick.random()
    if draw < 0.1:
        memory = pick.choice((16_000, 32_000, 60_000))
        return Request(
            pick.choice((1, 1, 2, 4, 8)), pick.choice((4, 8)), memory, gres=(("gpu", 1),)
        )
    if draw < 0.14:
        memory = pick.choice((300_000, 500_000, 900_000))
        return Request(1, pick.choice((8, 16, 32)), memory, features=(frozenset({"bigmem"}),))
    if draw < 0.75:
        return Request(1, 2 ** pick.randrange(6), 1000 * 2 ** pick.randrange(7))
    return Request(
        32 * pick.choice((1, 2, 2, 4, 4, 8, 16)),
        memory=pick.choice((1000, 2000, 3500)),
        tasks_per_node=32,
        features=pick.choice(((), (), (frozenset({"amd"}),), (frozenset({"intel"}),))),
    )


class Mixed(Workload):
    def __init__(self, nodes, waiting, policy="", plugins=()):
        super().__init__(0, waiting, policy_for(nodes) + policy, plugins=plugins)
        self.nodes = [node(number) for number in range(nodes)]

    def job(self, wanted=None):
        pick = self.random
        self.count += 1
        user, limit = pick.choices(USERS, cum_weights=ACTIVITY)[0], int(3600 * pick.choice(HOURS))
        return Job(
            *(str(self.count), JobState.IDLE, f"u{user}", f"g{user % 40}", limit),
            *(self.now - pick.randrange(86400), (wanted or request(pick),)),
            account=f"a{user % 60}",
            job_class="batch" if limit > 3600 else "short",
            qos=pick.choice(["normal"] * 8 + ["high", "low"]),
        )

    def fill(self):
        now = self.now
        for each in self.nodes:
            for _ in range(each.procs // 16):
                job = self.job(Request(1, 16, each.memory // 8))
                self.now = now - self.random.randrange(job.wclimit - 900)
                self.run(job, (Share(each.name, 1),))
                self.now = now
