"""The misbehaving suite, on real processes. ci/faults.py holds the same verdicts to their time limits."""

import os
import sys

import pytest

from conftest import ROOT, alive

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
