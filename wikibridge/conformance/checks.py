"""Every check: the one table that the suite, its reports and the docs share.

A rule is a MUST if a manager that breaks it would mislead a scheduler, or fail to work with one.
The rest are SHOULDs.
"""

from enum import Enum
from functools import cached_property
from typing import Literal

MUST: Literal["MUST"] = "MUST"
SHOULD: Literal["SHOULD"] = "SHOULD"

_SPEC = "Wiki 1.1"
_MAUI = "Maui"
_SLURM = "Slurm"
_INBOUND = "inbound protocol"
_OURS = "the reference"


class Check(Enum):
    def __init__(self, level: Literal["MUST", "SHOULD"], source: str, rule: str) -> None:
        self.level = level
        self.source = source
        """Who lays the rule down: a specification, or the behaviour of a program."""
        self.rule = rule

    @cached_property
    def label(self) -> str:
        return self.name.lower().replace("_", ".", 1).replace("_", "-")

    @cached_property
    def group(self) -> str:
        return self.label.partition(".")[0]

    CONNECTION_OPENS = MUST, _SPEC, "The manager accepts a connection, or makes one."
    CONNECTION_ANSWERS = MUST, _SPEC, "Each poll is answered in time."

    INBOUND_REGISTERS = MUST, _INBOUND, "HELLO is answered by a REGISTER that proves the key."
    INBOUND_ORDER = MUST, _INBOUND, "Requests that arrive together are all answered, in order."
    INBOUND_PUSHES = MUST, _INBOUND, "A push is UPDATEJOBS or UPDATENODES, with a listing."
    INBOUND_OUTLIVED = MUST, _INBOUND, "Jobs are as they were after a connection has ended."
    INBOUND_RETURNS = MUST, _INBOUND, "It registers again after a close, a reset or an outage."
    INBOUND_REDIALS = SHOULD, _INBOUND, "It does so in time and once, also after a wrong key."
    INBOUND_VERIFIES = SHOULD, _INBOUND, "It hangs up on a scheduler that does not prove the key."
    INBOUND_NONCE = SHOULD, _INBOUND, "Each registration has a new nonce."

    FRAME_HEADER = MUST, _MAUI, "A frame begins with 8 digits and a newline."
    FRAME_LENGTH = MUST, _MAUI, "The header gives the body's length in bytes."
    FRAME_ALONE = SHOULD, _SPEC, "Nothing follows the reply on a classic connection."
    FRAME_PIECES = MUST, _SPEC, "A request that arrives in pieces is answered."
    FRAME_CLOSES = SHOULD, _OURS, "The manager closes a classic connection after its reply."
    FRAME_ANY = SHOULD, _OURS, "A request is answered if it is long, not ASCII, or beside another."
    FRAME_BAD_HEADER = SHOULD, _OURS, "The manager hangs up on a header that cannot be read."
    FRAME_SIZE = SHOULD, _MAUI, "A classic reply is at most 2 MiB, which is all that Maui reads."

    SIGNATURE_ENVELOPE = MUST, _MAUI, "A reply reads `CK=<16 hex> TS=<time> AUTH=<user> DT=...`."
    SIGNATURE_CHECKSUM = MUST, _MAUI, "The checksum signs the text from `TS=` on, with the key."
    SIGNATURE_TIME = MUST, _MAUI, "The time stamp is within 3,600 s of the scheduler's clock."
    SIGNATURE_CLOCK = SHOULD, _SLURM, "The time stamp is the present, within 300 s of our clock."
    SIGNATURE_VERIFIED = SHOULD, _SLURM, "A request that is not signed with the key is refused."
    SIGNATURE_EXPIRES = SHOULD, _SLURM, "A request that is stamped over 300 s off is refused."
    SIGNATURE_REFUSAL = SHOULD, _OURS, "A bad signature gets -422 and a bad stamp -350, unsigned."
    SIGNATURE_ACCEPTS = MUST, _OURS, "Any AUTH, a final NUL and a stamp within 300 s are taken."

    REPLY_STATUS = MUST, _SPEC, "A reply begins with `SC=<code>`."
    REPLY_LISTING = MUST, _SPEC, "A poll gets `SC=0 ARG=<count>`, with `#` before any records."
    REPLY_COUNT = MUST, _SPEC, "The count is the number of records."
    REPLY_FORM = SHOULD, _OURS, "A reply has an unescaped `RESPONSE=`, or `#` after its count."
    REPLY_NODES = SHOULD, _MAUI, "At least one node is listed."

    RECORD_ID = MUST, _SPEC, "A record begins with `<id>:`."
    RECORD_UNIQUE = MUST, _MAUI, "No id appears twice in a listing."
    RECORD_FORM = SHOULD, _SPEC, "A record is UTF-8, names one node or job, and ends with `;`."

    ESCAPE_HASH = MUST, _SPEC, "A `#` in a value has a backslash before it."
    ESCAPE_SEMICOLON = MUST, _SPEC, "A `;` in a value has a backslash before it."
    ESCAPE_COLON = SHOULD, _SPEC, "A `:` in a value that is not a list has a backslash before it."
    ESCAPE_BACKSLASH = MUST, _SPEC, "A backslash in a value is doubled."

    FIELD_STATE = MUST, _SPEC, "Every record has STATE."
    FIELD_KNOWN_STATE = MUST, _SPEC, "STATE is one of the protocol's words, in its letter case."
    FIELD_USER = MUST, _MAUI, "An unfinished job has UNAME."
    FIELD_TYPES = MUST, _SPEC, "Each value has its field's type."
    FIELD_ONCE = MUST, _MAUI, "No field has two different values in a record."
    FIELD_REQUIRED = SHOULD, _SPEC, "The other fields that the specification requires are there."
    FIELD_NAMES = SHOULD, _MAUI, "Names are in upper case, STATE is not `A2`, and no job has NAME."
    FIELD_VALUES = SHOULD, _SPEC, "A value has no quotes, is not `null`, and is below 2^31."

    CLUSTER_KNOWN_NODES = MUST, _MAUI, "The tasks of an active job are on listed nodes."
    CLUSTER_CAPACITY = MUST, _MAUI, "Running jobs hold no more processors than a node has."
    CLUSTER_TASK_LISTS = SHOULD, _SPEC, "A running job has a TASKLIST with one entry for each task."
    CLUSTER_NODE_STATES = SHOULD, _SPEC, "A node is Idle if no job is on it, and not if one runs."
    CLUSTER_TIMES = SHOULD, _SPEC, "A job is queued, starts and ends in that order."
    CLUSTER_AMOUNTS = SHOULD, _SPEC, "What is available, and what jobs hold, fits in the node."

    QUERY_NODE_BY_ID = SHOULD, _SPEC, "GETNODES with ids lists those nodes alone."
    QUERY_JOB_BY_ID = SHOULD, _SPEC, "GETJOBS with ids lists those jobs alone."
    QUERY_UNKNOWN_JOB = SHOULD, _SPEC, "GETJOBS with an unknown id lists nothing."
    QUERY_OLD_TIME = SHOULD, _SPEC, "A query with a time lists what was updated after it."
    QUERY_NEW_TIME = SHOULD, _SPEC, "A query with a time leaves out what was not."

    ERROR_NO_FALSE_SUCCESS = MUST, _SPEC, "A command that is not understood never succeeds."
    ERROR_UNKNOWN_COMMAND = SHOULD, _SPEC, "An unknown command gets `SC=<negative> RESPONSE=...`."
    ERROR_MALFORMED = SHOULD, _SLURM, "A request that makes no sense gets a refusal with a reason."
    ERROR_ABANDONED = SHOULD, _OURS, "It outlasts a scheduler that gives a connection up."
    ERROR_SURVIVES = SHOULD, _SLURM, "The manager still answers after all these requests."

    VIEW_AGREE = MUST, _OURS, "Queries by time and by id say what a full listing says."
    VIEW_DETAILS = SHOULD, _OURS, "Queries and pushes also agree on texts and SUSPENDTIME."
    VIEW_COMPLETE = MUST, _OURS, "A full listing has every node and every unfinished job."
    VIEW_CHANGES = MUST, _SPEC, "A query with a time lists every record that has changed since."
    VIEW_PUSHES = MUST, _INBOUND, "The last push of a record says what a full listing says."
    VIEW_ALL_PUSHED = SHOULD, _INBOUND, "If some commands are followed by a push, all are."
    VIEW_UPDATE_TIME = SHOULD, _SPEC, "A change, and only that, moves UPDATETIME to the present."

    LIFE_START = MUST, _SPEC, "STARTJOB succeeds, and the job then runs on those nodes."
    LIFE_SUSPEND = MUST, _SPEC, "If SUSPENDJOB succeeds, the job becomes Suspended."
    LIFE_RESUME = MUST, _SPEC, "RESUMEJOB succeeds on a suspended job, which then runs."
    LIFE_REQUEUE = MUST, _SLURM, "If REQUEUEJOB succeeds, the job becomes Idle."
    LIFE_CANCEL = MUST, _SPEC, "CANCELJOB succeeds on a running job, which then ends."
    LIFE_CANCEL_IDLE = MUST, _SPEC, "CANCELJOB ends a job that waits."
    LIFE_CANCEL_SUSPENDED = MUST, _SPEC, "CANCELJOB ends a suspended job."
    LIFE_CANCEL_WALLCLOCK = MUST, _SPEC, "CANCELJOB with `TYPE=WALLCLOCK` ends a running job."
    LIFE_HELD = MUST, _SPEC, "CANCELJOB ends a job in Hold, which no other command moves."
    LIFE_COMPLETES = MUST, _OURS, "A job that ends by itself is Completed, and says when."
    LIFE_FAILS = MUST, _OURS, "A job that fails is Completed, with an EXITCODE other than 0."
    LIFE_TIMERS = MUST, _OURS, "A job that was cancelled stays so when it would have ended."
    LIFE_AFRESH = MUST, _OURS, "A job that was requeued runs for its whole time again."
    LIFE_GOES_ON = SHOULD, _OURS, "A job that was resumed runs only for the rest of its time."
    LIFE_SPELLING = SHOULD, _OURS, "A command may have escapes, any order of tasks, and no TYPE."
    LIFE_MODIFY = MUST, _SLURM, "MODIFYJOB, if it succeeds, leaves no other WCLIMIT or ACCOUNT."
    LIFE_OPTIONAL = SHOULD, _SPEC, "An optional command is always refused, or does what it says."
    LIFE_LASTS = MUST, _OURS, "A job stays as the last command left it, or ends by itself."
    LIFE_OTHERS = MUST, _OURS, "A command changes no job but the one that it names."
    LIFE_IDENTITY = MUST, _OURS, "A job keeps its owner, its account, its limit and its size."
    LIFE_TIMES = MUST, _OURS, "STARTTIME and COMPLETETIME say when that happened, and then stay."
    LIFE_RECORD = SHOULD, _OURS, "The rest of the record is as the command leaves it."
    LIFE_ENDING = MUST, _OURS, "A job's end is pushed or stays listed, and a cancel is no success."
    LIFE_KEPT = SHOULD, _OURS, "A job that has ended stays listed, unchanged, while the run lasts."
    LIFE_FIVE_MINUTES = SHOULD, _OURS, "A job that has ended stays listed for five minutes."
    LIFE_RELEASE = MUST, _OURS, "A node gets back the processors that a job held, and keeps CPROC."
    LIFE_NODES = SHOULD, _OURS, "A node's state and free amounts follow its jobs."
    LIFE_SECOND_START = MUST, _SPEC, "STARTJOB does not succeed on a running job."
    LIFE_WRONG_STATE = MUST, _SPEC, "A command is refused in a state that does not allow it."
    LIFE_UNKNOWN_JOB = MUST, _SPEC, "A command for an unknown job is refused."
    LIFE_BAD_TASK_LIST = MUST, _SLURM, "A start on an unknown node is refused."
    LIFE_UNFIT_START = SHOULD, _OURS, "A start with a wrong count of tasks is refused."
    LIFE_FULL_NODE = SHOULD, _OURS, "A start on a node with too few free processors is refused."
    LIFE_UNUSABLE_NODE = SHOULD, _OURS, "A start on a node that is out of service is refused."
    LIFE_UNFIT_RESUME = SHOULD, _OURS, "A resume on processors that are taken is refused."
    LIFE_CODES = SHOULD, _OURS, "A refusal's code tells truly whether to try again later."
    LIFE_REPEAT = SHOULD, _SLURM, "A command that is already done is refused."
    LIFE_REFUSAL = MUST, _OURS, "A command that is refused, or should be, changes nothing."


def reference() -> str:
    """The table in docs/conformance-checks.md."""
    rows = [f"| `{one.label}` | {one.level} | {one.rule} | {one.source} |" for one in Check]
    return "\n".join(["| Check | Level | Rule | From |", "|---|---|---|---|", *rows])
