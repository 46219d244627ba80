"""Takes over a pytest session's cases: each runs on ranks, and is reported here as one test."""

from __future__ import annotations

import os
import signal
import socket
import time
from collections.abc import Generator
from typing import Any

import pytest

from harness import options
from harness.controller import hardware, placement, plan, reports, summary, traces
from harness.controller.console import Console
from harness.controller.execute import Executor, Outcome
from harness.controller.leases import Leases
from harness.controller.links import Links
from harness.controller.nodes import CLUSTER
from harness.controller.plan import Case
from harness.controller.pool import Pool
from harness.controller.schedule import Schedule
from harness.private import pytest as private
from harness.supervisor import forkable, start
from harness.wire import Wire

_WORTH_PRELOADING = 8  # Cases. With fewer, wait to see whether a rank imports the compiler.
_LAUNCH_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_USE_AGENT_STORE")


class CaseFailed(Exception):
    """Stands for the verdict, to plugins that look at a test's exception."""


def take_charge(session: pytest.Session) -> None:
    cluster = session.config.stash.get(CLUSTER, None)
    if cluster and not cluster.is_first:
        cluster.serve(session)
    session.config.pluginmanager.register(Controller(session), options.CONTROLLER)


class Controller:
    def __init__(self, session: pytest.Session) -> None:
        config = self._config = session.config
        self._settings = settings = config.stash[options.SETTINGS]
        self._cluster = config.stash.get(CLUSTER, None)
        self._console = Console(config)
        self._side_by_side = hasattr(config, "workerinput")
        self._sources = start.sources(config, session.items)
        self._obstacle = forkable.obstacle(self._sources)
        here = hardware.inspect_node(config.stash[options.ORIGIN].environ)
        self._nodes = self._cluster.gather(session, here) if self._cluster else [here]
        refusal, backend = None, "gloo"
        try:
            backend = plan.choose_backend(settings, self._nodes)
        except pytest.UsageError as error:
            if not self._side_by_side:  # An xdist worker can only speak through its tests.
                raise
            refusal = str(error)
        planned = (plan.plan(item, settings, self._nodes, backend) for item in session.items)
        self._cases = {case.item: case for case in planned if case}
        for case in self._cases.values():
            case.error = refusal or case.error
        self._runnable = [case for case in self._cases.values() if case.skip is None and case.error is None]
        self._schedule = Schedule(self._runnable, self._side_by_side)
        self._run = self._describe_run(backend)
        self._run_reported = False
        self._timeouts: dict[pytest.Item, float] = {}
        self._reports: dict[str, pytest.TestReport] = {}
        self._trace_dir = config.option.harness_profile and config.invocation_params.dir / config.option.harness_profile
        if self._trace_dir:
            try:
                self._trace_dir.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise pytest.UsageError(f"--harness-profile needs a folder: {error}") from None

    def _describe_run(self, backend: str) -> dict[str, Any]:
        kinds = {(case.size, case.needs.one_node) for case in self._runnable if case.uses_gpus}
        placed = (placement.place(size, self._nodes, use_gpus=True, one_node=one) for size, one in kinds)
        return {
            "backend": backend,
            "nodes": [{"name": node.name, **node.stack} for node in self._nodes],
            "shares_gpu": any(map(placement.shares_gpu, placed)),
            "obstacle": self._obstacle if any(case.mode != "suite" for case in self._runnable) else None,
        }

    def pytest_report_collectionfinish(self) -> list[str]:
        return summary.header(self._run) if self._config.option.verbose >= 0 else []

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        ours, theirs = map(Wire, socket.socketpair())
        remote = self._cluster.wires if self._cluster else []
        supervisor = start.start(session, theirs, self._obstacle, [ours, *remote])
        summary.interrupt_on_sigterm()
        if self._settings.workers:  # A suite's own handler is meant for its ranks.
            signal.signal(signal.SIGINT, signal.default_int_handler)
        leases = Leases(self._settings.lock_dir)
        pool = Pool(Links([ours, *remote]), self._nodes, leases, self._schedule, self._console)
        forked = [case for case in self._runnable if case.mode != "suite" and not self._obstacle]
        pool.heavy = len(forked) >= _WORTH_PRELOADING and forkable.will_use_compiler(self._sources)
        self._executor = Executor(pool, self._schedule, self._console, forks=self._obstacle is None)
        gently = True
        try:
            if self._cluster:
                gpus = any(case.uses_gpus for case in self._runnable)
                self._cluster.begin(self._nodes, leases if gpus else None, self._console)
            return (yield)
        except KeyboardInterrupt:
            gently = False
            raise
        finally:
            try:
                pool.finish(gently)
            finally:
                os.kill(supervisor, signal.SIGTERM)  # It may be too busy to read a message.
                os.waitpid(supervisor, 0)
                ours.close()
                leases.release()
                self._config.stash[summary.CLOSE_ERRORS] = pool.close_errors
                getattr(self._config, "workeroutput", {})["harness_close_errors"] = pool.close_errors

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None, Any, Any]:
        """Leave the protocol to pytest, or to a plugin that reruns, but put the ranks behind its three steps."""
        with pytest.MonkeyPatch.context() as patch:
            if item in self._cases:
                self._schedule.nextitem = nextitem
                hooks = _CaseHooks(item.ihook, self)
                patch.setattr(item.session, "gethookproxy", lambda path: hooks)
            elif self._settings.workers:  # The test starts ranks of its own, which are not torchrun's.
                for name in _LAUNCH_VARIABLES:
                    patch.delenv(name, raising=False)
            return (yield)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> bool | None:
        """pytest-timeout's limit becomes the case's, so that it names a rank and leaves out time spent waiting."""
        if item not in self._cases:
            return None
        self._timeouts[item] = settings.timeout
        return True

    def run_case(self, item: pytest.Item) -> None:
        case, self._reports = self._cases[item], {}
        plugin_timeout = self._timeouts.get(item)
        marked = plugin_timeout if item.get_closest_marker("timeout") else None
        timeout = case.needs.timeout or marked or self._settings.timeout or plugin_timeout or options.DEFAULT_TIMEOUT
        outcome = self._executor.run(case, timeout)
        if outcome.stop:
            item.session.shouldfail = outcome.stop
        self._reports = reports.build(case, outcome, time.time())
        facts = next(report.harness for report in self._reports.values() if hasattr(report, "harness"))
        if not self._run_reported:
            facts["run"], self._run_reported = self._run, True
        if self._trace_dir:
            self._write_trace(case, outcome, facts)
        reports.pass_on_warnings(case, outcome)

    def _write_trace(self, case: Case, outcome: Outcome, facts: dict[str, Any]) -> None:
        if profiled := {rank: result for rank, result in outcome.results.items() if "trace" in result}:
            traces.write(
                self._trace_dir, case.item.nodeid, {rank: result["trace"] for rank, result in profiled.items()}
            )
            facts["profiled_without_cuda"] = not all(result["trace_has_cuda"] for result in profiled.values())

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> pytest.TestReport | None:
        if item in self._cases and (call.excinfo is None or call.excinfo.type is CaseFailed):
            return self._reports.get(call.when)
        return None

    def failure_in(self, when: str) -> str | None:
        report = self._reports.get(when)
        return report.harness["message"] if report and report.failed else None


class _CaseHooks:
    """A case's hooks in the controller. Fixtures and the conftests' own runtest hooks belong in the ranks."""

    def __init__(self, hooks: Any, controller: Controller) -> None:
        self._hooks, self._controller = hooks, controller

    def __getattr__(self, name: str) -> Any:
        return getattr(self._hooks, name)

    def _raise_failure(self, when: str) -> None:
        if (message := self._controller.failure_in(when)) is not None:
            raise CaseFailed(message)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._controller.run_case(item)
        self._raise_failure("setup")

    def pytest_runtest_call(self, item: pytest.Item) -> None:
        self._raise_failure("call")

    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        private.tear_down_to(item.session, nextitem)  # What unmarked tests set up in this process.
        self._raise_failure("teardown")

    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Any:
        conftests = private.conftest_modules(item.config)
        return item.config.pluginmanager.subset_hook_caller("pytest_runtest_makereport", conftests)(
            item=item, call=call
        )

    def pytest_exception_interact(self, **_: object) -> None:
        """--pdb opens in the rank that failed."""
