"""Why a job waits, found by asking the rules that decide."""

from collections.abc import Hashable

from msgspec.structs import replace

from wikibridge.scheduler.arrays import Mask
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle.cycle import Cycle
from wikibridge.scheduler.cycle.effects import DryEffects
from wikibridge.scheduler.cycle.rules import hopeless, quota_refusal
from wikibridge.scheduler.placement.patience import patient_until
from wikibridge.scheduler.placement.placer import Attempt
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.policy.barriers import timed_barrier
from wikibridge.scheduler.queries.shortage import impossibility, in_the_way, lack, lasting_obstacle
from wikibridge.scheduler.results import Refusal
from wikibridge.scheduler.state.jobs import JobRecord, RunState
from wikibridge.text import format_duration

_JOBS_AHEAD = Refusal(
    "priority", "jobs ahead of it take the free nodes, or what is left of a limit"
)
SETTLING = Refusal("settling", "it may have ended or been cancelled; its manager has yet to say")
_VETOED = Refusal("plugin", "a plugin rules out the nodes on which it would fit")
_STRANGERS = Refusal("node access", "the nodes that it fits run another user's jobs (SINGLEUSER)")


class Explainer:
    """A dry run of the next cycle, and the snapshot on which it ran."""

    def __init__(self, cluster: Cluster, standstill: Refusal | None) -> None:
        self.dry_run = Cycle(DryEffects(cluster), cluster.policy, cluster.ready_jobs()).run()
        self.snapshot = self.dry_run.cluster
        self._standstill, self.now = standstill, cluster.now
        self._impossible: dict[Hashable, Refusal] = {}
        self._known: dict[Hashable, Refusal] = {}

    def explain(self, record: JobRecord) -> Refusal | None:
        """None for a job that is running."""
        if record.run:
            return _not_running(self.snapshot, record)
        if record in self.dry_run.started:
            ready = Refusal("ready", "nothing is in its way: it starts in the next cycle")
            return self._standstill or ready
        if refusal := self._not_considered(record):
            return refusal
        if self._standstill and self._standstill.rule != "test mode":
            return self._standstill
        refusal = self._not_placed(record)
        if cause := self.dry_run.preemptions.in_vain.get(record):
            return replace(refusal, text=f"{refusal.text}; it preempts nobody, since {cause}")
        return refusal

    def _not_considered(self, record: JobRecord) -> Refusal | None:
        """What would keep the job waiting even on an empty cluster. The most lasting goes first."""
        cluster, dry_run = self.snapshot, self.dry_run
        if record.barrier and (record.barrier.never or record.job.blocked):
            return record.barrier
        if not cluster.placer.feasible(record):
            length = record.wclimit if cluster.planner.windows.all else 0
            if (key := (record.shape, record.context.kind, length)) not in self._impossible:
                self._impossible[key] = self._with_notes(record, impossibility(cluster, record))
            if self._impossible[key].never or not record.barrier:
                return self._impossible[key]
        overrides = cluster.overrides.get(record.job.id)
        if refusal := record.barrier or timed_barrier(record, overrides, self.now):
            return refusal
        if cluster.settles_at(record) > self.now:
            return SETTLING
        if objection := dry_run.rules.objection(record, hard=True):
            return hopeless(cluster, record) or objection.refusal()
        if refusal := dry_run.eligibility.refusal(record) or dry_run.refused_after_move.get(record):
            return refusal
        objection = None if record in dry_run.reserved else dry_run.overtaking.objection(record)
        return objection.refusal() if objection else None

    def _not_placed(self, record: JobRecord) -> Refusal:
        dry_run = self.dry_run
        if record in dry_run.preemptions.claims:
            if not (victims := dry_run.preemptions.awaited(record)):
                text = "the jobs that it preempted have left, but their nodes are not free yet"
                return Refusal("preempting", text)
            names = ", ".join(victim.job.id for victim in victims[:5])
            more = ", ..." if len(victims) > 5 else ""
            text = f"it waits for the jobs that it preempts to make way: {names}{more}"
            return Refusal("preempting", text)
        if (booking := dry_run.reserved.get(record)) is not None:
            refusal, wait = self._unplaced(record), format_duration(booking.start - self.now)
            return Refusal(refusal.rule, f"{refusal.text}; it has a reservation to start in {wait}")
        refusal = self._remembered(record)
        has_soft = self.snapshot.intake.profiles.has_soft
        if has_soft and (soft := dry_run.rules.objection(record, hard=False)):
            over = soft.refusal()
            text = f"{over.text}; it may still use idle nodes, but {refusal.text}"
            return Refusal(over.rule, text)
        return refusal

    def _remembered(self, record: JobRecord) -> Refusal:
        cluster, context = self.snapshot, record.context
        limits = context.profile.limits
        if record.job.switch_wait or cluster.policy.plugins.choose_nodes or limits.node_caps:
            return self._unplaced(record)
        span = cluster.planner.shortest_alike(record.duration, record.wclimit, context.access)
        timed = context.confined_to is not None or cluster.planner.windows.all
        whose = context if limits.gres_caps and record.shape.gres else context.kind
        length, patient = record.wclimit if timed else 0, patient_until(cluster.placer, record) > 0
        key = (record.shape, whose, length, span, record.job.quotas, patient)
        if key not in self._known:
            self._known[key] = self._unplaced(record)
        return self._known[key]

    def _unplaced(self, record: JobRecord) -> Refusal:
        """Add the obstacles one by one, and name the first that is too much."""
        cluster, now, end = self.snapshot, self.now, self.now + record.duration
        placer, planner = cluster.placer, cluster.planner
        if (opens := min(zone.not_before for zone in placer.lasting_zones(record))) > now:
            wait = format_duration(opens - now)
            return Refusal("reservation", f"its reservation begins in {wait}")
        if short := planner.quotas.shortage(record.job.quotas, now, now, end):
            return quota_refusal(*short, planner.quotas.used.get(short[0].name, 0))
        ever = planner.lasting(record.wclimit, record.context.access)[PROCS] > 0
        idle = Attempt(record, now, planner.free, only=ever)
        if record.shape.procs > self.dry_run.free_before or not placer.place(idle):
            if idle.held_out:
                return idle.held_out
            return _VETOED if idle.vetoed else self._with_notes(record, self._busy(idle, ever))
        unreserved = placer.place(Attempt(record, now, planner.unreserved(now, end), only=ever))
        if not unreserved and (delay := self._delays_another(record)):
            return delay
        allocation, attempt = self.dry_run.find(record, hard=True)
        if attempt.throttled and not attempt.held_out:
            cap, more = attempt.throttled
            refusal = cap.refusal(more, cluster.accounting.used(cap), cap.hard)
            if refusal.never:
                # Other nodes may do once they are free.
                return Refusal(refusal.rule, f"on the nodes that are free, {refusal.text}")
            return refusal
        if allocation:
            return self._out_of_turn(record)
        if attempt.held_out:
            return attempt.held_out
        if not unreserved and self.dry_run.decisions:
            return _JOBS_AHEAD
        if reserved := in_the_way(cluster, record):
            return reserved
        return _STRANGERS if unreserved else _VETOED if attempt.vetoed else _JOBS_AHEAD

    def _with_notes(self, record: JobRecord, refusal: Refusal) -> Refusal:
        """A manager that adds nodes on demand says in their notes why it offers no more."""
        cluster = self.snapshot
        if not cluster.capabilities.elastic:
            return refusal
        suited = cluster.placer.suited(record.shape.needs[0].match).nonzero()[0].tolist()
        notes = dict.fromkeys(filter(None, (cluster.table.nodes[node].note for node in suited)))
        return replace(refusal, text="; ".join([refusal.text, *list(notes)[:3]]))

    def _busy(self, idle: Attempt, ever: Mask) -> Refusal:
        """`ever` leaves out the nodes that are closed to the job for good."""
        cluster, record = self.snapshot, idle.record
        placer, planner = cluster.placer, cluster.planner
        within = [z.nodes & ever for z in placer.lasting_zones(record) if z.not_before <= self.now]
        rule, text = lack(cluster, placer, idle, within, "free")
        row = cluster.table.resources.get(rule, PROCS)
        if planner.outside[row].compress(placer.suitable(record)).any():
            text += "; the manager reports more in use there than its jobs asked for"
        if not ever.all() and placer.place(Attempt(record, self.now, planner.free)):
            if reserved := lasting_obstacle(cluster, record, placer):
                text += f"; {reserved.text}"
        return Refusal(rule, text)

    def _delays_another(self, record: JobRecord) -> Refusal | None:
        planner, end = self.snapshot.planner, self.now + record.duration
        wanted = self.snapshot.placer.suitable(record) & (planner.free[PROCS] > 0)
        bites = planner.unreserved(self.now, end) < planner.free
        nodes = set((wanted & bites.any(axis=0)).nonzero()[0].tolist())
        reservations = [
            h for h in planner.job_reservations if h.start < end and not nodes.isdisjoint(h.pieces)
        ]
        others = [each for each in reservations if each.label != record.job.id]
        if not others:
            return None
        first = min(others, key=lambda each: each.start)
        wait = format_duration(first.start - self.now)
        text = f"it would delay job {first.label}, for which the idle nodes are reserved in {wait}"
        return Refusal("priority reservation", f"{text}, and its time limit is longer")

    def _out_of_turn(self, record: JobRecord) -> Refusal:
        policy, budget = self.snapshot.policy, self.dry_run.budget
        partitions = budget.partitions(record.context.queue_class)
        ahead = [budget.closed[name] for name in partitions if name in budget.closed]
        if self.dry_run.decisions or not ahead:
            return _JOBS_AHEAD
        behind = f"it fits, but job {ahead[0].job.id} is ahead of it and"
        if not any(policy.within(name).backfills for name in partitions):
            return Refusal("BACKFILLPOLICY", f"{behind} BACKFILLPOLICY is NONE")
        if not record.context.queue_class.backfills:
            return Refusal("NOBF", f"{behind} it has the NOBF flag")
        if policy.backfill_depth:
            return Refusal("BACKFILLDEPTH", f"{behind} BACKFILLDEPTH is {policy.backfill_depth}")
        return Refusal("plugin", f"{behind} the backfill plugin did not choose it")


def _not_running(cluster: Cluster, record: JobRecord) -> Refusal | None:
    run = record.run
    assert run
    if run.state is RunState.MISSING:
        text = "its manager has stopped listing it; it keeps its nodes until its end is confirmed"
        return Refusal("missing", text)
    if run.stored.suspended_since:
        if cluster.overrides_of(record).preempted:
            text = "it was suspended for a preemptor, and resumes when its processors are free"
            return Refusal("preempted", text)
        return Refusal("suspended", "it was suspended, and stays so until someone resumes it")
    if run.state is RunState.UNCONFIRMED:
        text = "it may have started, but its manager did not answer; it keeps its nodes meanwhile"
        return Refusal("unknown start", text)
    if run.state is RunState.DECIDED:
        return Refusal("starting", "its start is about to be sent")
    if not run.stored.confirmed:
        return Refusal("starting", "it has been started, and its manager has yet to report that")
    return None
