"""Restores the process-wide state that third-party code changes during a library call."""

import os
import random
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from transformers.utils import logging

# `full_determinism`, `tf32` and `torch_compile` set these.
_BACKEND_FLAGS = [
    (torch.backends.cudnn, "deterministic"),
    (torch.backends.cudnn, "benchmark"),
    (torch.backends, "fp32_precision"),
]


@contextmanager
def preserve_random_state(include_cuda: bool = False) -> Iterator[None]:
    """Restore the global generators of Python, numpy and torch on exit.

    Args:
        include_cuda: Whether to restore CUDA's generators even if CUDA is not initialized. Reading them initializes it.
    """
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    device_count = torch.cuda.device_count() if include_cuda or torch.cuda.is_initialized() else 0
    try:
        with torch.random.fork_rng(range(device_count), device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def preserve_trainer_state() -> Iterator[None]:
    """Restore the settings and singletons that `TrainingArguments` and `Trainer` change."""
    from accelerate.state import AcceleratorState, GradientState, PartialState

    with ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        for backend, name in _BACKEND_FLAGS:
            stack.callback(_restore_attribute, backend, name, getattr(backend, name))
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        # All instances of an accelerate state share one dictionary, those of the caller's `Trainer` included.
        shared_states = [state._shared_state for state in (AcceleratorState, GradientState, PartialState)]
        for mapping in (os.environ, *shared_states):
            stack.callback(_restore_mapping, mapping, dict(mapping))
        GradientState._reset_state()
        yield


def _restore_attribute(owner: object, name: str, value: object) -> None:
    # Setting `fp32_precision` also resets the precision of each backend.
    if getattr(owner, name) != value:
        setattr(owner, name, value)


def _restore_mapping(mapping: MutableMapping[str, Any], saved_items: dict[str, Any]) -> None:
    for key in mapping.keys() - saved_items.keys():
        del mapping[key]
    mapping.update(saved_items)
