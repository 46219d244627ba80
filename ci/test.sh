#!/usr/bin/env bash
# Runs the tests of the harness itself. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
ci/setup.sh
# The tests start some hundred interpreters, which should not each compile the same modules.
unset PYTHONDONTWRITEBYTECODE
exec .venv/bin/python -m pytest -n 2 --dist worksteal "$@"
