#!/bin/bash
# Starts a one-host HTCondor pool, sshd and a Globus gatekeeper, in namespaces of their own with
# only loopback. It changes /etc and /var only behind mounts that end with it.
# Usage: unshare -n -u -m -p -f --kill-child --mount-proc bash grid-up.sh FOLDER
# It prints "ready", and ends when its standard input does.
set -eu
folder=$1
exec 3>&1 >"$folder/up.log" 2>&1
hostname localhost; ip link set lo up; ip addr add 127.0.0.2/8 dev lo

cp -a /etc "$folder/etc"; mount --bind "$folder/etc" /etc
for dir in /run /var/log /var/spool /var/lib/condor /var/lib/globus; do
    mount -t tmpfs -o mode=755 none $dir
done
echo '127.0.0.1 localhost' >/etc/hosts
useradd --no-log-init -m -d "$folder/carol" -p '*' carol
as_carol() { runuser -u carol -- env HOME="$folder/carol" "$@"; }

install -d -o condor /run/condor /run/lock /run/lock/condor /var/log/condor /var/spool/condor \
    /var/lib/condor /var/lib/condor/execute
# Left on, kernel tuning changes settings of the whole machine.
printf '%s\n' ENABLE_KERNEL_TUNING=False NETWORK_INTERFACE=127.0.0.1 CONDOR_HOST=127.0.0.1 \
    ENABLE_IPV6=False CONDOR_DEVELOPERS_COLLECTOR=NONE BASE_CGROUP= NEGOTIATOR_INTERVAL=2 \
    NEGOTIATOR_CYCLE_DELAY=1 NUM_CPUS=8 'Flavour="plain"' 'STARTD_ATTRS=$(STARTD_ATTRS) Flavour' \
    >/etc/condor/config.d/99-test
condor_master

mkdir /run/sshd
ssh-keygen -q -t ed25519 -N '' -f "$folder/host-key"
as_carol mkdir -m 700 "$folder/carol/.ssh" "$folder/carol/.globus"
as_carol ssh-keygen -q -t ed25519 -N '' -f "$folder/carol/.ssh/id_ed25519"
as_carol cp "$folder/carol/.ssh/id_ed25519.pub" "$folder/carol/.ssh/authorized_keys"
echo "localhost $(cat "$folder/host-key.pub")" >"$folder/carol/.ssh/known_hosts"
/usr/sbin/sshd -f /dev/null -h "$folder/host-key" -o ListenAddress=127.0.0.1

cd /etc/grid-security
mkdir -p certificates
openssl req -x509 -newkey rsa:2048 -nodes -subj /O=Test/CN=CA -keyout ca.key -out ca.pem
hash=$(openssl x509 -in ca.pem -noout -hash)
cp ca.pem "certificates/$hash.0"
printf '%s\n' "access_id_CA X509 '/O=Test/CN=CA'" "pos_rights globus CA:sign" \
    "cond_subjects globus '\"/O=Test/*\"'" >"certificates/$hash.signing_policy"
issue() {
    openssl req -x509 -newkey rsa:2048 -nodes -CA ca.pem -CAkey ca.key -subj "/O=Test/CN=$1" \
        -addext basicConstraints=CA:FALSE -addext "subjectAltName=DNS:$1" \
        -keyout "$2key.pem" -out "$2cert.pem"
}
issue localhost host
issue carol "$folder/carol/.globus/user"
chown carol "$folder"/carol/.globus/*
echo '"/O=Test/CN=carol" carol' >grid-mapfile
as_carol grid-proxy-init -out "$folder/carol/proxy"
install -d -m 1777 /var/log/globus /var/lib/globus/gram_job_state /var/lib/globus/gram-audit
ln -sf available/jobmanager-fork-poll /etc/grid-services/jobmanager-fork
ln -sf available/jobmanager-fork-poll /etc/grid-services/jobmanager
ln -sf available/jobmanager-condor /etc/grid-services/jobmanager-condor
globus-gatekeeper -p 2119 -grid_services /etc/grid-services -l /var/log/gatekeeper.log </dev/null

until condor_status | grep -q slot; do sleep 0.5; done
echo ready >&3
read -r _ || :
