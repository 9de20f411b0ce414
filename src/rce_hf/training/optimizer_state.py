"""Saves and restores the optimizer, the scheduler and the gradient scaler in one safetensors file, without pickle."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import TrainerCallback

from rce_hf.training.checkpoints import OPTIMIZER_FILE
from rce_hf.training.sharding import gather_shards, shard_like

# The metadata entry that holds, as JSON, all state that is not a tensor.
_METADATA_KEY = "rest"


def list_optimized_parameters(optimizer: Optimizer) -> list[nn.Parameter]:
    """List the parameters of all groups.

    Args:
        optimizer: Any optimizer.

    Returns:
        The parameters, in the order in which `optimizer.state_dict()` indexes them.
    """
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def gather_optimizer_state(
    optimizer: Optimizer, scheduler: LRScheduler, scaler: GradScaler | None
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Collect the content of `OPTIMIZER_FILE`. Under FSDP, every process must call this.

    Args:
        optimizer: The optimizer, whose state may be sharded.
        scheduler: The learning rate scheduler.
        scaler: The gradient scaler of an fp16 run.

    Returns:
        The full tensors by `<parameter index>.<state name>`, and the metadata of the file.
    """
    state_dict = optimizer.state_dict()
    tensors = {}
    scalars: dict[int, dict[str, Any]] = {}
    for index, state in state_dict["state"].items():
        scalars[index] = {}
        for name, value in state.items():
            if torch.is_tensor(value):
                tensors[f"{index}.{name}"] = gather_shards(value)
            else:
                scalars[index][name] = value
    scaler_state = None if scaler is None else scaler.state_dict()
    metadata = json.dumps([state_dict["param_groups"], scalars, scheduler.state_dict(), scaler_state])
    return tensors, {_METADATA_KEY: metadata}


class RestoreOptimizerCallback(TrainerCallback):
    """Loads `OPTIMIZER_FILE` after `Trainer` has created the optimizer and the scheduler.

    Args:
        checkpoint: The checkpoint that the run resumes from.
        scaler: The gradient scaler of an fp16 run.
    """

    def __init__(self, checkpoint: Path, scaler: GradScaler | None) -> None:
        self.checkpoint = checkpoint
        self.scaler = scaler

    def on_train_begin(self, *_: Any, optimizer: Optimizer, lr_scheduler: LRScheduler, **__: Any) -> None:
        parameters = list_optimized_parameters(optimizer)
        with safe_open(self.checkpoint / OPTIMIZER_FILE, "pt") as file:
            groups, scalars, scheduler_state, scaler_state = json.loads(file.metadata()[_METADATA_KEY])
            states = {int(index): state for index, state in scalars.items()}
            for key in file.keys():  # noqa: SIM118
                index, _separator, name = key.partition(".")
                states[int(index)][name] = shard_like(file.get_tensor(key).clone(), parameters[int(index)])
        optimizer.load_state_dict({"state": states, "param_groups": groups})
        lr_scheduler.load_state_dict(scheduler_state)
        if scaler_state and self.scaler is not None:
            self.scaler.load_state_dict(scaler_state)
