"""Fits one job on nodes.

The `Placer` takes what the planner says is free for the job's span, and tries each of the job's
`zones` in turn: a partition, a reservation or a node set that the job must stay within. In a zone
it keeps the nodes that match the request and have room, has them ranked (`ranking`), and shares
out the tasks. `earliest` repeats that at later times, for a reservation or an estimate.
Nodes on which the job would strand a GPU or the like are its last resort (`stranding`), and a job
that lies under several switches may then be moved under fewer (`compaction`, `switches`).
A job that has a `Layout` is shared out by hosts instead (`layouts`). Within a cycle, the nodes that
may still have room are kept in `shortlists`.

It books nothing. What depends only on the nodes is cached until they change.
"""
