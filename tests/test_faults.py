"""The misbehaving suite, on real processes. ci/faults.py holds the same verdicts to their time limits."""

import os
import sys

import pytest

from conftest import ROOT, alive
from harness.results import file

sys.path.insert(0, str(ROOT / "ci"))
import faults


@pytest.mark.parametrize(("door", "ranks", "part"), [("pytest", 3, ""), ("torchrun", 2, "test_faults.py")])
def test_every_fault_gets_its_verdict_and_nothing_else_fails(project, door, ranks, part):
    (pids := project.path / "pids").mkdir()
    run = project.run(
        faults.SUITE / part, "-p", "no:cacheprovider", door=door, FAULT_RANKS=str(ranks), FAULT_PIDS=str(pids)
    )
    wrong = {
        name: (fault, case) for name, case in run.cases.items() if (fault := faults.wrong(case, run.result["backend"]))
    }
    assert not wrong
    assert run.cases.keys() >= faults.EXPECTED.keys()
    assert run.status == 1
    assert not alive(os.listdir(pids))


def test_a_flood_of_output_is_cut_and_a_slow_case_says_who_waits(project):
    project.write("conftest.py", "from harness.engine import follow\nfollow.SLOW_AFTER = 0.6")
    project.tests("""
        @pytest.mark.ranks(2)
        def test_flood(world):
            if world.rank == 1:
                print("first words")
                for _ in range(300):
                    os.write(1, b"x" * (1 << 20))
                print("last words")
                raise ValueError

        @pytest.mark.ranks(2, backend="gloo")
        def test_slow(world):
            time.sleep(4 * world.rank)
            dist.barrier()
    """)
    run = project.run()
    assert run.verdicts == {"test_flood": "failed", "test_slow": "passed"}
    assert len(run.output) < 300_000
    for words in ("[rank 1] first words", "bytes of output cut", "last words"):
        assert words in run.output
    assert "rank 1 is still running at test_it.py:14; rank 0 waits for rank 1 in barrier at test_it.py:15" in run.output


def test_a_case_is_judged_by_what_it_did_itself(project):
    project.tests("""
        import json, threading, unittest.mock
        from concurrent.futures import ThreadPoolExecutor
        pytestmark = pytest.mark.ranks(2, backend="gloo", timeout=60)

        def mismatch():
            dist.all_reduce(torch.ones(4), dist.ReduceOp.MAX if dist.get_rank() else dist.ReduceOp.SUM)

        def test_own_world():
            dist.destroy_process_group()
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            dist.barrier()

        def test_watched_again():
            mismatch()

        def test_mocks_do_not_reach_the_journal(monkeypatch):
            monkeypatch.setattr(json, "dumps", None)
            monkeypatch.setattr(os, "getpid", lambda: 1)
            with unittest.mock.patch("os.write") as write:
                mismatch()
            assert not write.called

        def test_own_connection(world):
            if world.rank:
                raise ConnectionResetError(104, "Connection reset by peer")
            dist.barrier()

        def test_odd_text(world, record_property):
            world.record(torch.__version__, 1, "s")  # A subclass of str.
            record_property("file", ["\\udcff", object, {(1, 2): 3}])
            raise ValueError("\\udcff")

        def test_parked_listener(world):
            threading.Thread(target=lambda: dist.recv(torch.ones(1), 1 - world.rank), daemon=True).start()
            time.sleep(0.2)

        @pytest.fixture(scope="module")
        def idle_thread():
            with ThreadPoolExecutor(1) as pool:
                yield pool.submit(int).result()

        def test_leak(world, idle_thread):
            if world.rank == 0:
                dist.all_reduce(torch.ones(4), async_op=True)

        def test_after_the_leak(idle_thread):
            dist.barrier()
    """)
    run = project.run()
    assert {name: case.get("message", "")[:28] for name, case in run.cases.items()} == {
        "test_own_world": "",
        "test_watched_again": "mismatch of reduce op: rank ",
        "test_mocks_do_not_reach_the_journal": "mismatch of reduce op: rank ",
        "test_own_connection": "rank 1: ConnectionResetError",
        "test_odd_text": "ranks 0, 1: ValueError: \udcff",
        "test_parked_listener": "",
        "test_leak": "rank 0 issued all_reduce at ",
        "test_after_the_leak": "",
    }, run.output
    assert "write.called" not in run.output
    assert [name for name, case in run.cases.items() if "unwatched" in case] == ["test_own_world"]
    assert "test_it.py::test_own_world: it made a world that numbers the ranks in its own way" in run.output
    assert file.read(project.path / "run.json").cases[4].message.endswith("\udcff")
