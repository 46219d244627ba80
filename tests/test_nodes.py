"""Two torchrun agents, on loopback and in two network namespaces."""

import os
import shutil
import socket
import subprocess
from contextlib import suppress

import psutil
import pytest

from conftest import TORCHRUN, Project, alive, eventually

SUITE = """
    @pytest.mark.ranks(2, "all", backend="gloo")
    def test_sum(world):
        dist.all_gather_object(folders := [None] * world.size, os.path.basename(os.getcwd()))
        assert folders[0] != folders[-1]

    @pytest.mark.ranks(2, one_node=True, backend="gloo")
    def test_one_node(world):
        assert world.shared_path.is_dir()

    @pytest.mark.ranks(2, backend="gloo")
    def test_last(world):
        if os.environ.get("HANG"):
            with open("pid", "w") as file:
                print(os.getpid(), file=file)
            time.sleep(600)
        if world.rank == 1:
            os.abort()
        dist.barrier()
"""


@pytest.fixture
def nodes(tmp_path):
    """Two projects that share no file."""
    projects = [Project(tmp_path / name) for name in "ab"]
    for project in projects:
        project.tests(SUITE)
    yield projects
    for process in (process for project in projects for process in project.started):
        process.kill()
        process.wait()


def start(nodes, rendezvous="static", host="127.0.0.1", prefixes=((), ()), args=(), **env):
    with socket.create_server(("127.0.0.1", 0)) as probe:  # torchrun must be told a port.
        port = probe.getsockname()[1]
    processes = []
    for index, (project, prefix) in enumerate(zip(nodes, prefixes, strict=True)):
        if rendezvous == "static":
            flags = [f"--node-rank={index}", f"--master-addr={host}", f"--master-port={port}"]
        else:
            flags = ["--rdzv-backend=c10d", f"--rdzv-endpoint={host}:{port}", f"--rdzv-conf=is_host={1 - index}"]
            flags.append(f"--local-addr={host}")
        door = [*prefix, *TORCHRUN, "--nnodes=2", "--nproc-per-node=2", *flags, "-m", "harness"]
        processes.append(project.start("test_it.py", *args, door=door, **env))
    return processes


def finish(nodes, processes):
    """The run that reported, and the other."""
    runs = [project.finish(process) for project, process in zip(nodes, processes, strict=True)]
    return sorted(runs, key=lambda run: run.result is None)


def check_one_report(report, other):
    assert list(report.verdicts.values()) == ["passed", "passed", "passed", "failed"], report.output + other.output
    assert report.cases["test_last"]["message"] == "rank 1: killed by SIGABRT"
    assert (report.cases["test_sum[allranks]"]["ranks"], len(report.result["nodes"])) == (4, 2)
    assert (report.status, other.status, other.result) == (1, 1, None)
    assert "test session starts" not in other.output


def test_c10d_rendezvous(nodes):
    check_one_report(*finish(nodes, start(nodes, "c10d")))


def test_static_rendezvous_and_a_clean_exit_on_every_node(nodes):
    report, other = finish(nodes, start(nodes, args=["-k", "not last"]))
    report.check_passed(3)
    assert other.status == 0


def test_nodes_that_collected_different_tests_are_told_so(nodes):
    nodes[1].tests(SUITE.replace("test_last", "test_other"))
    report, other = finish(nodes, start(nodes))
    assert "collected different tests (2, such as test_it.py::test_last)" in report.output
    assert (report.status, other.status, report.cases) == (1, 1, {})


def test_nodes_with_different_torch_versions_are_told_so(nodes):
    nodes[1].write("conftest.py", "import torch\ntorch.__version__ = type(torch.__version__)('2.99.0')")
    report, other = finish(nodes, start(nodes))
    assert "has torch 2.99.0, and node 0 has" in report.output
    assert (report.status, other.status) == (1, 1)


def test_a_node_that_cannot_lease_its_gpus_says_so(nodes):
    for project in nodes:
        project.tests("@pytest.mark.ranks(2, gpus=2)\ndef test_it(): pass")
        gpu = f"cuda.Gpu('GPU-{project.path.name}', 'Made up', '0', 80 << 30)"
        project.write(
            "conftest.py", f"from harness.backends import cuda\ncuda.find_gpus = lambda: cuda.Inventory(({gpu},))"
        )
    nodes[1].write("leases", "not a folder")
    report, other = finish(nodes, start(nodes, args=["--harness-backend=gloo"]))
    assert "node 1 can't run: can't write GPU leases" in report.output
    assert (report.status, other.status) == (1, 1)


def test_xdist_is_refused(nodes):
    runs = finish(nodes, start(nodes, args=["-n2"]))
    assert [run.status for run in runs] == [1, 1]
    assert "drop -n" in runs[0].output


def hanging(nodes, **options):
    processes = start(nodes, HANG="1", **options)
    return processes, [eventually(lambda project=project: project.lines("pid"))[0] for project in nodes]


def check_lost(report, other):
    assert list(report.verdicts.values()) == ["passed", "passed", "passed", "failed"]
    assert report.cases["test_last"]["message"].startswith("rank 1: lost node 1 (")
    assert report.status != 0 != other.status


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_node(nodes, victim):
    processes, ranks = hanging(nodes)
    for process in [psutil.Process(processes[victim].pid), *psutil.Process(processes[victim].pid).children(True)]:
        with suppress(psutil.NoSuchProcess):  # It may have gone with its parent.
            process.kill()
    report, other = finish(nodes, processes)
    if victim == 1:
        check_lost(report, other)
    else:
        assert (len(report.cases), report.result["complete"], other.status) == (3, False, 1)
        assert "lost node 0" in other.output
    eventually(lambda: not alive(ranks), 20)


@pytest.fixture
def namespaces():
    names = [f"harness{os.getpid()}{side}" for side in "ab"]

    def ip(*args):
        return subprocess.run(["ip", *args], capture_output=True).returncode == 0

    if not (shutil.which("ip") and ip("netns", "add", names[0])):
        pytest.skip("needs the right to make network namespaces")
    try:
        assert ip("netns", "add", names[1])
        assert ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for number, name in enumerate(names, 1):
            assert ip("-n", name, "addr", "add", f"192.0.2.{number}/24", "dev", "wire")
            assert ip("-n", name, "link", "set", "wire", "up") and ip("-n", name, "link", "set", "lo", "up")
        yield [("ip", "netns", "exec", name) for name in names]
    finally:
        for name in names:
            ip("netns", "delete", name)


def test_a_node_that_is_cut_off(nodes, namespaces):
    processes, ranks = hanging(nodes, host="192.0.2.1", prefixes=namespaces)
    subprocess.run([*namespaces[1], "ip", "addr", "flush", "dev", "wire"], check=True)
    check_lost(*finish(nodes, processes))
    eventually(lambda: not alive(ranks), 20)


def test_32_ranks_on_one_machine(project):
    project.tests("""
        @pytest.mark.ranks(32, backend="gloo")
        @pytest.mark.parametrize("bad", [False, True])
        def test_it(world, bad):
            dist.all_reduce(x := torch.ones(1))
            assert x.item() == 32
            if bad and world.rank != 1:
                os._exit(3)
            dist.barrier()
    """)
    run = project.run()
    assert run.verdicts == {"test_it[False]": "passed", "test_it[True]": "failed"}
    assert "exited with code 3" in run.cases["test_it[True]"]["message"]
    assert 1 not in run.cases["test_it[True]"]["culprits"]
