# Usage, in the project folder: redis.sh [REDIS OPTION...]
# Starts Redis with a random password, which is made once and which only the project's owner reads.
set -eu
. "$(dirname "$0")/become-owner.sh"

umask 077
mkdir -p .rollstream
echo '*' >.rollstream/.gitignore
if [ ! -s .rollstream/redis-password ]; then
    od -An -N24 -tx1 -w24 /dev/urandom | tr -d ' ' >.rollstream/redis-password
fi
password=$(cat .rollstream/redis-password)
echo "redis://:$password@$ROLLSTREAM_PUBLISHED_ADDRESS" >.rollstream/redis-url

# In a file, since every user of the host can read a command line.
echo "requirepass $password" >"$HOME/password.conf"
exec redis-server "$HOME/password.conf" "$@"
