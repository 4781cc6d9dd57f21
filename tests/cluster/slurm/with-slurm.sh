#!/bin/sh
# Starts the cluster, and then runs its arguments.
set -eu
mkdir -p /run/munge /var/spool/slurmctld /var/spool/slurmd-node01 /var/spool/slurmd-node02
chown munge /run/munge
setpriv --reuid munge --regid munge --clear-groups munged
slurmctld
slurmd -N node01
slurmd -N node02
exec "$@"
