"""Every private name of pytest and pluggy that the harness uses, and every patch that it makes to them."""

from __future__ import annotations

import os
import pdb
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest
from _pytest import config as _config
from _pytest._code.code import ReprEntry, ReprExceptionInfo, ReprFileLocation, ReprTraceback
from _pytest.capture import FDCapture
from _pytest.runner import runtestprotocol
from _pytest.skipping import evaluate_skip_marks, evaluate_xfail_marks, xfailed_key

from harness.verdict.expected import Xfail

__all__ = ["runtestprotocol"]

_OUR_PLUGIN = "harness.workloads.pytest.plugin"
_kept: list[object] = []


def positional_args(args: list[str]) -> list[str]:
    """The paths in a command line, by the parser of pytest and its installed plugins."""

    class Found(Exception):
        pass

    class Peek:
        @pytest.hookimpl(wrapper=True, tryfirst=True)
        def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Iterator[None]:
            if early_config:
                raise Found(early_config.known_args_namespace.file_or_dir)
            yield

    try:
        _config._prepareconfig(list(args), [Peek()])
    except Found as found:
        return list(found.args[0])
    return []


def skip_reason(item: pytest.Item) -> str | None:
    skip = evaluate_skip_marks(item)
    return str(skip.reason) if skip else None


def xfail_mark(item: pytest.Item) -> Xfail | None:
    """The item's xfail mark, static or added while it ran."""
    if item.config.option.runxfail:
        return None
    mark = item.stash.get(xfailed_key, None) or evaluate_xfail_marks(item)
    return Xfail(str(mark.reason or ""), bool(mark.strict), mark.raises is not None) if mark else None


def wide_fixtures(item: pytest.Item) -> list[pytest.FixtureDef[Any]]:
    """The fixtures of class scope or wider that the item uses, other than pytest's and ours."""
    info = getattr(item, "_fixtureinfo", None)
    return [
        definition
        for definitions in (info.name2fixturedefs.values() if info else ())
        for definition in definitions[-1:]
        if definition.scope != "function" and not definition.func.__module__.startswith(("_pytest.", _OUR_PLUGIN))
    ]


def tear_down_to(session: pytest.Session, item: pytest.Item | None) -> None:
    """Finish the live fixtures that `item` has no use for."""
    session._setupstate.teardown_exact(item)


@contextmanager
def stepping_in(item: pytest.Item, step: Callable[[str], None]) -> Iterator[None]:
    """Have the item's protocol call `step(phase)`, in place of its fixtures, its body and the runtest hooks."""
    hooks = _SteppingIn(item.ihook, step)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(item.session, "gethookproxy", lambda path: hooks)
        yield


class _SteppingIn:
    def __init__(self, hooks: Any, step: Callable[[str], None]) -> None:
        self._hooks, self._step = hooks, step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._hooks, name)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._step("setup")

    def pytest_runtest_call(self, item: pytest.Item) -> None:
        self._step("call")

    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        tear_down_to(item.session, nextitem)  # Unmarked tests have set fixtures up in this process.
        self._step("teardown")

    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Any:
        """The conftests' own versions of this hook have run in the ranks."""
        plugins = item.config.pluginmanager
        return plugins.subset_hook_caller("pytest_runtest_makereport", conftest_modules(item.config))(
            item=item, call=call
        )

    def pytest_exception_interact(self, **_: object) -> None:
        """--pdb opens in the rank that failed."""


@contextmanager
def after_function_fixtures(item: pytest.Item, callback: Callable[[], None]) -> Iterator[None]:
    """Call back when the item's function-scoped fixtures have been finished, and before wider ones are."""

    def teardown() -> None:
        try:
            type(item).teardown(item)
        finally:
            callback()

    item.teardown = teardown  # type: ignore[method-assign]
    try:
        yield
    finally:
        del item.teardown


def send_set_trace_to_pdb() -> None:
    pytest.set_trace = pdb.set_trace


def failure_repr(text: str, headline: str, path: str, line: int) -> ReprExceptionInfo:
    """A report body whose one-line form, in the summary and in JUnit, is `headline`."""
    entry = ReprEntry(text.splitlines(), None, None, None, "value")
    return ReprExceptionInfo(
        reprtraceback=ReprTraceback([entry], None, "value"), reprcrash=ReprFileLocation(path, line, headline)
    )


def show_ids_as_they_are(config: pytest.Config) -> None:
    """pytest shows an id with the path from the current directory to the root directory in front."""
    config.cwd_relative_nodeid = lambda nodeid: nodeid  # type: ignore[method-assign]


def base_temp(config: pytest.Config) -> Path:
    return config._tmp_path_factory.getbasetemp()  # type: ignore[attr-defined]


def set_base_temp(config: pytest.Config, path: Path) -> None:
    factory = config._tmp_path_factory  # type: ignore[attr-defined]
    factory._given_basetemp, factory._basetemp = path, None


def _global_capture(config: pytest.Config) -> Any:
    return getattr(config.pluginmanager.get_plugin("capturemanager"), "_global_capturing", None)


def terminal_fds(config: pytest.Config) -> tuple[int, int]:
    """Copies of the session's real stdin and stdout. Call it between tests."""
    stdin = getattr(_global_capture(config), "in_", None)
    return os.dup(stdin.targetfd_save if isinstance(stdin, FDCapture) else 0), os.dup(1)


def stop_capturing(config: pytest.Config) -> None:
    """Let all output go to descriptors 1 and 2, where the supervisor reads it."""
    capture = _global_capture(config)
    if capture is None:
        return
    for stream in (capture.out, capture.err):
        if isinstance(stream, FDCapture):
            # Log handlers made at import still hold this file, which a fork shares with the controller.
            os.dup2(stream.targetfd, stream.tmpfile.fileno())
    _kept.append(capture)
    manager: Any = config.pluginmanager.get_plugin("capturemanager")
    manager._method, manager._global_capturing = "no", None
    manager.start_global_capturing()


def silence_reporters(config: pytest.Config) -> None:
    """Take every plugin off the hooks that report: for a rank, the controller does that."""
    hooks = config.hook
    for hook in (
        hooks.pytest_runtest_logstart,
        hooks.pytest_runtest_logreport,
        hooks.pytest_runtest_logfinish,
        hooks.pytest_warning_recorded,
        hooks.pytest_exception_interact,
    ):
        for impl in hook.get_hookimpls():
            hook._remove_plugin(impl.plugin)


def silence_terminal(config: pytest.Config) -> None:
    """Leave pytest's terminal only its own crashes to print. It stays registered, since plugins look it up."""
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    for hook in config.pluginmanager.get_hookcallers(terminal) or ():
        if hook.name != "pytest_internalerror":
            hook._remove_plugin(terminal)


def conftest_modules(config: pytest.Config) -> list[Any]:
    return list(config.pluginmanager._conftest_plugins)


def drop_sections(item: pytest.Item) -> None:
    """Forget an item's captured logs, which a rerun would show again."""
    item._report_sections.clear()


def is_our_fixture(item: Any, name: str) -> bool:
    """False where the project has a fixture of its own by that name."""
    return bool(item._fixtureinfo.name2fixturedefs[name][-1].func.__module__ == _OUR_PLUGIN)
