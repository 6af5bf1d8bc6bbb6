"""One module for each format of job records, and `nodes` for the machine.

`files` opens a trace and picks its reader by the content. A reader passes each record to the
`Workload`, which keeps it or counts why it cannot. One bad record never stops the rest.
"""
