# Sourced by a container's first script, in the project folder. Starts that script again as the
# folder's owner, so that outputs belong to the host's user. $HOME is a volume, which Docker
# creates for root.
owner=$(stat -c %u .)
group=$(stat -c %g .)
if [ "$(id -u)" = 0 ] && [ "$owner" != 0 ]; then
    if [ "$(stat -c %u "$HOME")" != "$owner" ]; then
        # The top goes last, so another container never takes a half-done volume for done.
        find "$HOME" -depth -exec chown --no-dereference "$owner:$group" {} +
    fi
    exec setpriv --reuid "$owner" --regid "$group" --clear-groups sh "$0" "$@"
fi
