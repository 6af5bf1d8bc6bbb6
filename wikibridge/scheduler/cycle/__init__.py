"""One scheduling cycle: order the jobs, start them, reserve for the blocked, backfill, preempt.

1. `eligibility` puts the ready jobs in order of priority, less those that idle limits shut out.
2. Promises of earlier cycles come first: preemptors get the room that they cleared, and suspended
   jobs resume.
3. Each job in turn must pass the `rules`, and is started if it fits within its `allowance`. One
   that does not may preempt, or gets a job reservation while the budget lasts (`reserving`).
4. The jobs behind the blocked ones are backfilled where they delay no reservation.

A long queue is cheap because one refusal covers many jobs, which `pruning` drops in one step, and
because a count of processors (`leeway`) rules out many more before they are sorted.

A cycle is given a `Policy` and its `Effects`. A dry run is the same cycle on a snapshot of the
cluster, with effects that reach no job, so `checkjob` cannot disagree with a real one.
"""
