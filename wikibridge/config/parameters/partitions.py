"""Settings that one partition may have for itself, as in `BACKFILLPOLICY[gpu] NONE`."""

from msgspec import Struct


class PartitionSettings(Struct, frozen=True):
    """Each stands for the plain setting with this field's name. Empty or 0 leaves that in force.

    Maui reads many more with an index, and then acts on these alone.
    """

    backfill: str = ""
    reservation_policy: str = ""
    allocation: str = ""
    max_wclimit: int = 0
    max_procs: int = 0
    max_proc_seconds: int = 0
