"""Hypothesis strategies for every node, job and message that the protocol can carry.

It needs hypothesis, which `pip install wikibridge[testing]` brings. Nothing else imports it.
"""

from typing import Any, get_args

from hypothesis import strategies as st
from msgspec.structs import replace

from wikibridge import model
from wikibridge.protocol import limits, messages
from wikibridge.protocol.jobs import format_job
from wikibridge.protocol.nodes import format_node

_TRICKY = (*'#;:\\=,[]*|@%"? \n\t\0', "%3A", "[NONE]", "ALL", "0", "A2", "X.", "R1.", "TASKS")
_TRICKY_FIELDS = ("COMMENT", "QOS:high", ";UNAME=root;", "#9:STATE=Idle;", " MSG=", "DEFAULT")
_FRAGMENTS = st.sampled_from(_TRICKY + _TRICKY_FIELDS) | st.text(max_size=4)


def texts() -> st.SearchStrategy[str]:
    """Any text, but mostly what could be taken for the protocol's own."""
    return st.lists(_FRAGMENTS, max_size=4).map("".join)


def names() -> st.SearchStrategy[str]:
    return texts().filter(bool)


def _tuples(items: st.SearchStrategy[Any], **options: Any) -> st.SearchStrategy[Any]:
    return st.lists(items, max_size=3, **options).map(tuple)


def _sets(min_size: int = 0) -> st.SearchStrategy[frozenset[str]]:
    return st.frozensets(names(), min_size=min_size, max_size=3)


def _counts(numbers: st.SearchStrategy[int]) -> st.SearchStrategy[model.Counts]:
    return _tuples(st.tuples(names(), numbers), unique_by=lambda pair: pair[0])


def _some(kind: Any, required: dict[str, Any], **optional: Any) -> st.SearchStrategy[Any]:
    """Values with a few of their attributes set, as real ones are."""
    return st.fixed_dictionaries(required, optional=optional).map(lambda given: kind(**given))


_SMALL = st.integers(1, 8)
_COUNT = st.integers(0, limits.MAX_COUNT)
_SIZE = st.integers(0, limits.MAX_SIZE)
_TIME = st.integers(0, limits.MAX_TIME)
_DURATION = st.integers(0, limits.MAX_DURATION)
_REAL = st.floats(0, limits.MAX_REAL)
_EXTRA = _tuples(st.tuples(texts(), texts()))


def nodes() -> st.SearchStrategy[model.Node]:
    return _some(
        model.Node,
        {"name": names(), "state": st.sampled_from(model.NodeState)},
        **dict.fromkeys(("procs", "max_tasks", "free_procs"), _COUNT),
        **dict.fromkeys(("memory", "disk", "swap", "free_memory", "free_disk", "free_swap"), _SIZE),
        **dict.fromkeys(("gres", "free_gres"), _counts(_SIZE)),
        **dict.fromkeys(("features", "networks"), _sets()),
        **dict.fromkeys(("arch", "os", "partition", "note", "host"), texts()),
        sharing=st.sampled_from(get_args(model.Sharing)),
        classes=_counts(_COUNT),
        speed=_REAL.filter(bool),
        load=_REAL,
        available_until=_TIME,
        extra=_EXTRA,
    )


def job_requests() -> st.SearchStrategy[model.Request]:
    return _some(
        model.Request,
        {},
        **dict.fromkeys(("tasks", "procs"), st.integers(1, 1000)),
        **dict.fromkeys(("memory", "disk", "swap", "node_memory"), _SIZE),
        **dict.fromkeys(("gres", "node_gres"), _counts(_SIZE)),
        **dict.fromkeys(("nodes", "more_nodes", "tasks_per_node", "task_group"), st.integers(0, 4)),
        **dict.fromkeys(("all_memory", "other_hosts"), st.booleans()),
        **dict.fromkeys(("arch", "os", "network"), texts()),
        features=_tuples(_sets(min_size=1)),
        bounds=_tuples(st.builds(model.Bound, amount=_SIZE)),
        hosts=_counts(_SMALL),
        excluded_hosts=_sets(),
    )


def placements() -> st.SearchStrategy[model.Placement]:
    required = {"node": names(), "tasks": _SMALL}
    sizes: dict[str, Any] = {"procs": _COUNT, "memory": _SIZE, "amounts": _counts(_SIZE)}
    return _tuples(_some(model.Share, required, request=_SMALL, **sizes))


def _consistent(job: model.Job) -> model.Job:
    shares = (replace(one, request=one.request % len(job.requests)) for one in job.placement)
    slots = job.class_slots if job.job_class else 1
    return replace(job, placement=tuple(shares), class_slots=slots)


def jobs() -> st.SearchStrategy[model.Job]:
    times = ("queue_time", "start_date", "end_date", "start_time", "completion_time")
    words = ("user", "group", "account", "job_class", "qos", "name", "reservation", "blocked")
    return _some(
        model.Job,
        {"id": names(), "state": st.sampled_from(model.JobState)},
        **dict.fromkeys((*times, "eligible_time"), _TIME),
        **dict.fromkeys(words, texts()),
        **dict.fromkeys(("wclimit", "suspended_for", "switch_wait"), _DURATION),
        **dict.fromkeys(("class_slots", "attempts", "switches"), _COUNT),
        **dict.fromkeys(("cpu_seconds", "used_memory", "used_swap", "used_disk"), _SIZE),
        **dict.fromkeys(("partitions", "preferred_features"), _tuples(names())),
        requests=_tuples(job_requests(), min_size=1),
        depends=_tuples(st.builds(model.Dependency, job=names())),
        node_access=st.sampled_from(("SHARED", "SINGLEUSER", "SINGLEJOB", "SINGLETASK")),
        node_set=st.builds(model.NodeSet, values=_tuples(names())),
        flags=st.frozensets(st.sampled_from(("RESTARTABLE", "PREEMPTEE", "ADVRES", "NOQUEUE"))),
        layout=st.builds(
            model.Layout,
            arrangement=...,
            sharing=...,
            groups=_tuples(names()),
            ungrouped=...,
            outgrows_groups=...,
        ),
        placement=placements(),
        prefer=_tuples(_sets(min_size=1)),
        quotas=_counts(_SIZE),
        exit_code=st.integers(-255, 255),
        used_procs=_REAL,
        extra=_EXTRA,
    ).map(_consistent)


def requests() -> st.SearchStrategy[messages.Request]:
    job, ids = names(), _tuples(names())
    option = st.tuples(st.sampled_from(("TIMELIMIT", "COMMENT", "DEPEND", "BANK")), texts())
    return st.one_of(
        st.builds(messages.GetNodes, _TIME, ids),
        st.builds(messages.GetJobs, _TIME, ids),
        st.builds(model.Start, job, placements()),
        st.builds(model.Cancel, job, st.booleans()),
        st.builds(model.Suspend, job),
        st.builds(model.Resume, job),
        st.builds(model.Requeue, job),
        st.builds(model.Annotate, job, texts()),
        st.builds(messages.AddTasks, job, ids),
        st.builds(messages.ReleaseTasks, job, _tuples(_COUNT), command=...),
        st.builds(messages.Modify, job, _tuples(option)),
        st.builds(messages.Signal, job, texts()),
        st.builds(messages.Notify, job, texts()),
        st.builds(messages.WillRun, job, ids, _TIME, ids),
        st.builds(messages.WillRun, job, ids, _TIME, old_form=st.just(True)),
        st.builds(messages.Initialize, st.none() | st.integers(0, 65535), host_format=...),
    )


def replies() -> st.SearchStrategy[messages.Reply]:
    code = st.integers(-9999, 9999)
    with_text = st.builds(messages.Reply, code, texts())
    return with_text | st.builds(messages.Reply, code, data=st.binary())


def node_records() -> st.SearchStrategy[bytes]:
    return st.builds(format_node, nodes(), _TIME)


def job_records() -> st.SearchStrategy[bytes]:
    return st.builds(format_job, jobs(), _TIME)


def pushes() -> st.SearchStrategy[messages.UpdateNodes | messages.UpdateJobs]:
    of_nodes = st.builds(messages.UpdateNodes, _tuples(node_records()))
    return of_nodes | st.builds(messages.UpdateJobs, _tuples(job_records()))


def any_messages() -> st.SearchStrategy[messages.Message]:
    return requests() | replies() | pushes()
