"""No user's text may lose a job, invent one, or change an owner, a size or a limit."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fuzz.harnesses import listings, slurm
from tests.support.transcripts import exchange, transcript
from wikibridge.model import Request, Share
from wikibridge.protocol.dialects import WIKI, WIKI2, AmbiguousListingError
from wikibridge.protocol.errors import RecordError, RemoteProtocolError
from wikibridge.protocol.messages import GetJobs
from wikibridge.protocol.slurm_jobs import AMBIGUOUS
from wikibridge.protocol.slurm_listing import IDS_ONLY, untangle

RECORDED = [(WIKI, "wiki-user-text"), (WIKI2, "wiki2-user-text")]
COMMENTS = {
    "semicolon": "step 1; then step 2",
    "hash": "see ticket #12: urgent",
    "colon-equals": "alpha=0.5;NODES=4;beta=2",
    "quotes": 'it\'s the "big" one; really',
    "odd-quote": '5" disk',
    "backslash": "C:\\data\\",
    "non-ascii": "naïve café ✓",
    "newline": "line one\nline two",
    "comment-like-slurms": "DEPEND=afterok:1?TPN:9",
    "pasted-quoted-record": 'log says x";UNAME=bob;GNAME=chem;#78:STATE=Idle;COMMENT="y',
}
FALSE_RUN = (
    b"x;UPDATETIME=1;WCLIMIT=1;TASKS=9;NODES=9;DPROCS=1;QUEUETIME=1;STARTTIME=0;"
    b"PARTITIONMASK=gpu;RMEM=0;RDISK=0"
)


def only_job(dialect, name, line):
    (record,) = dialect.split_jobs(exchange(name, line).listing)
    return dialect.parse_job(record)


def converse(conversation, answer):
    """The queries made, and the records found."""
    asked = [next(conversation)]
    try:
        while True:
            asked.append(conversation.send(answer(asked[-1])))
    except StopIteration as end:
        return asked, end.value


@pytest.mark.parametrize(("dialect", "name"), RECORDED)
def test_the_recorded_texts_are_read_exactly(dialect, name):
    for line, comment in COMMENTS.items():
        assert dict(only_job(dialect, name, line).extra)["COMMENT"].endswith(comment)
    assert dict(only_job(dialect, name, "semicolon").extra)["IWD"] == "/home/alice/a;b"
    assert only_job(dialect, name, "account-wckey").account == 'r&d; "lab" #2'
    job = only_job(dialect, name, "qos-class")
    expected = ("low", "", "") if dialect is WIKI else ("", "batch", "qos-high")
    assert (job.qos, job.job_class, job.account) == expected


@pytest.mark.parametrize(("dialect", "name"), RECORDED)
def test_the_recorded_ambiguous_listing_gives_the_true_jobs(dialect, name):
    answers = {GetJobs(0, (str(at),)): one.listing for at, one in enumerate(transcript(name), 2)}
    answers[GetJobs()] = data = exchange(name, "all").listing
    answers[IDS_ONLY] = exchange(name, "all-ids-only").listing
    with pytest.raises(AmbiguousListingError):
        dialect.split_jobs(data)
    ids = [str(number) for number in range(2, 17)]
    asked, records = converse(untangle(data, known=ids), answers.get)
    assert asked == [IDS_ONLY, GetJobs(0, ("14",)), GetJobs(0, ("15",))]
    assert converse(untangle(data), answers.get)[1] == records
    jobs = [*map(dialect.parse_job, records)]
    assert [job.id for job in jobs] == ids
    facts = {(job.user, job.group, job.wclimit, job.requests, job.blocked) for job in jobs}
    assert facts == {("alice", "physics", 600, (Request(),), "")}


def pending(job, comment=b"", dialect=WIKI):
    return slurm.pending_job(dialect, job, b"", comment, b"", b"")


def test_a_false_record_is_not_believed_when_its_job_is_submitted_between_two_queries():
    forger = pending("2", b"x;#" + pending("3").replace(b"TASKS=2", b"TASKS=99") + b"#4:STATE=Idle")
    data = slurm.answer({"1": pending("1"), "2": forger}, GetJobs())
    later = {"2": forger, "3": pending("3"), "4": pending("4")}
    _, records = converse(untangle(data, {"1", "2"}), lambda query: slurm.answer(later, query))
    assert records == list(later.values())


def test_a_job_that_is_purged_before_it_is_asked_about_is_gone():
    records = {"1": pending("1"), "2": pending("2", b"#9:STATE=Idle;")}
    conversation = untangle(slurm.answer(records, GetJobs()), records)
    _, found = converse(conversation, lambda one: slurm.answer({} if one.ids else records, one))
    assert found == [records["1"]]


def test_an_answer_about_another_job_fails_the_poll():
    records = {"1": pending("1"), "2": pending("2", b"#9:STATE=Idle;")}
    conversation = untangle(slurm.answer(records, GetJobs()), records)
    with pytest.raises(RemoteProtocolError, match="asked for job 2"):
        converse(
            conversation, lambda one: slurm.answer(records, GetJobs(0, ("1",)) if one.ids else one)
        )


def test_an_ambiguous_waiting_job_is_blocked_under_its_true_owner():
    job = WIKI.parse_job(pending("2", FALSE_RUN))
    assert (job.user, job.blocked, job.requests) == ("alice", AMBIGUOUS, (Request(),))


def test_an_ambiguous_running_job_keeps_its_nodes_and_is_not_ended_early():
    record = pending("2", FALSE_RUN).replace(b"Idle;STARTDATE=7", b"Running;TASKLIST=:n1:n1")
    job = WIKI.parse_job(record.replace(b"QUEUETIME=7;STARTTIME=0", b"QUEUETIME=7;STARTTIME=8"))
    assert (job.placement, job.node_access) == ((Share("n1", 2),), "SINGLEJOB")
    assert (job.start_time, job.wclimit, job.blocked) == (8, 600, "")


@pytest.mark.parametrize("field", [b"COMPLETETIME=5", b"SUSPENDTIME=5"])
def test_a_comment_cannot_give_a_waiting_job_the_times_of_another_state(field):
    job = WIKI2.parse_job(pending("2", b'x";' + field + b';ACCOUNT="y', WIKI2))
    assert (job.completion_time, job.suspended_for, job.account) == (0, 0, "")


def test_the_true_account_wins_over_one_in_the_comment():
    for dialect in (WIKI, WIKI2):
        record = slurm.pending_job(dialect, "2", b"", b'x";ACCOUNT="rich', b"n", b"poor")
        assert dialect.parse_job(record).account == "poor"


@pytest.mark.parametrize(("old", "new"), [(b'NAME="";', b""), (b'";NAME', b'";X=1;NAME')])
def test_a_record_with_a_wrong_ending_is_refused(old, new):
    with pytest.raises(RecordError):
        WIKI2.parse_job(pending("2", dialect=WIKI2).replace(old, new))


FRAGMENTS = (
    *(FALSE_RUN, b'"', b";", b"\\", b"\0", b"\xff", b"#(null)", b"#3:STATE=Idle;", b"#7:STATE="),
    *(b";UNAME=bob;GNAME=chem;", b'";NAME="', b'";ACCOUNT="', b";COMMENT=", b";NODES=4;", b"TPN:2"),
)


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map(b"".join))
def test_any_text_leaves_every_job_true(data):
    listings.check_wiki(data)
    listings.check_wiki2(data)
