"""Errors that say whose fault it is, and the status codes that report them."""

from enum import IntEnum

from wikibridge.errors import WikibridgeError

_SHOWN = 60


class Code(IntEnum):
    """Status codes. Any negative one is a failure. Those below -9000 are extensions."""

    OK = 0
    FAILED = -1
    STARTING_UP = -140
    MALFORMED = -300
    STALE = -350
    UNAUTHORIZED = -422
    REFUSED = -700
    UNSUPPORTED = -810
    DEPENDENCY = -912
    RESOURCES = -913
    BEGIN_TIME = -919
    LICENCES = -920
    RESERVATION = -924
    NODE_UNAVAILABLE = -925
    CONSTRAINTS = -930
    DEPENDENCY_FAILED = -948
    OUTCOME_UNKNOWN = -9001
    NOT_ATTEMPTED = -9002


class ProtocolError(WikibridgeError):
    """Somebody broke the protocol."""


class LocalProtocolError(ProtocolError):
    """The caller asked for something that cannot be written."""


class RemoteProtocolError(ProtocolError):
    """The peer sent something that cannot be accepted. No input raises any other error."""

    def __init__(self, message: str, code: int = Code.MALFORMED) -> None:
        super().__init__(message)
        self.code = code


class RecordError(RemoteProtocolError):
    """One record is bad; the others in its listing can be used."""

    def __init__(self, message: str, record_id: str = "") -> None:
        super().__init__(message)
        self.record_id = record_id


def excerpt(text: str | bytes) -> str:
    """Quote the start of a peer's text, in a form that is safe to log."""
    return repr(text[:_SHOWN]).removeprefix("b") + ("..." if len(text) > _SHOWN else "")
