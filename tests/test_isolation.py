"""What each isolation level keeps, and what it throws away."""

import pytest


def test_levels(project):
    project.tests("""
        def note(world, request):
            with open(f"{request.node.originalname}.{world.rank}", "a") as file:
                print(os.getpid(), len(dist.distributed_c10d._world.pg_names), file=file)
            dist.new_group()

        twice = pytest.mark.parametrize("n", range(2))

        @pytest.mark.ranks(2, backend="gloo")
        @twice
        def test_group(world, request, n):
            note(world, request)

        @pytest.mark.ranks(2, isolate="process")
        @twice
        def test_process(world, request, n):
            note(world, request)

        @pytest.fixture(scope="module")
        def held(world):
            return dist.new_group()

        @pytest.mark.ranks(2, isolate="shared")
        @pytest.mark.parametrize("n", [0, 1, pytest.param(2, marks=pytest.mark.xfail), 3])
        def test_shared(world, request, held, n):
            note(world, request)
            dist.barrier(held)
            assert n != 2

        @pytest.mark.ranks(2, init=False, env={1: {"OMP_NUM_THREADS": "2", "A_SUBCLASS_OF_STR": torch.__version__}})
        @twice
        def test_own_group(world, n):
            assert torch.get_num_threads() == min(1 + world.rank, os.cpu_count())
            for _ in range(2):
                time.sleep(0.1 * world.rank)
                dist.init_process_group("gloo")
                dist.barrier()
                dist.destroy_process_group()
    """)
    run = project.run()
    assert run.status == 0, run.output

    def seen(name):
        pids, groups = zip(*(line.split() for line in project.lines(f"{name}.1")), strict=True)
        return [sorted(set(pids), key=pids.index).index(pid) for pid in pids], [*map(int, groups)]

    assert seen("test_group") == ([0, 0], [1, 1])
    assert seen("test_process") == ([0, 1], [1, 1])
    assert seen("test_shared") == ([0, 0, 0, 1], [2, 3, 4, 2])


@pytest.mark.parametrize("isolate", ["group", "shared"])
def test_a_cases_changes_are_put_back_and_a_wider_fixtures_stay(project, isolate):
    project.tests("""
        import random, threading, numpy
        pytestmark = pytest.mark.ranks(2, backend="gloo")
        START, FIRST = os.getcwd(), {}

        @pytest.fixture(scope="module")
        def wide():
            os.environ["WIDE"] = "1"
            torch.backends.cudnn.benchmark = True

        @pytest.fixture(scope="module")
        def late():
            os.environ["LATE"] = "1"

        def draws():
            return torch.rand(1).item(), random.random(), numpy.random.rand()

        def test_changes(wide, request, tmp_path):
            FIRST.update(draws=draws(), pid=os.getpid())
            dist.all_gather_object(everyone := [None] * 2, FIRST["draws"])
            assert all(a != b for a, b in zip(*everyone))
            os.environ["LEAK"] = "1"
            del os.environ["HOME"]
            request.getfixturevalue("late")
            os.chdir(tmp_path)
            torch.manual_seed(1), random.seed(1), numpy.random.seed(1)
            torch.set_default_dtype(torch.float64)
            torch.set_default_device("meta")
            torch.set_grad_enabled(False)
            torch.use_deterministic_algorithms(True)
            torch.set_float32_matmul_precision("medium")

        def test_finds_it_clean():
            assert FIRST == {"draws": draws(), "pid": os.getpid()}
            assert [name in os.environ for name in ("LEAK", "HOME", "WIDE", "LATE")] == [False, True, True, True]
            x = torch.ones(1)
            assert (os.getcwd(), x.dtype, x.device.type) == (START, torch.float32, "cpu")
            assert torch.is_grad_enabled() and not torch.are_deterministic_algorithms_enabled()
            assert torch.get_float32_matmul_precision() == "highest" and torch.backends.cudnn.benchmark

        def test_leaves_a_thread():
            threading.Thread(target=time.sleep, args=(600,), daemon=True).start()

        def test_is_in_a_new_process():
            assert not FIRST and threading.active_count() == 1
    """)
    project.run(f"--harness-isolate={isolate}", HOME=str(project.path)).check_passed(4)


def test_a_module_that_starts_openmp_threads_on_import_still_works(project):
    project.tests("""
        torch.set_num_threads(2)
        BIG = torch.ones(1 << 22).exp().sum()

        @pytest.mark.ranks(2, timeout=60)
        def test_it():
            torch.set_num_threads(2)
            assert torch.ones(1 << 22).exp().sum() == BIG
    """)
    run = project.run()
    run.check_passed(1)
    assert "started threads, so ranks start in new interpreters" in run.output


def test_fixtures_are_finished_when_the_run_stops_early_and_their_errors_count(project):
    project.tests("""
        pytestmark = pytest.mark.ranks(2)

        @pytest.fixture(scope="session", autouse=True)
        def wide():
            yield
            raise OSError("could not clean up")

        def test_fails():
            assert False

        def test_never_runs():
            pass
    """)
    run = project.run("-x")
    assert run.verdicts == {"test_fails": "failed"}
    assert "ranks 0, 1, while finishing wider-scoped fixtures" in run.output
    assert "OSError: could not clean up" in run.output


def test_the_harness_listens_on_loopback_only(project):
    project.tests("""
        import psutil

        @pytest.mark.ranks(2, backend="gloo")
        def test_it():
            dist.barrier()
            family = [psutil.Process(), *psutil.Process().parents()[:2]]
            hosts = {c.laddr.ip for p in family for c in p.net_connections() if c.status == "LISTEN"}
            assert hosts == {"127.0.0.1"}
    """)
    project.run().check_passed(1)
