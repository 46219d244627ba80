"""The tools that people already use."""

import json

import pexpect
import pytest

from conftest import DOORS


def test_pytest_cov_counts_code_run_in_any_rank(project):
    project.write("lib.py", "".join(f"def f{n}():\n    return {n}\n" for n in range(4)))
    project.tests("""
        import lib

        @pytest.mark.ranks(2)
        def test_forked(world):
            assert (lib.f0, lib.f1)[world.rank]() == world.rank

        @pytest.mark.ranks(2)
        def test_kills_those_ranks():
            os.abort()

        @pytest.mark.ranks(2, env={"A": "b"})
        def test_new_interpreter(world):
            assert world.rank == 0 or lib.f2()
    """)
    project.run("--cov=lib", "--cov-report=json:coverage.out")
    assert json.loads((project.path / "coverage.out").read_text())["files"]["lib.py"]["missing_lines"] == [8]


def test_a_rerun_is_of_the_whole_group(project):
    project.tests("""
        @pytest.mark.ranks(2)
        @pytest.mark.flaky(reruns=3, only_rerun=["SIGABRT", "flake"])
        def test_it(world):
            with open(f"tries{world.rank}", "a+") as file:
                print(file=file)
                tries = file.tell()
            dist.barrier()
            if world.rank == 1 and tries == 1:
                os.abort()
            assert world.rank == 0 or tries == 3, "flake"
    """)
    run = project.run()
    run.check_passed(1)
    assert "2 rerun" in run.output
    assert len(project.lines("tries0")) == len(project.lines("tries1")) == 3


def test_pytest_timeout_and_pytest_randomly(project):
    project.tests("""
        import random

        @pytest.mark.ranks(2)
        @pytest.mark.timeout(1, method="thread")
        def test_hangs(world):
            time.sleep(600 * world.rank)

        MARKS = [pytest.mark.ranks(2), pytest.mark.ranks(2, env={"A": "b"})] * 3

        @pytest.mark.parametrize("n", [pytest.param(n, marks=mark) for n, mark in enumerate(MARKS)])
        def test_seeded_alike(n):
            dist.all_gather_object(draws := [None] * 2, random.random())
            assert draws[0] == draws[1]
    """)
    run = project.run("--timeout=60", PYTEST_ADDOPTS="")
    assert "Using --randomly-seed" in run.output
    assert sorted(run.verdicts.values()) == ["failed"] + ["passed"] * 6
    assert run.cases["test_hangs"]["message"].startswith("timeout after 1 s: rank 1 is still running")


@pytest.mark.parametrize("door", DOORS)
def test_a_prompt_in_a_real_terminal_with_the_clock_stopped(project, door):
    project.tests("""
        @pytest.mark.ranks(2, timeout=2, backend="gloo")
        def test_breakpoint(world):
            secret = 1000 + world.rank
            if world.rank == 1:
                breakpoint()
            dist.barrier()

        @pytest.mark.ranks(2, env={"A": "b"}, backend="gloo")
        def test_failure(world):
            secret = 2000 + world.rank
            assert world.rank == 0
            dist.barrier()
    """)
    command = [*DOORS[door], "test_it.py", "--harness-pdb", "1"]
    with pexpect.spawn(command[0], command[1:], cwd=project.path, env=project.environ(), timeout=90) as terminal:
        for secret in ("1001", "2001"):
            terminal.expect_exact("(Pdb rank 1) ")
            terminal.sendline("p secret")
            terminal.expect_exact(secret)
            terminal.expect_exact("(Pdb rank 1) ")
            if secret == "1001":
                assert terminal.expect([pexpect.TIMEOUT, "FAILED"], timeout=3) == 0
            terminal.sendline("continue")
        terminal.expect_exact("rank 1: AssertionError: assert 1 == 0")
        terminal.expect("1 failed.*1 passed")
        terminal.expect(pexpect.EOF)
