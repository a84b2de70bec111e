# Usage, in the project folder: entrypoint.sh COMMAND...  or  entrypoint.sh health ROLE...
set -eu
here=$(dirname "$0")
. "$here/become-owner.sh"

if [ -n "${REDIS_ADDRESS:-}" ]; then
    password=$(cat .rollstream/redis-password)
    export ROLLSTREAM_REDIS_URL="redis://:$password@$REDIS_ADDRESS"
fi

if [ "$1" = health ]; then
    shift
    exec python3 -P "$here/health.py" "$ROLLSTREAM_CONFIG" "$@"
fi

if [ -f requirements.txt ]; then
    # Installed once for each version of the file, by whichever container comes first.
    version=$({ python3 -VV; cat requirements.txt; } | sha256sum | cut -c 1-16)
    export PYTHONUSERBASE="$HOME/requirements/$version"
    export PATH="$PATH:$PYTHONUSERBASE/bin"
    mkdir -p "$PYTHONUSERBASE"
    (
        flock 9
        if [ ! -e "$PYTHONUSERBASE/installed" ]; then
            python3 -P -m pip install --user --disable-pip-version-check -r requirements.txt >&2
            touch "$PYTHONUSERBASE/installed"
        fi
    ) 9>"$PYTHONUSERBASE/lock"
fi

exec "$@"
