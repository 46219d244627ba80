"""What the harness adds to pytest's terminal. The summary is built from reports, so it works on xdist's master too."""

from __future__ import annotations

import signal
import sys
import threading
from collections import Counter
from typing import TYPE_CHECKING, Any

import pytest

from harness.backends import GPU

if TYPE_CHECKING:  # A run without cases imports none of these.
    from harness.model.results import CaseResult, KnownBug
    from harness.workloads.pytest.messages import RunFacts

CLOSE_ERRORS = pytest.StashKey[list[str]]()


def interrupt_on_sigterm() -> None:
    """End as on Ctrl-C, so that the results so far are written."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)


def say(config: pytest.Config, text: str) -> None:
    """Show lines while a case is still running."""
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    if terminal is None or hasattr(config, "workerinput"):
        print(text, file=sys.stderr, flush=True)  # An xdist worker's stderr is the terminal.
    else:
        terminal.write("\n" * bool(config.get_terminal_writer().width_of_current_line) + text + "\n", flush=True)


def header(run: RunFacts) -> list[str]:
    lines = []
    for index, node in enumerate(run.nodes):
        gpus = ", ".join(f"{count} x {name}" for name, count in Counter(node.gpus).items())
        known = {"torch": node.torch, "CUDA": node.cuda, GPU.title: node.gpu_backend, "driver": node.driver}
        versions = ", ".join(f"{label} {version or 'none'}" for label, version in known.items())
        who = f"node {index} ({node.name})" if len(run.nodes) > 1 else "harness"
        lines.append(f"{who}: {versions}, GPUs: {gpus or 'none'}")
    sharing = "ranks share a GPU" if run.shares_gpu else "no GPU is shared"
    lines.append(f"harness: backend {run.backend}, {sharing if any(n.gpus for n in run.nodes) else 'on the CPU'}")
    if run.obstacle:
        lines.append(f"harness: importing the tests {run.obstacle}, so ranks start in new interpreters (slower)")
    return lines


class Summary:
    """A pytest plugin that prints nothing in a run without cases."""

    def __init__(self, config: pytest.Config, strict: bool) -> None:
        self._config, self._strict = config, strict
        self._needs_header = True
        self._skips: Counter[str] = Counter()
        self._bugs: Counter[KnownBug] = Counter()
        self._fixed: Counter[str] = Counter()
        self._lacking = self._sharing = 0
        self._close_errors: list[str] = []
        self._without_cuda = False
        self._measured: list[CaseResult] = []
        self._unwatched: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not hasattr(report, "harness") or report.outcome not in ("passed", "failed", "skipped"):
            return
        from harness.workloads.pytest.messages import facts_of

        facts = facts_of(report)
        assert facts
        case = facts.case
        if facts.run and self._needs_header and self._config.pluginmanager.has_plugin("dsession"):
            self._needs_header = False
            interrupt_on_sigterm()
            if (terminal := self._config.pluginmanager.get_plugin("terminalreporter")) and terminal.verbosity >= 0:
                terminal.write("\n" + "\n".join(header(facts.run)) + "\n")
        if case.bug:
            self._bugs[case.bug] += 1
        elif report.skipped and not hasattr(report, "wasxfail"):
            self._skips[case.message] += 1
        if case.measurements:
            self._measured.append(case)
        if case.unwatched:
            self._unwatched.append(f"{case.id}: {case.unwatched}")
        self._fixed.update(facts.fixed)
        self._lacking += case.lacks_hardware
        self._sharing += case.shares_gpu
        self._without_cuda |= facts.profiled_without_cuda

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._close_errors += getattr(node, "workeroutput", {}).get("harness_close_errors", ())

    def _objections(self) -> list[str]:
        found = {"were skipped for lack of hardware": self._lacking, "shared a GPU": self._sharing}
        return [f"{count} case(s) {what}" for what, count in found.items() if count and self._strict]

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._close_errors += self._config.stash.get(CLOSE_ERRORS, [])
        if session.exitstatus == pytest.ExitCode.OK and (self._objections() or self._close_errors):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        def section(title: str, lines: list[str], **markup: bool) -> None:
            if lines:
                terminalreporter.section(title, **markup)
                for line in lines:
                    terminalreporter.write_line(line)

        if self._measured:
            from harness.results.measurements import table

            section("measurements (medians)", [line for case in self._measured for line in table(case)])
        present = {bug.title for bug in self._bugs}
        section("cases skipped, by reason", [f"{count:5}  {reason}" for reason, count in self._skips.most_common()])
        bugs = [f"{count:5}  {bug.title}  {bug.link}".rstrip() for bug, count in self._bugs.items()]
        section("upstream bugs in this install", bugs, yellow=True)
        fixed = [f"{n:5}  {title}{' (in part)' * (title in present)}" for title, n in self._fixed.items()]
        section("known upstream bugs that are fixed in this install", fixed, green=True)
        section("cases whose collectives were not all watched", self._unwatched, yellow=True)
        section("errors after the last case on some ranks", self._close_errors, red=True)
        section("--harness-strict fails this run", self._objections(), red=True)
        if self._without_cuda:
            terminalreporter.write_line(
                "warning: --harness-profile found ranks with no CUDA, and profiled their CPU only"
            )
