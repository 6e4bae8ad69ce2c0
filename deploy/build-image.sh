#!/usr/bin/env bash
# Builds the Dockerfile with no Docker engine and no image registry, then serves a player from the image.
# Needs root, debootstrap, buildah and .venv. Keeps nothing.
set -euo pipefail
cd "$(dirname "$0")/.."
for program in debootstrap buildah; do
  command -v $program >/dev/null || { echo "$program is missing: apt-get install debootstrap buildah" >&2; exit 1; }
done
((EUID == 0)) || { echo "debootstrap needs root" >&2; exit 1; }

scratch=$(mktemp -d)
trap 'rm -rf --one-file-system "$scratch"' EXIT
export BUILDAH_ISOLATION=chroot STORAGE_DRIVER=vfs CONTAINERS_STORAGE_CONF=$scratch/storage.conf
printf '[storage]\ndriver = "vfs"\ngraphroot = "%s/images"\nrunroot = "%s/run"\n' "$scratch" "$scratch" \
  >"$CONTAINERS_STORAGE_CONF"

echo "Making a base image"
debootstrap --variant=minbase --include=python3-venv bookworm "$scratch/root" >/dev/null
base=$(buildah from scratch)
buildah add --quiet "$base" "$scratch/root" /
buildah config --env PATH=/usr/local/bin:/usr/bin:/bin "$base"
buildah commit --quiet --rm "$base" localhost/base

echo "Collecting wheels"
.venv/bin/pip download --quiet --dest "$scratch/wheels" --python-version 3.11 --only-binary :all: \
  --constraint constraints.txt . hatchling "uv==$(sed -n 's/^ARG UV_VERSION=//p' Dockerfile)"

echo "Building"
# The OCI format has no place for a health check.
buildah build --format docker --pull-never --build-arg BASE=localhost/base --build-context "wheels=$scratch/wheels" \
  --tag localhost/policy-broker .

.venv/bin/python deploy/check_image.py localhost/policy-broker
