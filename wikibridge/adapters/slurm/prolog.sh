#!/bin/sh
# wikibridge's PrologSlurmctld. It puts the gate back on a job before the job's script begins.
# A job that has ended cannot be changed, so without this a short one could be requeued past it.
GATE="gate"
PATH="/usr/bin:/bin"
export PATH

case $(squeue --noheader --jobs="$SLURM_JOB_ID" --Format=JobID:0@,admin_comment:0 |
    grep "^$SLURM_JOB_ID@") in
*"wikibridge(partition="*) ;;
*) exit 0 ;;
esac
job=$SLURM_JOB_ID
[ -z "$SLURM_ARRAY_TASK_ID" ] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
own=$(squeue --noheader --jobs="$job" --format=%W | head -n 1)
# The scheduler counts on one update, even if the gate is back already.
case ,$own, in
*,"$GATE",* | *,"$GATE":*) licences=$own ;;
",," | ",(null),") licences=$GATE ;;
*) licences=$own,$GATE ;;
esac
# Some releases would count the job's tasks afresh, and so refuse, unless they are named.
scontrol update JobId="$job" Licenses="$licences" ||
    scontrol update JobId="$job" Licenses="$licences" \
        NumTasks="$(squeue --noheader --jobs="$job" --Format=NumTasks:0 | head -n 1)"
# A failure here would requeue the job.
exit 0
