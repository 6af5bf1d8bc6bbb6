"""Questions: why a job waits, when it will start, what fits now, and the listings of commands.

A question lets time pass, as the next cycle would, and changes nothing else, even if it raises.
Whatever needs a cycle gets a dry run: the real cycle, on a snapshot of the cluster (`dry_run`).
The snapshot keeps that cycle's job reservations, and `explanation` asks the same rules and the
same planner about one job at a time.
A dry run serves all questions until the cluster changes.

Long answers are generators, and scheduling goes on between their steps. `questions.Questions` is
the way in; the answers' types are in `wikibridge.control.views`, where clients can import them.
"""
