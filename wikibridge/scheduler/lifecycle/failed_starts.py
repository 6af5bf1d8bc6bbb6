"""What follows a refused start: the job is set aside, and a node that keeps failing is rested."""

from collections.abc import Collection

from wikibridge.model import Outcome, Placement
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.state.jobs import Entry
from wikibridge.score import FAILURE, SUCCESS, Score

_LONGEST_RETRY = 300
_MOST_AVOIDED = 1024
_SUSPECT_AFTER = 3


class Deferrals:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.node_scores: dict[str, Score] = {}
        self._refused_in_a_row: dict[str, None] = {}

    def refused(self, entry: Entry, placement: Placement, outcome: Outcome) -> None:
        cluster = self._cluster
        now, settings, marks = cluster.now, cluster.site.settings.jobs, cluster.marks_of(entry)
        names = [share.node for share in placement]
        refusals, deferrals, holds = marks.refusals + 1, marks.deferrals, marks.holds
        message = f"its resource manager refused to start it: {outcome.message}"
        longest = min(settings.defer_time or _LONGEST_RETRY, _LONGEST_RETRY)
        wait, hold_message = min(2 ** min(refusals - 1, 16), longest), marks.hold_message
        if not outcome.passing and settings.defer_time and refusals >= settings.defer_start_count:
            wait, deferrals = settings.defer_time, deferrals + 1
            if deferrals > settings.defer_count:
                wait, holds = 0, holds | {"batch"}
                hold_message = f"after {deferrals} deferrals, {message}"
        cluster.mark(
            entry,
            holds=holds,
            hold_message=hold_message,
            deferred_until=now + wait,
            defer_message=message,
            deferrals=deferrals,
            refusals=refusals,
            refused_nodes=tuple(dict.fromkeys([*names, *marks.refused_nodes]))[:_MOST_AVOIDED],
        )
        event = "job deferred" if wait else "job held"
        cluster.site.note(event, cluster.name, entry.job.id, seconds=wait, cause=outcome.message)
        self._refused_in_a_row[entry.job.id] = None
        if not outcome.passing:
            self._blame(names)

    def forget(self, job: str) -> None:
        self._refused_in_a_row.pop(job, None)

    def _blame(self, names: list[str]) -> None:
        cluster, resting = self._cluster, []
        for name in names:
            score = self.node_scores.setdefault(name, Score())
            score.add(FAILURE)
            score.last_used = cluster.now
            if score.rest >= 1 and name in cluster.table.index:
                cluster.calendar.rests[cluster.table.index[name]] = int(score.rests_until)
                cluster.calendar.invalidate()
                resting.append(name)
        if resting:
            self.lift(resting, only_first=True)

    def started(self, job: str, placement: Placement) -> None:
        for share in placement if self.node_scores else ():
            if score := self.node_scores.get(share.node):
                score.add(SUCCESS - FAILURE)
                if score.value >= 0:
                    del self.node_scores[share.node]
        if self._refused_in_a_row:
            suspects, self._refused_in_a_row = self._refused_in_a_row, {}
            # Job after job failed and now one starts: the fault was not theirs, and is over.
            for other in suspects if len(suspects) >= _SUSPECT_AFTER else ():
                if self._cluster.marks.get(other) and self._cluster.marks[other].deferrals <= 1:
                    self._lift(other)

    def lift(self, nodes: Collection[str] | None = None, only_first: bool = False) -> None:
        """Give another chance to the jobs that were refused on these nodes, or to all."""
        suspects = set(nodes or ())
        for job, marks in list(self._cluster.marks.items()):
            blameless = nodes is None or not suspects.isdisjoint(marks.refused_nodes)
            if blameless and (not only_first or marks.deferrals <= 1):
                self._lift(job)

    def _lift(self, job: str) -> None:
        cluster = self._cluster
        if (entry := cluster.entries.get(job)) and cluster.marks[job].deferred_until > cluster.now:
            cluster.mark(entry, deferred_until=0)
