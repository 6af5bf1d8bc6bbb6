"""Rewrites the doubtful lines that Maui runs, so that they mean here what they meant there.

Maui passes over what it cannot read, so sites have such lines without knowing. Each draws a
warning. A value that is merely bad is left for the table to refuse.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping

from wikibridge.config.errors import Problems
from wikibridge.config.parameters.kinds import Place
from wikibridge.config.parameters.policy import ReservationBucket
from wikibridge.config.parameters.table import CREDENTIALS, OBJECTS, Row, attributes, parameters
from wikibridge.config.parser.draft import Draft
from wikibridge.config.parser.syntax import Statement, leading_words, split_attributes, unquote

Warn = Callable[[str], None]

_ACCESS = "DEDICATED:SINGLEJOB EXCLUSIVE:SINGLEJOB SHAREDONLY:SHARED UNIQUEUSER SINGLEGROUP"
FOREIGN_WORDS: Mapping[str, str] = {
    "NODEACCESSPOLICY": f"{_ACCESS} SINGLEACCOUNT SINGLECLASS SINGLEQOS",
    "NODECFG.ACCESS": _ACCESS,
    "FSPOLICY": """
        PSDEDICATED:DEDICATEDPS PESDEDICATED:DEDICATEDPES PEDEDICATED:DEDICATEDPES
        DEDICATEDPE:DEDICATEDPES PSUTILIZED:UTILIZEDPS UTILIZEDPES SDEDICATEDPES PDEDICATEDPS
        QUEUEDPS
    """,
    "NODEALLOCATIONPOLICY": """
        MACHINEPRIO:PRIORITY CUSTOMPRIORITY:PRIORITY MINLOAD:CPULOAD PROCESSORLOAD:CPULOAD
        INREPORTEDORDER:FIRSTAVAILABLE INREVERSEREPORTEDORDER:LASTAVAILABLE NODESPEED:FASTEST
        MINIMUMCONFIGUREDRESOURCES:MINRESOURCE PROCESSORSPEEDBALANCE:MAXBALANCE PLUGIN:LOCAL
    """,
    "BACKFILLPOLICY": "OPTIMISTIC",
    "JOBPRIOACCRUALPOLICY": "ACCRUE RESET",
    "JOBNODEMATCHPOLICY": "AUTO",
    "NODESETPRIORITYTYPE": "AFFINITY FIRSTFIT",
    "NODESETATTRIBUTE": "VARATTR",
    "RESERVATIONPOLICY": "NONE:NEVER OFF:NEVER",
    "WCVIOLATIONACTION": "REQUEUE:PREEMPT",
}
"""Words from guides, other releases and Moab, which Maui ignores. After a colon, what was meant."""

_DURATION_NAMES = """
    CLIENTTIMEOUT DEFERTIME FSINTERVAL JOBAGGREGATIONTIME JOBMAXOVERRUN JOBSYNCTIME NODESETDELAY
    NODESYNCTIME RMPOLLINTERVAL SYSTEMMAXJOBWALLTIME XFMINWCLIMIT RMCFG.TIMEOUT SRCFG.TIMELIMIT
    SRCFG.MAXTIME DEFAULT.WCLIMIT MAX.WCLIMIT OVERRUN WCOVERRUN JOBMAXSTARTTIME
"""
DURATIONS = frozenset(_DURATION_NAMES.split())
"""Maui's own, in which `24:00` is a day. A credential's attribute goes by its bare name."""

_SMALL_ALL = r"(?<![^\s,:])(?!ALL)(?i:all)(?![^\s,:])"
_SWITCHES = {"TRUE": "ON", "YES": "ON", "1": "ON", "FALSE": "OFF", "NO": "OFF", "0": "OFF"}
_MEASURED = ("PROC", "PROCS", "MEM", "SWAP", "DISK")
_UNMEASURED = ("WALLTIME", "CPUTIME", "NODE", "JOBMEM", "JOBPROC", "MINJOBPROC", "NETWORK")
_MOAB_ACTIONS = ("NOTIFY", "CHECKPOINT", "MIGRATE", "SIGNAL")


def read_as_maui(statements: Iterable[Statement], problems: Problems) -> Iterator[Statement]:
    """Takes statements in their present spellings. One that Maui ignores is left out."""
    for statement in statements:
        name, text = statement.name, statement.value

        def warn(message: str, statement: Statement = statement) -> None:
            problems.warn(statement.where, f"{statement.name}: {message}")

        value: str | None = text
        if name in OBJECTS:
            value = _attributes(name, text, warn)
        elif name == "RESOURCELIMITPOLICY":
            value = " ".join(_resource_limits(text, warn))
        elif name == "NODEAVAILABILITYPOLICY":
            value = _availability(parameters()[name], text, warn)
        elif name in ("FSPOLICY", "BACKFILLPOLICY") and text.upper() in _SWITCHES:
            value = _SWITCHES[text.upper()]
        elif name in ("ADMIN1", "ADMINS", "ADMIN2") and re.search(_SMALL_ALL, text):
            message = f"{name}: to Maui, `all` is one user's name: write ALL if you mean everyone"
            problems.error(statement.where, message)
        elif name not in ("STATEDB", "SERVERMODE"):  # One holds a password; one must never lapse.
            row = parameters().get(name) or attributes(ReservationBucket).get(name)
            value = _value(name, row, text, warn) if row else text
        if value is not None:
            yield statement._replace(value=value)


def check_default_partitions(draft: Draft) -> None:
    """Maui takes no partition from `[DEFAULT]`, though its guide does. Ask, where that matters."""
    system = draft.objects["SYSCFG"].get("")
    everyones = system.values.get(("partition_list",)) if system else None
    for parameter, kind in CREDENTIALS.items():
        entry = draft.objects[parameter].get("DEFAULT")
        given = entry.values.get(("partition_list",)) if entry else None
        if not (entry and given and given.names) or kind == "qos":
            continue
        opens = everyones and not everyones.mark and not set(given.names) <= set(everyones.names)
        if opens or given.mark:
            draft.problems.error(
                entry.place("partition_list"),
                f"{parameter}[DEFAULT] PLIST: Maui ignores it, so it decides nothing for a {kind}"
                " that has no line. Which is meant? To keep that, remove it. To give these"
                f" partitions to every job, move it to SYSCFG PLIST={','.join(given.names)}",
            )


def _attributes(parameter: str, text: str, warn: Warn) -> str:
    bare = leading_words(text)
    if bare.startswith("[") or "=" in bare:
        return text  # An open bracket or a stray sign is a slip of the hand, and an error.
    if bare:
        warn(f"{bare.strip()!r} is ignored, as in Maui: write each attribute as NAME=VALUE")
    table, kept = attributes(OBJECTS[parameter]), []
    for attribute, given in split_attributes(text.removeprefix(bare)):
        name = attribute.upper().partition("[")[0]
        key = name if parameter in (*CREDENTIALS, "SYSCFG") else f"{parameter}.{name}"

        def warn_of(message: str, attribute: str = attribute) -> None:
            warn(f"{attribute}: {message}")

        value = _value(key, table[name], given, warn_of) if name in table else given
        if value is not None:
            kept.append(f"{attribute}={value}")
    return " ".join(kept)


def _value(name: str, row: Row, text: str, warn: Warn) -> str | None:
    """Return the text that the row is to read, or None if Maui ignores the setting."""
    first = (text.split() or [""])[0]
    first = first.rstrip(";") if first[:1].isdigit() else first
    if first != text and not _reads(row, text) and (_reads(row, first) or _foreign(name, first)):
        warn(f"only {first} is read, as in Maui, and not what follows it")
        text = first
    word = unquote(text)
    if advice := _foreign(name, word):
        warn(f"Maui does not know {word}, so the setting is ignored, as it is there{advice}")
        return None
    if name in DURATIONS and re.fullmatch(r"[0-9]+:[0-9]+\*?", word) and word.strip("0:*"):
        short, mark = word.rstrip("*"), "*" * word.endswith("*")
        warn(f"{short} is hours and minutes, as in Maui. Write {short}:00, or else 00:{short}")
        return f"{short}:00{mark}"
    fraction = re.fullmatch(r"(-?[0-9]+)\.[0-9]+", word)
    if fraction and row.kind.syntax.startswith(("integer", "[soft")) and not _reads(row, text):
        warn(f"{word} is read as {fraction[1]}, as in Maui")
        return fraction[1]
    if word not in ("", "-1", "NONE", "[NONE]") or _reads(row, text):
        return text
    if word == "-1" and name in DURATIONS and _reads(row, "0"):
        warn("-1 is read as 0, which is what it does in Maui")
        return "0"
    if row.param.restart or name.startswith(("RMCFG.", "SITECFG.")):
        return text  # These say what to connect to, where a default would be a guess.
    warn(f"{word or 'a missing value'} leaves it unset, as in Maui")
    return None


def _foreign(name: str, word: str) -> str:
    """If Maui ignores the word, how to end the warning."""
    for entry in FOREIGN_WORDS.get(name, "").split():
        known, _, meant = entry.partition(":")
        if known == word.upper():
            return f". For what it says, write {meant}" if meant else "."
    return ""


def _reads(row: Row, text: str) -> bool:
    try:
        row.read(text, Place("", lambda _: None))
    except ValueError:
        return False
    return True


def _availability(row: Row, text: str, warn: Warn) -> str:
    """The guide's PROCS is no resource to Maui, so that policy goes to all that have none."""
    general = re.sub(r"(?i)\b(\w+):PROCS\b", r"\1", text)
    place = Place("", lambda _: None)
    if _reads(row, text) and row.read(text, place) != row.read(general, place):
        warn(":PROCS also covers each resource that is not named, as in Maui; :PROC does not")
        return general
    return text


def _resource_limits(text: str, warn: Warn) -> Iterator[str]:
    """Maui drops a resource or a policy that it does not know, and otherwise requeues."""
    resources = "|".join(_MEASURED + _UNMEASURED)
    for item in filter(None, re.split(rf"(?i)\s+|,(?=\s|$|(?:{resources})\b)", unquote(text))):
        resource, policy, action, grace = [*item.upper().split(":", 3), "", "", ""][:4]
        if resource in _UNMEASURED:
            instead = "; JOBMAXOVERRUN ends a job that outruns its time" * (resource == "WALLTIME")
            warn(f"{item} is ignored, as in Maui{instead}")
        elif "," in policy:
            warn(f"{item} is ignored, as in Maui: give one policy and one action")
        elif resource not in _MEASURED:
            yield item
        else:
            if not action or action in _MOAB_ACTIONS or "," in action:
                warn(f"{item} names no action that Maui knows, so the job is requeued, as there")
                action, grace = "REQUEUE", ""
            if grace.count(":") == 1:
                warn(f"{grace} is hours and minutes, as in Maui. Write {grace}:00")
                grace += ":00"
            yield ":".join(filter(None, (resource, policy or "ALWAYS", action, grace)))
