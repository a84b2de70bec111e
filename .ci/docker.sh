#!/usr/bin/env bash
# Unpacks Debian 12's Docker engine for tests/deploy, and makes stand-ins for the base images, since
# CI reaches no registry. They hold Debian, Python, pip and Redis. All that the Dockerfile installs
# lies beside those as wheels and a .deb, so it has to find and install each by itself.
set -euo pipefail
repository=$(realpath "$(dirname "$0")/..")
cache=${XDG_CACHE_HOME:-$HOME/.cache}/rollstream
folder=$cache/docker

packages=(debootstrap iproute2 iptables libdevmapper1.02.1 libseccomp2 libyajl2 python3-pip)
if ! dpkg --status "${packages[@]}" > /dev/null 2>&1; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${packages[@]}" > /dev/null
fi
[ -x "$cache/compose/bin/docker-compose" ] ||
    micromamba create --yes --quiet --prefix "$cache/compose" --channel conda-forge docker-compose

cd "$repository"
requirements=$(/usr/bin/python3 -c '
import tomllib
project = tomllib.load(open("pyproject.toml", "rb"))["project"]
extras = (project["optional-dependencies"][name] for name in ("hybrids", "images", "tinker"))
print(*sum(extras, project["dependencies"]), "pip", "uv", sep="\n")')
recipe=$(echo "$requirements" | cat - .ci/docker.sh constraints.txt | sha256sum)
[ "$(cat "$folder/installed" 2> /dev/null)" = "$recipe" ] && exit
rm -rf "$folder"
mkdir -p "$folder/work"
cd "$folder/work"
step() { echo "docker.sh [${SECONDS}s] $*"; }
download() { apt-get download -qq -o APT::Sandbox::User=root "$@"; }

step "the engine"
apt-get update -qq
download docker.io containerd runc tini crun
for package in ./*.deb; do dpkg -x "$package" ../root; done

step "Debian"
# In a mount namespace, so that a failure leaves no mount behind.
unshare --mount debootstrap --variant=minbase --include=python3,redis-server bookworm base > debootstrap.log ||
    { tail debootstrap.log; exit 1; }
rm -r base/usr/lib/python3.11/EXTERNALLY-MANAGED base/var/cache/apt/archives/*.deb base/usr/share/{doc,locale}
mkdir base/debs
download bubblewrap
mv bubblewrap_*.deb base/debs/bubblewrap.deb
apt-cache show --no-all-versions bubblewrap | sed 's/^Filename: .*/Filename: bubblewrap.deb/' > base/debs/Packages
echo 'deb [trusted=yes] file:/debs ./' > base/etc/apt/sources.list

step "wheels"
echo "$requirements" > requirements.txt
/usr/bin/python3 -m pip download -qq --dest base/wheels -r requirements.txt -c "$repository/constraints.txt"
chroot base sh -ec 'set /wheels/pip-*.whl; python3 "$1/pip" install -qq --no-index "$1"'

step "the images"
bash "$repository/tests/deploy/engine.sh" "$folder" > ../engine.log 2>&1 &
engine=$!
docker() { "$folder/root/usr/bin/docker" --host "unix://$folder/docker.sock" "$@"; }
until docker info > /dev/null 2>&1; do
    kill -0 "$engine" || { tail ../engine.log; exit 1; }
    sleep 0.2
done
image=$(tar -C base -c . | docker import \
    -c 'ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin LANG=C.UTF-8' \
    -c 'ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels UV_OFFLINE=1 UV_FIND_LINKS=/wheels' -)
for name in $(grep -hoE '(image|BASE_IMAGE): [a-z/-]+:\S+' "$repository"/docker-compose*.yml | cut -d ' ' -f 2); do
    docker tag "$image" "$name"
done
{ kill -KILL "$engine" && wait "$engine"; } 2> /dev/null || true
rm -rf "$folder/work"
echo "$recipe" > "$folder/installed"
step "done"
