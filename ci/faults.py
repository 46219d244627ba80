"""Runs the misbehaving suite, and holds each verdict to what is promised of it, seconds included.

python ci/faults.py [--ranks N] [--door pytest|torchrun] [pytest args]
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SUITE = Path(__file__).resolve().parent.parent / "tests" / "suites" / "faults"
EXPECTED = tomllib.loads((SUITE / "expected.toml").read_text())


def expectation(case: dict[str, Any]) -> dict[str, Any]:
    return EXPECTED.get(case["id"].partition("::")[2], {})


def wrong(case: dict[str, Any], backend: str) -> str | None:
    """What is wrong with a case's verdict, time aside."""
    expected = expectation(case)
    verdict = expected.get("verdict", "failed") if expected else "passed"
    if expected.get("gpu") and backend != "nccl":
        verdict = "skipped"
    if case["verdict"] != verdict:
        return f"{case['verdict']}, not {verdict}"
    if verdict in ("passed", "skipped"):
        return None
    culprits = expected.get("culprits", [1])
    if culprits == "all":
        culprits = list(range(case["ranks"]))
    if case["culprits"] != culprits and not (expected.get("sides") and case["ranks"] == len(case["culprits"]) == 2):
        return f"blames {case['culprits']}, not {culprits}"
    if not re.search(expected["says"], case["message"]):
        return f"does not say {expected['says']!r}"
    if not re.search(expected.get("shows", ""), json.dumps(case.get("evidence"))):
        return f"does not show {expected['shows']!r}"
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--door", choices=["pytest", "torchrun"], default="pytest")
    given, rest = parser.parse_known_args()
    torchrun = ["torch.distributed.run", "--standalone", f"--nproc-per-node={given.ranks}", "-m", "harness"]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", *(torchrun if given.door == "torchrun" else ["pytest"]), str(SUITE), *rest]
        command += [f"--harness-json={folder}/result.json", "-p", "no:cacheprovider", "-p", "no:randomly"]
        run = subprocess.run(
            command, env=os.environ | {"FAULT_RANKS": str(given.ranks)}, capture_output=True, text=True
        )
        result = json.loads(Path(folder, "result.json").read_text())
    faults = 0
    for case in result["cases"]:
        limit = expectation(case).get("within")
        fault = wrong(case, result["backend"]) or (f"over {limit} s" if limit and case["duration"] > limit else None)
        faults += fault is not None
        if limit or fault:
            print(f"{case['duration']:5.2f} s  {case['id'].partition('::')[2]:48} {case.get('message', '')[:150]}")
        if fault:
            print(f"  WRONG: {fault}", *(text[-1500:] for _, text in case.get("evidence", [])[:2]), sep="\n")
    if not result["complete"]:
        print(run.stdout[-3000:], run.stderr[-3000:])
    print(
        f"{result['backend']}, {given.ranks} ranks, {given.door}: {len(result['cases'])} cases, {faults} wrong or late"
    )
    return int(faults > 0 or not result["complete"])


if __name__ == "__main__":
    sys.exit(main())
