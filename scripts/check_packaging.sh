#!/usr/bin/env bash
# Run the demo outside the checkout, from a read-only install of what is committed: first of a wheel
# built from the sdist, then of the repository's URL.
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

for package in dist/*.whl "git+file://$root"; do
  echo "== $package"
  venv/bin/pip install --quiet "$package"
  chmod -R a-w venv
  if as_reader touch venv/probe 2>/dev/null; then
    echo "could not make the install read-only" >&2
    exit 1
  fi
  as_reader venv/bin/nlpdl demo
  # A plan this long compiles its kernel, which numba would cache beside the module.
  as_reader venv/bin/python -c "
import numpy, nlpdl
assert len(nlpdl.batch_by_size(numpy.arange(10**6), numpy.ones(10**6, int), 1000)) == 1000"
  chmod -R u+w venv
  venv/bin/pip uninstall --quiet --yes nlpdl
done
