"""What is free, where and when. It knows spans and amounts, and nothing of jobs.

Each manager has one `Planner`: a matrix of resources by nodes, and three things that take from it.

- A *booking* is what a started job holds now.
- A *job reservation* keeps a later start open for a blocked job. Each cycle makes its own.
- A *reservation window* is the time and the nodes of a standing or administrative reservation. It
  may recur, and keeps out the jobs that it does not admit.

Bookings and job reservations may also draw on `quotas`, which belong to no node.

Backfill, `showstart` and `showbf` all come down to two questions: what is free throughout a span
(`Planner.available`), and when enough first will be (`Search.earliest`).
"""
