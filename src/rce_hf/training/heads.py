"""Training with auxiliary heads, which are not part of the model and are saved in a separate file."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from rce_hf.training.model_files import HEADS_FILE
from rce_hf.training.trainer import SafeTrainer


class ModelWithHeads(nn.Module):
    """The module that `HeadsTrainer` trains. The `forward` of a subclass returns a dictionary with the "loss".

    Args:
        model: The model, which is saved with `save_pretrained`.
        heads: The modules that only training uses.
    """

    accepts_loss_kwargs = False

    def __init__(self, model: PreTrainedModel, heads: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.heads = heads
        self.config = model.config


class HeadsTrainer(SafeTrainer):
    """Trains a `ModelWithHeads`, and saves its heads in `HEADS_FILE`."""

    @property
    def saved_model(self) -> PreTrainedModel:
        """The model without the heads."""
        return self.model.model

    def _read_weights(self, directory: Path) -> None:
        super()._read_weights(directory)
        if self.model.heads.state_dict():
            self.model.heads.load_state_dict(load_file(directory / HEADS_FILE))

    def _write_weights(self, directory: Path, weights: dict[str, Tensor]) -> None:
        super()._write_weights(directory, _select_submodule_weights(weights, "model."))
        if head_weights := _select_submodule_weights(weights, "heads."):
            save_file(head_weights, directory / HEADS_FILE)

    @torch.no_grad()
    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], *_: Any, **__: Any
    ) -> tuple[Tensor, None, None]:
        return model(**self._prepare_inputs(inputs))["loss"], None, None


def _select_submodule_weights(weights: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
