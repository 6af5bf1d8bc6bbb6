"""Every check: the one table that the suite, its reports and the docs share.

A rule is a MUST if Maui cannot schedule correctly on a manager that breaks it. What real peers
do without is a SHOULD.
"""

from enum import Enum
from typing import Literal

MUST: Literal["MUST"] = "MUST"
SHOULD: Literal["SHOULD"] = "SHOULD"

_SPEC = "Wiki 1.1"
_MAUI = "Maui"
_SLURM = "Slurm"
_INBOUND = "inbound protocol"


class Check(Enum):
    def __init__(self, level: Literal["MUST", "SHOULD"], source: str, rule: str) -> None:
        self.level = level
        self.source = source
        """Who lays the rule down: a specification, or the behaviour of a program."""
        self.rule = rule

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", ".", 1).replace("_", "-")

    @property
    def group(self) -> str:
        return self.label.partition(".")[0]

    CONNECTION_OPENS = MUST, _SPEC, "The manager accepts a connection, or makes one."
    CONNECTION_ANSWERS = MUST, _SPEC, "Each poll is answered in time."

    INBOUND_REGISTERS = MUST, _INBOUND, "HELLO is answered by a REGISTER that proves the key."
    INBOUND_ORDER = MUST, _INBOUND, "Requests that arrive together are all answered, in order."
    INBOUND_PUSHES = MUST, _INBOUND, "A push is UPDATEJOBS or UPDATENODES, with a listing."
    INBOUND_REDIALS = SHOULD, _INBOUND, "The manager dials again when the connection ends."
    INBOUND_VERIFIES = SHOULD, _INBOUND, "A scheduler whose proof is wrong gets no answers."

    FRAME_HEADER = MUST, _MAUI, "A frame begins with 8 digits and a newline."
    FRAME_LENGTH = MUST, _MAUI, "The header gives the body's length in bytes."
    FRAME_ALONE = SHOULD, _SPEC, "Nothing follows the reply on a classic connection."
    FRAME_SIZE = SHOULD, _MAUI, "A classic reply is at most 2 MiB, which is all that Maui reads."

    SIGNATURE_ENVELOPE = MUST, _MAUI, "A reply reads `CK=<16 hex> TS=<time> AUTH=<user> DT=...`."
    SIGNATURE_CHECKSUM = MUST, _MAUI, "The checksum signs the text from `TS=` on, with the key."
    SIGNATURE_TIME = MUST, _MAUI, "The time stamp is within 3,600 s of the scheduler's clock."
    SIGNATURE_CLOCK = SHOULD, _SLURM, "The time stamp is within 300 s of the scheduler's clock."
    SIGNATURE_VERIFIED = SHOULD, _SLURM, "A request that is signed with another key is refused."
    SIGNATURE_EXPIRES = SHOULD, _SLURM, "A request that was signed a day ago is refused."

    REPLY_STATUS = MUST, _SPEC, "A reply begins with `SC=<code>`."
    REPLY_LISTING = MUST, _SPEC, "A poll gets `SC=0 ARG=<count>#...`, also if the count is 0."
    REPLY_COUNT = MUST, _SPEC, "The count is the number of records."
    REPLY_NODES = SHOULD, _MAUI, "At least one node is listed."

    RECORD_ID = MUST, _SPEC, "A record begins with `<id>:`."
    RECORD_UNIQUE = MUST, _MAUI, "No id appears twice in a listing."
    RECORD_FORM = SHOULD, _SPEC, "A record is UTF-8, names one node or job, and ends with `;`."

    ESCAPE_HASH = MUST, _SPEC, "A `#` in a value has a backslash before it."
    ESCAPE_SEMICOLON = MUST, _SPEC, "A `;` in a value has one, so each item is `FIELD=value`."
    ESCAPE_COLON = SHOULD, _SPEC, "A `:` in a value that is not a list has one."

    FIELD_STATE = MUST, _SPEC, "Every record has STATE."
    FIELD_KNOWN_STATE = MUST, _SPEC, "STATE is one of the protocol's words, in its letter case."
    FIELD_USER = MUST, _MAUI, "An unfinished job has UNAME."
    FIELD_TYPES = MUST, _SPEC, "Each value has its field's type."
    FIELD_ONCE = MUST, _MAUI, "No field has two different values in a record."
    FIELD_REQUIRED = SHOULD, _SPEC, "The other fields that the specification requires are there."
    FIELD_NAMES = SHOULD, _MAUI, "Names are in upper case, STATE is not `A2`, and no job has NAME."
    FIELD_VALUES = SHOULD, _SPEC, "Values have no quotes around them, and amounts are below 2^31."

    CLUSTER_KNOWN_NODES = MUST, _MAUI, "The tasks of an active job are on listed nodes."
    CLUSTER_CAPACITY = MUST, _MAUI, "Running jobs hold no more processors than a node has."
    CLUSTER_TASK_LISTS = SHOULD, _SPEC, "A running job has a TASKLIST with one entry for each task."
    CLUSTER_NODE_STATES = SHOULD, _SPEC, "A node that runs a job is not Idle."
    CLUSTER_AMOUNTS = SHOULD, _SPEC, "What is available, and what jobs hold, fits in the node."

    QUERY_NODE_BY_ID = SHOULD, _SPEC, "GETNODES with an id lists that node alone."
    QUERY_JOB_BY_ID = SHOULD, _SPEC, "GETJOBS with an id lists that job alone."
    QUERY_UNKNOWN_JOB = SHOULD, _SPEC, "GETJOBS with an unknown id lists nothing, or fails."
    QUERY_OLD_TIME = SHOULD, _SPEC, "A query with a time lists what was updated after it."
    QUERY_NEW_TIME = SHOULD, _SPEC, "A query with a time leaves out what was not."

    ERROR_NO_FALSE_SUCCESS = MUST, _SPEC, "A command that is not understood never succeeds."
    ERROR_UNKNOWN_COMMAND = SHOULD, _SPEC, "An unknown command gets `SC=<negative> RESPONSE=...`."
    ERROR_MALFORMED = SHOULD, _SLURM, "So does a query whose argument makes no sense."
    ERROR_SURVIVES = SHOULD, _SLURM, "The manager still answers after all these requests."

    LIFE_BAD_TASK_LIST = SHOULD, _SLURM, "A start on an unknown node is refused, and does nothing."
    LIFE_START = MUST, _SPEC, "STARTJOB succeeds, and the job then runs on those nodes."
    LIFE_SECOND_START = MUST, _SPEC, "STARTJOB does not succeed on a running job."
    LIFE_SUSPEND = MUST, _SPEC, "If SUSPENDJOB succeeds, the job becomes Suspended."
    LIFE_RESUME = MUST, _SPEC, "RESUMEJOB succeeds on a suspended job, which then runs."
    LIFE_CANCEL = MUST, _SPEC, "CANCELJOB succeeds, and the job then ends."


def reference() -> str:
    """The table in docs/conformance.md."""
    rows = [f"| `{one.label}` | {one.level} | {one.rule} | {one.source} |" for one in Check]
    return "\n".join(["| Check | Level | Rule | From |", "|---|---|---|---|", *rows])
