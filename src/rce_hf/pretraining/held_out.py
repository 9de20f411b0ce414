"""Held-out metrics of pretraining. The model and the unigram baseline both predict over the dictionary."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from transformers import EvalPrediction

from rce_hf.data.collator import RCEDataCollator
from rce_hf.model.rce_layers import IGNORE_INDEX
from rce_hf.training.compilation import mark_dynamic_axes
from rce_hf.training.trainer import SafeTrainer

# The counts of masked words, of masked words that are in the dictionary, and of labeled sentence pairs.
_COUNT_NAMES = ("masked", "scored", "pairs")
# These are averaged over the scored words.
_WORD_METRIC_NAMES = ("mlm_loss", "mlm_accuracy", "unigram_loss", "unigram_accuracy")
# The columns of the tensor that `prediction_step` returns.
_COLUMN_NAMES = (*_COUNT_NAMES, *_WORD_METRIC_NAMES, "nsp_accuracy")


class PretrainingTrainer(SafeTrainer):
    """A trainer whose evaluation keeps a few sums for each example instead of the logits, to bound its memory.

    Args:
        **kwargs: The arguments of `SafeTrainer`, except `compute_metrics`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(compute_metrics=_MetricAccumulator(), **kwargs)

    def get_eval_dataloader(self, eval_dataset: Dataset[Any] | None = None) -> DataLoader[Any]:
        """Build a loader that replaces every target with `[MASK]`, at a rate that is independent of training's.

        Args:
            eval_dataset: The dataset, by default `self.eval_dataset`.

        Returns:
            The data loader.
        """
        training_collator = self.data_collator  # type: ignore[has-type]
        self.data_collator = RCEDataCollator(
            self.processing_class, mask_replace_prob=1, random_replace_prob=0, deduplicate=False
        )
        try:
            return super().get_eval_dataloader(eval_dataset)
        finally:
            self.data_collator = training_collator

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if self.args.torch_compile:
            mark_dynamic_axes(inputs)
        return super().compute_loss(model, inputs, *args, **kwargs)

    @torch.no_grad()
    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], *_: Any, **__: Any
    ) -> tuple[None, Tensor, Tensor]:
        """Return no loss, sums of shape (batch_size, len(_COLUMN_NAMES)) as predictions, and placeholder labels."""
        inputs = self._prepare_inputs(inputs)
        labels = inputs.pop("labels")
        target_char_ids = inputs.pop("target_char_ids")
        pair_labels = inputs.pop("next_sentence_label", None)
        is_scored = labels != IGNORE_INDEX
        # The shapes of evaluation depend on the data, and compiling them takes longer than running them.
        with torch.compiler.set_stance("force_eager") if self.args.torch_compile else nullcontext():
            outputs = model(**inputs, logits_to_keep=is_scored)

        scored_labels = labels[is_scored]
        logits = outputs.prediction_logits.float()
        unigram_log_probabilities = self.model.dictionary.compute_log_frequencies()
        word_values = {
            "scored": torch.ones_like(scored_labels),
            "mlm_loss": functional.cross_entropy(logits, scored_labels, reduction="none"),
            "mlm_accuracy": logits.argmax(1) == scored_labels,
            "unigram_loss": -unigram_log_probabilities[scored_labels],
            "unigram_accuracy": unigram_log_probabilities.argmax() == scored_labels,
        }

        sums = logits.new_zeros(len(labels), len(_COLUMN_NAMES))
        columns = dict(zip(_COLUMN_NAMES, sums.unbind(1), strict=True))
        columns["masked"].copy_(target_char_ids[..., 0].count_nonzero(1))
        example_indices = is_scored.nonzero()[:, 0]
        for name, values in word_values.items():
            columns[name].index_add_(0, example_indices, values.float())
        if pair_labels is not None:
            columns["pairs"].copy_(pair_labels != IGNORE_INDEX)
            columns["nsp_accuracy"].copy_(outputs.seq_relationship_logits.argmax(1) == pair_labels)
        # `Trainer` calls `compute_metrics` only if there are labels.
        return None, sums, columns["masked"]


class _MetricAccumulator:
    """A `compute_metrics` that accepts all examples at once, as a list of batches, or one batch in each call."""

    def __init__(self) -> None:
        self._totals = torch.zeros(len(_COLUMN_NAMES), dtype=torch.float64)

    def __call__(self, prediction: EvalPrediction, compute_result: bool = True) -> dict[str, float] | None:
        batches = prediction.predictions if isinstance(prediction.predictions, list) else [prediction.predictions]
        for batch in batches:
            self._totals += torch.as_tensor(batch).cpu().sum(0, dtype=torch.float64)
        if not compute_result:
            return None
        metrics = _compute_metrics(dict(zip(_COLUMN_NAMES, self._totals.tolist(), strict=True)))
        self._totals.zero_()
        return metrics


def _compute_metrics(totals: dict[str, float]) -> dict[str, float]:
    metrics = {name: totals[name] for name in _COUNT_NAMES}
    if totals["scored"]:
        metrics |= {name: totals[name] / totals["scored"] for name in _WORD_METRIC_NAMES}
    if totals["pairs"]:
        metrics["nsp_accuracy"] = totals["nsp_accuracy"] / totals["pairs"]
    return metrics


def describe_metrics(metrics: dict[str, float]) -> str:
    """Format held-out metrics for the progress log.

    Args:
        metrics: The metrics of `PretrainingTrainer`, with or without the `eval_` prefix.

    Returns:
        One line with each metric and its baseline.
    """
    metrics = {key.removeprefix("eval_"): value for key, value in metrics.items()}
    descriptions = []
    if "mlm_loss" in metrics:
        descriptions.append(
            f"masked word accuracy {metrics['mlm_accuracy']:.1%}, loss {metrics['mlm_loss']:.2f} "
            f"(unigram {metrics['unigram_accuracy']:.1%}, {metrics['unigram_loss']:.2f})"
        )
    if "nsp_accuracy" in metrics:
        descriptions.append(f"next sentence accuracy {metrics['nsp_accuracy']:.1%} (chance 50%)")
    return "; ".join(descriptions) or "no masked word is in the dictionary"
