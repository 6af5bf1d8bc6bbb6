"""What happens to a job, from its first report to its charge. Only this package changes a job.

A waiting job sits in the queue (`queueing`). Starting it gives it a `Run`, whose state follows the
one table in `transitions`:

    WAITING > DECIDED > SENT > ACCEPTED > RUNNING > ENDED

Three things move a run: the scheduler's own decisions (`runs`, `enforcement`), the manager's
answers to commands (`answers`), and its reports (`reports`).

Answers get lost, and reports can be stale or incomplete. The rule for all such cases is that a
run keeps its nodes until the manager has shown what became of it. A start with no answer is
UNCONFIRMED, and a job that a listing omits is MISSING; `confirmation` settles both from later full
polls. If a job that was taken to have ended is listed again, `endings` corrects its history.

A manager may also ask for a reservation, which `requested_reservations` grants or denies.

Every change that must survive a restart goes into the journal in the same step.
"""
