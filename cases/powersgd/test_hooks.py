"""The PowerSGD hooks compute what the paper says."""

import pickle
import time

import pytest
import torch

from harness import World

from ..oracle import check, values
from .trainer import PRECISIONS, Trainer


@pytest.fixture(autouse=True)
def no_gpu_for_gloo(world: World, monkeypatch: pytest.MonkeyPatch) -> None:
    """test_a_cpu_model_trains_beside_a_gpu has that matter to itself."""
    if world.backend == "gloo":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.matrix(
    precision=PRECISIONS,
    rank=[1, 2, 4],
    feedback=["feedback", "no_feedback"],
    start=["warm", "cold"],
    size=[2, 1, 4],
)
def test_matches_the_reference(world: World, precision: str, rank: int, feedback: str, start: str) -> None:
    trainer = Trainer(
        world, precision=precision, rank=rank, error_feedback=feedback == "feedback", warm_start=start == "warm"
    )
    trainer.check_steps(6 if precision == "float32" else 4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_batched_hook_matches_the_reference(world: World, precision: str) -> None:
    Trainer(world, hook="batched", precision=precision, rank=1).check_steps(4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("start", [0, 2, 5])
def test_compression_begins_at_the_start_iteration(world: World, start: int) -> None:
    trainer = Trainer(world, start=start, error_feedback=start > 1, warm_start=start > 1)
    trainer.check_steps(start)
    assert trainer.state.total_numel_after_compression == 0
    trainer.check_steps(2)
    assert 0 < trainer.state.total_numel_after_compression < trainer.state.total_numel_before_compression


@pytest.mark.ranks(2)
@pytest.mark.parametrize("threshold", [1, 7.49, 7.5, 100])  # "wide" shrinks exactly 7.5 times.
def test_only_what_shrinks_enough_is_compressed(world: World, threshold: float) -> None:
    Trainer(world, min_compression=threshold).check_steps(4)


@pytest.mark.ranks(2)
def test_tensors_of_one_shape_may_be_batched(world: World) -> None:
    shapes = dict.fromkeys("abc", (24, 32))
    Trainer(world, shapes=shapes, batch_tensors_with_same_shape=True).check_steps(5)


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("nccl", marks=pytest.mark.ranks(2, backend="nccl")),
        pytest.param("gloo", marks=pytest.mark.ranks(2, backend="gloo", timeout=8)),
    ],
)
def test_several_buckets(world: World, backend: str) -> None:
    trainer = Trainer(world, shapes=dict.fromkeys("abcdef", (64, 64)), bucket_cap_mb=0.01)
    trainer.check_steps(2)
    for step in range(4):
        time.sleep(0.3 * (world.rank == step % 2))  # So that the other rank has every bucket in flight at once.
        trainer.check_steps(1)
    assert len(trainer.buckets) > 2


@pytest.mark.ranks(2)
def test_a_saved_state_carries_on_where_it_stopped(world: World) -> None:
    trainer = Trainer(world)
    trainer.check_steps(4)
    trainer.state = pickle.loads(pickle.dumps(trainer.state))
    trainer.check_steps(3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("epsilon", [0, 1e-8], ids=["default_epsilon", "small_epsilon"])
def test_gradients_stay_finite_after_an_all_zero_one(world: World, epsilon: float) -> None:
    trainer = Trainer(world, rank=1, orthogonalization_epsilon=epsilon)
    trainer.check_steps(3)
    trainer.state.error_dict.clear()
    trainer.backward({name: torch.zeros_like(gradient) for name, gradient in trainer.gradients(0).items()})
    for name, gradient in trainer.backward(trainer.gradients(world.rank)).items():
        assert gradient.isfinite().all(), f"the gradient of {name!r} is not finite"


@pytest.mark.ranks(2)
def test_descent_converges_with_error_feedback(world: World) -> None:
    """Each rank pulls towards a full-rank target of its own, and each step has rank 2."""
    targets = [values(rank, (24, 40)) / 25 for rank in range(world.size)]
    trainer, weights = Trainer(world, shapes={"w": (24, 40)}), torch.zeros(24, 40)
    for _ in range(110):
        weights -= 0.05 * trainer.backward({"w": weights - targets[world.rank]})["w"].cpu()
    check(weights, torch.stack(targets).mean(0), "weights", tolerance=0.02)
