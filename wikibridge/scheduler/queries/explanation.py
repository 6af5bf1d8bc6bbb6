"""Why a job waits, found by asking the rules that decide."""

from collections.abc import Hashable

from msgspec.structs import replace

from wikibridge.model import Status
from wikibridge.scheduler.arrays import Mask
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle.cycle import Round
from wikibridge.scheduler.placement.placer import Attempt
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.policy.barriers import timed_barrier
from wikibridge.scheduler.policy.limits import NODE
from wikibridge.scheduler.queries.shortage import impossibility, in_the_way, lack
from wikibridge.scheduler.results import Refusal
from wikibridge.scheduler.state.jobs import Entry
from wikibridge.text import format_duration

_JOBS_AHEAD = Refusal("priority", "jobs ahead of it take the nodes or the allowance that is left")
_VETOED = Refusal("plugin", "a node choice plugin rules out the nodes that have room")
_STRANGERS = Refusal("node access", "the nodes with room are for another user's jobs (SINGLEUSER)")


class Explainer:
    """Holds a rehearsal of the next pass. It is good until the cluster changes."""

    def __init__(self, cluster: Cluster, standstill: Refusal | None) -> None:
        """`standstill` is what keeps the scheduler from starting anything at all."""
        self._cluster, self._standstill = cluster, standstill
        self.changes, self.now = cluster.changes, cluster.now
        ready = cluster.columns(cluster.queue.ready(cluster.now))
        self.rehearsal = Round(cluster, ready, acting=False).run()
        self._impossible: dict[Hashable, Refusal] = {}
        self._known: dict[Hashable, Refusal] = {}

    def explain(self, entry: Entry) -> Refusal | None:
        """None for a job that is running."""
        if entry.activity:
            return _not_running(self._cluster, entry)
        if entry in self.rehearsal.started:
            ready = Refusal("ready", "nothing is in its way: it starts in the next pass")
            return self._standstill or ready
        if refusal := self._not_considered(entry):
            return refusal
        if self._standstill and self._standstill.rule != "test mode":
            return self._standstill
        return self._not_placed(entry)

    def _not_considered(self, entry: Entry) -> Refusal | None:
        """What would keep the job waiting even on an empty cluster. The most lasting goes first."""
        cluster, rehearsal = self._cluster, self.rehearsal
        if entry.barrier and (entry.barrier.never or entry.job.blocked):
            return entry.barrier
        if not cluster.placer.feasible(entry):
            length = entry.wclimit if cluster.planner.fences.all else 0
            if (key := (entry.shape, entry.standing.kind, length)) not in self._impossible:
                self._impossible[key] = impossibility(cluster, entry)
            if self._impossible[key].never or not entry.barrier:
                return self._impossible[key]
        marks = cluster.marks.get(entry.job.id)
        if refusal := entry.barrier or timed_barrier(entry, marks, self.now):
            return refusal
        if entry.not_before > self.now:
            text = "it was seen to end or told to, so its manager's next reports decide"
            return Refusal("settling", text)
        if objection := rehearsal.rules.objection(entry, hard=True):
            return objection.refusal()
        return rehearsal.eligibility.refusal(entry) or rehearsal.refused_after_move.get(entry)

    def _not_placed(self, entry: Entry) -> Refusal:
        rehearsal = self.rehearsal
        if victims := rehearsal.preempting.get(entry):
            names = ", ".join(victim.job.id for victim in victims[:5])
            more = ", ..." if len(victims) > 5 else ""
            text = f"it waits for the jobs that it preempts to make way: {names}{more}"
            return Refusal("preempting", text)
        if (booking := rehearsal.reserved.get(entry)) is not None:
            refusal, wait = self._unplaced(entry), format_duration(booking.start - self.now)
            return Refusal(refusal.rule, f"{refusal.text}; it has a reservation to start in {wait}")
        refusal = self._remembered(entry)
        has_soft = self._cluster.site.throttle.has_soft
        if has_soft and (soft := rehearsal.rules.objection(entry, hard=False)):
            over = soft.refusal()
            text = f"{over.text}; it may still use idle nodes, but {refusal.text}"
            return Refusal(over.rule, text)
        return refusal

    def _remembered(self, entry: Entry) -> Refusal:
        cluster, standing = self._cluster, entry.standing
        if cluster.site.plugins.node_choices or standing.profile.limits.node_caps:
            return self._unplaced(entry)
        span = cluster.planner.shortest_alike(entry.wclimit, standing.access)
        timed = standing.confined_to is not None or cluster.planner.fences.all
        key = (entry.shape, standing.kind, entry.wclimit if timed else span)
        if key not in self._known:
            self._known[key] = self._unplaced(entry)
        return self._known[key]

    def _unplaced(self, entry: Entry) -> Refusal:
        """Add the obstacles one by one, and name the first that is too much."""
        cluster, now, end = self._cluster, self.now, self.now + entry.wclimit
        placer, planner = cluster.placer, cluster.planner
        if (opens := min(zone.not_before for zone in placer.lasting_zones(entry))) > now:
            wait = format_duration(opens - now)
            return Refusal("reservation", f"its reservation begins in {wait}")
        ever = planner.lasting(entry.wclimit, entry.standing.access)[PROCS] > 0
        idle = Attempt(entry, now, planner.free, only=ever)
        if entry.shape.procs > self.rehearsal.free_before or not placer.place(idle):
            return _VETOED if idle.vetoed else self._busy(idle, ever)
        unheld = placer.place(Attempt(entry, now, planner.unheld(now, end), only=ever))
        if not unheld and (held := self._held(entry)):
            return held
        allocation, attempt = self.rehearsal.find(entry, hard=True)
        if attempt.throttled:
            cap, more = attempt.throttled
            # Fewer nodes may do once others are free.
            return replace(cap.refusal(more, cap.meter.used(NODE, now), cap.hard), never=False)
        if allocation:
            return self._out_of_turn(entry)
        if not unheld and self.rehearsal.decisions:
            return _JOBS_AHEAD
        if fenced := in_the_way(cluster, entry):
            return fenced
        return _STRANGERS if unheld else _VETOED if attempt.vetoed else _JOBS_AHEAD

    def _busy(self, idle: Attempt, ever: Mask) -> Refusal:
        """`ever` leaves out the nodes that are closed to the job for good."""
        cluster, entry = self._cluster, idle.entry
        placer, planner = cluster.placer, cluster.planner
        within = [z.nodes & ever for z in placer.lasting_zones(entry) if z.not_before <= self.now]
        rule, text = lack(cluster, placer, idle, within, "free")
        row = cluster.table.resources.get(rule, PROCS)
        if planner.outside[row].compress(placer.suitable(entry)).any():
            text += "; the manager reports more in use there than jobs hold"
        if not ever.all() and placer.place(Attempt(entry, self.now, planner.free)):
            if fenced := in_the_way(cluster, entry, endless=True):
                text += f"; {fenced.text}"
        return Refusal(rule, text)

    def _held(self, entry: Entry) -> Refusal | None:
        planner, end = self._cluster.planner, self.now + entry.wclimit
        wanted = self._cluster.placer.suitable(entry) & (planner.free[PROCS] > 0)
        bites = planner.unheld(self.now, end) < planner.free
        nodes = set((wanted & bites.any(axis=0)).nonzero()[0].tolist())
        holds = [h for h in planner.holds if h.start < end and not nodes.isdisjoint(h.pieces)]
        others = [hold for hold in holds if hold.label != entry.job.id]
        if not others:
            return None
        first = min(others, key=lambda hold: hold.start)
        wait = format_duration(first.start - self.now)
        text = f"it would delay job {first.label}, for which the idle nodes are reserved in {wait}"
        return Refusal("priority reservation", f"{text}, and its limit is longer")

    def _out_of_turn(self, entry: Entry) -> Refusal:
        settings, turns = self._cluster.site.settings.queue, self.rehearsal.turns
        partitions = turns.partitions(entry.standing.lane)
        ahead = [turns.closed[name] for name in partitions if name in turns.closed]
        if self.rehearsal.decisions or not ahead:
            return _JOBS_AHEAD
        behind = f"it fits, but job {ahead[0].job.id} is ahead of it and"
        if settings.backfill == "NONE":
            return Refusal("BACKFILLPOLICY", f"{behind} BACKFILLPOLICY is NONE")
        if not entry.standing.lane.backfills:
            return Refusal("NOBF", f"{behind} it has the NOBF flag")
        if settings.backfill_depth:
            return Refusal("BACKFILLDEPTH", f"{behind} BACKFILLDEPTH is {settings.backfill_depth}")
        return Refusal("plugin", f"{behind} the backfill plugin passed it over")


def _not_running(cluster: Cluster, entry: Entry) -> Refusal | None:
    activity = entry.activity
    assert activity
    if activity.run.suspended_since:
        if cluster.marks_of(entry).preempted:
            text = "it was suspended for a preemptor, and resumes when its processors are free"
            return Refusal("preempted", text)
        return Refusal("suspended", "it was suspended, and stays so until someone resumes it")
    if activity.outcome is Status.UNKNOWN:
        text = "it may have started; its nodes stay booked until its manager's reports settle that"
        return Refusal("unknown start", text)
    if not activity.run.confirmed:
        return Refusal("starting", "it has been started, and its manager has yet to report that")
    return None
