"""Runs pytest tests on real torch.distributed ranks, and gives one verdict for each.

PYTEST_DONT_REWRITE: `python -m harness` imports this package before pytest starts.
"""

from harness.world import World

__all__ = ["World"]
__version__ = "0.2.0"
