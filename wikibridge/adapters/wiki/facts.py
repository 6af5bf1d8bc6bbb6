"""What an adapter knows that fits in no node or job record, as an agent passes it on.

An agent that has such facts marks its nodes with their digest. Only a manager that shows the
mark is asked for them, and only when it changes.
"""

import hashlib

import msgspec

from wikibridge.model import ClassLimits, ManagerReservation, Quota

MARK = "FACTS"
REQUEST = b"CMD=GETFACTS ARG=0"


class Facts(msgspec.Struct, frozen=True, omit_defaults=True):
    annotates: bool = False
    reservations: tuple[ManagerReservation, ...] = ()
    class_limits: tuple[ClassLimits, ...] = ()
    quotas: tuple[Quota, ...] = ()

    @property
    def digest(self) -> str:
        """Empty if there is nothing to tell."""
        if self == Facts():
            return ""
        return hashlib.blake2s(msgspec.json.encode(self), digest_size=8).hexdigest()
