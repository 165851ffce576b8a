#!/bin/sh
# Installed as `hearthd`. Runs a command as the service would: its user, its settings and its folders.
set -eu
user=hearthd
python=/opt/hearthd/venv/bin/python
code=/opt/hearthd/code
export INVOKED_AS="sudo hearthd"

case "${1:-}" in
install | uninstall) exec "$python" "$code/systemd/install.py" "$@" ;;
-h | --help | --version) exec "$python" "$code/app.py" "$@" ;;
"") exec "$python" "$code/app.py" --help ;;
esac

if [ "$(id -u)" != 0 ]; then
    echo "hearthd: the service's files are private. Run: sudo hearthd $*" >&2
    exit 1
fi

export HOME=/var/lib/hearthd STATE_DIRECTORY=/var/lib/hearthd CACHE_DIRECTORY=/var/cache/hearthd
export HF_HOME=/var/cache/hearthd/huggingface HEARTHD_CONFIG=/etc/hearthd/hearthd.toml
umask 077
case "$1" in
# These read or write a file of root's choosing, and become the service's user by themselves.
backup | restore) exec "$python" -B "$code/app.py" "$@" ;;
esac
cd "$HOME"
exec setpriv --reuid "$user" --regid "$(id -g "$user")" --init-groups --no-new-privs \
    "$python" "$code/app.py" "$@"
