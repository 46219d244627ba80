"""Tests as PyTorch writes its own. Without --harness-adopt, the two whose rank 1 dies are reported as passed."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.common_distributed import MultiProcessTestCase


class TestStyle(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        os.environ["SET_IN_SETUP"] = self._testMethodName
        if log := os.environ.get("STYLE_LOG"):
            with open(log, "a") as file:
                print(self._testMethodName, file=file)
        self._spawn_processes()

    def test_sum(self):
        self.assertEqual(os.environ["SET_IN_SETUP"], "test_sum")
        dist.init_process_group("gloo", store=dist.FileStore(self.file_name, 2), rank=self.rank, world_size=2)
        dist.all_reduce(x := torch.ones(2, device="cuda" if torch.cuda.is_available() else "cpu"))
        self.assertEqual(x.tolist(), [2, 2])

    def test_assertion(self):
        self.assertEqual(self.rank, 0)

    def test_skip(self):
        self.skipTest("not today")

    def test_killed(self):
        if self.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    def test_pytest_fail(self):
        if self.rank == 1:
            pytest.fail("no good")
