"""Turns statements into settings, and checks what no single line shows."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from wikibridge.config.errors import ConfigError, Problems
from wikibridge.config.parameters.credentials import Credential, Credentials
from wikibridge.config.parameters.legacy import modernize
from wikibridge.config.parameters.managers import ManagerSettings, Secret, SiteSettings
from wikibridge.config.parameters.nodes import GLOBAL, NodeConfig
from wikibridge.config.parameters.partitions import PartitionSettings
from wikibridge.config.parameters.policy import BankSettings, ReservationBucket
from wikibridge.config.parameters.settings import Settings
from wikibridge.config.parameters.standing import DAY, StandingReservation
from wikibridge.config.parameters.table import CREDENTIALS
from wikibridge.config.parser.as_maui import check_default_partitions, read_as_maui
from wikibridge.config.parser.draft import Draft, Entry
from wikibridge.config.parser.keys import check_keys, read_database, read_keys
from wikibridge.config.parser.priority_mode import check_priority_mode
from wikibridge.config.parser.syntax import Source
from wikibridge.net.addresses import is_loopback

PBS_EVENT_PORT = 15004
WATCH_LOG = "wikibridge-watch.log"
_MAUI_ONLY_TYPES = ("LL", "LL2", "SGE", "SSS", "RMS", "LSF", "NATIVE", "OTHER", "NONE")
_FOLDERS = (
    ("server", "state_dir"),
    ("server", "stat_dir"),
    ("server", "tools_dir"),
    ("log", "folder"),
)
_FILES = {
    ("log", "file"): ("log", "folder"),
    ("server", "notification_program"): ("server", "tools_dir"),
    ("server", "feedback_program"): ("server", "tools_dir"),
}
"""Each file, and the folder in which a relative name is sought."""

S = TypeVar("S", bound=Struct)


def assemble(source: Source, path: str, problems: Problems) -> Settings:
    """Raises ConfigError with every error among the problems."""
    draft = Draft(path, os.path.dirname(os.path.abspath(path)), problems)
    # A change must come last, and `modernize` moves the old limits to the end.
    statements = read_as_maui(modernize(source.statements, problems), problems)
    draft.read(sorted(statements, key=lambda one: one.replaces))
    keys = read_keys(source.private, problems)
    database, password = read_database(source, problems)
    draft.plain.values["server", "state_db"] = database
    draft.plain.values["server", "state_db_password"] = password
    if problems.errors:
        # An object with a bad value would draw further, misleading, errors. Its neighbours'
        # warnings are still wanted.
        draft.problems = later = Problems()
        with suppress(ConfigError):
            _settle(draft, source, keys)
        spoilt = tuple(error.partition(": ")[0] + ": " for error in problems.errors)
        problems.warnings += [text for text in later.warnings if not text.startswith(spoilt)]
        problems.check()
    settings = _settle(draft, source, keys)
    problems.check()
    warnings = tuple(dict.fromkeys(problems.warnings))
    return replace(settings, path=os.path.abspath(path), warnings=warnings, source=source)


def _settle(draft: Draft, source: Source, keys: Mapping[str, Secret]) -> Settings:
    problems = draft.problems
    check_default_partitions(draft)
    check_priority_mode(draft)
    _complete_plain(draft)
    settings: Settings = replace(
        _fill(Settings(), draft.plain.values),
        credentials=_credentials(draft),
        standing=tuple(_all_standing(draft)),
        partitions=dict(_partitions(draft)),
        bank=_fill(BankSettings(), draft.objects["AMCFG"].get("", Entry("")).values),
        managers=tuple(_manager(*item, draft, keys) for item in draft.objects["RMCFG"].items()),
        sites=tuple(
            _fill(SiteSettings(name), entry.values)
            for name, entry in draft.objects["SITECFG"].items()
        ),
    )
    check_keys(settings.managers, draft.objects["RMCFG"], source.private, problems)
    _check_listener(settings, draft)
    _check_sites(settings, draft)
    _check_pbs_only(settings, draft)
    return settings


def _fill(holder: Any, values: Mapping[tuple[Any, ...], Any]) -> Any:
    """Copy a struct or a dict with the values at the given paths. None leaves one as it is."""
    changes: dict[Any, Any] = {}
    deeper: dict[Any, dict[tuple[Any, ...], Any]] = {}
    for path, value in values.items():
        if value is None:
            continue
        if len(path) == 1:
            changes[path[0]] = value
        else:
            deeper.setdefault(path[0], {})[path[1:]] = value
    is_dict = isinstance(holder, dict)
    for step, inner in deeper.items():
        changes[step] = _fill(holder.get(step, {}) if is_dict else getattr(holder, step), inner)
    return holder | changes if is_dict else replace(holder, **changes)


def _inherit(unset: S, entries: Mapping[str, Entry]) -> Iterator[tuple[str, S]]:
    default = _fill(unset, entries["DEFAULT"].values) if "DEFAULT" in entries else unset
    return ((name, _fill(default, entry.values)) for name, entry in entries.items())


def _complete_plain(draft: Draft) -> None:
    values, defaults = draft.plain.values, Settings()
    values["server", "stat_dir"] = values.get(("server", "named_stat_dir"))
    for section, field in _FOLDERS:
        folder = values.get((section, field)) or getattr(getattr(defaults, section), field)
        values[section, field] = os.path.normpath(os.path.join(draft.folder, folder))
    for path, within in _FILES.items():
        if file := values.get(path):
            values[path] = os.path.normpath(os.path.join(values[within], file))
    if values.get(("server", "mode")) == "TEST" and values.get(("log", "file")):
        _spare_live_log(draft)
    if values.get(("nodes", "set_attribute")) and ("nodes", "set_policy") not in values:
        values["nodes", "set_attribute"] = None
        where = draft.plain.place("nodes", "set_attribute")
        draft.problems.warn(where, "NODESETATTRIBUTE has no effect without NODESETPOLICY")
    chosen = values.get(("queue", "stranding_wait")) not in (None, 0, defaults.queue.stranding_wait)
    if chosen and values.get(("queue", "policy")) != "RECOMMENDED":
        where = draft.plain.place("queue", "stranding_wait")
        draft.problems.warn(where, "STRANDINGWAIT has no effect without QUEUEPOLICY RECOMMENDED")
    nodes = draft.objects["NODECFG"]
    if (floating := nodes.get(GLOBAL)) and floating.values.keys() != {("gres",)}:
        draft.problems.warn(floating.where, "of NODECFG[GLOBAL], only GRES has any effect")
        floating.values.setdefault(("gres",), ())
    values["nodes", "named"] = dict(_inherit(NodeConfig(), nodes))
    values["queue", "buckets"] = _buckets(draft)


def _spare_live_log(draft: Draft) -> None:
    """A config that watches is a copy of the live scheduler's, and names that one's log."""
    values = draft.plain.values
    own = os.path.join(values["server", "state_dir"], WATCH_LOG)
    if values["log", "file"] != own:
        values["log", "file"] = own
        message = f"LOGFILE may be the live scheduler's, so SERVERMODE TEST logs to {own}"
        draft.problems.warn(draft.plain.place("log", "file"), message)


def _buckets(draft: Draft) -> tuple[ReservationBucket, ...]:
    listed: list[ReservationBucket] = []
    rest = None
    for index, entry in draft.buckets.items():
        bucket = _fill(ReservationBucket(), entry.values)
        if bucket.qos and "ALL" not in bucket.qos:
            listed.append(bucket)
        elif rest is None:
            rest = ReservationBucket(bucket.depth)
        else:
            message = f"RESERVATIONDEPTH[{index}] has no effect without RESERVATIONQOSLIST[{index}]"
            draft.problems.warn(entry.where, message)
    # Maui's bucket 0 takes every QOS, until it is given a list.
    return (*listed, rest or ReservationBucket(0 if "0" in draft.buckets else 1))


def _partitions(draft: Draft) -> Iterator[tuple[str, PartitionSettings]]:
    usual = draft.plain.values.get(("queue", "backfill"), "NONE").replace("NONE", "FIRSTFIT")
    for name, entry in draft.partitions.items():
        own = PartitionSettings(**{path[-1]: value for path, value in entry.values.items()})
        if own.backfill not in ("", "NONE", usual):
            message = f"BACKFILLPOLICY[{name}] only turns backfill on, as in Maui: it is {usual}"
            draft.problems.warn(entry.place("queue", "backfill"), message)
        yield name, own


def _credentials(draft: Draft) -> Credentials:
    named = {
        (kind, name): credential
        for parameter, kind in CREDENTIALS.items()
        for name, credential in _inherit(Credential(), draft.objects[parameter])
    }
    system = draft.objects["SYSCFG"].get("", Entry(""))
    for field, name in (("priority", "PRIORITY"), ("fs_target", "FSTARGET")):
        if (field,) in system.values:
            message = f"SYSCFG {name} has no effect: it would be the same for every job"
            draft.problems.warn(system.place(field), message)
    return Credentials(named, _fill(Credential(), system.values))


def _all_standing(draft: Draft) -> Iterator[StandingReservation]:
    for name, entry in draft.objects["SRCFG"].items():
        standing = _standing(name, entry, draft.problems)
        if standing.hosts or standing.tasks:
            yield standing
        else:
            message = f"SRCFG[{name}] reserves nothing without a HOSTLIST or a TASKCOUNT"
            draft.problems.warn(entry.where, message)


def _standing(name: str, entry: Entry, problems: Problems) -> StandingReservation:
    given: StandingReservation = _fill(StandingReservation(name), entry.values)
    label = f"SRCFG[{name}]"
    if given.period != "DAY" and len(given.days) < 7:
        problems.warn(entry.place("days"), f"{label} DAYS has no effect without PERIOD=DAY")
    if "OWNERPREEMPT" in given.flags and not given.owner:
        problems.warn(entry.place("flags"), f"{label} OWNERPREEMPT has no effect without an OWNER")
    if given.period == "INFINITY":
        for field in ("start", "end"):
            if getattr(given, field):
                message = f"{label} {field.upper()}TIME has no effect with PERIOD=INFINITY"
                problems.warn(entry.place(field), message)
        return replace(given, start=0, end=0)
    length = DAY if given.period == "DAY" else 7 * DAY
    end = given.end or length
    if given.start >= length or end > given.start + length:
        field = "start" if given.start >= length else "end"
        hint = ": for several days, use PERIOD=WEEK" if given.period == "DAY" else ""
        message = f"{label} {field.upper()}TIME is beyond its {given.period.lower()}{hint}"
        problems.error(entry.place(field), message)
    return replace(given, end=end if end > given.start else end + length)


def _manager(name: str, entry: Entry, draft: Draft, keys: Mapping[str, Secret]) -> ManagerSettings:
    options = draft.settle_manager(name, entry)
    manager: ManagerSettings = _fill(
        ManagerSettings(name, key=keys.get(name), options=options), entry.values
    )
    if manager.type == "PBS" and ("event_port",) not in entry.values:
        manager = replace(manager, event_port=PBS_EVENT_PORT)
    if manager.type in _MAUI_ONLY_TYPES:
        message = f"TYPE={manager.type} is not implemented: use WIKI, PBS, SLURM, LOCAL or PILOT"
        draft.problems.error(entry.place("type"), f"RMCFG[{name}] {message}")
    if manager.type == "WIKI" and manager.direction == "OUT" and not manager.port:
        message = f"RMCFG[{name}] needs the PORT to dial, or DIRECTION=IN"
        draft.problems.error(entry.place("type"), message)
    if "/" in name:
        draft.problems.error(entry.where, f"RMCFG[{name}]: a manager's name may not hold a '/'")
    return manager


def _check_listener(settings: Settings, draft: Draft) -> None:
    server, place = settings.server, draft.plain.place
    if not server.tls_certificate and not is_loopback(server.bind):
        message = f"SERVERBIND {server.bind} is not loopback, so it needs TLSCERTFILE"
        message += ", which `wikibridge init --login-hosts` makes"
        draft.problems.error(place("server", "bind"), message)
    if server.tls_key and not server.tls_certificate:
        draft.problems.error(place("server", "tls_key"), "TLSKEYFILE needs TLSCERTFILE")
    elsewhere = [host for host, _ in server.addresses if not is_loopback(host)]
    if server.client_auth == "MUNGE" and elsewhere and is_loopback(server.bind):
        draft.problems.warn(
            place("server", "client_auth"),
            f"CLIENTAUTH reaches no other host while SERVERBIND is {server.bind}:"
            " `wikibridge init --login-hosts` opens the port",
        )
    if len(server.hosts) > 1 and not server.state_db:
        draft.problems.warn(
            place("server", "hosts"),
            "SERVERHOST names several hosts, but without STATEDB none is a standby: run only one"
            " daemon, or each would schedule the same jobs",
        )
    if server.munge_socket and server.client_auth != "MUNGE":
        message = "MUNGESOCKET has no effect without CLIENTAUTH MUNGE"
        draft.problems.warn(place("server", "munge_socket"), message)
    if not server.status_host:
        draft.problems.error(place("server", "status_host"), "STATUSHOST needs an address")


def _check_pbs_only(settings: Settings, draft: Draft) -> None:
    """These say how to read a PBS job, so only that adapter applies them."""
    if not settings.managers or any(manager.type == "PBS" for manager in settings.managers):
        return
    exact, from_eligible = settings.nodes.match, settings.priority.use_system_queue_time
    for name, path, used in (
        ("JOBNODEMATCHPOLICY", ("nodes", "match"), exact),
        ("USESYSTEMQUEUETIME", ("priority", "use_system_queue_time"), from_eligible),
    ):
        if used and path in draft.plain.values:
            message = f"{name} has no effect without a TYPE=PBS manager"
            draft.problems.warn(draft.plain.place(*path), message)


def _check_sites(settings: Settings, draft: Draft) -> None:
    pools = [manager.name for manager in settings.managers if manager.type == "PILOT"]
    for site in settings.sites:
        entry, label = draft.objects["SITECFG"][site.name], f"SITECFG[{site.name}]"
        if ("provider",) not in entry.values:
            draft.problems.error(entry.where, f"{label} needs a PROVIDER")
        if (site.provider == "GRAM") != bool(site.gatekeeper):
            draft.problems.error(entry.where, f"{label}: PROVIDER=gram and GATEKEEPER go together")
        if site.manager and site.manager not in pools:
            message = f"{label} RM={site.manager} names no RMCFG of TYPE=PILOT"
            draft.problems.error(entry.place("manager"), message)
        elif not pools:
            draft.problems.warn(entry.where, f"{label} has no effect without a TYPE=PILOT manager")
    for pool in pools:
        if not any(site.manager in ("", pool) for site in settings.sites):
            message = f"RMCFG[{pool}] TYPE=PILOT needs a line like SITECFG[name] PROVIDER=slurm"
            draft.problems.error(draft.objects["RMCFG"][pool].where, message)
