"""Suites written for `torchrun -m pytest`, unchanged."""

import pytest

from conftest import ROOT

TESTS = """
    import unittest
    RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.signal(signal.SIGUSR1, lambda *_: None)

    def meet():
        {lazily}
        dist.all_reduce(x := torch.tensor([RANK + 1]))
        assert x.item() == 3 and (dist.get_rank(), dist.get_world_size()) == (RANK, SIZE)

    def test_first():
        meet()

    def test_second():
        time.sleep(0.1 * RANK)
        meet()

    def test_fault():
        meet()
        if RANK == 1:
            os.abort()
        meet()

    def test_after():
        meet()
"""
FIXTURE = """
    import pytest, torch.distributed as dist

    @pytest.fixture(scope="{scope}", autouse=True)
    def group():
        dist.init_process_group("gloo")
        yield
        dist.destroy_process_group()
"""
ON_IMPORT = """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier(dist.new_group())

    def pytest_runtest_setup():
        dist.barrier()

    def pytest_sessionfinish():
        dist.barrier()
        dist.destroy_process_group()
"""
STYLES = {
    "session fixture": (FIXTURE.format(scope="session"), "", ""),
    "per test": (FIXTURE.format(scope="function"), "", ""),
    "on import": (ON_IMPORT, "", ""),
    "setUpModule": ("", "", "\n    def setUpModule():\n        dist.init_process_group('gloo')\n"),
    "lazily": ("", "dist.is_initialized() or dist.init_process_group('gloo')", ""),
}


@pytest.mark.parametrize("style", STYLES)
def test_a_suite_that_makes_its_own_group_recovers_from_a_fault(project, style):
    conftest, lazily, more = STYLES[style]
    project.write("conftest.py", conftest)
    project.tests(TESTS.format(lazily=lazily) + more)
    run = project.run("test_it.py", door="torchrun")
    assert list(run.verdicts.values()) == ["passed", "passed", "failed", "passed"], run.output
    assert run.cases["test_fault"]["message"] == "rank 1: killed by SIGABRT"


@pytest.mark.parametrize("capture", ["fd", "no"])
def test_a_report_shows_the_suite_and_nothing_of_the_ranks_own_machinery(project, capture):
    configure = "\n    def pytest_configure(config):\n        config.verbose_at_start = config.option.verbose\n"
    project.write("conftest.py", FIXTURE.format(scope="session") + configure)
    project.tests("""
        def test_refused():
            print("mine")
            dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND)

        def test_verbose(pytestconfig):
            assert pytestconfig.option.verbose == 1
            assert pytestconfig.verbose_at_start == 1
    """)
    run = project.run("test_it.py", "-v", f"--capture={capture}", door="torchrun")
    assert run.verdicts == {"test_refused": "failed", "test_verbose": "passed"}, run.output
    assert "1] mine" in run.output
    assert run.output.count("test session starts") == 1
    assert "no tests ran" not in run.output
    assert "tap.py" not in run.output
    assert "[rank 1] \n" not in run.output


STYLE = ROOT / "tests/suites/pytorch_style"


def test_adopted_classes_keep_their_outcomes_except_the_false_passes(project):
    run = project.run(STYLE, "--harness-adopt", "-p", "no:cacheprovider")
    assert run.verdicts == {
        "TestStyle::test_sum": "passed",
        "TestStyle::test_skip": "skipped",
        "TestStyle::test_assertion": "failed",
        "TestStyle::test_killed": "failed",
        "TestStyle::test_pytest_fail": "failed",
    }, run.output
    assert "rank 1: killed by SIGKILL" in run.cases["TestStyle::test_killed"]["message"]
    assert "Failed: no good" in str(run.cases["TestStyle::test_pytest_fail"]["output"])


def test_a_class_that_starts_its_own_ranks_runs_once_under_torchrun(project):
    run = project.run(
        STYLE, "-k", "sum", "-p", "no:cacheprovider", door="torchrun", STYLE_LOG=str(project.path / "log")
    )
    run.check_passed(1)
    assert project.lines("log") == ["test_sum"]
