"""The engine stands without pytest, and each backend is named in one place. .ci/run checks the imports' direction."""

import json
import re
import subprocess
import sys

from conftest import ROOT

WORKLOAD = """
    import os, sys
    sys.modules["pytest"] = sys.modules["_pytest"] = sys.modules["pluggy"] = None  # Importing them now fails.
    import torch, torch.distributed as dist
    from harness.rank.loop import Ending, Rank

    class Statements:
        def __init__(self, rank):
            self.names = {"rank": rank.world.rank, "dist": dist, "x": torch.ones(1), "os": os}

        def run(self, task):
            return Ending(report=eval(task, self.names))

        def close(self):
            pass

    def serve(rank):
        rank.serve(Statements(rank))

    def main(handover):
        serve(Rank(handover))
        return 0
"""
PROGRAM = """
    import json, os, pathlib
    import statements
    from harness.engine.engine import Engine
    from harness.engine.hardware import inspect_node
    from harness.engine.schedule import Schedule
    from harness.model.jobs import CrewSpec, Job, Policy
    from harness.supervisor.workload import Workload

    here = pathlib.Path.cwd()
    workload = Workload(
        entry="statements", recipe=None, directory=here, environ=dict(os.environ), serve_in_fork=statements.serve,
        scratch=here, terminal=(os.dup(0), os.dup(1)),
    )
    forked, new = CrewSpec(2, "gloo"), CrewSpec(2, "gloo", env=((("A", "a"),), (("A", "b"),)))
    tasks = [
        (forked, "dist.all_reduce(x) or x.item() + rank"),
        (forked, "1 / rank"),
        (forked, "dist.recv(x, 1 - rank)"),
        (new, "os.environ['A']"),
        (new, "os.abort() if rank else dist.barrier()"),
    ]
    jobs = [Job(n, task, spec, Policy(60)) for n, (spec, task) in enumerate(tasks)]
    with Engine(workload, schedule := Schedule(jobs), [inspect_node(os.environ)], here, print) as engine:
        outcomes = [engine.run(job, job.name, last=not schedule.successor(job)) for job in jobs]
    print(json.dumps([o.verdict.headline or [rank.done.report for rank in o.ranks] for o in outcomes]))
"""


def test_the_engine_runs_another_workload_with_no_pytest(project):
    project.write("statements.py", WORKLOAD)
    project.write("program.py", PROGRAM)
    run = subprocess.run(
        [sys.executable, "program.py"], cwd=project.path, env=project.environ(), capture_output=True, timeout=300
    )
    assert run.returncode == 0, run.stderr.decode()
    summed, raised, stuck, environment, crashed = json.loads(run.stdout.splitlines()[-1])
    assert (summed, environment) == ([2, 3], ["a", "b"])
    assert (raised, crashed) == ("rank 0: ZeroDivisionError: division by zero", "rank 1: killed by SIGABRT")
    assert stuck.startswith("deadlock: rank 0 waits for rank 1 in recv")


def test_each_backend_is_named_in_its_own_module_only():
    def naming(word):
        files = (ROOT / "harness").rglob("*.py")
        return {str(file.relative_to(ROOT / "harness")) for file in files if re.search(word, file.read_text(), re.I)}

    assert naming("gloo") == {"backends/__init__.py", "backends/gloo.py"}
    assert naming("nccl") == {"backends/__init__.py", "backends/nccl.py", "model/results.py"}  # A field of format 1.
