"""The states of a run, and the one table of how events change them."""

from enum import StrEnum

from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.state.jobs import JobRecord, RunState


class Event(StrEnum):
    # What the scheduler does.
    DECIDE = "decide"
    RESTORE = "restore"
    """The run comes from the store, or from the history."""
    SEND = "send"
    RESUME = "resume"
    UNDO = "undo"
    """The start was withdrawn or refused, or polls have shown that it did not happen."""
    END = "end"
    # What the manager answers.
    ACCEPT = "accept"
    NO_ANSWER = "no answer"
    REFUSE_RESUME = "refuse resume"
    # What the manager's reports show.
    SEEN_RUNNING = "seen running"
    SEEN_SUSPENDED = "seen suspended"
    SEEN_WAITING = "seen waiting"
    OMITTED = "omitted"


S, E = RunState, Event
_WAITING, _ENDED = S.WAITING, S.ENDED
"""To look up a member of an enum is slow."""
_SEEN = {E.SEEN_RUNNING: S.RUNNING, E.SEEN_SUSPENDED: S.SUSPENDED}
_OUT = _SEEN | {E.OMITTED: S.MISSING, E.END: S.ENDED}
"""What can happen to any run whose start may have reached the manager."""

TRANSITIONS: dict[RunState, dict[Event, RunState]] = {
    S.WAITING: _SEEN | {E.DECIDE: S.DECIDED, E.RESTORE: S.UNCONFIRMED},
    S.DECIDED: _SEEN | {E.SEND: S.SENT, E.UNDO: S.WAITING, E.SEEN_WAITING: S.DECIDED},
    S.SENT: _OUT
    | {E.ACCEPT: S.ACCEPTED, E.NO_ANSWER: S.UNCONFIRMED, E.UNDO: S.WAITING, E.SEEN_WAITING: S.SENT},
    S.ACCEPTED: _OUT | {E.SEEN_WAITING: S.ACCEPTED, E.UNDO: S.WAITING},
    S.UNCONFIRMED: _OUT | {E.SEEN_WAITING: S.UNCONFIRMED, E.UNDO: S.WAITING},
    S.RUNNING: _OUT | {E.SEEN_WAITING: S.UNCONFIRMED},
    S.SUSPENDED: _OUT | {E.SEEN_WAITING: S.UNCONFIRMED, E.RESUME: S.RESUMING},
    S.RESUMING: _OUT
    | {E.SEEN_WAITING: S.UNCONFIRMED, E.SEEN_SUSPENDED: S.RESUMING, E.REFUSE_RESUME: S.SUSPENDED},
    S.MISSING: _OUT | {E.SEEN_WAITING: S.UNCONFIRMED},
    S.ENDED: {},
}


def move(cluster: Cluster, record: JobRecord, event: Event) -> None:
    """Put the job's run in the state that the event leads to. Any other event is a bug."""
    run, job = record.run, record.job.id
    assert run
    if (state := TRANSITIONS[run.state].get(event)) is None:
        raise AssertionError(f"job {job} is {run.state}, and the event is {event}")
    if state is run.state:
        return
    if run.state is _WAITING:
        cluster.started[job] = record
    else:
        del cluster.in_state[run.state][job]
    if state is _WAITING or state is _ENDED:
        del cluster.started[job]
        record.run = None
    else:
        cluster.in_state[state][job] = record
    run.state, run.since = state, cluster.now
