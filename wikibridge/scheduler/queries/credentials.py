"""Users, groups, accounts, classes and QOS, as `diagnose` lists them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from wikibridge.config import Settings
from wikibridge.config.parameters.credentials import AccessList, Credential, Member
from wikibridge.config.parameters.table import CREDENTIALS, rows
from wikibridge.control.requests import ShowCredentials
from wikibridge.control.views import CredentialRow
from wikibridge.scheduler.policy.entitlements import DEFAULT_QOS
from wikibridge.scheduler.queries.dry_run import DryRuns
from wikibridge.scheduler.results import SchedulerError


def credential_rows(dry_runs: DryRuns, query: ShowCredentials) -> Iterator[CredentialRow]:
    """Of those that have a line in the config or a job, and DEFAULT."""
    settings, kind = dry_runs.site.settings, query.kind
    names = {name for of, name in settings.credentials.named if of == kind}
    running: dict[str, Counter[str]] = defaultdict(Counter)
    for cluster in dry_runs.clusters.values():
        profiles = {record.context.profile for record in cluster.jobs.values()}
        names.update(profile.names[kind] for profile in profiles if kind in profile.names)
        names.update(cluster.table.values("class") if kind == "class" else ())
        for record in cluster.started.values():
            if record.run and (name := record.profile.names.get(kind)):
                nodes = len({share.node for share in record.run.stored.placement})
                running[name].update(MAXJOB=1, MAXPROC=record.run.procs, MAXNODE=nodes)
    names.update([] if kind == "class" else [DEFAULT_QOS])
    if query.name and query.name not in names:
        raise SchedulerError(f"no {kind} {query.name} is in the config or has a job")
    lines = _own_lines(settings)
    for name in [query.name] if query.name else sorted(names):
        yield _row(settings, (kind, name), lines[kind, name], running[name])


def _own_lines(settings: Settings) -> dict[Member, str]:
    lines: dict[Member, str] = defaultdict(str)
    for statement in settings.source.statements:
        if kind := CREDENTIALS.get(statement.name):
            lines[kind, statement.subject] += f" {statement.value.upper()}"
    return lines


def _listed(access: AccessList | None) -> str:
    return ":".join(access.names) + access.mark if access else ""


def _row(settings: Settings, member: Member, line: str, running: Counter[str]) -> CredentialRow:
    (kind, name), credentials = member, settings.credentials
    own = credentials.get(kind, name)
    default = Credential() if name == "DEFAULT" else credentials.get(kind, "DEFAULT")
    limits, inherited = {}, []
    for row in rows(Credential):
        if value := row.get(own):
            word = row.names[0]
            if row.path[0] in ("limits", "overrides"):
                limits[word] = row.show(value, ",")
            if value == row.get(default) and not re.search(rf"\s{word}\s*=", line):
                inherited.append(word)
    admits = [
        (of, other)
        for (of, other), each in (credentials.named.items() if kind == "qos" else ())
        if name == each.qos_default or (each.qos_list and name in each.qos_list.names)
    ]
    return CredentialRow(
        kind=kind,
        name=name,
        priority=own.priority,
        flags=sorted(own.flags.names),
        qos_default=own.qos_default,
        qos_list=_listed(own.qos_list) or own.qos_default,
        partition_list=_listed(own.partition_list),
        target=own.fs_target.percent if own.fs_target else 0,
        limits=limits,
        inherited=inherited,
        running={limit: running[limit] for limit in ("MAXJOB", "MAXPROC", "MAXNODE")},
        service=(
            own.queue_time_weight,
            own.queue_time_target,
            own.xfactor_weight,
            own.xfactor_target,
        ),
        admits=admits,
    )
