#!/usr/bin/env bash
# usage, as root: engine.sh FOLDER &      then: export DOCKER_HOST=unix://FOLDER/docker.sock
# Runs the Docker engine that .ci/docker.sh unpacked into FOLDER. It has its own network, with no
# route out, its own mounts and process ids, and makes no cgroup. When this process or its parent
# ends, in whatever way, so does every container.
set -euo pipefail
cd "${1:?usage: engine.sh FOLDER}"
exec 9> lock
flock 9
# Only images are kept from the last start.
rm -rf run docker.pid docker.sock data/{containers,network,volumes}
cat > daemon.json << END
{"data-root": "$PWD/data", "exec-root": "$PWD/run", "pidfile": "$PWD/docker.pid",
 "deprecated-key-path": "$PWD/key.json", "storage-driver": "overlay2",
 "hosts": ["unix://$PWD/docker.sock"], "default-runtime": "crun",
 "runtimes": {"crun": {"path": "$PWD/root/usr/bin/crun", "runtimeArgs": ["--cgroup-manager=disabled"]}}}
END
export PATH=$PWD/root/usr/bin:$PWD/root/usr/sbin:$PATH:/usr/sbin
exec setpriv --pdeathsig KILL unshare --net --mount --ipc --uts --pid --fork --mount-proc --kill-child bash -ec '
    # containerd writes to both.
    mount -t tmpfs tmpfs /run
    mount -t tmpfs tmpfs /opt
    # crun does not start where it sees both versions of cgroups.
    ! mountpoint -q /sys/fs/cgroup/unified || umount /sys/fs/cgroup/unified
    ip link set lo up
    exec tini-static -- dockerd --config-file daemon.json'
