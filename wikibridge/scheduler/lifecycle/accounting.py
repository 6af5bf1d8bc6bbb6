"""What started jobs hold: in the planner, under their limits and in fairshare."""

from wikibridge.scheduler.arrays import FOREVER
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.planner.planner import Booking, Pieces
from wikibridge.scheduler.policy.limits import Use
from wikibridge.scheduler.site import Site
from wikibridge.scheduler.state.jobs import Entry
from wikibridge.scheduler.state.nodes import NodeTable

_KEPT_WHILE_SUSPENDED = ("memory", "disk", "swap", "gres:")


class Books:
    """For one manager. To change a run, detach it and attach it again."""

    def __init__(self, manager: str, site: Site, table: NodeTable) -> None:
        self._manager, self._site, self._table = manager, site, table
        self.next_deadline = FOREVER
        """No started job needs attention before this."""

    def attach(self, entry: Entry, since: int) -> None:
        activity, profile = entry.activity, entry.standing.profile
        assert activity
        pieces, end, run = self.pieces_of(entry), entry.end, activity.run
        procs = sum([amounts[PROCS] for amounts in pieces.values()]) or entry.shape.procs
        activity.procs = procs
        if run.suspended_since:
            pieces = self.split_by_suspension(pieces)[0]
        until = FOREVER if run.suspended_since else end
        activity.booking = Booking(entry.job.id, run.start, until, pieces, entry.standing.access)
        self._table.planner.book(activity.booking)
        self.next_deadline = min(self.next_deadline, end)
        if profile.limits.meters:
            asked, nodes, memory, _, _ = entry.shape.totals
            # As in Maui, whole nodes count against MAXPROC once the job is seen to hold them.
            held = max(procs, asked) if run.confirmed else asked
            sums = (1, held, nodes, held * end, self.equivalents(entry), end, memory)
            activity.counted = Use(sums, self._manager, tuple(pieces))
            profile.limits.count(activity.counted, 1)
        policy = self._site.settings.fairshare.policy
        if policy.startswith("DEDICATED") and not (run.suspended_since or activity.charged):
            by_procs = policy == "DEDICATEDPS"
            activity.rate = procs if by_procs else max(procs, self.equivalents(entry))
            self._site.fairshare.change(profile, activity.rate, since)

    def detach(self, entry: Entry, until: int) -> None:
        activity, profile = entry.activity, entry.standing.profile
        assert activity
        if activity.booking:
            self._table.planner.release(activity.booking)
        if activity.counted:
            profile.limits.count(activity.counted, -1)
        if activity.rate:
            self._site.fairshare.change(profile, -activity.rate, until)
        activity.booking, activity.counted, activity.rate = None, None, 0

    def pieces_of(self, entry: Entry) -> Pieces:
        """What a started job takes while it runs, on those of its nodes that are known."""
        assert entry.activity
        table, index, last = self._table, self._table.index, len(entry.shape.needs) - 1
        shares = [share for share in entry.activity.run.placement if share.node in index]
        allocation = [(min(s.request, last), index[s.node], s.tasks) for s in shares]
        pieces = entry.shape.pieces(allocation, table.planner.capacity)
        for share in shares:
            if share.procs or share.memory:
                amounts = pieces[index[share.node]]
                amounts[PROCS] = max(amounts[PROCS], share.procs)
                if share.memory:
                    amounts[table.row("memory")] = share.memory
        return pieces

    def split_by_suspension(self, pieces: Pieces) -> tuple[Pieces, Pieces]:
        """What a suspended job keeps, and what it gives up."""
        resources = self._table.resources.items()
        stays = {row for name, row in resources if name.startswith(_KEPT_WHILE_SUSPENDED)}
        kept: Pieces = {node: {} for node in pieces}
        freed: Pieces = {node: {} for node in pieces}
        for node, amounts in pieces.items():
            for row, amount in amounts.items():
                (kept if row in stays else freed)[node][row] = amount
        return kept, freed

    def equivalents(self, entry: Entry) -> float:
        """Its largest share of any of the cluster's resources, in processors."""
        procs, _, memory, disk, swap = entry.shape.totals
        per_memory, per_disk, per_swap = self._table.procs_per_unit
        return max(procs, memory * per_memory, disk * per_disk, swap * per_swap)

    def amounts(self, entry: Entry) -> tuple[float, ...]:
        """What starting a job would add to each metric of a limit."""
        (procs, nodes, memory, _, _), wclimit = entry.shape.totals, entry.wclimit
        return 1, procs, nodes, procs * wclimit, self.equivalents(entry), wclimit, memory
