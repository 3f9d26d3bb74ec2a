#!/usr/bin/env bash
# Run the commands outside the checkout, from a read-only install of what is committed: first of a
# wheel built from the sdist, then of the repository's URL. The demo runs without any extra, and
# `train` and `predict` with the transformers extra.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'chmod -R u+w "$scratch"; rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$root" source
"$root/.venv/bin/python" -m build --outdir dist source >build.log 2>&1 || { cat build.log; exit 1; }
rm -rf source
"${PYTHON:-python3}" -m venv venv

as_reader() {
  if [ "$(id -u)" = 0 ]; then # Permissions bind root only once it gives up the right to ignore them.
    setpriv --bounding-set=-dac_override "$@"
  else
    "$@"
  fi
}

install_read_only() {
  echo "== $1"
  chmod -R u+w venv
  venv/bin/pip uninstall --quiet --yes nlpdl 2>/dev/null
  venv/bin/pip install --quiet "$1"
  chmod -R a-w venv
  if as_reader touch venv/probe 2>/dev/null; then
    echo "could not make the install read-only" >&2
    exit 1
  fi
}

urls=("file://$(echo "$scratch"/dist/*.whl)" "git+file://localhost$root")

for url in "${urls[@]}"; do
  install_read_only "nlpdl @ $url"
  as_reader venv/bin/nlpdl demo
  # A plan this long compiles its kernel, which numba would cache beside the module.
  as_reader venv/bin/python -c "
import numpy, nlpdl
assert len(nlpdl.batch_by_size(numpy.arange(10**6), numpy.ones(10**6, int), 1000)) == 1000"
done

echo text,label >reviews.csv
for thing in film book play song meal hotel trip game show lesson; do
  echo "I loved this $thing,good"
  echo "I hated this $thing,bad"
done >>reviews.csv
printf 'text\nI loved this concert\n' >new.csv

for url in "${urls[@]}"; do
  install_read_only "nlpdl[transformers] @ $url"
  as_reader venv/bin/nlpdl train labels reviews.csv model --model sentence-transformers/all-MiniLM-L6-v2
  as_reader venv/bin/nlpdl predict model new.csv predicted.csv
  grep '^I loved this concert,good,' predicted.csv
  rm -r model predicted.csv
done
