"""Recounts what the scheduler keeps current step by step, and compares."""

import numpy as np

from wikibridge.scheduler.state.jobs import RunState


def check_invariants(scheduler):
    for cluster in scheduler.clusters.values():
        planner = cluster.planner
        booked = np.zeros_like(planner.free)
        for job, record in cluster.jobs.items():
            assert (record.run is not None) == (job in cluster.started), job
            if not (run := record.run):
                assert cluster.queue.records[record.row] is record, job
                continue
            assert cluster.in_state[run.state][job] is record, job
            assert (run.state is RunState.MISSING) == (job in cluster.pending.missing), job
            for node, amounts in run.booking.pieces.items():
                for resource, amount in amounts.items():
                    booked[resource, node] += amount
        assert (planner.capacity - planner.outside - booked == planner.free).all()
        assert cluster.started.keys() <= cluster.jobs.keys()
        assert len(cluster.started) == sum(map(len, cluster.in_state.values()))
        assert cluster.accounting.procs == sum(r.run.procs for r in cluster.started.values())
        assert cluster.queue.count == sum(record.row >= 0 for record in cluster.jobs.values())
        assert {*cluster.pending.missing, *cluster.pending.revived} <= cluster.jobs.keys()
    started = [r for cluster in scheduler.clusters.values() for r in cluster.started.values()]
    for meter in scheduler._site.policy.throttle.meters.values():
        assert meter.sums[0] == sum(meter in record.profile.limits.meters for record in started)
