"""Plays the workload of `gpus.py` on the scheduler of release 0.1, whose simulator has no GPUs.

`gpus.py --before PYTHON` runs this file with that release's Python. It reads the policy, the nodes
and the jobs as JSON, and writes each job's start and nodes.
"""

import json
import sys
from heapq import heapify, heappop, heappush

from msgspec.structs import replace

from wikibridge.config import parse_settings
from wikibridge.model import DONE, Job, JobState, Node, Report, Request
from wikibridge.scheduler import Scheduler


def as_job(number, work):
    """The request that today's simulator makes of the accounting record."""
    gpus, memory = work["gpus"] // work["nodes"], work["memory"] // work["cores"]
    request = Request(
        work["cores"], memory=memory, node_gres=(("gpu", gpus),) * bool(gpus), nodes=work["nodes"]
    )
    return Job(
        str(number),
        user=work["user"],
        wclimit=work["limit"],
        queue_time=work["submit"],
        requests=(request,),
    )


def play(policy, nodes, works):
    jobs = [as_job(number, work) for number, work in enumerate(works)]
    events = [(job.queue_time, number) for number, job in enumerate(jobs)]
    heapify(events)
    now, starts = events[0][0], {}
    scheduler = Scheduler(parse_settings(f"RMCFG[rm] TYPE=WIKI PORT=1\n{policy}\n"), now)
    scheduler.apply("rm", Report(nodes=nodes), now)
    while events:
        now, changed = events[0][0], []
        while events and events[0][0] == now:
            number = heappop(events)[1]
            ending = {"state": JobState.COMPLETED, "completion_time": now, "exit_code": 0}
            changed.append(replace(jobs[number], **ending) if number in starts else jobs[number])
        scheduler.apply("rm", Report(jobs=changed), now)
        for command in [decision.command for decision in scheduler.decide("rm", now)]:
            scheduler.settle("rm", command, DONE, now)
            number = int(command.job)
            jobs[number] = replace(jobs[number], start_time=now, placement=command.placement)
            starts[number] = now, [share.node for share in command.placement]
            heappush(events, (now + works[number]["runtime"], number))
    return [starts[number] for number in range(len(jobs))]


if __name__ == "__main__":
    policy, sizes, works = json.load(sys.stdin)
    nodes = [
        Node(name, procs=cores, memory=memory, gres=(("gpu", gpus),) * bool(gpus))
        for name, cores, memory, gpus, _ in sizes
    ]
    json.dump(play(policy, nodes, works), sys.stdout)
