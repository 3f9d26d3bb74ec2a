#!/usr/bin/env bash
# Fail if nlpdl/ is not exactly what the notebooks generate.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

cp -r "$root/nbs" "$root/pyproject.toml" "$scratch"
(cd "$scratch" && "$root/.venv/bin/nbdev-export")
if ! diff -r -u -x __pycache__ "$root/nlpdl" "$scratch/nlpdl"; then
  echo "nlpdl/ differs from the notebooks: edit those, then run 'make export'" >&2
  exit 1
fi
