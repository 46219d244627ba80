"""Side-by-side runs, on real processes over a made-up inventory of eight GPUs."""

import itertools
import subprocess
import sys

from conftest import alive, eventually
from harness.engine.leases import Leases

EIGHT_GPUS = """
    from harness.backends import cuda
    from harness.engine import holder
    from harness.model.hardware import Gpu
    GPUS = tuple(Gpu(f"GPU-made-up-{n}", "Made up", str(n), 80 << 30) for n in range(8))
    cuda.find_gpus = lambda: cuda.Inventory(GPUS)
    holder._QUANTUM = 0.5
"""
USE = """
    def use(world, until=lambda: True):
        began = time.time()
        with open("started", "a") as file:
            print(os.getpid(), file=file)
        deadline = began + 60
        while not until():
            assert time.time() < deadline
            time.sleep(0.05)
        time.sleep(0.1)
        gpu = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[int(os.environ["LOCAL_RANK"])]
        with open("uses", "a") as file:
            print(gpu, began, time.time(), file=file)
"""
ARGS = ("-p", "eight_gpus", "--harness-backend=gloo")


def check_no_gpu_was_used_twice_at_once(project):
    uses = sorted((gpu, float(began), float(ended)) for gpu, began, ended in map(str.split, project.lines("uses")))
    assert not [(a, b) for a, b in itertools.pairwise(uses) if a[0] == b[0] and b[1] < a[2]]
    return uses


def test_four_workers_run_four_cases_at_once_and_one_that_needs_every_gpu_gets_its_turn(project):
    project.write("eight_gpus.py", EIGHT_GPUS)
    project.tests(
        USE
        + """
    @pytest.mark.ranks(2, gpus=2)
    @pytest.mark.parametrize("n", range(8))
    def test_pair(world, n):
        use(world, until=lambda: len(open("started").readlines()) >= 8)

    @pytest.mark.ranks(8, gpus=8)
    def test_all_gpus(world):
        use(world)

    @pytest.mark.ranks(2, gpus=2)
    @pytest.mark.parametrize("n", range(8))
    def test_more_pairs(world, n):
        use(world)
    """
    )
    run = project.run("test_it.py", *ARGS, "-n4", door="torchrun")
    run.check_passed(17)
    assert len(check_no_gpu_was_used_twice_at_once(project)) == 40
    assert "8 x Made up" in run.output


def test_a_separate_run_waits_visibly_off_the_clock_and_gets_a_killed_holders_gpus(project):
    project.write("eight_gpus.py", EIGHT_GPUS)
    project.tests(
        USE
        + """
    @pytest.mark.ranks(7, gpus=7)
    def test_holder(world):
        use(world, until=lambda: False)

    @pytest.mark.ranks(2, gpus=2, timeout=3)
    def test_waiter(world):
        use(world)
    """
    )
    holder = project.start(*ARGS, "-k", "holder", name="holder")
    eventually(lambda: len(project.lines("started")) == 7)
    waiter = project.start(*ARGS, "-k", "waiter", "--timeout=3", name="waiter")
    eventually(lambda: "is waiting for 2 GPUs" in str(project.lines("waiter.log")))
    subprocess.run(["sleep", "3.5"])
    assert len(project.lines("started")) == 7
    holder.kill()
    project.finish(waiter).check_passed(1)


def test_idle_warm_ranks_make_way_for_a_waiter(project):
    project.write("eight_gpus.py", EIGHT_GPUS)
    project.tests(
        USE
        + """
    @pytest.mark.ranks(2, gpus=2)
    def test_before(world):
        use(world)

    def test_unmarked():
        while not os.path.exists("go on"):
            time.sleep(0.05)

    @pytest.mark.ranks(2, gpus=2)
    def test_after(world):
        use(world)
    """
    )
    process = project.start(*ARGS)
    eventually(lambda: len(project.lines("uses")) == 2)
    leases = Leases(project.path / "leases")
    leases.acquire([f"GPU-made-up-{n}" for n in range(8)], 8, on_wait=lambda: None)
    assert not alive(project.lines("started"))
    leases.release()
    project.write("go on", "")
    project.finish(process).check_passed(3)


def test_a_newcomer_does_not_pass_a_waiter_and_a_dead_waiter_blocks_nobody(tmp_path):
    def wait_for(gpus):
        code = f"import pathlib; from harness.engine.leases import Leases; Leases(pathlib.Path({str(tmp_path)!r}))"
        code += f".acquire({gpus}, {len(gpus)}, lambda: print('waiting', flush=True)); print('got', flush=True)"
        return subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True)

    holder = Leases(tmp_path)
    holder.acquire(["a"], 1, on_wait=lambda: None)
    assert not holder.wanted()
    with wait_for(["a", "b"]) as first:
        try:
            eventually(lambda: len(list(tmp_path.glob("*.wait"))) == 2 and holder.wanted())
            newcomer = wait_for(["b"])
            assert newcomer.stdout.readline() == "waiting\n"
        finally:
            first.kill()
    assert newcomer.communicate(timeout=60)[0] == "got\n"
    assert not holder.wanted()
