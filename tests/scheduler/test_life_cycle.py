"""The table of a run's states, and starts that are decided but not yet sent."""

import ast
from pathlib import Path

import pytest

from tests.support.bench import MANAGER, NOON, Bench, job, nodes, settings
from wikibridge import scheduler
from wikibridge.model import Cancel, Dependency, JobState, Outcome, Status
from wikibridge.scheduler import AdminReservation
from wikibridge.scheduler.lifecycle.transitions import TRANSITIONS, Event
from wikibridge.scheduler.placement.placer import Placer
from wikibridge.scheduler.policy.accounting import Accounting
from wikibridge.scheduler.results import JobsFailedError
from wikibridge.scheduler.state.jobs import Run, RunState


def reachable_from(state):
    found, new = set(), {state}
    while new:
        found |= new
        new = {after for each in new for after in TRANSITIONS[each].values()} - found
    return found


def test_every_state_is_reached_every_event_is_used_and_every_run_can_end():
    assert reachable_from(RunState.WAITING) == set(RunState)
    assert {event for row in TRANSITIONS.values() for event in row} == set(Event)
    assert all(RunState.ENDED in reachable_from(state) for state in RunState)


def test_only_the_life_cycle_changes_a_run():
    counted = {"procs", "booking", "counted", "rate"}
    guarded = {"run", *Run.__slots__} - counted
    package = Path(scheduler.__file__).parent
    writers = {
        path.relative_to(package).parts[0]
        for path in package.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if node.attr in guarded and ast.unparse(node.value) != "self"
    }
    assert writers == {"lifecycle"}


def decided(policy="AMCFG[bank] TYPE=BUILTIN"):
    bench = Bench(policy, nodes(1), [job(name, account="lab") for name in "abc"])
    bench.operations.deposit("lab", 1e6)
    return bench, bench.scheduler.decide(MANAGER, bench.now)


@pytest.mark.parametrize(
    ("command", "sent"),
    [
        (lambda bench: None, "abc"),
        (lambda bench: bench.operations.hold("b", ["user"]), "ac"),
        (lambda bench: bench.operations.control("b", "cancel"), "ac"),
        (lambda bench: bench.change("b", state=JobState.HOLD), "ac"),
        (lambda bench: bench.finish("b", state=JobState.REMOVED), "ac"),
        (lambda bench: bench.operations.pause(True), ""),
        (lambda bench: [bench.operations.pause(paused) for paused in (True, False)], ""),
        (lambda bench: bench.scheduler.configure(settings("USERCFG[alice] MAXJOB=1"), NOON), ""),
        (lambda b: b.operations.reserve(AdminReservation("r", MANAGER, ("n1",), 0, NOON + 9)), ""),
    ],
)
def test_a_command_withdraws_the_unsent_starts_that_it_concerns(command, sent):
    bench, decisions = decided()
    command(bench)
    wanted = bench.scheduler.dispatch(MANAGER, decisions, bench.now)
    assert "".join(d.command.job for d, go in zip(decisions, wanted, strict=True) if go) == sent
    assert "".join(bench.cluster.started) == sent
    assert "".join(name for _, name in bench.site.ledger.liens) == sent
    assert not any(row.start for row in bench.store())


def test_the_outcome_of_a_withdrawn_start_does_not_undo_a_later_one():
    bench, [first, *_] = decided()
    bench.operations.hold("a", ["user"])
    second = bench.operations.run("a", ignore_policies=True)
    assert second == first.command
    assert (bench.send(first.command), bench.send(second)) == (False, True)
    bench.settle(first.command, Outcome(Status.UNSENT))
    assert bench.cluster.jobs["a"].run.state is RunState.SENT


def test_a_pause_also_withdraws_a_cancel_that_a_cycle_decided():
    bench = Bench("JOBMAXOVERRUN 0", nodes(1), [job("a", wclimit=60, ran=99, on={"n1": 1})])
    decisions = bench.scheduler.decide(MANAGER, bench.now)
    bench.operations.pause(True)
    assert bench.scheduler.dispatch(MANAGER, decisions, bench.now) == [False]
    bench.settle(decisions[0].command, Outcome(Status.UNSENT))
    bench.operations.pause(False)
    assert bench.decide() == [Cancel("a", wallclock=True)]


def test_a_start_that_would_overcommit_is_neither_stored_nor_sent(monkeypatch):
    bench = Bench("", nodes(2), [job("a", 8)])
    monkeypatch.setattr(Placer, "place", lambda *_: [(0, 0, 8, ())])
    with pytest.raises(JobsFailedError) as failure:
        bench.decide()
    assert "overcommit" in str(failure.value.__cause__)
    bench.store()
    assert not bench.stored
    assert not bench.cluster.started


@pytest.mark.parametrize("later", [(), (Dependency("afterany", "c"),)])
def test_a_started_jobs_dependencies_may_change(later):
    jobs = [job("a"), job("b", depends=(Dependency("after", "a"),)), job("c")]
    bench = Bench("", nodes(1), jobs)
    assert [list(bench.starts()) for _ in range(2)] == [["a", "c"], ["b"]]
    bench.change("b", depends=later)
    for name in "bac":
        bench.finish(name)
    assert [row.id for row in bench.store()] == ["b", "a", "c"]


def rebuild(bench):
    bench.scheduler.rebuild(MANAGER, ValueError(), bench.now)


def omit_once(bench):
    bench.poll(10, gone_jobs=["a"])


def start_unanswered(bench):
    bench.settle(*bench.decide(), Outcome(Status.UNKNOWN, ""))
    bench.poll(1)


@pytest.mark.parametrize("before", [Bench.poll, omit_once, start_unanswered])
@pytest.mark.parametrize("then", [Bench.poll, omit_once, rebuild, Bench.restart])
def test_a_cancelled_job_is_not_started_on_a_stale_listing(before, then):
    bench = Bench("", nodes(1), [job("a")])
    before(bench)
    bench.send(cancel := bench.operations.control("a", "cancel"))
    bench.settle(cancel)
    then(bench)
    for _ in range(4):
        bench.poll(10, jobs=[job("a")])
        assert bench.decide() == []


def test_a_rebuild_does_not_repeat_a_start_that_was_accepted():
    bench = Bench("", nodes(1), [job("a")])
    bench.settle(*bench.decide())
    rebuild(bench)
    bench.poll(1)
    bench.poll(60)
    assert bench.decide() == []


def test_no_cycle_runs_after_a_failure_has_left_a_job_without_its_nodes(monkeypatch):
    bench = Bench("", nodes(1), [job("a", 4, on={"n1": 4}), job("b")])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Accounting, "pieces_of", lambda *_: 1 / 0)
        bench.operations.set_priority("a", 5)
    with pytest.raises(AssertionError, match="not booked"):
        bench.decide()
    rebuild(bench)
    bench.poll(1)
    assert bench.decide() == []


def test_a_running_job_that_is_set_aside_keeps_its_node_and_is_not_cancelled():
    running = job("a", procs=4, wclimit=9 * 3600, on={"n1": 1}, ran=7200)
    bench = Bench("CLASSCFG[DEFAULT] DEFAULT.WCLIMIT=60", nodes(1), [running, job("b")])
    for _ in range(2):
        bench.scheduler.rebuild(MANAGER, JobsFailedError({running: ValueError()}), bench.now)
        bench.poll(1)
    assert bench.cluster.jobs["a"].job.blocked
    assert bench.step(1) == []
