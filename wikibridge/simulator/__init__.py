"""Replays a recorded workload through the daemon's scheduler, on a virtual clock.

1. `readers` turn a site's records into a `Workload`, and a description of its nodes into a
   `Cluster`. `fetch` gets both from a live Slurm or PBS.
2. `driver` plays the workload under one `Policy` and returns a `Result`; `parallel` runs several.
3. A `Study` holds the results beside what really happened. `findings` says what they mean, and
   `tables`, `report` and `export` show them.

`wikibridge.simulation` joins these steps, for the command and for Python programs.
"""
