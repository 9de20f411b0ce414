"""The accuracy of text classifiers as a function of the noise level of their input."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rce_hf.data.noise import Misspellings, Noise
from rce_hf.data.records import select_columns
from rce_hf.data.tables import read_columns
from rce_hf.evaluation.input_validation import DEFAULT_ENCODING, check_encoding_applies, is_path
from rce_hf.evaluation.plotting import PLOT_DPI, check_plot_output
from rce_hf.evaluation.results import assign_model_names, format_markdown_table
from rce_hf.loading import load_model, load_tokenizer
from rce_hf.utils.errors import InputError
from rce_hf.utils.options import check_minimum
from rce_hf.utils.output import check_replaceable, write_atomically
from rce_hf.utils.process_state import preserve_random_state

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DEFAULT_NOISE_LEVELS = (0.05, 0.1, 0.2)
_DEFAULT_NOISE_TYPES = ("substitution", "lookalike", "keyboard")
_BATCH_SIZE = 32
_MAX_LABEL_LENGTH_IN_MESSAGE = 40

_PANEL_INCHES = 3.6
_MIN_WIDTH_IN_PANELS = 1.6
_LEGEND_ROW_INCHES = 0.25


@dataclass
class Robustness:
    """The result of `evaluate_robustness`.

    Attributes:
        levels: The noise levels in ascending order. The first is 0, the clean text.
        accuracy: The accuracies, indexed as `accuracy[model_name][noise_type][level_index][seed]`. Level 0 has one.
        texts: The number of scored texts.
        chance: The accuracy of always predicting the most frequent label.
    """

    levels: list[float]
    accuracy: dict[str, dict[str, list[list[float]]]]
    texts: int
    chance: float

    @property
    def _noise_types(self) -> list[str]:
        return list(next(iter(self.accuracy.values())))

    def table(self) -> str:
        """Format the mean and standard deviation of the accuracy over the seeds.

        Returns:
            A Markdown table with a row for each noise type and model, and a column for each level.
        """
        header = ["Noise", "Model", *(f"{level * 100:g}%" for level in self.levels)]
        rows = [
            [noise_type, model_name, *map(_format_accuracies, accuracies[noise_type])]
            for noise_type in self._noise_types
            for model_name, accuracies in self.accuracy.items()
        ]
        caption = f"{self.texts:,} texts. The most frequent label has an accuracy of {self.chance:.1%}."
        return format_markdown_table(header, rows, caption)

    def plot(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Plot the accuracy against the noise level, with a panel for each noise type.

        Args:
            path: A PNG, SVG or PDF file.
            overwrite: Whether to replace an existing file.
        """
        check_replaceable(path, overwrite)
        check_plot_output(Path(path))
        from matplotlib.figure import Figure

        panel_count = len(self._noise_types)
        width = _PANEL_INCHES * max(panel_count, _MIN_WIDTH_IN_PANELS)
        height = _PANEL_INCHES + _LEGEND_ROW_INCHES * len(self.accuracy)
        figure = Figure((width, height), layout="constrained")
        panels = figure.subplots(1, panel_count, sharey=True, squeeze=False)[0]
        for panel, noise_type in zip(panels, self._noise_types, strict=True):
            # The lines have the same colors in all panels, so the legend can use those of the last.
            legend_handles = self._draw_panel(panel, noise_type)
        panels[0].set_ylabel("Accuracy")
        legend_labels = [*self.accuracy, "most frequent label"]
        legend = figure.legend(legend_handles, legend_labels, loc="outside lower center", frameon=False)
        for legend_text in legend.get_texts():
            legend_text.set_parse_math(False)
        with write_atomically(path) as temporary_path:
            figure.savefig(temporary_path, dpi=PLOT_DPI)

    def _draw_panel(self, panel: "Axes", noise_type: str) -> list[Any]:
        """Draw a line for each model and one for the chance level, and return their legend handles."""
        from matplotlib.ticker import PercentFormatter

        handles = []
        for accuracies in self.accuracy.values():
            means = list(map(np.mean, accuracies[noise_type]))
            deviations = list(map(np.std, accuracies[noise_type]))
            handles.append(panel.errorbar(self.levels, means, deviations, marker="o"))
        chance_line = panel.axhline(self.chance, color="gray", linestyle=":")
        x_label = "Listed words misspelled" if noise_type == "misspelling" else "Letters corrupted"
        panel.set(title=noise_type, xlabel=x_label)
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
        return [*handles, chance_line]


class TextClassifier:
    """A sequence classifier that is called on raw texts, on a GPU if there is one.

    Args:
        checkpoint: The directory or Hub name of a model with a trained classification head.
    """

    def __init__(self, checkpoint: str | os.PathLike[str]) -> None:
        self.checkpoint = checkpoint
        self.model = load_model(checkpoint, "AutoModelForSequenceClassification", require_head=True)
        self.model.to("cuda" if torch.cuda.is_available() else "cpu")
        self.tokenizer = load_tokenizer(checkpoint)

    def get_label_ids(self, labels: Sequence[str]) -> np.ndarray:
        """Convert labels to the model's label ids.

        Args:
            labels: Either all names from the config's `id2label`, in any letter case, or all ids as strings.

        Returns:
            The ids, of shape (len(labels),).
        """
        id_by_name = {str(name): label_id for label_id, name in self.model.config.id2label.items()}
        id_by_folded_name = {name.casefold(): label_id for name, label_id in id_by_name.items()}
        id_by_number = {str(label_id): label_id for label_id in id_by_name.values()}
        # A label name may be a number other than its id. So names take precedence, and all labels use one mapping.
        for mapping in (id_by_name, id_by_folded_name, id_by_number):
            ids = [mapping.get(label, mapping.get(label.casefold())) for label in labels]
            if None not in ids:
                return np.array(ids)
        # The message prefers a label that is not a valid id either.
        unknown_label = min(set(labels) - set(id_by_name), key=lambda label: label in id_by_number)
        raise InputError(
            f"{self.checkpoint} has no label {unknown_label[:_MAX_LABEL_LENGTH_IN_MESSAGE]!r}. Its labels are "
            f"{', '.join(id_by_name)}, or their 0-based ids. Without a header, the label must be the first column."
        )

    @torch.inference_mode()
    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Return the predicted label id of each text, of shape (len(texts),)."""
        # Sorting by length minimizes padding.
        sorted_indices = np.argsort(list(map(len, texts)), kind="stable")
        predicted_ids = np.empty(len(texts), int)
        for start in range(0, len(texts), _BATCH_SIZE):
            batch_indices = sorted_indices[start : start + _BATCH_SIZE]
            batch_texts = [texts[index] for index in batch_indices]
            batch = self.tokenizer(batch_texts, padding=True, truncation=True, return_tensors="pt")
            logits = self.model(**batch.to(self.model.device)).logits
            predicted_ids[batch_indices] = logits.argmax(dim=1).cpu().numpy()
        return predicted_ids


@preserve_random_state()
def evaluate_robustness(
    models: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    data: str | os.PathLike[str] | Iterable[Sequence[Any]],
    *,
    kinds: Sequence[str] | None = None,
    levels: Sequence[float] = DEFAULT_NOISE_LEVELS,
    seeds: int = 1,
    misspellings: Misspellings | None = None,
    max_texts: int | None = None,
    text_column: str = "text",
    label_column: str = "label",
    encoding: str = DEFAULT_ENCODING,
) -> Robustness:
    """Score text classifiers, aligned or not, on the same corrupted texts.

    Args:
        models: The directory or Hub name of each classifier.
        data: A table with a label and a text in each row, or (label, text) pairs. A label is a label name or an id.
        kinds: The noise types of `Noise`, each tested separately. By default substitution, lookalike and keyboard,
            and misspelling if `misspellings` is set.
        levels: The noise rates. The clean text is always scored too.
        seeds: The number of noise samples at each level.
        misspellings: Pairs of a correct and a misspelled word, or the path of a table of them.
        max_texts: The size of a random sample to score. By default all texts are scored.
        text_column: The name of the text column.
        label_column: The name of the label column.
        encoding: The encoding of a text file that has no byte-order mark.

    Returns:
        The accuracy for each model, noise type, level and seed.
    """
    checkpoints = assign_model_names(models)
    rows = _read_labeled_texts(data, label_column, text_column, encoding)
    if not rows:
        raise InputError("The data has no rows.")
    check_minimum("seeds", seeds, 1)
    check_minimum("max_texts", max_texts, 1)
    sample_indices = np.sort(np.random.default_rng(0).permutation(len(rows))[:max_texts])
    labels, texts = zip(*(rows[index] for index in sample_indices), strict=True)

    levels = sorted({0.0, *levels})
    if not isinstance(misspellings, str | os.PathLike | None):
        # Each `Noise` reads the pairs, which would exhaust an iterator.
        misspellings = list(misspellings)
    if levels == [0] and (kinds or misspellings or seeds > 1):
        raise InputError("--kinds, --misspellings and --seeds have no effect unless --levels has a level above 0.")
    noises_by_type = {
        noise_type: [Noise(level, noise_type, misspellings) for level in levels[1:]]
        for noise_type in _resolve_noise_types(kinds, has_misspellings=bool(misspellings))
    }

    accuracy = {}
    for model_name, checkpoint in checkpoints.items():
        classifier = TextClassifier(checkpoint)
        expected_ids = classifier.get_label_ids(labels)
        accuracy[model_name] = _compute_accuracies(classifier, texts, expected_ids, noises_by_type, seeds)
    majority_fraction = float(np.bincount(expected_ids).max() / len(expected_ids))
    return Robustness(levels, accuracy, len(texts), majority_fraction)


def _read_labeled_texts(data: Any, label_column: str, text_column: str, encoding: str) -> list[tuple[str, str]]:
    check_encoding_applies(encoding, [data])
    if label_column.casefold() == text_column.casefold():
        raise InputError(f"--label_column and --text_column both name the column {text_column!r}.")
    text_aliases = ("sentence",) if text_column == "text" else ()
    columns = {label_column: (), text_column: text_aliases}
    # Without a header, the columns would be selected by position and custom names would be ignored.
    needs_header = (label_column, text_column) != ("label", "text")
    rows: Iterable[tuple[Any, ...]]
    if is_path(data):
        rows = read_columns(data, columns, encoding, needs_header=needs_header)
    else:
        rows = select_columns(data, columns, needs_header)
    return [(str(label), text) for label, text in rows]


def _resolve_noise_types(requested_types: Sequence[str] | None, has_misspellings: bool) -> Sequence[str]:
    if not requested_types:
        return (*_DEFAULT_NOISE_TYPES, "misspelling") if has_misspellings else _DEFAULT_NOISE_TYPES
    if has_misspellings and "misspelling" not in requested_types:
        raise InputError("--misspellings has no effect unless --kinds includes misspelling.")
    return requested_types


def _compute_accuracies(
    classifier: TextClassifier,
    texts: Sequence[str],
    expected_ids: np.ndarray,
    noises_by_type: Mapping[str, Sequence[Noise]],
    seed_count: int,
) -> dict[str, list[list[float]]]:
    """Return one model's entry of `Robustness.accuracy`."""

    def compute_accuracy(input_texts: Sequence[str]) -> float:
        return float(np.mean(classifier(input_texts) == expected_ids))

    clean_accuracy = compute_accuracy(texts)
    accuracies = {}
    for noise_type, noises in noises_by_type.items():
        accuracies[noise_type] = [[clean_accuracy]]
        for noise in noises:
            accuracies[noise_type].append(
                [compute_accuracy(noise.corrupt_texts(texts, seed)) for seed in range(seed_count)]
            )
    return accuracies


def _format_accuracies(accuracies: Sequence[float]) -> str:
    text = f"{np.mean(accuracies):.1%}"
    if len(accuracies) > 1:
        text += f" ± {100 * np.std(accuracies):.1f}"
    return text
