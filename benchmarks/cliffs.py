"""Looks for cliffs: each thing that a job, a node or a config can ask for, on a mixed cluster.

    python -m benchmarks.cliffs [--nodes 200] [WORD ...]

Each is timed where one job or node uses it and where all do, at two sizes ten times apart, with
ten jobs waiting for each node. The figures are milliseconds of CPU in the scheduling core: for the
first report, for a poll in which 1% of the running jobs end, and for one that changes nothing.
A line is marked if ten times the size costs over twenty times as much.
"""

import argparse
import gc
import statistics

from msgspec.structs import replace

from benchmarks.mixed import Mixed
from benchmarks.policies import SitePlugin
from wikibridge.model import Bound, Dependency, Layout, NodeSet, Report

POLLS = 5
STEEPEST = 20


def has(**fields):
    return lambda each, load: replace(each, **fields)


def asks(**fields):
    return lambda job, load: replace(job, requests=(replace(job.requests[0], **fields),))


def naming_nodes(field, count, kind):
    def change(job, load):
        names = [each.name for each in load.random.sample(load.nodes, count)]
        return asks(**{field: kind(names)})(job, load)

    return change


def after_running(count):
    def change(job, load):
        others = load.random.sample(load.first_running, count)
        return replace(job, depends=tuple(Dependency("afterany", other) for other in others))

    return change


def in_arrays(job, load):
    """Arrays of 100. Each element of every tenth array waits for all of the array before it."""
    array, index = divmod(int(job.id), 100)
    depends = () if array % 10 else (Dependency("afterany", f"{array - 1}_*"),)
    return replace(job, id=f"{array}_{index}", depends=depends)


JOBS = {
    "no other user on its nodes": has(node_access="SINGLEUSER"),
    "no other job on its nodes": has(node_access="SINGLEJOB"),
    "all of a node's memory": asks(all_memory=True),
    "memory by the node": asks(memory=0, node_memory=30_000),
    "its own amount of memory": lambda job, load: asks(memory=500 + int(job.id) % 7919)(job, load),
    "its own time limit": lambda job, load: replace(job, wclimit=600 + int(job.id) * 7 % 86400),
    "a least node size": asks(bounds=(Bound("memory", ">=", 200_000),)),
    "a rack": lambda job, load: asks(
        features=(frozenset({f"rack{load.random.randrange(len(load.nodes) // 40)}"}),)
    )(job, load),
    "a named node": naming_nodes("hosts", 1, lambda names: ((names[0], 1),)),
    "excluded nodes": naming_nodes("excluded_hosts", 3, frozenset),
    "a node set": has(node_set=NodeSet("ONEOF", "FEATURE", ("amd", "intel", "gpu", "bigmem"))),
    "a preferred feature": has(preferred_features=("amd",)),
    "a feature to try first": has(prefer=(frozenset({"amd"}),)),
    "one switch": has(switches=1, switch_wait=3600),
    "tasks in groups": asks(tasks=8, procs=1, tasks_per_node=0, task_group=4),
    "two requests": lambda job, load: replace(job, requests=job.requests * 2),
    "a layout": has(layout=Layout("free")),
    "a licence": lambda job, load: asks(node_gres=(("matlab", 1),))(job, load),
    "a start date": lambda job, load: replace(job, start_date=load.now + int(job.id) % 600),
    "an end date": lambda job, load: replace(job, end_date=load.now + 3 * 86400),
    "a reservation": lambda job, load: replace(job, reservation="owner", group="g1"),
    "a nice value": has(nice=10),
    "a dependency": after_running(1),
    "twenty dependencies": after_running(20),
    "arrays that wait for arrays": in_arrays,
    "a user of its own": lambda job, load: replace(job, user=f"u{job.id}"),
    "more than any node has": asks(memory=2_000_000),
}
NODES = {
    "its own memory size": lambda node, load: replace(
        node, memory=node.memory + int(node.name[-5:])
    ),
    "a feature of its own": lambda node, load: replace(node, features=node.features | {node.name}),
    "a switch": lambda node, load: replace(
        node, features=node.features | {f"switch-{node.name[-5:-1]}"}
    ),
    "a partition": lambda node, load: replace(node, partition=f"p{int(node.name[-5:]) % 8}"),
    "a typed GPU": has(gres=(("gpu:a100", 4),)),
    "a speed": has(speed=0.5),
    "an end": lambda node, load: replace(node, available_until=load.now + 86400),
    "work from outside": has(free_procs=0),
}
CONFIGS = {
    "nothing more": "",
    "the recommended policy": "QUEUEPOLICY RECOMMENDED",
    "best-fit backfill": "BACKFILLPOLICY BESTFIT",
    "greedy backfill": "BACKFILLPOLICY GREEDY",
    "100 job reservations": "RESERVATIONDEPTH 100",
    "kept job reservations": "RESERVATIONPOLICY HIGHEST",
    "idle limits": "USERCFG[DEFAULT] MAXIJOB=20",
    "wide idle limits": "USERCFG[DEFAULT] MAXIJOB=1000",
    "several idle limits": "USERCFG[DEFAULT] MAXIJOB=5 MAXIPE=150\nQOSCFG[low] OMAXIJOB=9\n"
    "GROUPCFG[DEFAULT] MAXIPROC=400 MAXINODE=20",
    "node limits": "USERCFG[DEFAULT] MAXNODE=30",
    "GPU limits": "USERCFG[DEFAULT] MAXGRES=gpu:8",
    "tight limits": "USERCFG[DEFAULT] MAXJOB=2\nJOBPRIOACCRUALPOLICY FULLPOLICY",
    "long waits at a limit": "USERCFG[DEFAULT] MAXPROC=64,128\nLIMITOVERTAKETIME 1:00:00",
    "long waits, and a QOS with more": "USERCFG[DEFAULT] MAXPROC=64\nQOSCFG[low] OMAXPROC=500\n"
    "LIMITOVERTAKETIME 1:00:00",
    "long waits for time": "GROUPCFG[DEFAULT] MAXPS=9000000 MAXJOB=6\nLIMITOVERTAKETIME 1:00:00",
    "jobs for a user on a node": "NODECFG[DEFAULT] MAXJOBPERUSER=2",
    "one user to a node": "NODEACCESSPOLICY SINGLEUSER",
    "node priorities": "NODEALLOCATIONPOLICY PRIORITY\nNODECFG[DEFAULT] PRIORITYF='-APROCS'",
    "the last available nodes": "NODEALLOCATIONPOLICY LASTAVAILABLE",
    "contiguous nodes": "NODEALLOCATIONPOLICY CONTIGUOUS",
    "preemption": "QOSCFG[high] QFLAGS=PREEMPTOR\nQOSCFG[low] QFLAGS=PREEMPTEE",
    "bypass counts": "BYPASSWEIGHT 1",
    "a reservation for short jobs": "SRCFG[short] HOSTLIST=^amd ENDTIME=13:00:00 TIMELIMIT=0:30:00",
    "a plugin": "",
}


class Varied(Mixed):
    """`change` is made to one job or node, or to all. Jobs that run at first are left alone."""

    def __init__(self, nodes, kind, name, everyone):
        policy = f"NODECFG[GLOBAL] GRES=matlab:{nodes}\nUSEMACHINESPEED {'speed' in name}\n"
        plugins = [SitePlugin()] if name == "a plugin" else ()
        super().__init__(nodes, 10 * nodes, policy + CONFIGS.get(name, ""), plugins)
        self._change, self._everyone = None, everyone
        self.fill()
        self.first_running = list(self.running)
        if kind == "job":
            self._change = JOBS[name]
        elif kind == "node":
            count = nodes if everyone else 1
            self.nodes[:count] = [NODES[name](each, self) for each in self.nodes[:count]]

    def job(self, wanted=None):
        job, change = super().job(wanted), self._change
        self._change = change if self._everyone else None
        return change(job, self) if change else job

    def measure(self):
        first, news = self.poll(Report(self.nodes, [*self.running.values(), *self.top_up()]))
        gc.freeze()
        busy, quiet = [], []
        for _ in range(POLLS):
            spent, news = self.poll(self.turn_over(news))
            busy.append(spent)
        for _ in range(POLLS):
            self.now += 5
            spent, news = self.poll(Report(jobs=news))
            quiet.append(spent)
        gc.unfreeze()
        return [1e3 * each for each in (first, statistics.median(busy), min(quiet))]


def cases():
    for kind, table in (("config", CONFIGS), ("job", JOBS), ("node", NODES)):
        for name in table:
            for everyone in (True,) if kind == "config" else (False, True):
                who = kind if kind == "config" else f"{'every' if everyone else 'one'} {kind}"
                yield f"{who}: {name}", (kind, name, everyone)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "words",
        nargs="*",
        metavar="WORD",
        help="only the cases whose name or settings have one",
    )
    parser.add_argument("--nodes", type=int, default=200, help="the smaller size (200)")
    args = parser.parse_args()
    print(f"{'':46}{'first report':>18}{'busy poll':>18}{'quiet poll':>18}")
    print(f"{'ms of CPU, with so many nodes':46}" + f"{args.nodes:10}{10 * args.nodes:8}" * 3)
    for title, case in cases():
        text = f"{title} {CONFIGS.get(case[1], '')}"
        if not args.words or any(word in text for word in args.words):
            small, large = (Varied(n, *case).measure() for n in (args.nodes, 10 * args.nodes))
            pairs = list(zip(small, large, strict=True))
            steep = any(more > STEEPEST * max(less, 0.5) for less, more in pairs)
            figures = "".join(f"{less:10.1f}{more:8.1f}" for less, more in pairs)
            print(f"{title:46}{figures}{' !' * steep}", flush=True)


if __name__ == "__main__":
    main()
