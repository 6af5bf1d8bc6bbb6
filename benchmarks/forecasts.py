"""What a question about the last job's start costs, and how long its steps keep the thread."""

import gc
import time

from msgspec.structs import replace

from benchmarks.policies import EVERY_POLICY, Workload
from wikibridge.control.requests import ShowQueue, ShowStart
from wikibridge.daemon import forecasting
from wikibridge.model import JobState, Report, Request, Share

HISTORY = 20_000


def busy(nodes, waiting, policy="", unique=False, serial=False):
    """A full cluster with a long history. With `serial`, each ending lets many jobs start."""
    load = Workload(nodes, waiting, policy, unique=unique)
    load.poll(Report(load.nodes))
    past = []
    for number in range(HISTORY):
        job, start = load.job(), load.now - 60 * (HISTORY - number) - 86400
        times = {"start_time": start, "completion_time": start + job.wclimit // 3}
        past.append(replace(job, state=JobState.COMPLETED, queue_time=start - 60, **times))
    load.poll(Report(jobs=[replace(job, state=JobState.HOLD) for job in past]))
    load.poll(Report(jobs=past))
    jobs = load.top_up()
    if serial:
        whole = tuple(Share(node.name, 16) for node in load.nodes)
        load.run(replace(load.job(), requests=(Request(16 * nodes),)), whole)
        jobs = [replace(job, requests=(Request(1),)) for job in jobs]
    else:
        load.fill()
    load.poll(Report(jobs=[*load.running.values(), *jobs]))
    return load


def timed(steps):
    """Milliseconds of CPU in all, and of the longest step."""
    times = [time.thread_time()]
    times += (time.thread_time() for _ in steps)
    times.append(time.thread_time())
    return 1e3 * (times[-1] - times[0]), 1e3 * max(map(float.__sub__, times[1:], times))


def ask(load):
    """For `checkjob` and `showstart`: the forecast's figures, less the dry run that both need."""
    questions = load.scheduler.questions
    rows = [row for page in questions.queue(ShowQueue(), load.now) for row in page]
    last = next(row for row in reversed(rows) if row.section == "idle")
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000, 10, 20)
    yield "checkjob", timed(questions.forecasts.survey(forecasting.brief()).fill([last]))
    load.now += 100
    questions.reason("rm", last.id, load.now)
    query = ShowStart(last.id)
    yield "showstart", timed(questions.forecasts.start(query, load.now, forecasting.thorough()))
    gc.unfreeze()


CLUSTERS = {
    "100 nodes, 100 jobs": lambda: busy(100, 100, "QUEUEPOLICY RECOMMENDED"),
    "1,000 nodes, 1,000 jobs": lambda: busy(1000, 1000),
    "the same, every policy": lambda: busy(1000, 1000, EVERY_POLICY),
    "1,000 starts at once": lambda: busy(1000, 1000, serial=True),
    "1,000 nodes, 100,000 jobs": lambda: busy(1000, 100_000, "QUEUEPOLICY RECOMMENDED"),
    "10,000 nodes, 100,000 jobs": lambda: busy(10_000, 100_000),
    "10,000 nodes, 20,000 shapes": lambda: busy(10_000, 20_000, unique=True),
}


def forecasts(args):
    for name, make in CLUSTERS.items():
        for command, (whole, step) in ask(make()):
            yield f"{command}, {name}", f"{whole:.0f} ms, longest step {step:.0f} ms"
