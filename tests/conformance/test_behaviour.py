"""The model passes correct managers of many habits, and finds each kind of bug."""

import re

import pytest

from tests.conformance.toy_manager import EVERY_KIND, NAMED, Toy, check
from tests.support.conform import failures, result
from wikibridge.conformance.checks import MUST
from wikibridge.conformance.output import text_lines

BUGS = {
    # The views disagree, or a change does not move an update time.
    "STARTJOB keeps update time": "view.changes",
    "RESUMEJOB keeps update time": "view.changes",
    "CANCELJOB keeps update time": "view.changes",
    "nodes keep update time": "view.changes",
    "omits Removed by time": "view.changes",
    "omits Suspended by id": "view.agree",
    "omits Suspended in full": "view.complete",
    "omits Down in full": "view.complete",
    "omits Down but by id": "view.complete",
    "omits Hold but by id": "view.complete",
    "omits Busy in full": "view.complete",
    "stale by id": "view.agree",
    "stale by time": "view.agree",
    "first id only": "view.agree",
    "time is off by one": "view.changes",
    "ignores the time": "query.new-time",
    "SUSPENDJOB pushes the old": "view.pushes",
    "CANCELJOB is pushed wrongly": "view.pushes",
    "RESUMEJOB is not pushed": "view.all-pushed",
    "a cut ends the pushes": "view.all-pushed",
    "no comments by id": "view.details",
    "ids are prefixes": "query.job-by-id",
    "stamps as it writes": "view.update-time",
    "a refusal moves the update time": "view.update-time",
    # A command that is right is refused.
    "needs a TYPE": "life.spelling",
    "splits at escaped spaces": "life.others",
    "keeps backslashes": "life.modify",
    "refuses REQUEUEJOB Suspended": "life.optional",
    "refuses REQUEUEJOB Running": "life.optional",
    "never fills a node": "life.nodes",
    "every refusal is final": "life.codes",
    # A command is acknowledged and not done.
    "JOBADDTASK is a stub": "life.optional",
    "ignores MODIFYJOB Running": "life.modify",
    "a restart keeps the old nodes": "life.start",
    "forgets earlier suspensions": "life.record",
    "ignores STARTJOB Idle": "life.start",
    "ignores SUSPENDJOB Running": "life.suspend",
    "ignores RESUMEJOB Suspended": "life.resume",
    "ignores REQUEUEJOB Suspended": "life.requeue",
    "ignores CANCELJOB ADMIN Idle": "life.cancel-idle",
    "ignores CANCELJOB ADMIN Running": "life.cancel",
    "ignores CANCELJOB ADMIN Suspended": "life.cancel-suspended",
    "ignores CANCELJOB WALLCLOCK Running": "life.cancel-wallclock",
    "refuses CANCELJOB ADMIN Suspended": "life.cancel-suspended",
    "limit in seconds": "life.modify",
    "ends at an escaped quote": "life.modify",
    "uses first node": "life.start",
    "drops repeated nodes": "life.start",
    "start time is queue time": "life.times",
    "requeue keeps task list": "life.record",
    "CANCELJOB leaves the nodes": "life.release",
    "REQUEUEJOB leaves the nodes": "life.release",
    # It is done to more than it named, or is undone.
    "CANCELJOB by prefix": "life.others",
    "cancel kills the owner's others": "life.others",
    "a cut requeues Running": "inbound.outlived",
    "a cut requeues Suspended": "inbound.outlived",
    "requeue loses the comment": "life.record",
    "SUSPENDJOB by prefix": "life.others",
    "SUSPENDJOB on the named too": "life.others",
    "RESUMEJOB resets start time": "life.times",
    "REQUEUEJOB changes owner": "life.identity",
    "SIGNALJOB kills": "life.optional",
    "STARTJOB is undone": "life.lasts",
    "SUSPENDJOB is undone": "life.lasts",
    "CANCELJOB is undone": "life.lasts",
    "STARTJOB is undone late": "life.lasts",
    "SUSPENDJOB is undone late": "life.lasts",
    "REQUEUEJOB makes a twin": "life.record",
    "an end leaves the nodes": "life.nodes",
    "an end keeps update time": "view.changes",
    # A command that cannot be right is accepted.
    "allows STARTJOB Running": "life.second-start",
    "allows STARTJOB Suspended": "life.wrong-state",
    "allows STARTJOB Removed": "life.wrong-state",
    "allows RESUMEJOB Idle": "life.wrong-state",
    "allows REQUEUEJOB Removed": "life.wrong-state",
    "allows RESUMEJOB Running": "life.repeat",
    "refuses and does CANCELJOB ADMIN Removed": "life.refusal",
    "CANCELJOB unknown": "life.unknown-job",
    "checks first node": "life.bad-task-list",
    "any count of tasks": "life.unfit-start",
    "starts on Down": "life.unusable-node",
    "checks first node for Down": "life.unusable-node",
    "a refused start keeps processors": "life.refusal",
    "a refused start keeps its task list": "life.refusal",
    "reads the digits of an id": "life.unknown-job",
    "resume overcommits": "life.unfit-resume",
    "overcommits": "life.full-node",
    # A job leaves the listing.
    "forgets Removed": "life.ending",
    "forgets Completed": "life.ending",
    "soon forgets Removed": "life.ending",
    "soon forgets Completed": "life.kept",
    "forgets Removed after 30 s": "life.ending",
    "cancel reads as success": "life.ending",
}


@pytest.mark.parametrize(("bug", "name"), BUGS.items())
def test_a_bug_is_found(bug, name):
    report, seconds = check(Toy(bug, inbound="push" in bug or "cut" in bug))
    assert name in failures(report), failures(report)
    assert report.conforms == (result(report, name).level != MUST), failures(report)
    assert seconds < 55 + 3 * 9 + 9


@pytest.mark.parametrize(
    ("bug", "name"),
    [
        ("CANCELJOB leaves the timer", "life.timers"),
        ("SUSPENDJOB leaves the timer", "life.lasts"),
        ("the first run's timer ends the second", "life.afresh"),
        ("STARTJOB mistakes the time left", "life.afresh"),
        ("RESUMEJOB mistakes the time left", "life.goes-on"),
        ("RESUMEJOB leaves the timer", "life.fails"),
        ("an end keeps its nodes' times", "view.update-time"),
        ("failure reads as success", "life.fails"),
        ("failure is Removed", "life.fails"),
        ("an end clears the start time", "life.record"),
        ("allows CANCELJOB ADMIN Completed", "life.refusal"),
        ("allows STARTJOB Hold", "life.wrong-state"),
        ("ignores CANCELJOB ADMIN Hold", "life.held"),
    ],
)
def test_a_bug_is_found_with_held_and_short_jobs(bug, name):
    report, _ = check(Toy(bug), **EVERY_KIND)
    assert name in failures(report), failures(report)


@pytest.mark.parametrize(("inbound", "jobs"), [(False, {}), (True, EVERY_KIND)], ids=["4", "8"])
@pytest.mark.parametrize(
    ("habits", "how"),
    [
        ((), {}),
        ((), {"lag": 1}),
        ((), {"skew": -200}),
        ((), {"skew": 200}),
        (("partial records",), {}),
        (("whole nodes",), {}),
        (("no SUSPENDJOB", "no RESUMEJOB", "no REQUEUEJOB", "no MODIFYJOB"), {}),
    ],
    ids=str,
)
def test_a_correct_manager_passes_within_a_minute(habits, how, inbound, jobs):
    toy = Toy(*habits, inbound=inbound, **how)
    report, seconds = check(toy, **jobs)
    assert not failures(report)
    assert seconds < (90 if jobs and (habits or "lag" in how) else 65 if "lag" in how else 55)
    assert [toy.jobs[name]["STATE"] for name in NAMED] == ["Removed"] * 4


@pytest.mark.parametrize("redial", [0.5, 2])
def test_the_pauses_before_it_dials_again_count_as_watching(redial):
    report, seconds = check(Toy(inbound=True, redial=redial))
    assert not failures(report) and 46 <= seconds < 53
    for bug, name in (
        ("forgets Removed after 30 s", "life.kept"),
        ("CANCELJOB is undone", "life.lasts"),
    ):
        assert name in failures(check(Toy(bug, redial=redial, inbound=True))[0])


def undecided(report):
    modelled = [one for one in report.checks if one.name.startswith(("life", "view", "query"))]
    return {one.name: one.reason for one in modelled if one.status != "passed"}


def test_each_check_of_the_model_is_decided_or_says_what_it_needs():
    reasons = undecided(check(Toy(inbound=True))[0])
    assert {name: re.search(r"--[\w-]+", reason)[0] for name, reason in reasons.items()} == {
        "life.held": "--job",
        "life.completes": "--short-job",
        "life.afresh": "--short-job",
        "life.timers": "--short-job",
        "life.fails": "--failing-job",
        "life.goes-on": "--failing-job",
        "life.five-minutes": "--seconds",
    }
    assert not undecided(check(Toy(inbound=True), **EVERY_KIND, seconds=320)[0])


@pytest.mark.parametrize("age", [400, 270])
def test_a_purge_that_counts_from_submission_is_found_with_one_old_job(age):
    class Aged(Toy):
        def open(self):
            super().open()
            for job in NAMED:
                self.jobs[job]["QUEUETIME"] = self.now() - age * (job == "2")

    assert "life.ending" in failures(check(Aged("purges by queue time"))[0])


def test_a_node_that_is_named_must_be_listed():
    report, _ = check(Toy(), jobs=(), nodes=("n1", "gpu"))
    assert "node gpu" in failures(report)["view.complete"][0].message


def test_a_check_does_not_pass_without_what_it_needs():
    report, _ = check(Toy(), jobs=(), short_jobs=("6", "7"), watch=1)
    assert {"life.unusable-node", "life.timers"} <= undecided(report).keys()


def test_the_first_failure_is_the_cause():
    report, _ = check(Toy("a refused start keeps processors"))
    assert report.first_failure == "life.refusal"
    lines = [*text_lines(report)]
    heading, message = lines[lines.index("") + 1 :][:2]
    assert heading.startswith("FAIL life.refusal") and "after a refused STARTJOB" in message


def test_a_slow_manager_passes():
    assert not failures(check(Toy(lag=20))[0])


def test_commands_name_no_other_job_and_only_the_allowed_nodes():
    toy = Toy()
    check(toy, nodes=("n2", "n3"))
    commands = " ".join(request for request in toy.requests if "CMD=GET" not in request)
    assert set(re.findall(r"ARG=(\S+)", commands.replace("\\", ""))) == {
        *NAMED,
        "2x",
        "999999999",
        "0",
    }
    assert set(re.findall(r"\bn\d", commands)) == {"n2", "n3"}


def test_jobs_take_turns_on_a_small_cluster():
    report, seconds = check(Toy("whole nodes"), nodes=("n1",))
    assert not failures(report) and seconds < 60
    assert result(report, "life.cancel-suspended").status == "passed"


def test_it_says_what_more_jobs_would_show():
    report, _ = check(Toy(), jobs=NAMED[:2])
    assert result(report, "life.cancel-idle").status == "passed"
    assert "needs 3 Idle jobs" in result(report, "life.cancel-wallclock").reason
    assert "needs 4 Idle jobs" in result(report, "life.requeue").reason
    assert "--job" in result(check(Toy(), jobs=())[0], "view.changes").reason


def test_the_spare_job_shortens_a_sequence():
    report, _ = check(Toy("ignores REQUEUEJOB Suspended"))
    short, long = (example.sequence for example in failures(report)["life.requeue"])
    assert [step.split()[:2] for step in short] == [
        [f"CMD={command}JOB", "ARG=4"] for command in ("START", "SUSPEND", "REQUEUE")
    ]
    assert len(long) == 7


def test_the_job_that_is_never_started_is_the_plainest():
    class Varied(Toy):
        def open(self):
            super().open()
            self.jobs["2"]["TASKS"] = 1

    toy = Varied()
    check(toy)
    assert [name for name in NAMED if not toy.jobs[name]["STARTTIME"]] == ["2"]


def test_a_job_that_fails_is_not_left_running():
    toy = Toy("ignores SUSPENDJOB Running")
    check(toy)
    assert [toy.jobs[name]["STATE"] for name in NAMED] == ["Removed"] * 4


def test_other_peoples_doings_are_not_blamed_on_commands():
    class Lively(Toy):
        def answer(self, request):
            if len(self.requests) % 7 == 0:  # Somebody submits a job, and cancels the last one.
                name = f"x{len(self.requests)}"
                self.jobs[name] = self.jobs["10"] | {"UPDATETIME": self.now()}
                if (last := f"x{len(self.requests) - 7}") in self.jobs:
                    self.move(last, "Removed")
            return super().answer(request)

    assert not failures(check(Lively(), jobs=NAMED[:1], watch=2)[0])
