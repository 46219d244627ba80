"""However a run is ended, its results so far are kept and no process is left."""

import os
import signal

import psutil
import pytest

from conftest import alive, eventually

SUITE = """
    pytestmark = pytest.mark.ranks(2)

    def test_first(world):
        pass

    def test_endless(world):
        for sig in (signal.SIGINT, signal.SIGTERM):
            signal.signal(sig, signal.SIG_IGN)
        daemon = subprocess.check_output("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True, text=True)
        with open("pids", "a") as file:
            file.write(f"{os.getpid()}\\n{daemon}")
        sum(range(10**13))
"""


@pytest.mark.parametrize(
    ("door", "target", "sig"),
    [
        ("pytest", "top", signal.SIGINT),
        ("pytest", "top", signal.SIGTERM),
        ("pytest", "top", signal.SIGKILL),
        ("torchrun", "top", signal.SIGTERM),
        ("torchrun", "top", signal.SIGKILL),
        ("torchrun", "worker", signal.SIGKILL),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_ending_a_run(project, door, target, sig):
    project.tests(SUITE)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` would have it ignored.
    process = project.start("test_it.py", "--junitxml=junit.xml", door=door)
    signal.signal(signal.SIGINT, previous)
    eventually(lambda: len(project.lines("pids")) == 4)
    top = psutil.Process(process.pid)
    everyone = [child.pid for child in top.children(recursive=True)] + project.lines("pids")
    os.kill(top.children()[0].pid if target == "worker" else top.pid, sig)
    run = project.finish(process)
    eventually(lambda: not alive(everyone), 20)
    assert run.status != 0
    assert (run.verdicts, run.result["complete"]) == ({"test_first": "passed"}, False)
    if sig != signal.SIGKILL:
        assert "1 passed" in run.output
        assert 'name="test_first"' in (project.path / "junit.xml").read_text()
