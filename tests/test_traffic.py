"""However much the ranks write, and whichever process stalls, a run reaches its verdict and can be ended."""

import os
import signal
import time

import psutil

from conftest import alive, eventually

# This writes valid records many times faster than any backend could issue them, and than the ledger can read them.
FLOOD = """
    from harness.model import journal
    from harness.workloads.pytest.runner import Runner

    def flood(request, rounds, words=""):
        runner = next(p for p in request.config.pluginmanager.get_plugins() if isinstance(p, Runner))
        fd, rank = runner._rank._tap._journal, dist.get_rank()
        call = journal.Call("recv" if rank else "send", "made up", "0, 1", count=1, peer=1 - rank)
        os.write(fd, journal.encode(journal.Define(10**6, call)) + b"\\n")
        for start in range(10**6, 10**6 + rounds * 5000, 5000):
            os.write(fd, b"".join(b"[1,1000000,%d,%d]\\n" % (n, n) for n in range(start, start + 5000)))
            print(words * 1000, end="")
            time.sleep(0.01)

    def started():
        with open("pids", "a") as file:
            print(os.getpid(), file=file)
"""


def test_many_tags_pass_and_a_flood_hides_no_fault_and_no_timeout(project):
    project.tests(
        FLOOD
        + """
    pytestmark = pytest.mark.ranks(2, backend="gloo")

    def test_tags(world):
        x = torch.ones(1)
        for step in range(30_000):
            (dist.recv if world.rank else dist.send)(x, 1 - world.rank, tag=step)

    def test_fault_at_the_end_of_a_backlog(world, request):
        flood(request, 40)
        dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if world.rank else dist.ReduceOp.SUM)

    def test_exception(world, request):
        flood(request, 40)
        time.sleep(600 * (1 - world.rank))
        raise ValueError("boom")

    @pytest.mark.ranks(2, backend="gloo", timeout=2)
    def test_timeout(request):
        flood(request, 10**9)
    """
    )
    run = project.run()
    assert [case.get("message", "")[:21] for case in run.cases.values()] == [
        *("", "mismatch of reduce op", "rank 1: ValueError: b", "timeout after 2 s: ra"),
    ], run.output


def flooding(project, *args):
    project.tests(
        FLOOD
        + """
    @pytest.mark.ranks(2, backend="gloo")
    def test_it(request):
        started()
        flood(request, 10**9, "some words\\n")
    """
    )
    process = project.start(*args)
    eventually(lambda: len(project.lines("pids")) == 2)
    return process, psutil.Process(int(project.lines("pids")[0])).parent()


def test_a_stopped_controller_holds_live_output_back_and_sigterm_then_ends_the_flood(project):
    process, supervisor = flooding(project, "-s")
    eventually(lambda: "[rank 1] some words" in project.lines("run.log"))
    process.send_signal(signal.SIGSTOP)
    rank = psutil.Process(int(project.lines("pids")[0]))

    def is_held_back():
        written = rank.io_counters().write_chars
        time.sleep(0.5)
        return rank.io_counters().write_chars == written

    eventually(is_held_back)
    process.send_signal(signal.SIGTERM)
    process.send_signal(signal.SIGCONT)
    assert project.finish(process).result["complete"] is False
    assert not alive([supervisor.pid, *project.lines("pids")])


def test_a_stopped_supervisor_does_not_hang_the_run(project):
    project.write("conftest.py", "from harness.engine import follow\nfollow.LOCAL_SILENCE = 5")
    process, supervisor = flooding(project)
    os.kill(supervisor.pid, signal.SIGSTOP)
    run = project.finish(process)
    assert (run.status, run.cases["test_it"]["message"]) == (
        1,
        "ranks 0, 1: lost the supervisor: it has not answered for 5 s",
    )
    assert not alive([supervisor.pid, *project.lines("pids")])
