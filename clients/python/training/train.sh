#!/bin/sh
# Trains the bundled policies with mlagents-learn, which takes the simulated player for a Unity Editor.
# Usage: train.sh [OUTPUT_DIR], after `make install`.
#   PYTHON       a Python 3.11 for the trainer (default: the project's own)
#   TRAINER_ENV  where to keep the trainer's environment between runs (default: a temporary folder)
set -eu

here=$(cd "$(dirname "$0")" && pwd)
root=$(cd "$here/../../.." && pwd)
output=${1:-$root/service/policy_broker/policies}
python=${PYTHON:-$root/.venv/bin/python}
work=$(mktemp -d)
trainer_pid=
trap '[ -z "$trainer_pid" ] || kill "$trainer_pid" 2>/dev/null; rm -rf "$work"' EXIT
trap 'exit 130' INT TERM

if ! "$python" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 11))'; then
    echo "The trainer's pinned packages need Python 3.11: set PYTHON to one." >&2
    exit 1
fi
"$python" -m venv "${TRAINER_ENV:=$work/trainer}"
trainer=$(cd "$TRAINER_ENV" && pwd)/bin/python
"$trainer" -m pip install --quiet --no-warn-conflicts -r "$here/requirements.txt"
"$trainer" -m pip install --quiet --no-deps --ignore-requires-python mlagents==1.1.0 mlagents_envs==1.1.0

TRAINER_PORT=$("$trainer" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
export TRAINER_PORT
# From inside the work folder, so that configuration.yaml records only relative paths.
(cd "$work" && exec "$trainer" "$here/learn.py" "$here/trainer.yaml" --run-id bundled) &
trainer_pid=$!
"$root/.venv/bin/policy-broker" play --to "127.0.0.1:$TRAINER_PORT" --wait 120 --agents 32 --rate 0 >"$work/player.log"
wait "$trainer_pid"
trainer_pid=

mkdir -p "$output"
cp "$work"/results/bundled/*.onnx "$work/results/bundled/configuration.yaml" "$output"
echo "Wrote the policies to $output"
