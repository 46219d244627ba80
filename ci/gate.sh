#!/usr/bin/env bash
# The release gate: runs the cases, bandwidth included, on two torch versions, and says what got worse.
#
#   ci/gate.sh OLD_VERSION NEW_VERSION [pytest args]
#
# Exits 0 for no regression, 1 for a regression, and 2 if it could not compare.
# Environments and results go in $GATE_DIR (default: gate). pip's own variables choose the index.
set -euo pipefail
if (($# < 2)); then
  echo "usage: ci/gate.sh OLD_VERSION NEW_VERSION [pytest args], such as: ci/gate.sh 2.13.0 2.14.1" >&2
  exit 2
fi
checkout=$(cd "$(dirname "$0")/.." && pwd)
old=$1 new=$2
shift 2
mkdir -p "${GATE_DIR:=gate}"
cd "$GATE_DIR"
rm -f old.json new.json report.html summary.md

for version in "$old" "$new"; do
  echo "Installing torch $version" >&2
  "${PYTHON:-python3}" -m venv "torch-$version"
  "torch-$version/bin/python" -m pip install --quiet "torch==$version" --editable "$checkout" || exit 2
done

run() {
  local side=$1 version=$2
  shift 2
  echo "Running the cases on torch $version, with the report in $GATE_DIR/$side.log" >&2
  # Failed cases are for the comparison to judge, and so is a run that ended early.
  "torch-$version/bin/torchrun" --standalone -m harness -m "bandwidth or not exhaustive" \
    "--harness-json=$side.json" "$@" >"$side.log" 2>&1 || true
}
run old "$old" "$@"
run new "$new" "$@"

compare=("torch-$new/bin/python" -m harness compare old.json new.json)
"${compare[@]}" --markdown --html=report.html >summary.md || true
exec "${compare[@]}"
