"""The pytest plugin. It stays light: the engine and torch are imported only for a run that has cases."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import pytest

from harness.workloads.pytest import marker, options
from harness.workloads.pytest.summary import Summary
from harness.world import World

_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_START_UP = pytest.StashKey[ExitStack]()


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add(parser)


@contextmanager
def _without_gc() -> Iterator[None]:
    """Importing torch makes a million objects and no garbage, and collecting among them takes a fifth of the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.freeze()
            gc.enable()


@contextmanager
def _importing_tests(launch: Any) -> Iterator[None]:
    """The controller imports conftests and test modules only to list the tests, and to fork ranks."""
    with ExitStack() as stack:
        if _NVML_CHECK not in os.environ and not launch.harness_in_rank:
            # Otherwise torch.cuda.is_available() in a skipif starts the driver, and no fork can use CUDA.
            os.environ[_NVML_CHECK] = "1"
            stack.callback(os.environ.pop, _NVML_CHECK, None)
        if launch.harness_workers and not launch.harness_in_rank:
            with _without_gc():
                from harness.private.torch import pretend_groups

            # torchrun suites may call init_process_group() on import, and only ranks may join that group.
            stack.enter_context(pretend_groups(launch.harness_workers))
        yield


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    early_config.stash[options.ORIGIN] = options.Origin()
    with _importing_tests(early_config.known_args_namespace):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, Any]:
    config.stash.setdefault(options.ORIGIN, options.Origin())
    if not config.option.harness_workers:
        return (yield)
    # Such suites also make their group in pytest_configure or pytest_sessionstart.
    with config.stash.setdefault(_START_UP, ExitStack()) as stack:
        stack.enter_context(_importing_tests(config.option))
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_collection(session: pytest.Session) -> Generator[None, Any, Any]:
    stack = session.config.stash.setdefault(_START_UP, ExitStack())
    if not session.config.option.harness_workers:
        stack.enter_context(_importing_tests(session.config.option))
    with stack:
        return (yield)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "ranks(*sizes, backend=None, isolate=None, timeout=None, env=None, init=True, watch=True, gpus=0, "
        "memory=0, one_node=False, exclusive=False): run the test on this many ranks.",
    )
    config.addinivalue_line(
        "markers",
        "upstream_bug(title, match, link='', backend=None, intermittent=False): the case is expected to fail, "
        "with a message that matches, through a known bug in torch or a backend.",
    )
    settings = config.stash[options.SETTINGS] = options.read(config)
    if config.option.harness_in_rank or hasattr(config, "workerinput"):
        return
    config.pluginmanager.register(Summary(config, settings.strict))
    if (config.option.harness_json or config.option.harness_html) and not config.option.collectonly:
        from harness.workloads.pytest.recorder import Recorder

        config.pluginmanager.register(Recorder(config))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if mark := metafunc.definition.get_closest_marker("ranks"):
        with suppress(marker.MarkerError):  # The plan reports it, as an error of that test alone.
            if len(sizes := marker.parse_sizes(mark.args)) > 1:
                metafunc.fixturenames.append(marker.SIZE_PARAMETER)
                metafunc.parametrize(marker.SIZE_PARAMETER, sizes, ids=[f"{size}ranks" for size in sizes])


def _will_import_torch_for_cases(collector: pytest.Collector) -> bool:
    if "torch" in sys.modules or not isinstance(collector, pytest.Module) or not os.access(collector.path, os.R_OK):
        return False
    return b"mark.ranks" in collector.path.read_bytes()


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    with _without_gc() if _will_import_torch_for_cases(collector) else nullcontext():
        report = yield
    if report.failed:
        collector.config.stash[options.ORIGIN].broken_collectors.append(report.nodeid)
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    config = session.config
    config.stash.get(_START_UP, ExitStack()).close()
    if config.option.collectonly or config.option.harness_in_rank:
        return
    settings = config.stash[options.SETTINGS]
    if settings.adopt:
        from harness.workloads.adopted.classes import adopt

        adopt({getattr(item, "cls", None) for item in session.items}, partial(pytest.fail, pytrace=False))
    if settings.workers or any(item.get_closest_marker("ranks") for item in session.items):
        from harness.workloads.pytest.controller import take_charge

        take_charge(session)


@pytest.fixture(scope="session")
def world(pytestconfig: pytest.Config) -> World:
    """This rank's place in the case: rank, size, device, backend, group, shared_path and record()."""
    if options.WORLD not in pytestconfig.stash:
        pytest.fail("the world fixture needs ranks: add @pytest.mark.ranks(2) to the test", pytrace=False)
    return pytestconfig.stash[options.WORLD]
