"""What a site wants: who may run what, in which order, on which nodes and at what price.

`Policy` is the settings and plugins in the form that a cycle uses, and a reload builds a new one.
When a job arrives, `Intake` works out its entitlements and needs once. In a cycle, `priority`
orders the jobs, `backfill` orders those behind the blocked ones, and `node_choice` and
`distribution` rank nodes and share out tasks. `Accounting` keeps limits and fairshare current as
jobs start and end, so that no cycle recounts them.

The built-in policies implement the same `interfaces` as a site's own. `plugins` calls both.
"""
