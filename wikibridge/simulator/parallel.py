"""Runs each policy in a process of its own."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import cast

from wikibridge.errors import WikibridgeError
from wikibridge.simulator.cluster import Cluster
from wikibridge.simulator.driver import simulate
from wikibridge.simulator.policies import Policy
from wikibridge.simulator.results import Result
from wikibridge.simulator.workload import Workload

Progress = Callable[[str, float], None]
"""Is told a policy's name, and which part of its simulation is done."""


def simulate_all(
    workload: Workload,
    cluster: Cluster,
    policies: Sequence[Policy],
    forecasts: int,
    progress: Progress,
) -> list[Result]:
    run, cores = partial(simulate, workload, cluster), len(os.sched_getaffinity(0))
    if len(policies) == 1 or cores == 1:
        return [run(policy, forecasts, partial(progress, policy.name)) for policy in policies]
    # A fork shares the workload, and the site's plugins need not survive pickling.
    context = multiprocessing.get_context("fork")
    waiting, results = list(policies), dict[str, Result]()
    running: dict[Connection, Policy] = {}
    with ExitStack() as cleanup:
        while waiting or running:
            while waiting and len(running) < cores:
                policy, (reader, writer) = waiting.pop(0), context.Pipe(duplex=False)
                work = partial(run, policy, forecasts)
                worker = context.Process(target=_work, args=(work, reader, writer))
                with writer:
                    worker.start()
                cleanup.callback(worker.join)
                cleanup.callback(worker.kill)
                running[cleanup.enter_context(reader)] = policy
            for pipe in cast(list[Connection], wait(list(running))):
                name = running[pipe].name
                if isinstance(news := _receive(pipe, name), Result):
                    results[name] = replace(news, jobs=workload.jobs)
                    del running[pipe]
                else:
                    progress(name, news)
    return [results[policy.name] for policy in policies]


def _receive(pipe: Connection, name: str) -> Result | float:
    try:
        news: Result | float | str = pipe.recv()
    except (EOFError, OSError):
        raise WikibridgeError(f"{name}: its simulation died; was memory short?") from None
    if isinstance(news, str):
        raise WikibridgeError(news)
    return news


def _work(
    run: Callable[[Callable[[float], None]], Result], reader: Connection, pipe: Connection
) -> None:
    # The parent ends this process on Ctrl-C. If the parent is killed, the broken pipe does.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    reader.close()
    try:
        pipe.send(replace(run(pipe.send), jobs=()))
    except WikibridgeError as error:
        pipe.send(str(error))
