"""Checks what a manager does against a model of what it must now report.

The `roster` gives each job that the caller named a route of `moves`, and has the jobs share nodes.
The `driver` decides whose turn it is, the `mover` sends the command, and `trials` tries in each
state the commands that must be refused. After every step comes a full listing, which three
judges compare with what they expect:

- `jobs` knows each named job's record, and what the last command must have made of it;
- `bystanders` follows all other jobs, which no command may touch and none of which may just vanish;
- `nodes` knows what each node had free before the run, and what the named jobs hold of it now.

`views` then holds the other ways of seeing the manager to that listing: queries by time and by id,
and through `pushes` what it sent unasked. Every judge reports to the `history`, which adds the
commands that led to the breach.

A live cluster changes by itself, and a manager may show a change late. So views are compared only
on records that are the same in a listing before and a listing after, and a command or a node has
some time to settle before it is blamed.
"""
