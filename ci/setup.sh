#!/usr/bin/env bash
# Makes .venv, with the pinned torch and the development tools, unless it is up to date.
set -euo pipefail
cd "$(dirname "$0")/.."
wanted=$(cat pyproject.toml constraints.txt | cksum)
if [[ "$(cat .venv/installed 2>/dev/null)" != "$wanted" ]]; then
  "${PYTHON:-python3}" -m venv .venv
  .venv/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
  echo "$wanted" >.venv/installed
fi
