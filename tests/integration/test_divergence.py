"""A run stops on a non-finite loss without waiting for an accelerator at each step, and tolerates fp16 overflows."""

import os
from functools import partial

import pytest
import torch

from rce_hf import InputError
from rce_hf.training import trainer as trainer_module
from support.helpers import FAST_TRAINING_ARGUMENTS, build_pretraining_trainer, load_weights


@pytest.fixture
def build_trainer(corpus, tmp_path):
    settings = FAST_TRAINING_ARGUMENTS | {"count_start": False, "eval_strategy": "no", "use_cpu": True}
    return lambda **overrides: build_pretraining_trainer(corpus, tmp_path, **settings | overrides)


def transform_loss(trainer, steps, transform):
    """Apply `transform` to the loss in `steps`, which count from 1."""
    compute_loss = trainer.compute_loss

    def compute_transformed_loss(*args, **kwargs):
        loss = compute_loss(*args, **kwargs)
        return transform(loss) if trainer.state.global_step + 1 in steps else loss

    trainer.compute_loss = compute_transformed_loss


def enable_scaler(trainer):
    """accelerate creates a `GradScaler` only on an accelerator."""
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")


# The gradients stay finite, so only the check of the loss can detect this.
add_infinity = partial(torch.add, other=torch.inf)
multiply_by_infinity = partial(torch.mul, other=torch.inf)


def test_the_cpu_stops_at_the_step_that_diverges(build_trainer):
    trainer = build_trainer()
    transform_loss(trainer, [3], add_infinity)
    with pytest.raises(InputError, match="diverged by step 3:"):
        trainer.run()


@pytest.mark.parametrize(
    ("settings", "expected_step"),
    [({"max_steps": 30}, 10), ({"max_steps": 30, "save_steps": 4}, 4), ({"max_steps": 5, "save_strategy": "no"}, 5)],
    ids=["interval", "checkpoint", "last step"],
)
def test_an_accelerator_stops_at_the_next_check_and_saves_nothing(settings, expected_step, build_trainer, tmp_path):
    trainer = build_trainer(**settings)
    trainer._check_interval = trainer_module._ACCELERATOR_CHECK_INTERVAL
    transform_loss(trainer, [3], add_infinity)
    with pytest.raises(InputError, match=f"diverged by step {expected_step}:"):
        trainer.run()
    assert set(os.listdir(tmp_path)) <= {".unfinished"}


def test_an_overflow_that_the_scaler_skips_is_no_divergence(build_trainer, tmp_path):
    trainer = build_trainer()
    enable_scaler(trainer)
    initial_scale = trainer.accelerator.scaler.get_scale()
    transform_loss(trainer, [2, 3], multiply_by_infinity)
    trainer.run()
    assert trainer.accelerator.scaler.get_scale() == initial_scale / 4
    assert all(weight.isfinite().all() for weight in load_weights(tmp_path).values())


def test_persistent_overflow_is_divergence(build_trainer):
    trainer = build_trainer(max_steps=30)
    enable_scaler(trainer)
    transform_loss(trainer, range(2, 31), multiply_by_infinity)
    with pytest.raises(InputError, match="diverged by step 18:"):
        trainer.run()
