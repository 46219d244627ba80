"""The built-in cases pass on a stock torch, and go red when a fault is planted."""

import itertools
import json
import re
import sys

import msgspec
import pytest
import torch
from harness.cases.collectives import test_forms
from harness.cases.known_bugs import version
from harness.cases.matrix import every_row, pairwise

from harness.model.results import Result
from harness.results.compare import compare

MODULE = [sys.executable, "-m", "harness"]
on_gpu = pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs a GPU")


def test_the_default_run_is_green_on_a_stock_torch(project):
    run = project.run("-q", door=MODULE)
    assert run.status == 0, run.output[-8000:]
    assert "upstream bugs in this install" in run.output
    ran = {case["id"].partition("/")[0] for case in run.result["cases"]}
    assert ran == {"collectives", "work", "powersgd", "symmetric_memory", "staging", "profiling", "lifecycle"}
    assert 800 < len(run.cases) < 1200


WRAP = """
import torch, torch.distributed as dist
def wrap(owner, name):
    original = getattr(owner, name)
    return lambda new: setattr(owner, name, lambda *args, **kwargs: new(original, *args, **kwargs))
"""
# The plant, the cases to run, those of them that must go red, and what they must say.
PLANTS = {
    "wrong tail element": (
        """
@wrap(dist, "all_gather_into_tensor")
def _(original, output, *args, **kwargs):
    work = original(output, *args, **kwargs)
    work and work.wait()
    if output.numel() > 1000 and dist.get_rank() == 1:
        output.view(-1)[-1:].view(torch.uint8).bitwise_xor_(1)
    return work
""",
        "test_values and 2ranks and (all_gather_into_tensor or broadcast) and not 0dim",
        r"all_gather_into_tensor-\w+-(odd|\d+[KM]iB)",
        r"^rank 1: AssertionError: wrong result at index \[\d+\]: got .*, expected .*\(1 of",
    ),
    "ignored op": (
        "wrap(dist, 'all_reduce')(lambda original, x, op=None, **kwargs: original(x, **kwargs))",
        "test_values and (all_reduce- or gather-) and not functional and not 1ranks "
        "and not empty and not 0dim and not one and not bool",
        r"\[all_reduce-\w+-\w+-(?!sum)",
        "wrong result",
    ),
    "an op that starts to refuse": (
        """
@wrap(dist, "all_gather")
def _(original, *args, **kwargs):
    raise RuntimeError("Invalid scalar type")
""",
        "test_views and offset and all_gather and 2ranks",
        r"\[all_gather-",
        "Invalid scalar type",
    ),
    "completion read from an unrecorded event": (
        "dist.Work.is_completed = lambda self: True",
        "test_held_work and all_reduce- or test_work_goes_on",
        "test_held_work",
        "is_completed.. is true before",
    ),
    "lost error feedback": (
        """
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as hooks
wrap(hooks, "powerSGD_hook")(lambda original, state, bucket: (state.error_dict.clear(), original(state, bucket))[1])
""",
        "test_matches and float32 or converges",
        "-feedback-|converges",
        "wrong (gradient|weights)",
    ),
    "staged memory that is not shared": (
        "torch.Tensor.share_memory_ = lambda self: self",
        "staging and matrix-shared",
        "test_another_process",
        "not in shared memory",
    ),
    "a callee that crashes when profiled": (
        """
import os
from torch.distributed import rpc
@wrap(rpc, "rpc_async")
def _(original, to, function, args):
    return original(to, os.abort) if torch.autograd._profiler_enabled() else original(to, function, args)
""",
        "test_remote_events or test_the_call and broadcast",
        "test_remote_events",
        "rank 1: killed by SIGABRT",
    ),
    "a group with the wrong members": (
        "wrap(dist, 'new_subgroups')(lambda original, size: original(2 * size))",
        "divides_the_world or spares_the_others",
        "divides_the_world",
        "wrong result",
    ),
    "a sync that names no device": (
        """
import sys
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as hooks
wrap(hooks, "_orthogonalize")(lambda original, *args: (torch.cuda.synchronize(), original(*args))[1])
""",
        "test_every_sync and 2ranks and float32 or test_a_saved_state",
        "test_every_sync",
        "synchronized the current device",
    ),
    "a 32-bit element count": (
        """
import torch.distributed._symmetric_memory as symm
@wrap(symm, "get_symm_mem_workspace")
def _(original, group, size):
    if size >= 2**31:
        raise torch.OutOfMemoryError("CUDA driver error: out of memory")
    return original(group, size)
""",
        "test_workspace_of and 2ranks and (under_2 or at_2) and 31",
        r"at_2\^31",
        "out of memory",
    ),
    "an error code that is not a number": (
        """
from torch.cuda import _pin_memory_utils as utils
def pin_memory(address, size):
    if int(code := torch.cuda.cudart().cudaHostRegister(address, size, 1)):
        raise RuntimeError(f"Pinning failed with error-code: {code}")
utils.pin_memory = pin_memory
""",
        "gives_the_numeric_code or is_unpinned",
        "numeric_code",
        "cudaError",
    ),
}
NEED_A_GPU = list(PLANTS)[-3:]


@pytest.mark.parametrize("fault", [pytest.param(fault, marks=[on_gpu] * (fault in NEED_A_GPU)) for fault in PLANTS])
def test_a_planted_fault_turns_the_right_cases_red(project, fault):
    plant, selection, red, says = PLANTS[fault]
    project.write("plant.py", WRAP + plant)
    run = project.run("-p", "plant", "-k", selection, door=MODULE)
    failed = {name for name, verdict in run.verdicts.items() if verdict == "failed"}
    assert failed == {name for name in run.cases if re.search(red, name)}, run.output
    assert 0 < len(failed) < len(run.cases)
    assert all(re.search(says, run.cases[name]["message"]) for name in failed), run.output


def test_a_known_bug_that_fails_anew_is_red_and_one_that_passes_is_reported_as_fixed(project):
    project.tests("""
        @pytest.mark.ranks(2, backend="gloo")
        @pytest.mark.upstream_bug("sums are off", match="^ValueError: off")
        @pytest.mark.upstream_bug("elsewhere", match=".", backend="nccl")
        @pytest.mark.parametrize("error", [ValueError("off"), KeyError("new"), None], ids=["known", "new", "fixed"])
        def test_it(error):
            if error:
                raise error
    """)
    run = project.run()
    assert list(run.verdicts.values()) == ["upstream_bug", "failed", "passed"]
    assert re.search("fixed in this install =+\n +1  sums are off", run.output)


def test_bandwidth_follows_the_definitions_and_a_slow_rank_is_named_and_caught(project):
    def sweep(*args):
        run = project.run("-m", "bandwidth", "-k", "all_gather", "-p", "small", *args, door=MODULE)
        run.check_passed(1)
        return run

    project.write(
        "small.py",
        """
        def pytest_collection_modifyitems(items):
            sweeps = next(item for item in items if "sweep" in item.name).module
            sweeps.SIZES.update(gloo=[1 << 21], nccl=[1 << 21])
            sweeps.SECONDS = 0
    """,
    )
    project.write(
        "plant.py",
        WRAP
        + """
import time
wrap(dist, "all_gather_into_tensor")(lambda original, *args: (time.sleep(0.05 * dist.get_rank()), original(*args))[1])
""",
    )
    old = sweep()
    case = old.cases["test_sweep[all_gather]"]
    time, algbw, busbw = (m["samples"][0] for m in case["measurements"][:3])
    assert (algbw, busbw) == pytest.approx(((1 << 21) / time / 1000, algbw * (case["ranks"] - 1) / case["ranks"]))
    new = sweep("-p", "plant")
    assert "straggler in all_gather: rank" in new.output
    assert "rank 1 takes" in json.dumps(new.cases["test_sweep[all_gather]"]["properties"]) or case["ranks"] > 2
    assert compare(*(msgspec.convert(run.result, Result) for run in (old, new))).slowdowns


def test_pairwise_covers_every_allowed_pair_in_few_rows():
    dimensions = dict(test_forms.test_values.pytestmark[0].kwargs)
    allowed = dimensions.pop("where")

    def pairs(rows):
        return {pair for row in rows for pair in itertools.combinations(row.items(), 2)}

    rows = pairwise(dimensions, allowed)
    assert pairs(rows) == pairs(every_row(dimensions, allowed))
    assert len(rows) < 400


def test_versions():
    assert version("2.14.1+cu130") > version("2.14") == version("2.14.0a0+git12") == version("2.14.0.dev20260801")
