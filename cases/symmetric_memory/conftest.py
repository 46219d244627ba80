from typing import Any

import pytest
import torch.distributed._symmetric_memory as symmetric_memory

from harness import World


@pytest.fixture
def symm(world: World) -> Any:
    """torch's symmetric memory, ready for the world's group."""
    if hasattr(symmetric_memory, "enable_symm_mem_for_group"):
        symmetric_memory.enable_symm_mem_for_group(world.group.group_name)
    return symmetric_memory
