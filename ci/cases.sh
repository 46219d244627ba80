#!/usr/bin/env bash
# Runs the built-in cases in the development environment. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
ci/setup.sh
exec .venv/bin/torchrun --standalone --nproc-per-node=2 -m harness "$@"
