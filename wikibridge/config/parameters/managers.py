"""Settings for resource managers and pilot sites."""

from collections.abc import Mapping
from typing import Annotated, Literal

from msgspec import Struct

from wikibridge.config.parameters.declare import (
    Count,
    File,
    Format,
    Names,
    Param,
    Port,
    Seconds,
    Text,
    Words,
)

BUILT_IN_TYPES = ("WIKI", "LOCAL", "PBS", "SLURM", "PILOT")


class Secret:
    """A key. It shows only through `reveal`, so it cannot slip into a log or a message."""

    __slots__ = ("_text",)

    def __init__(self, text: str) -> None:
        self._text = text

    def reveal(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return "<hidden>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)


class ManagerSettings(Struct, frozen=True):
    name: str = "local"
    type: Annotated[
        str, Format("type"), Param("TYPE", "WIKI, LOCAL, PBS, SLURM, PILOT or a plugin's type.")
    ] = "PBS"
    """In upper case."""
    host: Annotated[str, Param("HOST", "Its host; this machine by default.", only="WIKI PBS")] = ""
    port: Annotated[Port, Param("PORT", "Its port. WIKI needs one to dial.", only="WIKI PBS")] = 0
    timeout: Annotated[Seconds, Param("TIMEOUT", "How long it may take to answer.", low=1)] = 9
    event_port: Annotated[
        Port,
        Param(
            "EPORT",
            "The port on which it tells the daemon of changes; 0 for none. For PBS the default is"
            " 15004.",
            only="WIKI PBS",
        ),
    ] = 0
    auth: Annotated[
        Literal["CHECKSUM", "NONE"], Param("AUTHTYPE", "Whether frames are signed.", only="WIKI")
    ] = "CHECKSUM"
    allow_insecure: Annotated[
        bool,
        Param(
            "ALLOWINSECURE",
            "Dial another machine, though anyone on the way can read the key and forge replies.",
            only="WIKI",
        ),
    ] = False
    direction: Annotated[
        Literal["OUT", "IN"], Param("DIRECTION", "IN if the manager dials the daemon.", only="WIKI")
    ] = "OUT"
    dialect: Annotated[
        Literal["", "STANDARD", "SPEC", "WIKI", "WIKI2"],
        Param(
            "DIALECT",
            "Maui's, the specification's or a Slurm plugin's; recognised by default.",
            only="WIKI",
        ),
    ] = ""
    bin_dir: Annotated[
        File, Param("BINDIR", "The folder of `qstat`, if not on PATH.", only="PBS")
    ] = ""
    async_start: Annotated[
        bool, Param("ASYNCJOBSTART", "Do not wait for a job's nodes at its start.", only="PBS")
    ] = False
    comments: Annotated[
        bool, Param("COMMENTS", "Put the reason for waiting in a job's comment.", only="PBS SLURM")
    ] = True
    gate: Annotated[
        str,
        Format("licence"),
        Param("GATE", "The licence that keeps Slurm from starting jobs itself.", only="SLURM"),
    ] = "gate"
    mode: Annotated[
        Literal["GATE", "PRIORITY"],
        Param("MODE", "PRIORITY only orders the queue, and Slurm starts the jobs.", only="SLURM"),
    ] = "GATE"
    partitions: Annotated[
        Names, Param("PARTITIONS", "The partitions to schedule; all by default.", only="SLURM")
    ] = ()
    procs: Annotated[Count, Param("PROCS", "Processors to use; 0 for all.", only="LOCAL")] = 0
    memory: Annotated[Count, Param("MEMORY", "MB to use; 0 for all.", only="LOCAL")] = 0
    tries: Annotated[
        Count,
        Param(
            "TRIES MAXTRIES", "How often a job is run if its workers are lost.", low=1, only="PILOT"
        ),
    ] = 3
    key: Secret | None = None
    """From CLIENTCFG[RM:name] CSKEY=."""
    options: Mapping[str, str] = {}
    """The other attributes of a plugin's type, by their names in upper case."""


class SiteSettings(Struct, frozen=True):
    name: str = ""
    manager: Annotated[str, Param("RM", "The PILOT manager it serves; all by default.")] = ""
    provider: Annotated[
        Literal["LOCAL", "SLURM", "PBS", "CONDOR", "GRAM"],
        Param("PROVIDER", "What runs its blocks, the batch jobs that hold workers."),
    ] = "LOCAL"
    gatekeeper: Annotated[
        Text, Param("GATEKEEPER", "For GRAM: a contact such as `ce.example.org/jobmanager-condor`.")
    ] = ""
    queue: Annotated[str, Param("QUEUE", "The queue or partition for blocks.")] = ""
    account: Annotated[str, Param("ACCOUNT", "The account that pays for blocks.")] = ""
    jobs_per_node: Annotated[
        Count,
        Param("JOBSPERNODE COASTERSPERNODE WORKERSPERNODE", "Jobs at once on a worker.", low=1),
    ] = 1
    memory: Annotated[Count, Param("MEMORY", "MB to ask for on each node.")] = 0
    gpus: Annotated[Count, Param("GPUS", "GPUs to ask for on each node.")] = 0
    max_blocks: Annotated[
        Count, Param("MAXBLOCKS SLOTS", "Blocks at once; 0 for 16, or what fits a LOCAL site.")
    ] = 0
    max_nodes: Annotated[Count, Param("MAXNODES", "Nodes in one block.", low=1)] = 1
    max_time: Annotated[Seconds, Param("MAXTIME", "The longest block.", low=1)] = 360 * 86400
    idle_time: Annotated[Seconds, Param("IDLETIME", "An idle block is released after this.")] = 30
    reserve: Annotated[
        Seconds, Param("RESERVE", "The time at the end of a block in which no job is planned.")
    ] = 60
    reconnect_time: Annotated[
        Seconds,
        Param(
            "RECONNECTTIME",
            "How long a worker keeps its jobs when it cannot reach the daemon.",
            low=1,
        ),
    ] = 300
    options: Annotated[Text, Param("OPTIONS", "Text for the provider.")] = ""
    requirements: Annotated[Text, Param("REQUIREMENTS", "Condor's requirements expression.")] = ""
    prefix: Annotated[
        Words, Param("PREFIX", "A command that reaches it, such as `ssh login.example.org`.")
    ] = ()
    worker: Annotated[Words, Param("WORKER", "The `wikibridge` command at the site.")] = ()
    work_dir: Annotated[Text, Param("WORKDIR", "A folder there that the nodes can read.")] = ""
    callback_host: Annotated[str, Param("CALLBACKHOST", "The host that its workers dial.")] = ""
    callback_port: Annotated[Port, Param("CALLBACKPORT", "The port; SERVERPORT by default.")] = 0
    initial_score: Annotated[
        float,
        Param("INITIALSCORE", "Its first score. Successes raise the score, and failures lower it."),
    ] = 0
    job_throttle: Annotated[
        float | None,
        Param(
            "JOBTHROTTLE",
            "Limits its jobs at once to this times a weight that grows with its score, plus 1. If"
            " unset, it is 2 while the score is below 0, and otherwise there is no limit.",
            low=0,
        ),
    ] = None
    delay_base: Annotated[
        float, Param("DELAYBASE", "How fast its back-off grows as its score falls.", low=1)
    ] = 2
