#!/bin/bash
# Hosts the private cluster of slurm.py. Run as: unshare -n -u -m bash slurm-up.sh DIR
# It runs each line of its input and prints the status. Every daemon ends when the input does.
set -e
cd "$1"
if [ $# = 1 ]; then
  hostname localhost
  ip link set lo up
  ip addr add 127.0.0.2/8 dev lo # getaddrinfo(AI_ADDRCONFIG) fails with only 127.0.0.1
  mount --bind passwd /etc/passwd
  mount --bind group /etc/group
  # Not exec: clients join this shell's namespaces, in which /proc is still the machine's.
  unshare -p -f --kill-child --mount-proc bash "$0" "$1" inside
  exit
fi
set +e
while read -r line; do
  eval "$line" </dev/null >>log/shell 2>&1
  echo $?
done
