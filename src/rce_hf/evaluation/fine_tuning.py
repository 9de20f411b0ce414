"""The base class of tasks that fine-tune an encoder. The checkpoint on disk is never modified."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch.utils.data import Dataset, Sampler
from transformers import (
    BatchEncoding,
    DataCollator,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PrinterCallback,
    Trainer,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_pt_utils import LengthGroupedSampler

from rce_hf.data.noise import Noise
from rce_hf.evaluation import metrics
from rce_hf.evaluation.base_tasks import Task
from rce_hf.evaluation.results import Result, Score, aggregate_scores
from rce_hf.evaluation.splits import Item
from rce_hf.hardware import get_device_arguments, speed_up_attention
from rce_hf.loading import load_model, load_tokenizer
from rce_hf.model.tokenization_rce import get_structural_ids
from rce_hf.utils.errors import InputError
from rce_hf.utils.options import define_option
from rce_hf.utils.process_state import preserve_trainer_state

# A directory, or a name on the Hub.
Checkpoint = str | os.PathLike[str]
# The tokenizer's outputs for one input, and optionally its `labels`.
Example = dict[str, Any]
TextTransform = Callable[[Iterable[str]], list[str]]

_PREDICTION_BATCH_SIZE = 32
_WARMUP_FRACTION = 0.1
_REFERENCE_HIDDEN_SIZE = 256


@dataclass(kw_only=True)
class FineTuningTask(Task):
    """The base class of tasks that fine-tune a copy of an encoder for each seed.

    A subclass implements `_load_data`, `_get_test_words` and `_compute_scores`.

    Attributes:
        auto_class: The name of the Auto class that adds the task's head.
        base_learning_rate: The default learning rate up to a hidden size of 256.
        head_learning_rate_factor: The learning rate of the head, relative to that of the encoder.
        label_smoothing: The `label_smoothing_factor` of the `Trainer`.
    """

    test: str | None = define_option(None, "the test data; by default a random fifth of --data")
    seeds: int = define_option(3, "the number of fine-tuning runs", minimum=1)
    learning_rate: float | None = define_option(
        None, "the peak learning rate; by default it decreases with the model's hidden size", minimum=0
    )
    batch_size: int = define_option(32, "the number of examples per step", minimum=1)
    noise: float = define_option(0.0, "also test with this fraction of the letters corrupted", minimum=0)
    word_dropout: float = define_option(0.1, "the fraction of positions to mask in training", minimum=0)

    auto_class: ClassVar[str] = ""
    base_learning_rate: ClassVar[float] = 1e-3
    # The head is randomly initialized. At the encoder's learning rate, it does not converge in a short run.
    head_learning_rate_factor: ClassVar[float] = 10.0
    label_smoothing: ClassVar[float] = 0.1

    def _get_inputs(self) -> list[Any]:
        return [self.data, self.test]

    def _get_test_words(self) -> Iterable[str]:
        """Return the words over which the tokenizer's coverage is measured."""
        raise NotImplementedError

    def _compute_scores(self, checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerBase) -> dict[str, Score]:
        """Fine-tune and test the checkpoint, and return the scores by metric name."""
        raise NotImplementedError

    def evaluate_model(self, model: Checkpoint) -> Result:
        """Fine-tune and score one encoder.

        Args:
            model: The encoder's directory or Hub name.

        Returns:
            The encoder's scores, and its tokenizer's coverage of the test words.
        """
        tokenizer = load_tokenizer(model)
        default_word_dropout = type(self).word_dropout
        if tokenizer.mask_token_id is None and self.word_dropout not in (0, default_word_dropout):
            raise InputError(f"--word_dropout {self.word_dropout} has no effect, since {model} has no mask token.")
        covered_fraction, in_vocabulary_fraction = _compute_coverage(tokenizer, self._get_test_words())
        with preserve_trainer_state():
            return Result(self._compute_scores(model, tokenizer), covered_fraction, in_vocabulary_fraction)

    def read_splits(
        self,
        read_items: Callable[[Any], list[Item]],
        split_items: Callable[[list[Item]], tuple[list[Item], list[Item]]],
    ) -> tuple[list[Item], list[Item]]:
        """Read `data` and `test`.

        Args:
            read_items: Reads the value of either option.
            split_items: Splits the items of `data` if `test` is None.

        Returns:
            The training items and the test items.
        """
        items = read_items(self.data)
        if self.test is None:
            return split_items(items)
        return items, read_items(self.test)

    def build_test_transforms(self) -> dict[str, TextTransform]:
        """Define the conditions under which a model is tested.

        Returns:
            A transform of the test texts, by the suffix of its metric names: the identity for "", and if `noise` is
            set, seeded noise for "_noisy".
        """
        transforms: dict[str, TextTransform] = {"": list}
        if self.noise:
            transforms["_noisy"] = Noise(self.noise).corrupt_texts
        return transforms

    def train_models(
        self,
        checkpoint: Checkpoint,
        examples: Sequence[Example],
        collator: DataCollator,
        epochs: float,
        **config_overrides: Any,
    ) -> Iterator[PreTrainedModel]:
        """Fine-tune a copy of the checkpoint for each seed.

        Args:
            checkpoint: The encoder's directory or Hub name.
            examples: The training examples, with `labels`.
            collator: Pads a batch. It must have a `tokenizer` attribute.
            epochs: The number of epochs, which may be fractional.
            **config_overrides: Values for the model's config, such as `num_labels`.

        Yields:
            Each fine-tuned model, in evaluation mode.
        """
        for seed in range(self.seeds):
            set_seed(seed)
            model = load_model(checkpoint, self.auto_class, ignore_mismatched_sizes=True, **config_overrides)
            with tempfile.TemporaryDirectory() as output_directory:
                arguments = self._build_training_arguments(output_directory, epochs, seed)
                speed_up_attention(getattr(model, "stock_model", model), arguments)
                optimizer = self._create_optimizer(model.to(arguments.device))
                collate_batch = partial(self._collate_with_word_dropout, collator)
                trainer = _LengthGroupedTrainer(model, arguments, collate_batch, examples, optimizers=(optimizer, None))
                trainer.remove_callback(PrinterCallback)
                trainer.train()
            yield model.eval()

    def _build_training_arguments(self, output_directory: str, epochs: float, seed: int) -> TrainingArguments:
        device_arguments = get_device_arguments({"dataloader_num_workers": 0})
        return TrainingArguments(
            output_directory,
            num_train_epochs=epochs,
            label_smoothing_factor=self.label_smoothing,
            per_device_train_batch_size=self.batch_size,
            warmup_steps=_WARMUP_FRACTION,
            seed=seed,
            save_strategy="no",
            disable_tqdm=True,
            report_to="none",
            remove_unused_columns=False,
            **device_arguments,
        )

    def _create_optimizer(self, model: PreTrainedModel) -> torch.optim.Optimizer:
        encoder_learning_rate = self.learning_rate
        if encoder_learning_rate is None:
            # A base rate of 1e-3 becomes 4e-5 at the hidden size of BERT-base.
            size_factor = min(1, _REFERENCE_HIDDEN_SIZE / model.config.hidden_size) ** 3
            encoder_learning_rate = self.base_learning_rate * size_factor
        head_learning_rate = encoder_learning_rate * self.head_learning_rate_factor
        parameters_by_rate = defaultdict(list)
        for name, parameter in model.named_parameters():
            learning_rate = head_learning_rate if "classifier." in name else encoder_learning_rate
            parameters_by_rate[learning_rate].append(parameter)
        parameter_groups = [{"params": parameters, "lr": rate} for rate, parameters in parameters_by_rate.items()]
        return torch.optim.AdamW(parameter_groups, weight_decay=0, fused=True)

    def _collate_with_word_dropout(self, collator: DataCollator, examples: Sequence[Example]) -> BatchEncoding:
        batch = _collate_copies(collator, examples)
        tokenizer = collator.tokenizer
        if self.word_dropout and tokenizer.mask_token_id is not None:
            input_ids = batch["input_ids"]
            is_word = ~torch.isin(input_ids, torch.tensor(list(get_structural_ids(tokenizer))))
            is_dropped = torch.rand(input_ids.shape) < self.word_dropout
            input_ids[is_word & is_dropped] = tokenizer.mask_token_id
        return batch


def compute_accuracy_scores(
    models: Iterable[PreTrainedModel], test_sets: Mapping[str, Sequence[Example]], collator: DataCollator, chance: float
) -> dict[str, Score]:
    """Score models on examples that have one label each.

    Args:
        models: A fine-tuned model for each seed.
        test_sets: The test examples, by the suffix of their metric name.
        collator: Pads a batch.
        chance: The chance level of the accuracy.

    Returns:
        The score `accuracy<suffix>` for each test set.
    """
    runs = [
        {f"accuracy{suffix}": _compute_accuracy(model, examples, collator) for suffix, examples in test_sets.items()}
        for model in models
    ]
    return aggregate_scores(runs, dict.fromkeys(runs[0], chance))


@torch.inference_mode()
def predict_label_ids(model: PreTrainedModel, examples: Sequence[Example], collator: DataCollator) -> list[np.ndarray]:
    """Run a model on batches of examples of similar length.

    Args:
        model: A model with a classification head.
        examples: The inputs. Their `labels` are ignored.
        collator: Pads a batch on the right.

    Returns:
        For each example, the argmax of its logits: a scalar, or of shape (padded_length,) for token classification.
    """
    sorted_indices = sorted(range(len(examples)), key=lambda index: _get_length(examples[index]))
    predictions: dict[int, np.ndarray] = {}
    for start in range(0, len(sorted_indices), _PREDICTION_BATCH_SIZE):
        batch_indices = sorted_indices[start : start + _PREDICTION_BATCH_SIZE]
        batch = _collate_copies(collator, [examples[index] for index in batch_indices])
        inputs = {name: tensor.to(model.device) for name, tensor in batch.items() if name != "labels"}
        label_ids = model(**inputs).logits.argmax(dim=-1).cpu().numpy()
        predictions.update(zip(batch_indices, label_ids, strict=True))
    return [predictions[index] for index in range(len(examples))]


class _LengthGroupedTrainer(Trainer):
    """Batches examples of similar length, including multiple-choice examples."""

    def _get_train_sampler(self, train_dataset: Dataset[Example] | None = None) -> Sampler[int]:
        return LengthGroupedSampler(self.args.train_batch_size, lengths=list(map(_get_length, self.train_dataset)))


def _get_length(example: Example) -> int:
    """Return the number of tokens. For a multiple-choice example, it is that of the longest choice."""
    input_ids = example["input_ids"]
    return max(map(len, input_ids)) if isinstance(input_ids[0], list) else len(input_ids)


def _collate_copies(collator: DataCollator, examples: Iterable[Example]) -> BatchEncoding:
    """Collate shallow copies, so that a collator that modifies its inputs cannot change the examples."""
    return collator([dict(example) for example in examples])


def _compute_accuracy(model: PreTrainedModel, examples: Sequence[Example], collator: DataCollator) -> float:
    predictions = list(map(str, predict_label_ids(model, examples, collator)))
    references = [[str(example["labels"])] for example in examples]
    return metrics.Accuracy().compute(predictions=predictions, references=references)["accuracy"]


def _compute_coverage(tokenizer: PreTrainedTokenizerBase, words: Iterable[str]) -> tuple[float, float]:
    """Return the fractions of distinct words that the model can encode, and that are a single known token."""
    # Byte-level BPE tokenizes a word as it would within a sentence only after a space.
    texts = [f" {word}" for word in dict.fromkeys(words)]
    token_ids = tokenizer(texts, add_special_tokens=False)["input_ids"]
    has_unknown_token = np.array([tokenizer.unk_token_id in ids for ids in token_ids], bool)
    is_single_token = np.array([len(ids) == 1 for ids in token_ids], bool)
    reads_characters = "char_ids" in tokenizer.model_input_names
    covered_fraction = 1.0 if reads_characters else 1 - has_unknown_token.mean()
    return float(covered_fraction), float((is_single_token & ~has_unknown_token).mean())
