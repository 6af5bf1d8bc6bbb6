"""What Slurm's old sched/wiki and sched/wiki2 plugins need beyond the protocol."""
