"""Inside each rank, a marked test is an ordinary pytest test."""

import xml.etree.ElementTree as ET

import pytest

FEATURES = """
    import logging, unittest, warnings

    def log(*words):
        with open("log", "a") as file:
            file.write(" ".join(map(str, words)) + "\\n")

    @pytest.fixture(scope="session")
    def for_session():
        log("session up")
        yield
        log("session down")

    @pytest.fixture(scope="module")
    def for_module(for_session):
        log("module up")
        yield []
        log("module down")

    @pytest.fixture(scope="class")
    def for_class():
        yield []
        log("class down")

    @pytest.mark.ranks(2)
    class TestClass:
        @pytest.mark.parametrize("n", [1, 2])
        def test_scopes(self, n, for_module, for_class):
            for_class.append(n)
            assert for_class == list(range(1, n + 1))

        @pytest.mark.ranks(3)
        def test_closest_marker(self, world):
            assert world.size == dist.get_world_size() == 3

    def test_unmarked():
        assert "RANK" not in os.environ and not dist.is_initialized()

    def test_world_without_marker(world):
        pass

    @pytest.mark.ranks(2)
    def test_fixtures(world, for_module, monkeypatch, caplog, capsys, tmp_path, record_property):
        monkeypatch.setenv("PATCHED", "1")
        logging.getLogger("mine").warning("rank %d", world.rank)
        print("said")
        assert caplog.messages == [f"rank {world.rank}"]
        assert capsys.readouterr().out == "said\\n"
        paths = [None] * 2
        dist.all_gather_object(paths, (tmp_path, world.shared_path))
        assert paths[0][0] != paths[1][0] and paths[0][1] == paths[1][1] and not os.listdir(world.shared_path)
        assert world.group is dist.group.WORLD
        record_property("who", world.rank)
        warnings.warn("mind the gap", RuntimeWarning)

    @pytest.mark.ranks(1, 2, "all")
    @pytest.mark.parametrize("pair", {("a", "b"), ("c", "d")})
    def test_set(world, pair):
        dist.all_gather_object(pairs := [None] * world.size, pair)
        assert set(pairs) == {pair}

    @pytest.mark.ranks(2)
    def test_skip():
        pytest.skip("not today")

    @pytest.mark.ranks(2)
    @pytest.mark.skipif(True, reason="not today")
    def test_skipif():
        pass

    @pytest.mark.ranks(2)
    def test_imperative_xfail(world):
        if world.rank:
            pytest.xfail("later")

    @pytest.mark.ranks(2)
    @pytest.mark.parametrize("strict", [pytest.param(s, marks=pytest.mark.xfail(strict=s)) for s in (False, True)])
    def test_xpass(strict):
        pass

    @pytest.mark.ranks(2)
    @pytest.mark.filterwarnings("error")
    def test_warning_as_error(world):
        dist.barrier()
        if world.rank:
            warnings.warn("fatal")

    @pytest.mark.ranks(2)
    def test_failure(world):
        print("out <of>", world.rank)
        os.write(2, b"both alike \\xff\\n")
        logging.error("logged")
        assert [1, 2] == [1, 2 + world.rank]

    @pytest.mark.ranks(2)
    class TestUnit(unittest.TestCase):
        def test_subtest(self):
            for n in range(2):
                with self.subTest(n=n):
                    self.assertLess(n + dist.get_rank(), 2)

        def test_skip(self):
            self.skipTest("unit")
"""


def test_features(project):
    project.tests(FEATURES)
    run = project.run("--junitxml=junit.xml", "--durations=3")
    assert {name: verdict for name, verdict in run.verdicts.items() if verdict != "passed"} == {
        "test_world_without_marker": "failed",
        "test_skip": "skipped",
        "test_skipif": "skipped",
        "test_imperative_xfail": "xfailed",
        "test_xpass[False]": "xpassed",
        "test_xpass[True]": "failed",
        "test_warning_as_error": "failed",
        "test_failure": "failed",
        "TestUnit::test_subtest": "failed",
        "TestUnit::test_skip": "skipped",
    }, run.output
    assert sum(name.startswith("test_set[") for name in run.cases) == 6
    steps = ["session up", "module up", "class down", "module down", "session down"]
    assert sorted(project.lines("log")) == sorted(2 * steps)
    for words in (
        "harness: torch ",
        "harness: backend ",
        "    2  not today",
        "add @pytest.mark.ranks(2)",
        "At index 1 diff: 2 != 3",
        "[rank 1] out <of> 1",
        "[ranks 0, 1] both alike",
        "[ranks 0, 1] ERROR    root:test_it.py",
        "RuntimeWarning: mind the gap",
        "slowest 3 durations",
    ):
        assert words in run.output
    junit = ET.parse(project.path / "junit.xml")
    assert (
        junit.find(".//*[@name='test_failure']/failure").get("message")
        == "rank 1: AssertionError: assert [1, 2] == [1, 3]"
    )
    assert [p.get("value") for p in junit.findall(".//*[@name='test_fixtures']//property")] == ["0", "1"]


def test_a_new_interpreter_never_runs_other_parameters(project):
    project.tests("""
        pytestmark = pytest.mark.ranks(2, env={"PYTHONHASHSEED": "2"})
        WORDS = {(word,) for word in "abcdefghij"}

        @pytest.mark.parametrize("word", list(WORDS)[:1])
        def test_set(word):
            pass

        @pytest.mark.parametrize("word", sorted(WORDS)[:1])
        def test_sorted(word):
            pass
    """)
    run = project.run(PYTHONHASHSEED="1")
    assert run.verdicts == {"test_set[word0]": "failed", "test_sorted[word0]": "passed"}
    assert "sorted(...)" in run.cases["test_set[word0]"]["message"]


BAD_MARKERS = {
    "": "write ranks(2)",
    "0": "a whole number from 1",
    "'2'": "a whole number from 1",
    "True": "a whole number from 1",
    "[2, 4]": "as in ranks(2, 4)",
    "500": "at most 128",
    "2, timout=3": "did you mean timeout=?",
    "2, backend='mpi'": '"nccl" or "gloo"',
    "2, timeout=-1": "seconds above 0",
    "2, env={'A': 1}": "takes strings",
    "2, env={2: {'A': 'b'}}": "the ranks are 0 to 1",
    "2, gpus=3": "use gpus=2",
    "2, isolate='shared', init=False": "drop one",
}


def test_a_bad_marker_fails_its_test_alone_and_names_the_mend(project):
    bad = "".join(f"@pytest.mark.ranks({args})\ndef test_{n}(): pass\n" for n, args in enumerate(BAD_MARKERS))
    wide = "@pytest.fixture(scope='module')\ndef mesh(world): pass\n@pytest.mark.ranks(2)\ndef test_wide(mesh): pass\n"
    project.tests(bad + wide + "@pytest.mark.ranks(1)\ndef test_good(): pass\n")
    run = project.run()
    for case, mend in zip(run.cases.values(), [*BAD_MARKERS.values(), 'add isolate="shared"'], strict=False):
        assert case["verdict"] == "failed"
        assert mend in case["message"]
    assert run.verdicts["test_good"] == "passed"
    assert "Traceback" not in run.output


@pytest.mark.parametrize(
    ("args", "mend"),
    [
        (["--harness-timeout=soon"], "--harness-timeout takes a number of seconds"),
        (["-o", "harness_isolate=none"], "harness_isolate takes one of group, process, shared"),
        (["--harness-pdb=0", "-n2"], "drop -n"),
        (["--harness-html=pytest.ini/page.html"], "can't write the results"),
    ],
)
def test_a_bad_option_names_the_mend(project, args, mend):
    run = project.run(*args)
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert mend in run.output


def test_the_plugin_leaves_a_project_without_markers_alone(project):
    project.write(
        "test_it.py",
        """
        import os, sys, pytest

        @pytest.fixture
        def world():
            return "mine"

        def test_it(world):
            assert world == "mine" and "torch" not in sys.modules
            assert not [name for name in os.environ if "NVML" in name]
    """,
    )
    run = project.run("-W", "error")
    run.check_passed(1)
    assert "harness:" not in run.output
