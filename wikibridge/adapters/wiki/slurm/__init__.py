"""What Slurm's old sched/wiki and sched/wiki2 plugins need beyond the protocol.

`protocol.dialects` reads any one of their replies. What takes several is in `quirks`: asking again
about a listing that users' text has made ambiguous, and holding starts back until a poll when Slurm
may have allocated more than was asked. Slurm also forgets where a job asked to run once a start has
been tried, so `original_request` keeps that on disk and puts it back into each record.
"""
