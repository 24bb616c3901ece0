#!/bin/sh
# Runs a command in a network namespace that has only loopback, since Ray probes outside addresses.
#
#     tests/isolated.sh .venv/bin/pytest tests/rllib
#
# Needs Linux, unshare (from util-linux) and python3.
set -eu

if [ $# -eq 0 ]; then
    echo "usage: $0 COMMAND [ARGUMENT...]" >&2
    exit 2
fi

# A new namespace's loopback is down. These ioctls are `ip link set lo up`, without iproute2.
loopback_up='
import fcntl, socket, struct
SIOCGIFFLAGS, SIOCSIFFLAGS, IFF_UP, IFREQ = 0x8913, 0x8914, 1, "16sH22x"
with socket.socket() as handle:
    _, flags = struct.unpack(IFREQ, fcntl.ioctl(handle, SIOCGIFFLAGS, struct.pack(IFREQ, b"lo", 0)))
    fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack(IFREQ, b"lo", flags | IFF_UP))
'

export RAY_USAGE_STATS_ENABLED=0

# The second way is for a normal user, who keeps their own id and so their own files.
for way in "--net" "--net --map-current-user --keep-caps"; do
    # shellcheck disable=SC2086
    if problem=$(unshare $way python3 -c "$loopback_up" 2>&1); then
        exec unshare $way sh -c 'python3 -c "$0" && exec "$@"' "$loopback_up" "$@"
    fi
done

echo "$0: cannot make a network namespace, so '$1' was not run: $problem" >&2
echo "Run this as root, or allow unprivileged user namespaces. It also needs unshare and python3." >&2
exit 1
