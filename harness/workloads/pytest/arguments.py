"""From what follows `-m harness` to pytest's command line."""

from __future__ import annotations

import contextlib
import io
import os
from pathlib import Path

import pytest

import harness
from harness.workloads.pytest import patches

_TORCHRUN_FLAGS = {
    *("--nnodes", "--nproc-per-node", "--node-rank", "--standalone", "--master-addr", "--master-port"),
    *("--rdzv-backend", "--rdzv-endpoint", "--rdzv-id", "--rdzv-conf", "--local-addr", "--max-restarts"),
    *("--monitor-interval", "--start-method", "--role", "--log-dir", "--redirects", "--tee"),
    *("--local-ranks-filter", "--logs-specs", "--numa-binding", "--no-python", "--run-path"),
}


def built_in_cases() -> Path:
    package = Path(harness.__file__).parent
    return package / "cases" if (package / "cases").is_dir() else package.parent / "cases"


def for_pytest(args: list[str]) -> list[str]:
    if args[:1] == ["--"]:  # It shields our options from torchrun's parser.
        args = args[1:]
    for arg in args:
        flag = arg.partition("=")[0]
        if flag.replace("_", "-") in _TORCHRUN_FLAGS:
            raise pytest.UsageError(f"{flag} is torchrun's flag, so put it before -m: torchrun {flag} ... -m harness")
    args = ["-p", "harness.plugin", *args]
    cases = built_in_cases()
    # The current directory's configuration has no say over the built-in cases, but it does hold the cache.
    own = ["-c", str(cases / "pytest.ini"), f"--rootdir={cases}", f"--confcutdir={cases}"]
    own += ["-o", f"cache_dir={Path.cwd()}/.pytest_cache/harness"]
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            paths = patches.positional_args([*own, *args])
    except (pytest.UsageError, ImportError):
        return args  # The project's own configuration may make sense of them; otherwise pytest says what is wrong.
    # A family, a file or a case id of ours, where the current directory has nothing by that name.
    files = {path: path.partition("::")[0] for path in paths}
    if any(os.path.exists(file) or not (cases / file).exists() for file in files.values()):
        return args
    return [*own, *(str(cases / arg) if arg in files else arg for arg in args), *([] if paths else [str(cases)])]
