"""What a queue tells the runner on a node, and what it hears back."""

from typing import Literal, TypeAlias

from msgspec import Struct

from wikibridge.adapters.local.requests import Program


class Launch(Struct, frozen=True, tag=True):
    job: str
    attempt: int
    program: Program
    variables: dict[str, str]
    """Added to the program's environment."""


class Signal(Struct, frozen=True, tag=True):
    job: str
    action: Literal["stop", "suspend", "resume"]


Order: TypeAlias = Launch | Signal


class Ended(Struct, frozen=True, tag=True, omit_defaults=True):
    """No process of this run is left."""

    job: str
    attempt: int
    exit_code: int | None
    """128 plus the number of the signal if one ended it; None if nobody saw it end."""
    cpu_seconds: int = 0
    note: str = ""
    signalled: bool = False
    """A signal may have been the cause, whatever the exit code."""
    seconds_ago: int = 0
    began: bool = True
    """False if a shortage, such as a full disk, kept it from starting. It may be tried again."""
    unfit: bool = False
    """The command never ran, as this node lacks its folder or program. Another may have them."""
