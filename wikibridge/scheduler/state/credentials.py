"""A job's credentials, and what they entitle it to."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec import Struct

from wikibridge.config.parameters.credentials import Credential, CredentialKind, Member
from wikibridge.scheduler.planner.windows import Access
from wikibridge.scheduler.results import Refusal
from wikibridge.scheduler.state.usage import Limits


@dataclass(slots=True, eq=False)
class Profile:
    """Shared by all jobs with the same credentials."""

    number: int
    user_number: int
    names: dict[CredentialKind, str]
    """Only the kinds that the job has."""
    settings: dict[CredentialKind, Credential]
    flags: frozenset[str]
    only_reservation: str
    partitions: frozenset[str] | None
    """None for all."""
    first_partition: str
    class_priority: int
    limits: Limits
    refusal: Refusal | None
    overrun: int | None
    default_wclimit: int
    fs_scaling: float = 1.0
    """The product of its class's and its QOS's FSSCALINGFACTOR."""
    size_bounds: tuple[tuple[str, str, int, str], ...] | None = None
    """Filled in on first use, as is the next."""
    fs_indices: tuple[object, tuple[int, ...]] = field(default=(None, ()), repr=False)
    """Fairshare's keys, and the places of this profile's credentials among them."""

    @property
    def account(self) -> str:
        return self.names.get("account", "")

    @property
    def members(self) -> Iterable[Member]:
        return self.names.items()


class QueueClass(Struct, frozen=True, cache_hash=True):
    """The jobs that take their turn together: where they may run, and how they reserve."""

    partitions: frozenset[str] | None
    first_partition: str
    spans: bool
    bucket: int | None
    """Its RESERVATIONDEPTH; None if it never reserves."""
    always_reserves: bool
    preempts: bool
    backfills: bool
    too_large_for: frozenset[str] = frozenset()
    """The partitions whose bounds on one job shut these out."""


@dataclass(slots=True, eq=False)
class JobContext:
    """Shared by the jobs that have the same credentials and the same access to nodes."""

    profile: Profile
    access: Access
    confined_to: str | None
    """The reservation that it must run in; empty for any that admits it; None if free."""
    queue_class: QueueClass
    class_number: int
    kind: int
    """Equal for jobs that a cycle treats alike, but for their limits and shapes."""
