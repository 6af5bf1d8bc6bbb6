"""Why a job waits, found by asking the rules that decide."""

from collections.abc import Hashable

from wikibridge.model import Status
from wikibridge.scheduler import queue
from wikibridge.scheduler.barriers import timed_barrier
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.demand import PROCS
from wikibridge.scheduler.entries import Entry
from wikibridge.scheduler.limits import NODE
from wikibridge.scheduler.placement import Attempt
from wikibridge.scheduler.round import Round
from wikibridge.scheduler.shortage import impossibility, in_the_way, lack, suitable
from wikibridge.scheduler.verdicts import Refusal
from wikibridge.text import format_duration


class Explainer:
    """Holds a rehearsal of the next pass. It is good until the cluster changes."""

    def __init__(self, cluster: Cluster, standstill: Refusal | None) -> None:
        """`standstill` is what keeps the scheduler from starting anything at all."""
        self._cluster, self._standstill = cluster, standstill
        self.changes, self.now = cluster.changes, cluster.now
        self.rehearsal = Round(
            cluster, cluster.columns(cluster.queue.ready(cluster.now)), acting=False
        ).run()
        self._known: dict[Hashable, Refusal] = {}

    def explain(self, entry: Entry) -> Refusal | None:
        """None for a job that is running."""
        cluster, rehearsal = self._cluster, self.rehearsal
        if entry.activity:
            return _not_running(cluster, entry)
        if entry.barrier and (entry.barrier.never or entry.job.blocked):
            return entry.barrier
        if not cluster.placer.feasible(entry):
            key = (
                entry.shape,
                entry.standing.kind,
                entry.wclimit if cluster.planner.fences.all else 0,
            )
            if key not in self._known:
                self._known[key] = impossibility(cluster, entry)
            if self._known[key].never or not entry.barrier:
                return self._known[key]
        if refusal := entry.barrier or timed_barrier(
            entry, cluster.marks.get(entry.job.id), self.now
        ):
            return refusal
        if cluster.queue.get(entry, queue.READY_AT) > self.now:
            return Refusal(
                "settling", "it was seen to end or told to, so its manager's next reports decide"
            )
        objection = rehearsal.rules.objection(entry, hard=True)
        if refusal := (objection and objection.refusal()) or rehearsal.eligibility.refusal(entry):
            return refusal
        if self._standstill and (
            entry in rehearsal.started or self._standstill.rule != "test mode"
        ):
            return self._standstill
        if entry in rehearsal.started:
            return Refusal("ready", "nothing is in its way: it starts in the next pass")
        if victims := rehearsal.preempting.get(entry):
            names = ", ".join(victim.job.id for victim in victims[:5]) + ", ..." * (
                len(victims) > 5
            )
            return Refusal(
                "preempting", f"it waits for the jobs that it preempts to make way: {names}"
            )
        if (booking := rehearsal.reserved.get(entry)) is not None:
            refusal = self._unplaced(entry)
            wait = format_duration(booking.start - self.now)
            return Refusal(refusal.rule, f"{refusal.text}; it has a reservation to start in {wait}")
        refusal = self._remembered(entry)
        if cluster.site.throttle.has_soft and (
            soft := rehearsal.rules.objection(entry, hard=False)
        ):
            over = soft.refusal()
            return Refusal(
                over.rule, f"{over.text}; it may still use idle nodes, but {refusal.text}"
            )
        return refusal

    def _remembered(self, entry: Entry) -> Refusal:
        cluster, standing = self._cluster, entry.standing
        if cluster.site.plugins.node_choices or standing.profile.limits.node_caps:
            return self._unplaced(entry)
        span = cluster.planner.shortest_alike(entry.wclimit, standing.access)
        timed = standing.confined_to is not None or cluster.planner.fences.all
        key = (entry.shape, standing.kind, standing.lane_number, entry.wclimit if timed else span)
        if key not in self._known:
            self._known[key] = self._unplaced(entry)
        return self._known[key]

    def _unplaced(self, entry: Entry) -> Refusal:
        """Add the obstacles one by one, and name the first that is too much."""
        cluster, now, end = self._cluster, self.now, self.now + entry.wclimit
        placer, planner = cluster.placer, cluster.planner
        zones = [zone for zone in placer.lasting_zones(entry) if zone.not_before <= now]
        if not zones:
            opens = min(zone.not_before for zone in placer.lasting_zones(entry))
            return Refusal(
                "reservation", f"its reservation begins in {format_duration(opens - now)}"
            )
        idle = Attempt(entry, now, planner.free)
        if entry.shape.procs > self.rehearsal.free_before or not placer.place(idle):
            if idle.vetoed:
                return Refusal("plugin", "a node choice plugin rules out the nodes that have room")
            ever = planner.lasting(entry.wclimit, entry.standing.access)[PROCS] > 0
            rule, text = lack(cluster, placer, idle, [zone.nodes & ever for zone in zones], "free")
            row = cluster.table.resources.get(rule, PROCS)
            outside = planner.outside[row].compress(suitable(cluster, entry)).any()
            return Refusal(
                rule,
                text + "; the manager reports more in use there than jobs hold" * bool(outside),
            )
        if not placer.place(Attempt(entry, now, planner.unheld(now, end))) and (
            held := self._held(entry)
        ):
            return held
        allocation, attempt = self.rehearsal.find(entry, hard=True)
        if attempt.throttled:
            cap, more = attempt.throttled
            return cap.refusal(more, cap.meter.used(NODE, now), cap.hard)
        if allocation:
            return self._out_of_turn(entry)
        shared = Refusal("node access", "the nodes with room hold another user's jobs (SINGLEUSER)")
        return in_the_way(cluster, entry) or shared

    def _held(self, entry: Entry) -> Refusal | None:
        planner, end = self._cluster.planner, self.now + entry.wclimit
        wanted = suitable(self._cluster, entry) & (planner.free[PROCS] > 0)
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
        ahead = [
            turns.closed[p] for p in turns.partitions(entry.standing.lane) if p in turns.closed
        ]
        if self.rehearsal.started or not ahead:
            return Refusal("priority", "the idle nodes go to jobs ahead of it")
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
            return Refusal(
                "preempted",
                "it was suspended for a preemptor, and resumes when its processors are free",
            )
        return Refusal("suspended", "it was suspended, and stays so until someone resumes it")
    if activity.outcome is Status.UNKNOWN:
        text = "it may have started; its nodes stay booked until its manager's reports settle that"
        return Refusal("unknown start", text)
    if not activity.run.confirmed:
        return Refusal("starting", "it has been started, and its manager has yet to report that")
    return None
