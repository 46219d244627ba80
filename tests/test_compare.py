"""Result files, and `python -m harness compare`."""

import json
import random
import subprocess
import sys

import msgspec
import pytest

from conftest import ROOT
from harness.model.results import VERDICTS, Result
from harness.results import compare as comparing
from harness.results import file, page, text
from harness.results.secrets import safe_settings

SAMPLE = ROOT / "tests/samples/format1.json"


def result(*cases, complete=True, **node):
    nodes = [{"torch": "2.13.0", "cpu": "2 x cpu", "gpus": [], "settings": {}} | node]
    return {"format": 1, "nodes": nodes, "cases": list(cases), "complete": complete}


def case(verdict, id="a", **more):
    bug = {"bug": {"title": verdict[4:], "link": ""}} if verdict.startswith("bug ") else {}
    return {"id": id, "verdict": "upstream_bug" if bug else verdict, **bug, **more}


def timed(samples, unit="s", **more):
    return case("passed", measurements=[{"name": "time@8", "unit": unit, "rank": 0, "samples": samples}], **more)


def compare(old, new):
    return comparing.compare(msgspec.convert(old, Result), msgspec.convert(new, Result))


def command(*args):
    return subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "harness", "compare", *args], capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("before", "after", "section"),
    [
        ("passed", "passed", None),
        ("passed", "failed", "New failures"),
        ("passed", "bug x", "New failures"),
        ("passed", "xfailed", "New failures"),
        (None, "failed", "New failures"),
        ("skipped", "bug x", "New failures"),
        ("bug x", "failed", "New failures"),
        ("bug x", "bug y", "New failures"),
        ("bug x", "bug x", None),
        ("failed", "failed", "Still failing"),
        ("failed", "passed", "Fixes"),
        ("bug x", "passed", "Fixes"),
        ("passed", "skipped", "Lost coverage"),
        ("failed", None, "Lost coverage"),
        ("skipped", None, None),
        (None, "passed", None),
    ],
)
def test_each_change_of_verdict(before, after, section):
    found = compare(*(result(*[case(verdict)] if verdict else []) for verdict in (before, after)))
    assert [title for title, rows in found.sections if rows] == [section] * bool(section)
    assert found.worse == (section in ("New failures", "Lost coverage"))


def test_falling_back_to_gloo_or_to_fewer_ranks_loses_coverage():
    old = result(case("passed", backend="nccl", ranks=8))
    assert compare(old, result(case("passed", backend="gloo", ranks=8))).lost
    assert compare(old, result(case("passed", backend="nccl", ranks=4))).lost


def test_slowdowns_allow_for_noise_and_for_other_hardware():
    dice = random.Random(0)

    def noisy(scale):
        drift = dice.uniform(1, 1.2)
        return [scale * drift * (1 + dice.expovariate(8)) * dice.choice([1] * 9 + [10]) for _ in range(25)]

    for _ in range(100):
        old, slow = result(timed(noisy(1))), timed(noisy(2.2))
        assert not compare(old, result(timed(noisy(1)))).worse
        assert compare(old, result(slow)).slowdowns
    assert not compare(old, result(slow | {"shares_gpu": True})).worse
    elsewhere = compare(old, result(slow, gpus=["H200"]))
    assert (elsewhere.worse, elsewhere.notes) == (False, ["Timings are not compared: the hardware differs."])
    fast, slow = result(timed([2.0] * 5, "GB/s")), result(timed([1.0] * 5, "GB/s"))
    assert (compare(fast, slow).worse, compare(slow, fast).worse) == (True, False)


def test_one_slow_point_on_a_curve_is_caught():
    def curve(*scales):
        points = [{"name": f"time@{n}", "unit": "s", "samples": [scale] * 5} for n, scale in enumerate(scales, 1)]
        return result(case("passed", measurements=points))

    assert "time@3" in compare(curve(1, 1, 1, 1), curve(1, 1, 2, 1)).slowdowns[0][1]
    assert not compare(curve(1, 1, 1, 1), curve(1.2, 1.2, 2, 1.2)).slowdowns


def test_exit_status_without_torch(tmp_path):
    def status(new, encoding="utf-8"):
        (tmp_path / "new.json").write_text(json.dumps(new, indent=1).replace("\n", "\r\n"), encoding)
        done = command(tmp_path / "old.json", tmp_path / "new.json")
        assert "| torch" not in done.stderr.replace("  ", "")
        return done.returncode, done.stdout

    (tmp_path / "old.json").write_text(json.dumps(result(case("passed"))))
    code, said = status(result(case("passed"), torch="2.14.1"), "utf-16")
    assert (code, "torch: 2.13.0 -> 2.14.1" in said) == (0, True)
    assert status(result(case("failed")), "utf-8-sig")[0] == 1
    assert status(result(case("passed"), complete=False))[0] == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ("", "not valid JSON"),
        ("[]", "not a result file"),
        ('{"format": 2}', "upgrade"),
        (json.dumps(result(case("fine"))), "'fine' - at `$.cases[0].verdict`"),
        (json.dumps(result(timed(["1"]))), "at `$.cases[0].measurements[0].samples[0]`"),
        (json.dumps(result(timed([float("nan")]))), "at `$.cases[0].measurements[0].samples[0]`"),
        (json.dumps(result(timed([10**400]))), "out of range"),
        (json.dumps(result(case("upstream_bug"))), "lacks the field `bug`"),
        (json.dumps(result(case("\udcff"))), "surrogates"),
        ('{"format": 1, "nodes": [], "complete": true}', "missing required field `cases`"),
    ],
)
def test_an_unreadable_file_is_named_with_the_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "bad.json").write_text(content)
    done = command(SAMPLE, tmp_path / "bad.json")
    assert done.returncode == 2
    assert f"can't read {tmp_path / 'bad.json'}: " in done.stderr
    assert cause in done.stderr


def test_a_terminal_that_lacks_a_character_gets_the_same_verdict(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    (path := tmp_path / "r.json").write_text(json.dumps(result(case("failed", id="Zoë"))))
    run = command(path, path)
    assert (run.returncode, "Zo\\xeb" in run.stdout) == (0, True)


def test_format_1_opens_whole(tmp_path):
    """Every later release must pass this, with the sample unchanged."""
    sample = file.read(SAMPLE)
    written = json.loads(SAMPLE.read_text())
    assert sample.cases[-1].output == written["cases"][-1].pop("output") == []  # An empty field is not written again.
    assert json.loads(msgspec.json.encode(sample)) == written
    assert {case.verdict for case in sample.cases} == set(VERDICTS)
    assert command(SAMPLE, SAMPLE, f"--html={tmp_path}/page.html").returncode == 0
    html = (tmp_path / "page.html").read_text()
    for words in ("rank 1: ValueError: boom", "Operation by dtype", "data:image/svg+xml"):
        assert words in html


def test_format_1_with_reasons_that_were_not_text_opens(tmp_path):
    odd = result(case("skipped", message=12), case("upstream_bug", bug={"title": 7, "link": None}))
    (path := tmp_path / "old.json").write_text(json.dumps(odd))
    skipped, known = file.read(path).cases
    assert (skipped.message, known.bug.title, known.bug.link) == ("12", "7", "")


def test_users_text_stays_text(tmp_path):
    nasty = "<script>`x`\x1b[2J|$\\frac{"
    bad = case("failed", nasty, message=nasty, evidence=[[nasty, nasty]], params={"op": nasty, "dtype": nasty})
    bad["unwatched"] = nasty
    bad["measurements"] = [{"name": f"{nasty}@8", "unit": nasty, "samples": [1.0]}]
    linked = case("bug x", "b") | {"bug": {"title": nasty, "link": "javascript:alert(1)"}}
    old, new = result(), result(bad, linked, torch=nasty)
    page.write(tmp_path / "page.html", *(msgspec.convert(r, Result) for r in (new, old)), found := compare(old, new))
    html = (tmp_path / "page.html").read_text()
    assert "<script" not in html and "javascript:" not in html and "&lt;script&gt;" in html
    assert "\x1b" not in text.plain(found)
    assert "- `` <script>`x`\\x1b[2J" in text.markdown(found)


def test_only_harmless_settings_are_recorded():
    kept = {
        "NCCL_ALGO": "Ring",
        "CUDA_VISIBLE_DEVICES": "GPU-8f6b4a2c-1d3e-4f5a-9b7c-0a1b2c3d4e5f",
        "TORCH_HOME": "/data/torch",
    }
    dropped = {
        "HOME": "/home/me",
        "TORCH_HUB_TOKEN": "x",
        "NCCL_API_KEY": "x",
        "TORCH_INDEX": "https://me:word@example.invalid/",
        "TORCH_URL": "https://example.invalid/?token=x",
        "GLOO_EXTRA": "a1" * 20,
    }
    assert safe_settings(kept | dropped) == kept


def test_a_run_records_its_stack_measurements_page_and_traces(project):
    project.tests("""
        @pytest.mark.ranks(2, backend="gloo", env={1: {"CUDA_VISIBLE_DEVICES": ""}})
        def test_it(world):
            dist.barrier()
            world.record("step", [1, 2 + world.rank], "s")
            with pytest.raises(ValueError, match="finite"):
                world.record("step", [float("nan")], "s")

        @pytest.mark.ranks(1, backend="gloo")
        def test_own_profiler():
            with torch.profiler.profile() as own:
                torch.ones(2).neg()
            assert "aten::neg" in {event.name for event in own.events()}
    """)
    run = project.run("--harness-html=out/page.html", "--harness-profile=traces", NCCL_ALGO="Ring", TORCH_TOKEN="x")
    run.check_passed(2)
    assert file.read(project.path / "run.json").complete
    settings = run.result["nodes"][0]["settings"]
    assert (settings["NCCL_ALGO"], "TORCH_TOKEN" in settings) == ("Ring", False)
    assert [m["samples"] for m in run.cases["test_it"]["measurements"]] == [[1, 2], [1, 3]]
    assert ">Passed</h1>" in (project.path / "out/page.html").read_text()
    assert run.output.count("profiled their CPU only") == 1
    events = json.loads(next(project.path.glob("traces/*test_it-*.json")).read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    barriers = {names[e["pid"]]: (e["ts"], e["ts"] + e["dur"]) for e in events if e["name"] == "gloo:barrier"}
    assert sorted(barriers) == ["rank 0 CPU", "rank 1 CPU"]
    assert max(start for start, _ in barriers.values()) < min(end for _, end in barriers.values()) + 1000
