"""Maui's names that have no field: old spellings, and what does nothing here or is missing."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from wikibridge.config.errors import Problems
from wikibridge.config.parser.syntax import Statement, quote, unquote

RENAMED = {
    "SERVICEWCAP": "SERVICECAP",
    "SERVICETARGETWEIGHT": "SERVICEWEIGHT",
    "DIRECTSPECWEIGHT": "CREDWEIGHT",
    "ACCTCFG": "ACCOUNTCFG",
    "SYSTEMCFG": "SYSCFG",
}
"""Old names of whole parameters."""

OLD_ATTRIBUTES = {
    (
        "RMCFG",
        "RM",
    ): "TYPE HOST SERVER:HOST PORT EPORT TIMEOUT AUTHTYPE NMPORT CONFIGFILE LOCALDISKFS",
    ("SRCFG", "SR"): """
        ACCESS ACCOUNTLIST CHARGEACCOUNT CLASSLIST DAYS DEPTH ENDTIME FEATURES FLAGS GROUPLIST
        HOSTLIST IDLETIME MAXTIME PARTITION PERIOD PRIORITY QOSLIST RESOURCES STARTTIME TASKCOUNT
        TIMELOGIC TPN USERLIST WENDTIME WSTARTTIME
    """,
    ("QOSCFG", "QOS"): """
        FLAGS PRIORITY QTWEIGHT XFWEIGHT QTTARGET XFTARGET TARGETQT:QTTARGET TARGETXF:XFTARGET
    """,
    ("AMCFG", "BANK"): """
        TYPE CHARGEPOLICY FALLBACKACCOUNT DEFERONJOBFAILURE:DEFERJOBONFAILURE APPENDMACHINENAME
        FLUSHINTERVAL HOST SERVER:HOST PORT PROTOCOL:WIREPROTOCOL TIMEOUT
    """,
}
"""SRDAYS[x] MON is SRCFG[x] DAYS=MON. After a colon stands the attribute's name, if it differs."""

_NAMERS = {"RMNAME": "RMCFG", "SRNAME": "SRCFG", "QOSNAME": "QOSCFG"}
_OLD_LIMITS = {
    "JOB": "MAXJOB",
    "JOBQUEUED": "MAXIJOB",
    "NODE": "MAXNODE",
    "PROC": "MAXPROC",
    "PE": "MAXPE",
    "PS": "MAXPS",
    "PROCSECOND": "MAXPS",
    "WC": "MAXWC",
}
_OLD_LIMIT = rf"(S?)MAX({'|'.join(_OLD_LIMITS)})PER(USER|GROUP|ACCOUNT)(COUNT|POLICY|)"

NO_EFFECT = {
    "the kernel or MUNGE names the caller, on any host": "ADMINHOSTS MCSOCKETPROTOCOL",
    "there are three levels of administrator": "ADMIN4",
    "state is stored in STATEDIR as it changes": """
        CHECKPOINTFILE CHECKPOINTINTERVAL CHECKPOINTEXPIRATIONTIME LOCKFILE
    """,
    "Maui does nothing with it either": """
        MAXJOBPERITERATION BACKFILLPROCFACTOR USELOCALMACHINEPRIORITY QOSFEATURES SRCFG.TRIGGER
    """,
    "a node may hold any number of reservations": "RESDEPTH",
    "every poll reads the nodes": "NODEPOLLFREQUENCY",
    "the manager's reports say which jobs and nodes exist": "PURGETIME JOBPURGETIME NODEPURGETIME",
    "a node that is down is not planned on until it is back": """
        NODEDOWNSTATEDELAYTIME DOWNNODEDELAYTIME
    """,
    "the log is structured; filter it afterwards": """
        LOGFACILITY USESYSLOG TRAPFUNCTION TRAPJOB TRAPNODE TRAPRES
    """,
    "no mail is sent, and each event is told once": "MAILPROGRAM NOTIFICATIONINTERVAL",
    "the commands have one layout, and `--json`": """
        DISPLAYFLAGS USEJOBREGEX PLOTMAXPROC PLOTMAXTIME PLOTMINPROC PLOTMINTIME PLOTPROCSCALE
        PLOTTIMESCALE
    """,
    "the config's own place is used": "SERVERHOMEDIR SERVERCONFIGFILE",
    "node names are used as the manager gives them": "DEFAULTDOMAIN",
    "while no node names a class, all offer every class": "DEFAULTCLASSLIST",
    "the bank has one price for every type of node": "FEATURENODETYPEHEADER",
    "it tunes a part of Maui that wikibridge does not have": """
        APIFAILURETHRESHHOLD COMPUTEHOSTS DEFAULTQMHOST DIRECTORYSERVER EVENTSERVER FSCONFIGFILE
        FSENFORCEMENT JOBSIZEPOLICY MACHINECONFIGFILE MAXSLEEPITERATION METAMAXTASKS MINADMINSTIME
        MINDISPATCHTIME QUEUETIMETARGETWEIGHT XFACTORTARGETWEIGHT REMOTESTARTCOMMAND
        RESERVATIONRETRYTIME RESOURCECOLLECTIONPOLICY RESOURCEDAEMON RESOURCEDATAFILE
        RESOURCELOCKFILE RESOURCEPORT RESOURCEREPORTWAIT RESOURCESAMPLEINTERVAL STEPCOUNT
        NODEUNTRACKEDLOADFACTOR
    """,
    "`wikibridge simulate` replays a whole trace as it was recorded": """
        SIMAUTOSHUTDOWN SIMCHECKPOINTINTERVAL SIMCOMRATE SIMCOMTYPE SIMCPUSCALINGPERCENT
        SIMDEFAULTJOBFLAGS SIMEXITITERATION SIMIGNOREJOBFLAGS SIMINITIALQUEUEDEPTH
        SIMNODECONFIGURATION SIMRANDOMIZEJOBSIZE SIMRMRANDOMDELAY SIMSCALEJOBRUNTIME SIMSTARTTIME
        SIMSTOPITERATION SIMTIMEPOLICY SIMTIMERATIO SIMWCACCURACY SIMWCACCURACYCHANGE
        SIMWCSCALINGPERCENT COMINTERFRAMECOST COMINTRAFRAMECOST
    """,
    "the adapter does without it": """
        RMCFG.NMPORT RMCFG.NMSERVER RMCFG.MINETIME RMCFG.SUBMITCMD RMCFG.CONFIGFILE RMCFG.CSALGO
        RMCFG.LOCALDISKFS RMCFG.SOCKETPROTOCOL RMCFG.WIREPROTOCOL RMCFG.VERSION RMCFG.SUSPENDSIG
        RMCFG.NAME
    """,
    "the bank is built in": """
        AMCFG.HOST AMCFG.PORT AMCFG.TIMEOUT AMCFG.APPENDMACHINENAME AMCFG.CONFIGFILE AMCFG.CSALGO
        AMCFG.CSKEY AMCFG.FLUSHINTERVAL AMCFG.SOCKETPROTOCOL AMCFG.WIREPROTOCOL
    """,
    "keys are read only from CLIENTCFG lines in maui-private.cfg": "CLIENTCFG RMCFG.CSKEY",
    "it only describes the node": "NODECFG.FRAME NODECFG.SLOT NODECFG.SIZE",
    "Maui does not act on it either; see the settings for one partition": "PARCFG",
}
"""Why each is only warned of. `X.Y` is the attribute Y of the parameter X."""

MISSING = {
    "a PLUGIN can add to priority": "JOBPRIOF UJOBWEIGHT UPROCWEIGHT",
    "a PLUGIN can choose jobs for backfill": """
        BFCHUNKDURATION BFCHUNKSIZE BFPRIORITYPOLICY
    """,
    "a PLUGIN can choose nodes": """
        ALLOCLOCALITYPOLICY NODEALLOCMAXPS NODECFG.MAXPEPERJOB
        NODECFG.MAXPROCPERCLASS CLASSCFG.MAXPROCPERNODEPERQUEUE
    """,
    "set PARTITION or PROCSPEED in NODECFG": "FEATUREPARTITIONHEADER FEATUREPROCSPEEDHEADER",
    "use PRIORITYF": """
        NODECFG.AVLMEMWEIGHT NODECFG.AVLPROCWEIGHT NODECFG.CFGMEMWEIGHT NODECFG.CFGPROCWEIGHT
        NODECFG.LOADWEIGHT NODECFG.PRIOWEIGHT NODECFG.SPEEDWEIGHT NODECFG.USAGEWEIGHT
    """,
    "set it in the resource manager": """
        NODECFG.ARCH NODECFG.OS NODECFG.NETWORK NODECFG.CFGMEM NODECFG.CFGDISK NODECFG.CFGSWAP
        NODECFG.CFGCLASS NODECFG.EXTLOAD NODECFG.RESOURCES CLASSCFG.STATE
    """,
    "nodes are never overcommitted; have the manager report more": """
        NODECPUOVERCOMMITFACTOR NODEMEMOVERCOMMITFACTOR CLASSCFG.OCNODE CLASSCFG.OCDPROCFACTOR
    """,
    "limits and usage are in wallclock time": "USECPUTIME",
    "a job has the group that its owner chose": "IGNPBSGROUPLIST",
    "use CLASSWEIGHT": "GROUPCFG.CLASSWEIGHT",
    "use SYSCFG ADEF=": "DEFAULTACCOUNT",
    "use RESOURCELIMITPOLICY": "RESLIMITPOLICY",
    "use RESERVATIONDEPTH with RESERVATIONQOSLIST": """
        RESERVATIONTHRESHOLDTYPE RESERVATIONTHRESHOLDVALUE
    """,
    "use CLASSCFG PLIST=": "PARIGNQUEUELIST",
    "a standing reservation has a fixed size and admits by credential or time": """
        SRMINTASKS SRMAXTASKS SRMINLOAD SRCFG.IDLETIME SRCFG.PROCLIMIT SRCFG.TASKLIMIT
    """,
}
"""Policies that would change decisions, with what to do instead. Turning one on is an error."""

OFF = ("", "0", "-1", "FALSE", "OFF", "NO", "NONE", "[NONE]", "0.0", "00:00:00", "0:00:00")


@cache
def no_effect() -> Mapping[str, str]:
    return {name: why for why, names in NO_EFFECT.items() for name in names.split()}


@cache
def missing() -> Mapping[str, str]:
    return {name: why for why, names in MISSING.items() for name in names.split()}


@cache
def old_attributes() -> Mapping[str, tuple[str, str]]:
    """Each old name, with the parameter and the attribute that it stands for."""
    return {
        prefix + name.partition(":")[0]: (parameter, name.rpartition(":")[2])
        for (parameter, prefix), names in OLD_ATTRIBUTES.items()
        for name in names.split()
    }


def modernize(statements: Sequence[Statement], problems: Problems) -> Iterator[Statement]:
    """Rewrite the old spellings as the statements that they stand for."""
    names = _object_names(statements, problems)
    limits: dict[tuple[str, str], dict[str, Statement]] = {}
    for statement in statements:
        name, index, value = statement.name, statement.subject, statement.value
        if name in RENAMED:
            name = RENAMED[name]
        elif name in old_attributes():
            name, attribute = old_attributes()[name]
            value = f"{attribute}={quote(unquote(value))}"
        elif name in _NAMERS:
            continue
        elif name == "FSPOLICY" and value.endswith("%"):
            yield statement._replace(name="FSRATIO", value="TRUE")
            value = value[:-1]
        elif found := re.fullmatch(_OLD_LIMIT, name):
            part = "soft" if found[1] else "switch" if found[4] == "POLICY" else "hard"
            limits.setdefault((f"{found[3]}CFG", _OLD_LIMITS[found[2]]), {})[part] = statement
            continue
        if name in _NAMERS.values():
            index = names.get((name, index or "0"), index or "0")
        yield Statement(statement.where, name, index, value, statement.replaces)
    for (name, attribute), parts in limits.items():
        yield from _old_limit(name, attribute, parts, problems)


def _object_names(
    statements: Sequence[Statement], problems: Problems
) -> dict[tuple[str, str], str]:
    """What each index stands for: Maui numbers managers from 0, and SRNAME[0] gives a name."""
    managers = dict.fromkeys(s.subject or "0" for s in statements if s.name == "RMCFG")
    names = {("RMCFG", str(n)): name for n, name in enumerate(managers) if str(n) not in managers}
    for statement in statements:
        if statement.name in _NAMERS and statement.value:
            name = unquote(statement.value).strip()
            if re.search(r"""[][#'"]""", name):
                problems.error(statement.where, f"{statement.name} cannot hold [, ], # or a quote")
            names[_NAMERS[statement.name], statement.subject or "0"] = name
    return names


def _old_limit(
    name: str, attribute: str, parts: dict[str, Statement], problems: Problems
) -> Iterator[Statement]:
    switch = parts.pop("switch", None)
    if switch and switch.value.upper() in OFF:
        for part in parts.values():
            problems.warn(part.where, f"{part.name} has no effect: {switch.name} is off")
    elif switch and switch.value.upper() not in ("ON", "TRUE", "YES", "1"):
        problems.error(switch.where, f"{switch.name}: {switch.value!r} is not ON or OFF")
    elif parts:
        last = parts.get("hard") or parts["soft"]
        value = parts["hard"].value if "hard" in parts else "-1"
        if "soft" in parts:
            value = f"{parts['soft'].value},{value}"
        yield last._replace(name=name, subject="DEFAULT", value=f"{attribute}={value}")
