"""Which environment variables may go into a result file."""

from __future__ import annotations

import re
from collections.abc import Mapping

from harness import backends

_PREFIXES = ("TORCH_", "CUDA_", *(backend.prefix for backend in backends.ALL))
_SECRET_NAME = re.compile(
    r"TOKEN|SECRET|PASS|CREDENTIAL|AUTH|PRIVATE|COOKIE|SIGNATURE|KEY|(^|_)(PWD|PAT|DSN)($|_)", re.I
)
_SECRET_VALUE = re.compile(
    r"://[^/\s]*@"  # A URL with a user in it.
    r"|(token|secret|passw\w*|key|sig\w*)\s*[=:]|bearer\s|-----BEGIN"
    r"|\b(gh[pousr]_|github_pat_|glpat-|hf_|sk-|xox[abp]-|AKIA|eyJ)[\w-]{8}"
    r"|(?=[a-z+=]*\d)[a-z0-9+=]{32}",  # A long run with no structure.
    re.I,
)


def safe_settings(environ: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in sorted(environ.items())
        if name.startswith(_PREFIXES) and not _SECRET_NAME.search(name) and not _SECRET_VALUE.search(value)
    }
