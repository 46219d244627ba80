"""A session's part in a run on several nodes: every node collects, and the first one runs the tests and reports."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any, NoReturn

import pytest

from harness import linux
from harness.engine import hardware
from harness.engine.cluster import Cluster, Follower
from harness.model.errors import CannotRun
from harness.model.hardware import Node
from harness.supervisor import forkable
from harness.workloads.pytest import options, parameters, workload

SIDE = pytest.StashKey[Cluster | Follower]()


class OnSeveralNodes:
    """A pytest plugin."""

    def __init__(self, side: Cluster | Follower) -> None:
        self._side = side

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        config.stash[SIDE] = self._side
        if config.getoption("numprocesses", None):
            raise pytest.UsageError("-n runs cases side by side on one node, and here each case spans nodes: drop -n")
        if isinstance(self._side, Follower):
            vars(config.option).update(xmlpath=None, harness_json=None, harness_html=None, lf=False, stepwise=False)
        return (yield)


def gather(cluster: Cluster, session: pytest.Session, here: Node) -> list[Node]:
    """All the nodes, once it is sure that they have collected the same tests."""
    ours, hellos = _tests(session), cluster.gather(here)
    # --lf and --sw select by the first node's cache alone.
    selected_here = session.config.getoption("lf", False) or session.config.getoption("stepwise", False)
    for index, hello in enumerate(hellos, 1):
        differing = [test for test in ours if hello.jobs.get(test) != ours[test]]
        differing += [] if selected_here else [test for test in hello.jobs if test not in ours]
        if differing:
            raise CannotRun(
                f"node {index} ({hello.node.name}) and node 0 collected different tests ({len(differing)}, such as "
                f"{differing[0]}): give every node the same files and arguments. {parameters.ADVICE}"
            )
    return [cluster.facing_the_others(here), *(hello.node for hello in hellos)]


def serve(follower: Follower, session: pytest.Session) -> NoReturn:
    stash = session.config.stash
    can_fork = forkable.obstacle(workload.sources(session)) is None
    here = hardware.inspect_node(stash[options.ORIGIN].environ)
    described = workload.describe(session, can_fork)
    linux.exit_now(follower.serve(described, here, _tests(session), stash[options.SETTINGS].lock_dir))


def _tests(session: pytest.Session) -> dict[str, str]:
    return {item.nodeid: parameters.fingerprint(item) for item in session.items}
