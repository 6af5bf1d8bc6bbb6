#!/bin/bash
# Start a throw-away Torque cluster with no scheduler, run a command beside it, and end it.
#
#   TORQUE_PREFIX=/where/torque/is torque-up.sh COMMAND [ARG...]      (as root)
#
# Everything lives in new network, host-name, pid and mount namespaces: only loopback exists,
# the spool and the users' homes are temporary, and all daemons die when COMMAND returns.
#   TORQUE_NODES  one node a line, as in server_priv/nodes but without ports (default below)
#   TORQUE_DOWN   names of nodes that get no pbs_mom, and so stay down
# COMMAND gets the PBS commands on PATH, a queue "batch", the users alice, bob, carol, dave and
# erin, and `as USER CMD...`, which runs CMD as that user with a small environment.
set -eu
: "${TORQUE_PREFIX:?set TORQUE_PREFIX to a Torque installation}"
[ $# -gt 0 ] || { echo "usage: $0 COMMAND [ARG...]" >&2; exit 2; }
if [ "$1" != --inside ]; then
    # trqauthd has one socket on a machine, so clusters of one installation take turns.
    exec 9<"$TORQUE_PREFIX/sbin/trqauthd"; flock 9
    exec unshare -n -u -p -f --kill-child --mount-proc bash "$0" --inside "$@"
fi
shift
[ $$ = 1 ] || { echo "not in a fresh pid namespace" >&2; exit 2; }
hostname localhost; ip link set lo up

nodes=${TORQUE_NODES:-$'node01 np=8 fast ib\nnode02 np=8 fast ib\nnode03 np=4 bigmem\nnode04 np=4 gpus=2 gpu'}
export PATH=$TORQUE_PREFIX/bin:$TORQUE_PREFIX/sbin:$PATH
spool=$(pbs_server --about 2>&1 | sed -n 's/^[Ss]erver *[Hh]ome: *//p')
# pbs_server refuses a PBS home below a world-writable directory, so it must be the usual one.
[ "$spool" = /var/spool/torque ] || { echo "PBS home is '$spool', not /var/spool/torque" >&2; exit 2; }
export TORQUE_SPOOL=$spool

mount -t tmpfs -o mode=755 none /var/spool
mkdir -m 755 "$spool" /var/spool/home
cd "$spool"
mkdir -p server_priv/{acl_groups,acl_hosts,acl_svr,acl_users,accounting,arrays,credentials,jobs,queues,node_usage} \
    server_logs mom_priv/jobs mom_logs job_logs aux spool undelivered checkpoint etc bin
chmod 750 server_priv; chmod 751 mom_priv mom_priv/jobs; chmod 1777 spool undelivered checkpoint
echo localhost > server_name
printf 'PATH=/bin:/usr/bin\nLANG=C\n' > pbs_environment
printf '$pbsserver localhost\n$usecp *:/var/spool/home /var/spool/home\n$status_update_time 5\n$check_poll_time 5\n' > mom_priv/config

grep '^root:' /etc/passwd > etc/passwd
printf 'root:x:0:\nphysics:x:5001:\nchem:x:5002:\nbio:x:5003:alice\n' > etc/group
uid=5001
for entry in alice:5001 bob:5002 carol:5003 dave:5001 erin:5002; do
    user=${entry%:*} gid=${entry#*:}
    echo "$user:x:$uid:$gid::/var/spool/home/$user:/bin/sh" >> etc/passwd
    install -d -o $uid -g "$gid" "/var/spool/home/$user"
    uid=$((uid + 1))
done
echo '127.0.0.1 localhost' > etc/hosts
port=30001
while read -r name rest; do
    echo "127.0.0.1 $name" >> etc/hosts
    echo "$name $rest mom_service_port=$port mom_manager_port=$((port + 1))" >> server_priv/nodes
    port=$((port + 2))
done <<< "$nodes"
printf 'passwd: files\ngroup: files\nhosts: files\nservices: files\n' > etc/nsswitch.conf
for f in passwd group hosts nsswitch.conf; do mount --bind etc/$f /etc/$f; done
cat > bin/as <<AS
#!/bin/sh
u=\$1; shift; c=\$(command -v "\$1"); shift; cd "/var/spool/home/\$u" || exit
exec setpriv --reuid "\$u" --regid "\$(id -g "\$u")" --init-groups \\
    env -i HOME="/var/spool/home/\$u" LOGNAME="\$u" PATH=/usr/bin:/bin "\$c" "\$@"
AS
chmod 755 bin/as
export PATH=$spool/bin:$PATH

wait_for() { for _ in $(seq 120); do "$@" >/dev/null 2>&1 && return; sleep 0.5; done; echo "timed out: $*" >&2; exit 1; }
listening() { [ -n "$(ss -Hltn "sport = :$1")" ]; }
cp server_priv/nodes etc/nodes
trqauthd >/dev/null 2>&1
pbs_server -f -t create          # a new database; this also empties the node file
wait_for listening 15001
wait_for qmgr -c 'set server scheduling = False'
qmgr >/dev/null <<'QMGR'
set server managers = root@localhost
set server keep_completed = 300
create queue batch queue_type = execution
set queue batch enabled = True
set queue batch started = True
set server default_queue = batch
QMGR
server=$(ss -Hltnp "sport = :15001" | sed -n "s/.*pid=\([0-9]*\).*/\1/p")
qterm -t quick
stopped() { ! [ -e "/proc/$server/exe" ]; }
wait_for stopped
cp etc/nodes server_priv/nodes
pbs_server
wait_for listening 15001
port=30001 up=0
while read -r name rest; do
    case " ${TORQUE_DOWN:-} " in
        *" $name "*) ;;
        *)  # a home each: moms that share one delete each other's $PBS_NODEFILE
            home=$spool/moms/$name
            mkdir -p "$home"
            cp -a mom_priv mom_logs aux spool undelivered checkpoint server_name pbs_environment "$home"
            pbs_mom -d "$home" -m -M $port -R $((port + 1)) -A "$name"
            up=$((up + 1)) ;;
    esac
    port=$((port + 2))
done <<< "$nodes"
all_free() { [ "$(pbsnodes -l free | wc -l)" -ge $up ]; }
wait_for all_free
cd /var/spool/home
"$@"
