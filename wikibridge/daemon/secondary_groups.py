"""FSSECONDARYGROUPS: a job counts for a group that has a fairshare target and lists its user.

It is an admission plugin, since the scheduler itself asks the system nothing.
"""

import grp
import pwd
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from wikibridge.config import Settings
from wikibridge.model import Job

_FRESH_FOR = 300


class SecondaryGroups:
    def __init__(self, settings: Settings, clock: Callable[[], float] = time.monotonic) -> None:
        self._targeted = [
            name
            for (kind, name), credential in settings.credentials.named.items()
            if kind == "group" and name != "DEFAULT" and credential.fs_target
        ]
        self._clock, self._stale_at = clock, -1.0
        self._first_of: dict[str, str] = {}
        self._chosen: dict[tuple[str, str], bool] = {}

    def admit(self, job: Job) -> Job:
        if self._clock() >= self._stale_at:
            listed = ((user, name) for name in self._targeted[::-1] for user in _members(name))
            self._first_of, self._chosen = dict(listed), {}
            self._stale_at = self._clock() + _FRESH_FOR
        group = self._first_of.get(job.user, job.group)
        if group == job.group:
            return job
        if (key := (job.user, job.group)) not in self._chosen:
            self._chosen[key] = _is_secondary(*key)
        return job if self._chosen[key] else replace(job, group=group)


def _members(group: str) -> list[str]:
    try:
        return grp.getgrnam(group).gr_mem
    except (KeyError, ValueError):
        return []


def _is_secondary(user: str, group: str) -> bool:
    """A job has such a group only if its owner chose it, as with `qsub -W group_list`."""
    with suppress(KeyError):
        return user in _members(group) and grp.getgrnam(group).gr_gid != pwd.getpwnam(user).pw_gid
    return False
