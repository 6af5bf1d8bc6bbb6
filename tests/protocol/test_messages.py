import pytest

from wikibridge.model import Cancel, Requeue, Resume, Share, Start, Status, Suspend
from wikibridge.protocol import codec
from wikibridge.protocol import messages as m
from wikibridge.protocol.errors import LocalProtocolError, RemoteProtocolError

REQUESTS = {
    "GETNODES ARG=0:ALL": m.GetNodes(),
    "GETJOBS ARG=17:a.1:b\\:2": m.GetJobs(17, ("a.1", "b:2")),
    "STARTJOB ARG=nebo.1 TASKLIST=n1:n1:n2": Start("nebo.1", (Share("n1", 2), Share("n2", 1))),
    "STARTJOB ARG=a\\#b TASKLIST=r\\:1": Start("a#b", (Share("r:1", 1),)),
    "STARTJOB ARG=7 TASKLIST=": Start("7", ()),
    "STARTJOB ARG=7 TASKLIST=n1:n1 SHARES=n1,1,0,0,0:n1,1,1,0,0": Start(
        "7", (Share("n1", 1), Share("n1", 1, 1))
    ),
    "CANCELJOB ARG=3 TYPE=ADMIN": Cancel("3"),
    "CANCELJOB ARG=3 TYPE=WALLCLOCK": Cancel("3", wallclock=True),
    "SUSPENDJOB ARG=3": Suspend("3"),
    "RESUMEJOB ARG=3": Resume("3"),
    "REQUEUEJOB ARG=3": Requeue("3"),
    "JOBADDTASK ARG=3 DEFAULT n2 n16": m.AddTasks("3", ("n2", "n16")),
    "JOBRELEASETASK ARG=3 14 15": m.ReleaseTasks("3", (14, 15)),
    "JOBREMOVETASK ARG=3 14": m.ReleaseTasks("3", (14,), "JOBREMOVETASK"),
    'MODIFYJOB ARG=3 JOBNAME="a b" DEPEND=afterany:2': m.Modify(
        "3", (("JOBNAME", "a b"), ("DEPEND", "afterany:2"))
    ),
    "SIGNALJOB ARG=3 VALUE=URG": m.Signal("3", "URG"),
    "NOTIFYJOB ARG=3 MSG=ten minutes; no more": m.Notify("3", "ten minutes; no more"),
    "JOBWILLRUN ARG=5 STARTTIME=9 NODES=n[1-2] PREEMPT=4,6": m.WillRun(
        "5", ("n1", "n2"), 9, ("4", "6")
    ),
    "JOBWILLRUN ARG=JOBID=5@9,n1": m.WillRun("5", ("n1",), 9, old_form=True),
    "INITIALIZE ARG=EPORT=15017 USEHOSTEXP=N": m.Initialize(15017, "N"),
}


@pytest.mark.parametrize("text", REQUESTS)
def test_each_request_has_its_documented_text(text):
    assert codec.encode(REQUESTS[text]) == f"CMD={text}".encode()
    assert codec.decode_request(f"CMD={text}".encode()) == REQUESTS[text]


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("STARTJOB ARG=7 TASKLIST=n[1-2]*2", Start("7", (Share("n1", 2), Share("n2", 2)))),
        ("STARTJOB ARG=7  TASKLIST=n1:n2:n1\n", Start("7", (Share("n1", 2), Share("n2", 1)))),
        ("CANCELJOB ARG=3 TYPE=TIMEOUT", Cancel("3", wallclock=True)),
        ("CANCELJOB ARG=3", Cancel("3")),
        ("JOBADDTASK ARG=3 n2", m.AddTasks("3", ("n2",))),
    ],
)
def test_other_spellings(text, meaning):
    assert codec.decode_request(f"CMD={text}".encode()) == meaning


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("SUSPENDJOB ARG=", "ARG is empty"),
        ("STARTJOB ARG= TASKLIST=n1", "ARG is empty"),
        ("STARTJOB ARG=1 TASKLIST=n[1-999999999]", "more than 131072 hosts"),
        ("STARTJOB ARG=1 TASKLIST=n1 SHARES=n1,1", "SHARES='n1,1' is not a list"),
        ("STARTJOB ARG=1 TASKLIST=n1 SHARES=a,4194304,0,0,0:b,1,0,0,0", "more than 4194304 tasks"),
        ("MODIFYJOB ARG=1 red", "'red' is not NAME=value"),
        ("JOBWILLRUN ARG=JOBID=5", "is not JOBID="),
        ("JOBRELEASETASK ARG=1 first", "not a whole number"),
    ],
)
def test_a_malformed_request_is_refused_with_its_cause(text, problem):
    with pytest.raises(RemoteProtocolError, match=problem):
        codec.decode_request(f"CMD={text}".encode())


@pytest.mark.parametrize(
    "message",
    [Cancel(""), m.Modify("1", (("A B", ""),)), m.WillRun("1", preempt=("2",), old_form=True)],
)
def test_what_cannot_be_said_is_the_callers_mistake(message):
    with pytest.raises(LocalProtocolError):
        codec.encode(message)


@pytest.mark.parametrize(
    ("payload", "reply"),
    [
        (b"SC=0 RESPONSE=job 2 started", m.Reply(0, "job 2 started")),
        (b"SC=0;RESPONSE=job nebo.1 started", m.Reply(0, "job nebo.1 started")),
        (b"SC=-700 RESPONSE=ARG=x", m.Reply(-700, "ARG=x")),
        (b"SC=1", m.Reply(1)),
        (b"SC=0 ARG=0#", m.Reply(data=b"0#")),
        (b"ARG=0#", m.Reply(data=b"0#")),
    ],
)
def test_replies_as_the_specification_writes_them(payload, reply):
    assert codec.decode_reply(payload) == reply


@pytest.mark.parametrize("payload", [b"", b"RESPONSE=ok", b"SC=ok", b"SC=0x", b"CMD=HELLO ARG=1"])
def test_a_reply_without_a_code_is_no_success(payload):
    with pytest.raises(RemoteProtocolError, match="SC=<code>"):
        codec.decode_from_manager(payload)


@pytest.mark.parametrize("reply", [m.Reply(-1, "down"), m.Reply(-1, data=b"0#"), m.Reply(0, "ok")])
def test_a_failed_query_is_not_an_empty_listing(reply):
    with pytest.raises(RemoteProtocolError):
        codec.listing_of(reply)


@pytest.mark.parametrize(
    ("code", "status", "passing"),
    [
        (1, Status.DONE, False),
        (-1, Status.REFUSED, False),
        (-913, Status.REFUSED, True),
        (-948, Status.REFUSED, False),
        (-422, Status.UNSENT, False),
    ],
)
def test_what_a_status_means_for_the_job(code, status, passing):
    outcome = m.outcome_of(m.Reply(code))
    assert (outcome.status, outcome.passing) == (status, passing)


@pytest.mark.parametrize(
    ("data", "info"),
    [
        (b"STARTINFO=5:6@9,n[07-08]", m.StartInfo("5", 6, 9, ("n07", "n08"), old_form=True)),
        (b"STARTINFO=5 TASKS=6 STARTTIME=9 NODES=n1", m.StartInfo("5", 6, 9, ("n1",))),
        (
            b"STARTINFO=5 TASKS=6 STARTTIME=9 NODES=n1 PREEMPT=3,4",
            m.StartInfo("5", 6, 9, ("n1",), ("3", "4")),
        ),
        (b"Jobs not runable on selected nodes", None),
    ],
)
def test_the_answers_to_will_run(data, info):
    assert codec.decode_start_info(data) == info
    assert codec.encode_start_info(info) == data
