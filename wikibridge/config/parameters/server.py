"""Settings for the daemon's process, its log, and simulations."""

from typing import Annotated, Literal

from msgspec import Struct

from wikibridge.config.parameters.declare import (
    Count,
    File,
    Format,
    MaxSeconds,
    Names,
    Param,
    Port,
    Seconds,
    Text,
)
from wikibridge.config.parameters.managers import Secret
from wikibridge.net.addresses import split_address


class ServerSettings(Struct, frozen=True):
    mode: Annotated[
        Literal["NORMAL", "TEST", "SIMULATION"],
        Param(
            "SERVERMODE",
            "TEST only watches, and starts no job. SIMULATION makes `serve` run `simulate`.",
            restart=True,
        ),
    ] = "NORMAL"
    hosts: Annotated[
        Names,
        Format("addresses"),
        Param(
            "SERVERHOST",
            "The hosts at which others reach the daemon and its standby. It opens no port.",
        ),
    ] = ()
    """Each is a host, or host:port where the port is not SERVERPORT."""
    name: Annotated[str, Param("SERVERNAME", "A name for the status page.")] = ""
    port: Annotated[
        Port,
        Param("SERVERPORT", "The port that managers, workers and commands dial.", restart=True),
    ] = 40559
    bind: Annotated[
        str,
        Param("SERVERBIND", "The address to listen on. Any but loopback needs TLS.", restart=True),
    ] = "127.0.0.1"
    tls_certificate: Annotated[
        File, Param("TLSCERTFILE", "The port's certificate chain, in PEM.", restart=True)
    ] = ""
    tls_key: Annotated[
        File, Param("TLSKEYFILE", "Its private key, if not in the same file.", restart=True)
    ] = ""
    client_auth: Annotated[
        Literal["NONE", "MUNGE"],
        Param("CLIENTAUTH", "MUNGE takes commands from other hosts, on that port.", restart=True),
    ] = "NONE"
    munge_socket: Annotated[
        File, Param("MUNGESOCKET", "Where munged listens, if not the usual place.", restart=True)
    ] = ""
    status_port: Annotated[
        Port, Param("STATUSPORT", "The port of the status page; 0 for none.", restart=True)
    ] = 0
    status_host: Annotated[
        str, Param("STATUSHOST", "The address of the status page.", restart=True)
    ] = "127.0.0.1"
    state_dir: Annotated[
        File, Param("STATEDIR", "The folder for state and the control socket.", restart=True)
    ] = "."
    state_db: Annotated[
        str,
        Format("database"),
        Param("STATEDB", "A PostgreSQL database for the state, in place of SQLite.", restart=True),
    ] = ""
    """A libpq URL. It never holds the password."""
    state_db_password: Secret | None = None
    takeover_time: Annotated[
        Seconds,
        Param(
            "TAKEOVERTIME",
            "With STATEDB, how long a leader may be silent before a standby takes over.",
            low=3,
            high=3600,
            restart=True,
        ),
    ] = 15
    named_stat_dir: Annotated[
        File,
        Param(
            "STATDIR",
            "Where workload and FS.* files are written. FS.* files there, or else in `stats`, are"
            " imported at the first start.",
            restart=True,
        ),
    ] = ""
    stat_dir: str = "stats"
    """The folder to import from. Write only to `stat_output`."""
    tools_dir: Annotated[
        File, Param("TOOLSDIR", "The folder of NOTIFICATIONPROGRAM and FEEDBACKPROGRAM.")
    ] = "tools"
    notification_program: Annotated[
        Text, Param("NOTIFICATIONPROGRAM", "A program to run on events that need an administrator.")
    ] = ""
    feedback_program: Annotated[
        Text, Param("FEEDBACKPROGRAM", "A program to run when a job ends.")
    ] = ""
    """This and the last are absolute once loaded."""
    history: Annotated[
        MaxSeconds, Param("HISTORYTIME", "How long finished jobs are kept; 0 for ever.")
    ] = 400 * 86400
    admin1: Annotated[
        Names, Param("ADMIN1 ADMINS", "Users who may do anything, as the daemon's own may; or ALL.")
    ] = ("root",)
    admin2: Annotated[Names, Param("ADMIN2", "Users who may change any job; or ALL.")] = ()
    admin3: Annotated[Names, Param("ADMIN3", "Users who may see everything; or ALL.")] = ()
    reservation_control: Annotated[
        Literal["ADMINONLY", "ANY"], Param("RESCTLPOLICY", "Who may use `setres`.")
    ] = "ADMINONLY"
    poll_interval: Annotated[
        Seconds, Param("RMPOLLINTERVAL", "Time between polls of each manager.", low=1)
    ] = 60
    aggregation_time: Annotated[
        Seconds, Param("JOBAGGREGATIONTIME", "How long to gather events before a scheduling cycle.")
    ] = 0
    client_timeout: Annotated[
        Seconds, Param("CLIENTTIMEOUT", "How long a command waits for the daemon.", low=1)
    ] = 30
    timezone: Annotated[
        str,
        Format("zone"),
        Param("TIMEZONE", "The zone of standing reservations; the machine's by default."),
    ] = ""
    plugins: Annotated[
        Names,
        Format("plugins"),
        Param(
            "PLUGIN",
            "`module:attribute`, `file.py:attribute` or an entry point, and its arguments.",
            adds=True,
        ),
    ] = ()
    """Each is a name and its arguments, quoted as for a shell. A .py file's path is absolute."""

    @property
    def host(self) -> str:
        """The name by which others reach this machine, if SERVERHOST leaves no doubt."""
        return split_address(self.hosts[0], self.port)[0] if len(self.hosts) == 1 else ""

    @property
    def addresses(self) -> list[tuple[str, int]]:
        """The host and port of each daemon that may lead."""
        return [split_address(each, self.port) for each in self.hosts]

    @property
    def stat_output(self) -> str:
        """The folder to write statistics to, if any. In TEST it is still the live scheduler's."""
        return self.named_stat_dir if self.mode == "NORMAL" else ""


class LogSettings(Struct, frozen=True):
    level: Annotated[
        Count, Param("LOGLEVEL", "2 also logs each job's end, and 4 each cycle.", high=20)
    ] = 0
    file: Annotated[Text, Param("LOGFILE", "A log file, within LOGDIR.")] = ""
    """Absolute once loaded; empty for standard error alone."""
    folder: Annotated[File, Param("LOGDIR", "The folder of LOGFILE.")] = "log"
    max_size: Annotated[
        Count, Param("LOGFILEMAXSIZE", "The size in bytes at which a new file is begun.")
    ] = 1_000_000
    roll_depth: Annotated[Count, Param("LOGFILEROLLDEPTH", "Old files kept.")] = 1


class SimulationSettings(Struct, frozen=True):
    workload: Annotated[File, Param("SIMWORKLOADTRACEFILE", "The jobs to simulate.")] = ""
    resources: Annotated[File, Param("SIMRESOURCETRACEFILE", "The nodes to simulate.")] = ""
    flags: Annotated[
        frozenset[
            Literal[
                "IGNHOSTLIST", "IGNCLASS", "IGNQOS", "IGNMODE", "IGNFEATURES", "IGNFRAME", "IGNALL"
            ]
        ],
        Param("SIMFLAGS", "What to ignore in the workload."),
    ] = frozenset()
    node_count: Annotated[Count, Param("SIMNODECOUNT", "Nodes to simulate; 0 for all.")] = 0
    submission: Annotated[
        Literal["NORMAL", "CONSTANTJOBDEPTH", "CONSTANTPSDEPTH"],
        Param("SIMJOBSUBMISSIONPOLICY", "Only NORMAL, the recorded times, is simulated."),
    ] = "NORMAL"
