"""Looks at the manager, and has every judge compare what it sees with the model."""

from collections.abc import Awaitable, Callable, Sequence

import trio

from wikibridge.conformance.behaviour.bystanders import BystanderJudge
from wikibridge.conformance.behaviour.history import History, Step
from wikibridge.conformance.behaviour.jobs import Blame, JobJudge, Subject
from wikibridge.conformance.behaviour.nodes import NodeJudge
from wikibridge.conformance.behaviour.pushes import PushJudge
from wikibridge.conformance.behaviour.stamps import StampJudge
from wikibridge.conformance.behaviour.views import Views
from wikibridge.conformance.checks import Check
from wikibridge.conformance.cluster import Poll
from wikibridge.conformance.listings import ListingChecker
from wikibridge.conformance.peer import Peer
from wikibridge.protocol.dialects import Dialect
from wikibridge.protocol.fields import JOB_FIELDS, NODE_FIELDS
from wikibridge.protocol.messages import GetNodes

FIRST_PUSH_SECONDS = 0.2
PUSH_SECONDS = 1


def views_of(
    peer: Peer, checker: ListingChecker, history: History, feared: Dialect
) -> tuple[Views, Views]:
    """The views of the nodes and of the jobs, which avoid the hazards of `feared`."""
    nodes = Views(NODE_FIELDS, peer, checker, history, feared.hazard(GetNodes(0, ("",))))
    return nodes, Views(JOB_FIELDS, peer, checker, history, "")


class Observer:
    def __init__(
        self,
        peer: Peer,
        take_poll: Callable[[], Awaitable[Poll]],
        first: Poll,
        subjects: Sequence[Subject],
        history: History,
        views: tuple[Views, Views],
        *,
        slurm: bool,
        polls_only: bool,
    ) -> None:
        self.poll = first
        """The latest."""
        self.nodes = NodeJudge(history, first, subjects, peer.timeout)
        self._peer, self._take_poll, self._subjects = peer, take_poll, subjects
        self._views, self.polls_only = views, polls_only
        self._pushes = [PushJudge(each, peer, history) for each in views]
        self._stamps = [] if polls_only else [StampJudge(each.table, history) for each in views]
        self._jobs = JobJudge(history, slurm=slurm, tells_time=peer.tells_time)
        named = {subject.job.id for subject in subjects}
        self._bystanders = BystanderJudge(history, first, named, self._pushes[1].told_of_end)
        self._asked_at = 0, 0
        self._pushes_before = 0

    def earliest(self) -> int:
        """A time that the manager's clock has certainly reached."""
        return self._views[1].earliest()

    async def look(self, blame: Blame | None = None) -> None:
        """Take a full listing and judge it. `blame` is the step just taken. Raises BreachError."""
        asked_before = self._asked_at
        self._asked_at = self._views[0].earliest(), self._views[1].earliest()
        self._pushes_before = len(self._peer.pushes)
        earlier, poll = self.poll, await self._take_poll()
        self.poll = poll
        for views, pushes, listing in zip(self._views, self._pushes, poll.listings, strict=True):
            views.learn_clock(listing)
            pushes.see(listing)
        now = int(self._peer.clock())
        for subject in self._subjects:
            if not subject.lost:
                self._jobs.judge(subject, poll.job_listing.get(subject.job.id), now, blame)
        listings = zip(self._stamps, earlier.listings, asked_before, poll.listings, strict=False)
        for stamps, old, asked_at, new in listings:
            stamps.judge(old, asked_at, new, blame)
        self._bystanders.judge(poll, blame, now)
        self.nodes.judge(poll, blame)

    async def compare_views(self, job: str, *, thorough: bool) -> None:
        """Hold the other queries to the latest listing, asking first for this job and its nodes."""
        if self.polls_only:
            return
        jobs = dict.fromkeys([job, *(subject.job.id for subject in self._subjects)])
        placed = (self.poll.jobs[name].placement for name in jobs if name in self.poll.jobs)
        nodes = dict.fromkeys(share.node for placement in placed for share in placement)
        for views, listing, ids in zip(self._views, self.poll.listings, (nodes, jobs), strict=True):
            await views.compare(listing, ids, thorough=thorough)

    def mark(self, move: tuple[Check, Step] | None) -> None:
        """Close the account of the last move, and count changes from the latest listing."""
        tables = zip(self._views, self._pushes, self.poll.listings, self._asked_at, strict=True)
        moved = [subject for subject in self._subjects if move and subject.job.id == move[1].job]
        nodes = {share.node for subject in moved for share in subject.last_placement}
        for views, pushes, listing, asked_at in tables:
            touched = {s.job.id for s in moved} if views.table is JOB_FIELDS else nodes
            pushes.judge(self._pushes_before, move, touched)
            views.mark(listing, asked_at)

    async def await_push(self, job: str) -> None:
        """Give a push time to come: a manager need not push what a listing has already told."""
        pushes = self._pushes[1]
        with trio.move_on_after(PUSH_SECONDS if pushes.usual else FIRST_PUSH_SECONDS):
            while self._peer.can_push and not pushes.has(job):
                await trio.sleep(0.01)

    def reconnected(self) -> None:
        for pushes in self._pushes:
            pushes.reconnected()

    def conclude(self) -> None:
        self._bystanders.conclude()
        for pushes in self._pushes:
            pushes.conclude()
