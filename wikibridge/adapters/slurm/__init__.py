"""Today's Slurm, driven through its commands.

Reading: `watch` tells from sdiag's counters what kind of thing has changed, and `reader` decides
how much to read for it. `listing` fetches the `records` of just the jobs that changed, and
`cluster` reads the `site`, its `nodes` and its `accounting` limits. All of it is text, since
Slurm's JSON costs ten times as much and changes with each release.

Translating: a record may be run in several ways, such as in either of two partitions. `requests`
and `choices` list those ways, and `queue` offers the scheduler the one that has room.

Acting: behind the `gate`, a licence that is locked away, a job starts only when an update takes
that licence off and names its nodes. `starts` follows each such update, and undoes it from the
`original_request` if Slurm does not run the job. Without a gate, `ordering` only sets the order
of Slurm's queue. What must outlive a crash is kept in the job's AdminComment: see `comments`.
"""

from wikibridge.adapters.slurm.adapter import SlurmAdapter, create

__all__ = ["SlurmAdapter", "create"]
