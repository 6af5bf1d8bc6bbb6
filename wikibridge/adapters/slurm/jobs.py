"""One record of Slurm's as a `Job`, with the ways in which it might run."""

import re
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from wikibridge.adapters.slurm.accounting import quotas_of
from wikibridge.adapters.slurm.admission import Admission
from wikibridge.adapters.slurm.allocation import booking
from wikibridge.adapters.slurm.choices import Access, Choice, Terms, list_choices
from wikibridge.adapters.slurm.cluster import Rules
from wikibridge.adapters.slurm.gate import Gate
from wikibridge.adapters.slurm.ordering import own_nice
from wikibridge.adapters.slurm.original_request import OriginalRequest, original_request, queue_time
from wikibridge.adapters.slurm.records import JobRecord
from wikibridge.adapters.slurm.requests import Need, count_tasks, spreads
from wikibridge.adapters.slurm.text import read_licences, read_tres, words
from wikibridge.model import Counts, Job, JobState, Quota, Request
from wikibridge.protocol.errors import RemoteProtocolError
from wikibridge.protocol.limits import MAX_COUNT, MAX_DURATION

_HOLDS = {
    "JobHeldUser": "its owner has held it in Slurm",
    "JobHeldAdmin": "an administrator has held it in Slurm",
}
_BLOCKER = re.compile(r"Assoc|QOS|Max|Invalid|Account|BadConstraints|FrontEnd|Fed")
_PLANNED = re.compile(
    r"(Grp|Max)(Jobs|Cpu|Mem|Memory|GRES|License|Billing)(Per(User|Account))?(Limit)?$"
)
"""The reasons for limits that the scheduler counts by itself, as quotas."""
_MOST_CACHED = 20_000
_RESTARTABLE, _RUNS_ONCE = frozenset({"RESTARTABLE"}), frozenset({"NOREQUEUE"})


class ListedJob(Struct, gc=False):
    record: JobRecord
    job: Job
    """Of a waiting job, all that does not depend on its choice."""
    choices: tuple[Choice, ...] = ()


def licence_quota(name: str, reservation: str = "") -> str:
    return f"licence {name}" + (reservation and f" in reservation {reservation}")


def array_quota(record: JobRecord) -> str:
    return f"the limit on running tasks of array {record.array}"


class Translator:
    """Serves for as long as the rules stay the same. `quotas` collects those that jobs name."""

    def __init__(self, rules: Rules, gate: Gate) -> None:
        self.rules = rules
        self.quotas: dict[str, Quota] = {}
        self._gate = gate
        self._admission = Admission(rules)
        self._choices: dict[tuple[Terms, ...], tuple[Choice, ...]] = {}

    def entry(
        self, record: JobRecord, followers: Sequence[JobRecord] = (), *, excused: bool = False
    ) -> ListedJob:
        """`followers` are the other components of a heterogeneous job that waits.

        An `excused` job is one that Slurm has let past its partition's limits.
        """
        own, state = original_request(record), record.phase
        job = Job(
            id=record.id,
            state=state or JobState.HOLD,
            user=record.user,
            group=record.group,
            wclimit=record.time_limit,
            queue_time=queue_time(record),
            account=record.account,
            qos=record.qos,
            name=record.name,
            end_date=record.deadline,
            flags=_RESTARTABLE if record.requeues and record.batch else _RUNS_ONCE,
            attempts=record.restarts,
            nice=own_nice(record),
        )
        if state is None:
            return ListedJob(record, replace(job, blocked=f"its state in Slurm is {record.state}"))
        if not record.waits:
            return ListedJob(record, self._started(record, own, job))
        try:
            choices, refusal = self._list_choices(record, own, excused)
            if followers:
                choices = (self._join(choices[0], followers),)
        except RemoteProtocolError as error:
            choices, refusal = (), f"its request cannot be read: {error}"
        wait = _slurm_wait(record)
        later = record.eligible_time if record.eligible_time > record.submit_time else 0
        state = JobState.HOLD if wait else JobState.IDLE
        return ListedJob(
            record, replace(job, state=state, blocked=wait or refusal, start_date=later), choices
        )

    def offer(self, entry: ListedJob, choice: Choice) -> Job:
        """The waiting job, as it would run under a choice."""
        record, job = entry.record, entry.job
        wclimit, longest = job.wclimit, self._admission.partition(record, choice.partition).max_time
        # Slurm cuts a limit down only if --time-min lets it.
        if longest and (not wclimit or 0 < record.least_time <= longest < wclimit):
            wclimit = longest
        procs = sum(request.tasks * request.procs for request in choice.requests)
        tres = read_tres(record.ask.tres) if self.rules.accounting.associations else {}
        tres["cpu"] = max(tres.get("cpu", 0), procs)
        return replace(
            job,
            requests=choice.requests,
            wclimit=wclimit,
            job_class=choice.partition,
            class_slots=choice.requests[0].procs,
            reservation=choice.reservation,
            node_access=choice.access,
            switches=choice.switches,
            switch_wait=original_request(record).switch_wait if choice.switches else 0,
            prefer=choice.prefer,
            quotas=self._quotas(record, choice.partition, choice.licences, tres),
        )

    def _started(self, record: JobRecord, own: OriginalRequest, job: Job) -> Job:
        partition, details = record.partition.partition(",")[0], record.details
        need = self._need(record, own, partition)
        if count_tasks(need) * record.ask.cpus_per_task > MAX_COUNT:
            asked: tuple[Request, ...] = (Request(),)
        else:
            asked = next(each for each in spreads(need) if not each.optional).requests
        request = replace(asked[0], tasks=sum(each.tasks for each in asked))
        requests, placement = booking(record, request)
        ran = bool(record.nodes) or not job.state.finished
        licences = self._gate.held_licences(record).partition("|")[0]
        # suspend_time is the last suspension or resumption.
        paused = details.suspend_time - record.start_time - details.run_before_suspend
        return replace(
            job,
            requests=requests,
            job_class=partition,
            class_slots=request.procs,
            reservation=self._admission.reservations(record)[0] if record.reservation else "",
            node_access=self._access(record, partition),
            start_time=record.start_time if ran else 0,
            placement=placement,
            suspended_for=max(paused, 0),
            completion_time=record.end_time if job.state.finished else 0,
            exit_code=record.exit_code if job.state.finished and ran else None,
            quotas=self._quotas(record, partition, licences, read_tres(record.ask.tres)),
        )

    def _list_choices(
        self, record: JobRecord, own: OriginalRequest, excused: bool = False
    ) -> tuple[tuple[Choice, ...], str]:
        """Return its choices, and why Slurm would take none of them, if so."""
        names = words(own.partition) or ("",)
        refusals = {name: self._admission.refusal(record, name, own.fewest) for name in names}
        admitted = [name for name in names if not refusals[name]]
        refusal = ""
        if not admitted:
            up = [name for name in names if self._admission.partition(record, name).starts_jobs]
            admitted = up[:1] or [names[0]]
            refusal = refusals[admitted[0]]
            if up and excused and not self._admission.unreadable(record, up[0]):
                # Slurm tests a job's TRES only once it has nodes, so of those it has said nothing.
                refusal = self._admission.excess(replace(record, time_limit=0, least_time=0), up[0])
        elif len(admitted) == len(names):
            refusal = self._slurm_limit(record)
        terms = tuple(self._terms(record, own, name) for name in admitted)
        if count_tasks(terms[0].need) * record.ask.cpus_per_task > MAX_COUNT:
            raise RemoteProtocolError(f"it asks for over {MAX_COUNT} CPUs")
        if (choices := self._choices.get(terms)) is None:
            if len(self._choices) >= _MOST_CACHED:
                self._choices.clear()
            choices = tuple(choice for each in terms for choice in list_choices(each, self.rules))
            exact = tuple(choice for choice in choices if not choice.approximate)
            choices = self._choices[terms] = exact or choices
        return choices, refusal or self._lacks_licences(terms[0].licences)

    def _join(self, leader: Choice, followers: Sequence[JobRecord]) -> Choice:
        """One choice for all the components in the leader's partition, each on nodes of its own."""
        others = (self._list_choices(each, original_request(each))[0][-1] for each in followers)
        parts = [leader, *(each for each in others if each.partition == leader.partition)]
        requests = (
            replace(request, nodes=1, more_nodes=request.tasks) if not request.nodes else request
            for part in parts
            for request in part.requests
        )
        return replace(leader, requests=tuple(requests), optional=False, approximate=True)

    def _need(self, record: JobRecord, own: OriginalRequest, name: str) -> Need:
        partition, details = self._admission.partition(record, name), record.details
        most = min(own.most or partition.max_nodes, partition.max_nodes or own.most)
        fewest = max(own.fewest, partition.min_nodes)
        return Need(
            record.ask,
            details.asked_tres or record.ask.tres,
            fewest,
            most and max(most, fewest),
            own.most > own.fewest,
            details.memory_per_cpu,
            self.rules.config.counts_memory,
            self.rules.threads.get(name, 1),
        )

    def _terms(self, record: JobRecord, own: OriginalRequest, partition: str) -> Terms:
        reservations = self._admission.reservations(record)
        magnetic = len(reservations) > 1 and not record.reservation
        return Terms(
            partition,
            self._need(record, own, partition),
            own.nodes,
            own.excluded,
            self._access(record, partition),
            reservations,
            self._gate.own_licences(record),
            (record.time_limit or MAX_DURATION) if magnetic else 0,
            own.prefer,
        )

    def _access(self, record: JobRecord, partition: str) -> Access:
        kinds = {record.details.exclusive, self._admission.partition(record, partition).exclusive}
        if self.rules.config.whole_nodes or kinds & {"NODE", "TOPO"}:
            return "SINGLEJOB"
        return "SINGLEUSER" if kinds & {"USER", "MCS"} else ""

    def _slurm_limit(self, record: JobRecord) -> str:
        reason, rules = record.reason, self.rules
        if not _BLOCKER.match(reason) or (rules.accounting.qos and _PLANNED.search(reason)):
            return ""
        # Without a database, 23.11 says this of every job, and its backfill starts them anyway.
        if reason == "InvalidAccount" and not rules.config.has_database:
            return ""
        return f"Slurm will not start it: {reason}"

    def _lacks_licences(self, licences: str) -> str:
        """Slurm has checked all licences but alternatives."""
        known = self.rules.site.licences
        if "|" in licences and not any(
            name in known for name in read_licences(licences.replace("|", ","))
        ):
            return f"Slurm has none of the licences {licences}"
        return ""

    def _quotas(
        self, record: JobRecord, partition: str, licences: str, tres: dict[str, int]
    ) -> Counts:
        held = {array_quota(record): 1} if record.array_tasks else {}
        reservation = self.rules.site.reservations.get(record.reservation)
        for name, count in read_licences(licences).items():
            kept = reservation and name in reservation.licences
            held[licence_quota(name, record.reservation if kept else "")] = count
        if "limits" in self.rules.config.enforced:
            own_qos = self._admission.partition(record, partition).qos
            limits = self.rules.accounting.for_job(record.association, record.qos, own_qos)
            for quota, amount in quotas_of(limits, record.user, record.account, tres):
                self.quotas[quota.name], held[quota.name] = quota, amount
        return tuple(held.items())


def _slurm_wait(record: JobRecord) -> str:
    """A reason can be a pass out of date, so the priority and the dependency decide."""
    if not record.priority:
        return _HOLDS.get(record.reason) or f"Slurm holds it: {record.reason}"
    if record.dependency and record.reason == "DependencyNeverSatisfied":
        return f"its dependency can never be met: {record.dependency}"
    return f"it waits for its dependency {record.dependency}" if record.dependency else ""
