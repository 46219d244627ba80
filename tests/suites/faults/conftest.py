"""A suite that goes wrong in every way we know. expected.toml has the right verdicts."""

import os

import pytest


def pytest_collection_modifyitems(items):
    """Follow each fault with a healthy case, which must pass."""
    healthy = [item for item in items if item.originalname == "test_healthy"]
    others = [item for item in items if item.originalname != "test_healthy"]
    items[:] = []
    for item in others:
        items += [item, healthy.pop(0)] if healthy and item.path.name == "test_faults.py" else [item]


@pytest.fixture(autouse=True)
def note_pid():
    if folder := os.environ.get("FAULT_PIDS"):
        open(os.path.join(folder, str(os.getpid())), "w").close()
