"""Works out what a job's credentials entitle it to: QOS, partitions, flags and limits."""

import math
from collections.abc import Callable, Iterable, Mapping

from wikibridge.config import Settings
from wikibridge.config.parameters.credentials import AccessList, Credential, CredentialKind
from wikibridge.model import ClassLimits, Job
from wikibridge.scheduler.policy.limits import Throttle
from wikibridge.scheduler.results import Refusal
from wikibridge.scheduler.state.credentials import Profile
from wikibridge.scheduler.state.stored import Overrides
from wikibridge.scheduler.state.usage import Meter

DEFAULT_QOS = "DEFAULT"
_OWN_FLAGS = frozenset({"PREEMPTEE", "RESTARTABLE", "DEDICATED", "ADVRES", "NOBF", "NORESERVATION"})
"""The flags that a job may give itself: none of them is a privilege."""


def _combine(start: set[str] | None, lists: Iterable[AccessList | None]) -> set[str] | None:
    """Join access lists, the most personal first. None stands for everything."""
    given = [access for access in lists if access is not None]
    for access in given:
        if access.mark == "^":
            return set(access.names)
    if narrowing := [set(access.names) for access in given if access.mark == "&"]:
        return set.intersection(*narrowing)
    if start is None or any("ALL" in access.names for access in given):
        return None
    return start.union(*(access.names for access in given))


class Profiles:
    """One manager's profiles."""

    def __init__(
        self,
        manager: str,
        settings: Settings,
        throttle: Throttle,
        queues: Mapping[str, ClassLimits],
        user_number: Callable[[str], int],
    ) -> None:
        self.all: list[Profile] = []
        self.under: dict[Meter, list[int]] = {}
        """The numbers of those that count on each meter."""
        self.has_limits = self.has_soft = self.has_idle = False
        """Whether any of them has a limit, a soft one, and one on idle jobs."""
        self._manager, self._credentials, self._throttle = manager, settings.credentials, throttle
        self._queues, self._user_number = queues, user_number
        self._known: dict[tuple[object, ...], Profile] = {}

    def of(self, job: Job, overrides: Overrides | None = None) -> Profile:
        granted_qos, moved_to = (overrides.qos, overrides.account) if overrides else ("", "")
        key = (
            *(job.user, job.group, job.account, job.job_class, job.qos, job.flags),
            *(job.partitions, granted_qos, moved_to),
        )
        if (profile := self._known.get(key)) is None:
            profile = self._known[key] = self._build(job, granted_qos, moved_to)
            self.all.append(profile)
            for meter in profile.limits.meters:
                self.under.setdefault(meter, []).append(profile.number)
            self.has_limits |= bool(profile.limits.meters)
            self.has_soft |= any(cap.soft < cap.hard for cap in profile.limits.active)
            self.has_idle |= bool(profile.limits.idle)
        return profile

    def _holders(self, job: Job, account: str) -> dict[CredentialKind, str]:
        names: dict[CredentialKind, str] = {
            "user": job.user,
            "group": job.group,
            "account": account,
            "class": job.job_class,
        }
        return {kind: name for kind, name in names.items() if name}

    def _settings(self, names: Mapping[CredentialKind, str]) -> dict[CredentialKind, Credential]:
        return {kind: self._credentials.get(kind, name) for kind, name in names.items()}

    def qos_choice(self, job: Job, account: str) -> tuple[set[str] | None, str]:
        """The QOS that the job may ask for (None for any), and the one that it gets unasked."""
        holders = [*self._settings(self._holders(job, account)).values(), self._credentials.system]
        defaults = [holder.qos_default for holder in holders if holder.qos_default]
        allowed = _combine({DEFAULT_QOS, *defaults}, (holder.qos_list for holder in holders))
        choices = [*defaults, DEFAULT_QOS, *sorted(allowed or ())]
        return allowed, next((q for q in choices if allowed is None or q in allowed), DEFAULT_QOS)

    def account_of(self, job: Job) -> tuple[str, Refusal | None]:
        """The job's own account, and a refusal if its user may not use that."""
        holders = [*self._settings(self._holders(job, "")).values(), self._credentials.system]
        defaults = [holder.account_default for holder in holders if holder.account_default]
        if not job.account:
            return next(iter(defaults), ""), None
        lists = [holder.account_list for holder in holders if holder.account_list]
        allowed = _combine(set(defaults), lists) if lists else None
        if allowed is None or job.account in allowed:
            return job.account, None
        text = f"user {job.user} may not use account {job.account} (ALIST: {_list(allowed)})"
        return job.account, Refusal("ALIST", text, never=True)

    def _partitions(
        self, job: Job, holders: list[Credential]
    ) -> tuple[set[str] | None, Refusal | None]:
        system = self._credentials.system.partition_list
        defaults = {holder.partition_default for holder in holders if holder.partition_default}
        lists = [holder.partition_list for holder in holders]
        allowed = _combine(None if system is None else defaults, [*lists, system])
        usable = allowed
        if job.partitions:
            usable = {name for name in job.partitions if allowed is None or name in allowed}
        if usable is None or usable:
            return usable, None
        wanted = f"partition {_list(job.partitions)}" if job.partitions else "any partition"
        text = f"it may not use {wanted} (PLIST: {_list(allowed or ())})"
        return usable, Refusal("PLIST", text, never=True)

    def _build(self, job: Job, granted_qos: str, moved_to: str) -> Profile:
        account, refusal = (moved_to, None) if moved_to else self.account_of(job)
        allowed, qos = self.qos_choice(job, account)
        if granted_qos or (job.qos and (allowed is None or job.qos in allowed)):
            qos = granted_qos or job.qos
        elif job.qos and ("qos", job.qos) in self._credentials.named:
            text = f"user {job.user} may not use QOS {job.qos} (QLIST: {_list(allowed or ())})"
            refusal = refusal or Refusal("QLIST", text, never=True)
        names = self._holders(job, account)
        names["qos"] = qos
        settings = self._settings(names)
        holders = [*settings.values(), self._credentials.system]
        partitions, no_partition = self._partitions(job, holders[:-1])
        flags = (job.flags & _OWN_FLAGS).union(*(holder.flags.names for holder in holders))
        queue = self._queues.get(job.job_class)
        class_priority = settings["class"].priority if "class" in settings else 0
        return Profile(
            number=len(self.all),
            user_number=self._user_number(job.user),
            names=names,
            settings=settings,
            flags=flags,
            only_reservation=next(filter(None, (h.flags.reservation for h in holders)), ""),
            partitions=None if partitions is None else frozenset(partitions),
            first_partition=next((h.partition_default for h in holders if h.partition_default), ""),
            class_priority=class_priority or (queue.priority if queue else 0),
            limits=self._throttle.limits(names, flags, self._manager, queue),
            refusal=refusal or no_partition,
            overrun=next((h.overrun for h in holders if h.overrun is not None), None),
            default_wclimit=next((h.default_wclimit for h in holders if h.default_wclimit), 0),
            fs_scaling=math.prod(credential.fs_scaling for credential in settings.values()),
        )


def _list(names: Iterable[str]) -> str:
    return ", ".join(sorted(names)) or "none"
