"""What the scheduler knows: jobs, nodes, reservations, usage, and the records that it stores.

Two ideas keep this cheap. What many jobs have in common is worked out once and shared: a `Profile`
for equal credentials, a `Shape` for equal requests, a `JobContext` for equal access to nodes. And
whatever a cycle scans, the queue and the nodes, is kept in NumPy columns.

Nothing here decides anything. `lifecycle` changes these objects, and the other packages read them.
"""
