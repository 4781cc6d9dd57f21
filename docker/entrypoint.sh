#!/bin/sh
# Runs the harness as the owner of the mounted folder, so that the results are theirs. `--user` overrides that.
set -eu

# NVIDIA's images set up CUDA for an older driver in their own entrypoint. Its banner goes to standard error.
if [ -x /opt/nvidia/nvidia_entrypoint.sh ] && [ -z "${HARNESS_AFTER_NVIDIA-}" ]; then
    export HARNESS_AFTER_NVIDIA=1
    exec /opt/nvidia/nvidia_entrypoint.sh sh -c 'exec "$@" >&3 3>&-' sh "$0" "$@" 3>&1 >&2
fi

case "${1-}" in
    harness | torchrun | python | python3 | sh | bash) ;;
    *) set -- harness "$@" ;;
esac

# torch asks for the user's name and writes caches, and the user may be unknown to the image.
export USER="${USER:-harness}"

if [ "$(id -u):$(id -g)" != 0:65534 ]; then
    [ -w "${HOME-}" ] || HOME=$(mktemp -d)
    export HOME
    exec "$@"
fi

user=$(stat -c %u .)
group=$(stat -c %g .)
HOME=$(mktemp -d)
export HOME
chown "$user:$group" "$HOME"
exec setpriv --reuid "$user" --regid "$group" --keep-groups --inh-caps=-all --bounding-set=-all --no-new-privs "$@"
