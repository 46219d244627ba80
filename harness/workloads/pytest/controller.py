"""Takes over a pytest session's cases: each runs on ranks, and is reported here as one test."""

from __future__ import annotations

import signal
import time
from collections.abc import Generator
from functools import partial
from typing import Any

import pytest
from msgspec.structs import replace

from harness.backends import CPU
from harness.engine import hardware, placement
from harness.engine.cluster import Cluster, Follower
from harness.engine.engine import Engine, Outcome
from harness.engine.schedule import Schedule
from harness.model.errors import CannotRun
from harness.results import traces
from harness.supervisor import forkable
from harness.verdict.merge import Verdict
from harness.verdict.words import name
from harness.workloads.pytest import nodes, options, parameters, patches, plan, reports, summary, workload
from harness.workloads.pytest.messages import RunFacts, Task, attach
from harness.workloads.pytest.plan import Case

_WORTH_PRELOADING = 8  # Cases. With fewer, wait to see whether a rank imports the compiler.
_LAUNCH_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_USE_AGENT_STORE")


class CaseFailed(Exception):
    """Stands for the verdict, to plugins that look at a test's exception."""


def take_charge(session: pytest.Session) -> None:
    side = session.config.stash.get(nodes.SIDE, None)
    if isinstance(side, Follower):
        nodes.serve(side, session)
    try:
        session.config.pluginmanager.register(Controller(session, side), options.CONTROLLER)
    except CannotRun as error:
        raise pytest.UsageError(str(error)) from None


class Controller:
    """A pytest plugin."""

    def __init__(self, session: pytest.Session, cluster: Cluster | None) -> None:
        config = self._config = session.config
        self._settings = settings = config.stash[options.SETTINGS]
        self._cluster = cluster
        side_by_side = hasattr(config, "workerinput")
        self._sources = workload.sources(session)
        self._obstacle = forkable.obstacle(self._sources)
        here = hardware.inspect_node(config.stash[options.ORIGIN].environ)
        self._nodes = nodes.gather(cluster, session, here) if cluster else [here]
        refusal, backend = None, CPU.name
        try:
            backend = hardware.choose_backend(settings.backend, self._nodes)
        except CannotRun as error:
            if not side_by_side:  # An xdist worker can only speak through its tests.
                raise
            refusal = str(error)
        self._cases = {case.item: case for case in plan.plan(session.items, settings, self._nodes, backend)}
        for case in self._cases.values():
            case.error = refusal or case.error
        self._schedule = Schedule([case.job for case in self._cases.values() if case.runs], side_by_side)
        self._items = {case.job.id: item for item, case in self._cases.items()}
        self._unreported_run: RunFacts | None = self._describe_run(backend)
        self._timeouts: dict[pytest.Item, float] = {}
        self._reports: dict[str, pytest.TestReport] = {}
        self._message = ""  # Of the latest case.
        self._trace_dir = config.option.harness_profile and config.invocation_params.dir / config.option.harness_profile
        if self._trace_dir:
            try:
                self._trace_dir.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise CannotRun(f"--harness-profile needs a folder: {error}") from None

    def _describe_run(self, backend: str) -> RunFacts:
        specs = {job.crew for job in self._schedule.jobs}
        return RunFacts(
            backend,
            [node.stack for node in self._nodes],
            shares_gpu=any(placement.shares_gpu(placement.place(spec, self._nodes)) for spec in specs),
            obstacle=self._obstacle if any(spec.isolate != "none" for spec in specs) else None,
        )

    def pytest_report_collectionfinish(self) -> list[str]:
        return summary.header(self._unreported_run) if self._unreported_run and self._config.option.verbose >= 0 else []

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        can_fork = self._obstacle is None
        forked = sum(can_fork and not job.crew.needs_new_interpreter for job in self._schedule.jobs)
        preload_compiler = forked >= _WORTH_PRELOADING and forkable.will_use_compiler(self._sources)
        self._workload = workload.describe(session, can_fork, preload_compiler)
        say = partial(summary.say, self._config)
        self._engine = Engine(self._workload, self._schedule, self._nodes, self._settings.lock_dir, say, self._cluster)
        summary.interrupt_on_sigterm()
        try:
            with self._engine:
                if self._settings.workers:  # A suite's own handler is meant for its ranks.
                    signal.signal(signal.SIGINT, signal.default_int_handler)
                return (yield)
        except CannotRun as error:
            raise pytest.UsageError(str(error)) from None
        finally:
            errors = [
                f"{name(error.ranks)}, while finishing wider-scoped fixtures: {error.text}"
                for error in self._engine.closing_errors
            ]
            self._config.stash[summary.CLOSE_ERRORS] = errors
            getattr(self._config, "workeroutput", {})["harness_close_errors"] = errors

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None, Any, Any]:
        """Leave the protocol to pytest, or to a plugin that reruns, but put the ranks behind its three steps."""
        if item in self._cases:
            with patches.stepping_in(item, partial(self._step, self._cases[item], nextitem)):
                return (yield)
        with pytest.MonkeyPatch.context() as patch:
            if self._settings.workers:  # The test starts ranks of its own, which are not torchrun's.
                for variable in _LAUNCH_VARIABLES:
                    patch.delenv(variable, raising=False)
            return (yield)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> bool | None:
        """pytest-timeout's limit becomes the case's, so that it names a rank and leaves out time spent waiting."""
        if item not in self._cases:
            return None
        self._timeouts[item] = settings.timeout
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> pytest.TestReport | None:
        if item in self._cases and (call.excinfo is None or call.excinfo.type is CaseFailed):
            return self._reports.get(call.when)
        return None

    def _step(self, case: Case, nextitem: pytest.Item | None, when: str) -> None:
        """The whole case runs in the first step. Each step then fails if its phase did."""
        if when == "setup":
            self._reports = {}
            self._report(case, self._run(case, nextitem))
        if when in self._reports and self._reports[when].failed:
            raise CaseFailed(self._message)

    def _run(self, case: Case, nextitem: pytest.Item | None) -> Outcome:
        if case.error is not None:
            return Outcome(Verdict("failed", case.error, "setup"))
        if case.skip is not None:
            return Outcome(Verdict("skipped", case.skip, "setup"), lacks_hardware=case.lacks_hardware)
        job = replace(case.job, policy=replace(case.job.policy, timeout=self._timeout(case)))
        following = self._next_on_crew(case, nextitem)
        is_local = len(self._nodes) == 1 or not any(place.node for place in placement.place(job.crew, self._nodes))
        has_our_objects = is_local and self._workload.forks(job.crew)
        task = Task(
            case.item.nodeid,
            following.nodeid if following and not job.single_use else None,
            None if has_our_objects else parameters.fingerprint(case.item),
        )
        return self._engine.run(job, task, last=following is None)

    def _timeout(self, case: Case) -> float:
        from_plugin = self._timeouts.get(case.item)
        marked = from_plugin if case.item.get_closest_marker("timeout") else None
        return case.timeout or marked or self._settings.timeout or from_plugin or options.DEFAULT_TIMEOUT

    def _next_on_crew(self, case: Case, nextitem: pytest.Item | None) -> pytest.Item | None:
        """The test for which this case's crew should keep its fixtures. Under xdist, only the very next is known."""
        if self._schedule.side_by_side:
            up_next = self._cases.get(nextitem) if nextitem else None
            self._schedule.up_next = up_next.job if up_next and up_next.runs else None
            return nextitem
        successor = self._schedule.successor(case.job)
        return self._items[successor.id] if successor else None

    def _report(self, case: Case, outcome: Outcome) -> None:
        told = reports.CaseReports(case, outcome)
        if told.stop:
            case.item.session.shouldfail = told.stop
        facts = told.facts
        facts.run, self._unreported_run = self._unreported_run, None
        traced = {rank: e.done.trace for rank, e in enumerate(outcome.ranks) if e.done and e.done.trace}
        if traced:
            traces.write(self._trace_dir, case.item.nodeid, {rank: trace.events for rank, trace in traced.items()})
            facts.profiled_without_cuda = not all(trace.has_cuda for trace in traced.values())
        self._reports, self._message = told.build(time.time()), facts.case.message
        attach(self._reports[told.phase], facts)
        told.pass_on_warnings()
