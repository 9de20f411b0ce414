"""The results of an evaluation, their Markdown table, and the display names of models."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rce_hf.evaluation.input_validation import is_path
from rce_hf.utils.errors import InputError
from rce_hf.utils.output import escape_control_characters
from rce_hf.utils.paths import expand_path


@dataclass
class Score:
    """The values of one metric for one model.

    Attributes:
        values: One value for each fold or seed.
        chance: The value of an uninformed baseline.
        mean: The mean of `values`.
        spread: The standard deviation of `values`.
    """

    values: list[float]
    chance: float
    mean: float = field(init=False)
    spread: float = field(init=False)

    def __post_init__(self) -> None:
        # NumPy scalars are converted because results are serialized as JSON.
        self.values = list(map(float, self.values))
        self.chance = float(self.chance)
        self.mean = float(np.mean(self.values))
        self.spread = float(np.std(self.values))

    def __str__(self) -> str:
        decimals = 1 if self.mean > 10 else 3
        text = f"{self.mean:.{decimals}f}"
        if len(self.values) > 1:
            text += f" ± {self.spread:.{decimals}f}"
        return text


def aggregate_scores(runs: Sequence[Mapping[str, float]], chance_levels: Mapping[str, float]) -> dict[str, Score]:
    """Collect the values of each metric over folds or seeds.

    Args:
        runs: For each fold or seed, the values by metric name.
        chance_levels: The chance level by metric name. Other metrics of `runs` are dropped.

    Returns:
        A score for each key of `chance_levels`.
    """
    return {name: Score([run[name] for run in runs], chance) for name, chance in chance_levels.items()}


@dataclass
class Result:
    """The result of one model on one task.

    Attributes:
        scores: The scores by metric name.
        covered: The fraction of the data's distinct words that the model can encode.
        listed: The fraction of the data's distinct words that are in the model's vocabulary.
    """

    scores: dict[str, Score]
    covered: float
    listed: float


@dataclass
class Comparison:
    """The results of several models on the same data and folds.

    Attributes:
        task: The name of the task.
        data: A short summary of the data.
        results: The results by model name.
    """

    task: str
    data: str
    results: dict[str, Result]

    def table(self) -> str:
        """Format the mean and standard deviation of each score.

        Returns:
            A Markdown table with a row for each model and a row of chance levels.
        """
        metric_names = list(dict.fromkeys(name for result in self.results.values() for name in result.scores))
        rows = []
        for model_name, result in self.results.items():
            score_cells = [str(result.scores.get(name, "-")) for name in metric_names]
            rows.append([model_name, *score_cells, f"{result.covered:.0%}", f"{result.listed:.0%}"])
        rows.append(["Chance", *map(self._format_chance, metric_names), "", ""])
        return format_markdown_table(["Model", *metric_names, "Covered", "In vocabulary"], rows, self.data)

    def _format_chance(self, metric_name: str) -> str:
        """Format the highest chance level among the models that have the metric."""
        scores = [result.scores[metric_name] for result in self.results.values() if metric_name in result.scores]
        chance = max(score.chance for score in scores)
        return str(Score([chance], chance))


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]], caption: str) -> str:
    """Format a Markdown table, escaping control characters, `|` and `<` in its cells.

    Args:
        header: The column titles.
        rows: The cells of each row.
        caption: A paragraph to put below the table.

    Returns:
        The table and its caption, without a trailing newline.
    """
    separator = ["---"] * len(header)
    lines = [f"| {' | '.join(map(_escape_cell, cells))} |" for cells in (header, separator, *rows)]
    return "\n".join([*lines, "", caption])


def _escape_cell(cell: str) -> str:
    return escape_control_characters(cell).replace("|", "\\|").replace("<", "\\<")


def assign_model_names(models: Any) -> dict[str, Any]:
    """Give each model a short, unique display name.

    Results get published and local paths are private, so a name has as few path components as possible.

    Args:
        models: One model, a list or tuple of models, or a mapping from names to models.

    Returns:
        The models by name. A mapping keeps its names.
    """
    if not isinstance(models, Mapping):
        model_list = list(models) if isinstance(models, list | tuple) else [models]
        paths = [_split_model_path(model, number) for number, model in enumerate(model_list, 1)]
        models = {_find_unique_suffix(path, paths): model for path, model in zip(paths, model_list, strict=True)}
    if not models:
        raise InputError("`models` is empty. Pass at least one model.")
    return dict(models)


def _split_model_path(model: object, model_number: int) -> tuple[str, ...]:
    """Return the components of a local path. A Hub name or an object has one component."""
    if not is_path(model):
        return (f"model {model_number}",)
    path = expand_path(model)
    return path.resolve().parts if path.exists() else (os.fspath(model),)


def _find_unique_suffix(path: tuple[str, ...], paths: Sequence[tuple[str, ...]]) -> str:
    """Return the fewest trailing components that distinguish `path` from the other `paths`."""
    length = 1
    while length < len(path) and any(other != path and other[-length:] == path[-length:] for other in paths):
        length += 1
    return "/".join(path[-length:])
