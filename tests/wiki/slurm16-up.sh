#!/bin/bash
# A private Slurm 16.05 cluster (built with --enable-front-end) on loopback. As root:
#   unshare -n -u -p -f --mount-proc bash slurm16-up.sh PREFIX wiki|wiki2 DIR COMMAND...
# COMMAND finds Slurm on its PATH, the Wiki port at 127.0.0.1:7321 and the key 42; wiki2 sends
# events to port 15017. Leaving the namespace ends every daemon.
# Environment: SELECT (cons_res or linear), HOSTFORMAT (0, 1 or 2).
set -e
prefix=$1 plugin=$2 home=$3 select=${SELECT:-cons_res}
shift 3
hostname localhost
ip link set lo up
mkdir -p "$home"/{state,spool,work}
chmod 755 "$home"
chmod 1777 "$home/work"
cd "$home"
openssl genrsa -out job.key 2048 2>/dev/null
openssl rsa -in job.key -pubout -out job.pub 2>/dev/null
cat >slurm.conf <<CONF
ClusterName=test
ControlMachine=localhost
ControlAddr=127.0.0.1
SlurmUser=root
AuthType=auth/none
CryptoType=crypto/openssl
JobCredentialPrivateKey=$home/job.key
JobCredentialPublicCertificate=$home/job.pub
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd.pid
SlurmctldLogFile=$home/slurmctld.log
SlurmdLogFile=$home/slurmd.log
ProctrackType=proctrack/pgid
SchedulerType=sched/$plugin
SchedulerPort=7321
SelectType=select/$select
$([ "$select" = linear ] || echo SelectTypeParameters=CR_CPU)
FastSchedule=2
KillWait=2
MailProg=/bin/true
FrontendName=localhost FrontendAddr=127.0.0.1
NodeName=n[1-2] NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=8000 Feature=intel
NodeName=n[3-4] NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=8000 Feature=amd
PartitionName=batch Nodes=n[1-4] Default=YES MaxTime=INFINITE State=UP
CONF
printf 'AuthKey=42\nEPort=15017\nJobAggregationTime=0\nHostFormat=%s\n' "${HOSTFORMAT:-0}" >wiki.conf
export SLURM_CONF=$home/slurm.conf PATH=$prefix/bin:$prefix/sbin:$PATH
slurmctld -c
slurmd
for _ in $(seq 150); do
    [ "$(sinfo -h -t idle -o %D 2>/dev/null)" = 4 ] && break
    sleep 0.2
done
cd work
"$@"
