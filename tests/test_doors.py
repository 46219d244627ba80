"""`torchrun -m harness`, `python -m harness` and `pytest cases` reach the same cases."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

from conftest import ROOT, TORCHRUN

MODULE = [sys.executable, "-m", "harness"]
ONE = "lifecycle/test_groups.py::test_new_subgroups_divides_the_world"


def hostile(project):
    project.write("pytest.ini", "[pytest]\naddopts = --no-such-option\ntestpaths = cases")
    project.write("conftest.py", "raise SystemExit('the wrong conftest')")
    project.write("cases/__init__.py", "raise SystemExit('the wrong cases')")


def ids(run):
    return [case["id"] for case in run.result["cases"]]


def test_bare_torchrun_runs_the_built_in_cases_whatever_the_folder_holds(project):
    hostile(project)
    run = project.run(
        "-k",
        "divides_the_world",
        "--junitxml=junit.xml",
        door=[*TORCHRUN, "--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "-m", "harness"],
    )
    assert (run.status, ids(run)) == (0, [ONE]), run.output
    assert f"\n{ONE} PASSED" in run.output
    assert run.output.count("test session starts") == 1
    assert (project.path / "junit.xml").exists()


def test_ids_are_the_same_through_every_door(project):
    def listed(*args, **options):
        return [
            line for line in project.run(*args, "--collect-only", "-q", **options).output.splitlines() if "::" in line
        ]

    from_pytest = listed(ROOT / "cases/lifecycle", "-p", "no:cacheprovider")
    assert ONE in from_pytest
    assert listed("lifecycle", door=MODULE) == from_pytest


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed(project, tmp_path_factory, source):
    place = tmp_path_factory.mktemp("install")
    for name in ("harness", "cases"):
        shutil.copytree(ROOT / name, place / "checkout" / name, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, place / "checkout")

    def call(*command):
        subprocess.run(command, cwd=place / "checkout", check=True, capture_output=True)

    pip, offline = [sys.executable, "-m", "pip"], ["--no-deps", "--no-index", "--no-build-isolation"]
    if source == "wheel":
        call(*pip, "wheel", *offline, "-w", "..", ".")
        what = next(place.glob("*.whl"))
    else:
        call("git", "init")
        call("git", "add", ".")
        call("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "Test")
        what = f"git+file://{place}/checkout"
    call(*pip, "install", *offline, "--target", place / "site", what)
    shutil.rmtree(place / "checkout")
    assert not (place / "site/cases").exists()
    hostile(project)
    # -S keeps the checkout's editable install out of reach.
    path = f"{place / 'site'}:{sysconfig.get_path('purelib')}"
    door = [*TORCHRUN, "--standalone", "--no-python", sys.executable, "-S", "-m", "harness"]
    run = project.run(ONE, door=door, PYTHONPATH=path)
    assert (run.status, ids(run)) == (0, [ONE]), run.output
    assert f"rootdir: {place / 'site/harness/cases'}" in run.output


def test_a_bare_checkout_needs_only_the_dependencies(project, tmp_path_factory):
    venv.create(place := tmp_path_factory.mktemp("bare"), symlinks=True)
    site = next(place.glob("lib/*/site-packages"))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "harness" not in entry.name:
            (site / entry.name).symlink_to(entry)
    # Like the pytest command, and unlike `python -m pytest`, a script doesn't put the current directory on the path.
    (place / "run_pytest.py").write_text("import pytest, sys\nsys.exit(pytest.main())")
    door = [place / "bin/python", place / "run_pytest.py"]
    (project.path / "pytest.ini").unlink()
    for name in ("harness", "cases"):
        shutil.copytree(ROOT / name, project.path / name, ignore=shutil.ignore_patterns(".*"))
    for name in ("conftest.py", "pyproject.toml"):
        shutil.copy(ROOT / name, project.path)
    project.write(
        "cases/test_new.py", "import pytest\n@pytest.mark.ranks(2, env={'A': 'b'})\ndef test_interpreter(): pass"
    )
    args = ("cases", "-k", "divides_the_world or test_interpreter")
    run = project.run(*args, door=door, PYTHONPATH="")
    assert (run.status, ids(run)) == (0, [ONE, "test_new.py::test_interpreter"]), run.output
    (project.path / "conftest.py").unlink()
    assert "unrecognized arguments: --harness-json" in project.run(*args, door=door, PYTHONPATH="").output


def test_pytests_arguments_work_through_torchrun(project):
    project.write("mine.py", "def pytest_report_header():\n    return 'my plugin'")
    project.tests("""
        @pytest.mark.ranks("all")
        @pytest.mark.parametrize("n", range(3))
        def test_it(world, n):
            print("line", n, "of", world.size)
            assert n != 1 or world.rank == 0
    """)
    run = project.run("test_it.py", "-x", "-s", "-p", "mine", door="torchrun")
    assert (run.status, run.verdicts) == (1, {"test_it[0]": "passed", "test_it[1]": "failed"})
    assert "my plugin" in run.output
    assert "[rank 1] line 0 of 2" in run.output
    assert "harness: 1 failed, 1 passed" in "".join(run.output.splitlines()[-5:])
    assert project.run("test_it.py", "--lf", door="torchrun").verdicts == {"test_it[1]": "failed"}


def test_a_torchrun_flag_in_the_wrong_place(project):
    run = project.run("--nproc_per_node=2", door=MODULE)
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert "put it before -m" in run.output


needs_no_gpu = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="this machine has a GPU")
ON_NCCL = "@pytest.mark.ranks(2, backend='nccl')\ndef test_it(): pass"


@needs_no_gpu
def test_without_a_gpu_nccl_cases_are_skipped_unless_more_was_asked(project):
    project.tests(ON_NCCL)
    run = project.run()
    assert (run.status, run.cases["test_it"]["message"]) == (0, "needs NCCL, and there is no GPU")
    strict = project.run("--harness-strict")
    assert (strict.status, "1 case(s) were skipped for lack of hardware" in strict.output) == (1, True)
    asked = project.run("--harness-backend=nccl")
    assert (asked.status, "NCCL can't run" in asked.output) == (pytest.ExitCode.USAGE_ERROR, True)


@needs_no_gpu
def test_gpus_that_cuda_cannot_use_are_an_error(project):
    project.write(
        "conftest.py",
        """
        import torch
        from harness.backends import cuda
        torch.version.cuda = torch.version.cuda or "13.0"
        cuda._gpus_are_present = lambda: True
    """,
    )
    project.tests(ON_NCCL)
    run = project.run()
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert "has GPUs, but CUDA can't use them" in run.output
