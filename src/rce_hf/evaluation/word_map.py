"""`plot`: a t-SNE map of word vectors, colored by k-means cluster."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import numpy as np

from rce_hf.evaluation.embeddings import Embedding, VectorModel
from rce_hf.evaluation.plotting import PLOT_DPI, check_plot_output, preserve_font_list, select_fonts
from rce_hf.model.rce_alphabet import normalize_word
from rce_hf.utils.errors import InputError
from rce_hf.utils.output import check_replaceable, escape_control_characters, write_atomically
from rce_hf.utils.process_state import preserve_random_state

_MIN_WORD_COUNT = 4
_MAX_WORD_COUNT = 10_000
_DEFAULT_WORD_COUNT = 1000
_DEFAULT_CLUSTER_COUNT = 10
_MAX_TSNE_PERPLEXITY = 30
_MAX_LABEL_LENGTH = 40
_MAX_UNRENDERABLE_FRACTION = 0.1
_IMAGE_INCHES = 12
_COORDINATE_DECIMALS = 4
# These have enough contrast for text on a white background.
_CLUSTER_COLORS = (
    "#1f5fa8",
    "#d1600a",
    "#227a33",
    "#c0202a",
    "#7a4bb0",
    "#7d4a3c",
    "#c23a97",
    "#555555",
    "#7d7d00",
    "#008a99",
)


@dataclass
class WordMap:
    """A two-dimensional layout of words.

    Attributes:
        words: The words. Where labels overlap, the earlier word is shown.
        points: The x and y coordinates from 0 to 1, of shape (word_count, 2).
        clusters: The cluster id of each word, of shape (word_count,).
    """

    words: list[str]
    points: np.ndarray
    clusters: np.ndarray

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the map to a file.

        Args:
            path: An HTML file for an interactive page, or a PNG, SVG or PDF file for an image.
            overwrite: Whether to replace an existing file.
        """
        _check_output_path(Path(path), overwrite)
        with write_atomically(path) as temporary_path:
            if _is_html(temporary_path):
                self._write_html(temporary_path)
            else:
                with preserve_font_list():
                    self._write_image(temporary_path)

    def _write_html(self, path: Path) -> None:
        points = self.points.round(_COORDINATE_DECIMALS).tolist()
        rows = [
            (escape_control_characters(word), x, y, cluster_id)
            for word, (x, y), cluster_id in zip(self.words, points, self.clusters.tolist(), strict=True)
        ]
        # Escaping "<" prevents a word from closing the script element.
        json_text = json.dumps({"words": rows, "colours": _CLUSTER_COLORS}).replace("<", "\\u003c")
        template = files(__package__).joinpath("word_map.html").read_text(encoding="utf-8")
        path.write_text(template.replace("{{data}}", json_text), encoding="utf-8")

    def _write_image(self, path: Path) -> None:
        from matplotlib.backends.backend_agg import FigureCanvasAgg
        from matplotlib.figure import Figure
        from matplotlib.transforms import BboxBase

        labels = [escape_control_characters(word)[:_MAX_LABEL_LENGTH] for word in self.words]
        font_families, missing_characters = select_fonts(labels)
        _check_font_coverage(labels, missing_characters)

        figure = Figure((_IMAGE_INCHES, _IMAGE_INCHES), dpi=PLOT_DPI)
        axes = figure.add_axes((0, 0, 1, 1))
        axes.set(xlim=(-0.05, 1.05), ylim=(-0.03, 1.03))
        axes.set_axis_off()
        colors = [_CLUSTER_COLORS[cluster_id % len(_CLUSTER_COLORS)] for cluster_id in self.clusters]
        axes.scatter(self.points[:, 0], self.points[:, 1], s=9, c=colors, alpha=0.45, linewidths=0)

        renderer = FigureCanvasAgg(figure).get_renderer()
        label_boxes: list[BboxBase] = []
        # More frequent words come first, and a label that would overlap an earlier one is omitted.
        for label, (x, y), color in zip(labels, self.points, colors, strict=True):
            if missing_characters & set(label):
                continue
            text = axes.text(x, y, label, color=color, family=font_families, size=9, ha="center", va="center")
            text.set_parse_math(False)
            # The opaque background hides markers, which could be mistaken for parts of letters.
            text.set_bbox({"facecolor": "white", "linewidth": 0, "pad": 0.5})
            box = text.get_window_extent(renderer).padded(1)
            if box.count_overlaps(label_boxes):
                text.remove()
            else:
                label_boxes.append(box)
        figure.savefig(path)


@preserve_random_state()
def plot(
    model: VectorModel,
    *outputs: str | os.PathLike[str],
    words: Iterable[str] | None = None,
    count: int | None = None,
    clusters: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> WordMap:
    """Lay out word vectors with t-SNE, cluster them with k-means, and write the map.

    Args:
        model: A checkpoint, a word2vec, GloVe or fastText file, `WordVectors`, or gensim's `KeyedVectors`.
        *outputs: The HTML, PNG, SVG or PDF files to write.
        words: The words to plot. By default the model's `count` most frequent words that contain a letter.
        count: The number of words, by default 1,000. It cannot be combined with `words`.
        clusters: The k of k-means, at most half the number of words. By default 10, or that maximum if it is lower.
        seed: The seed of t-SNE and k-means.
        overwrite: Whether to replace existing files.

    Returns:
        The words with their coordinates and clusters.
    """
    # The CLI imports this module for other commands too, and scikit-learn takes seconds to import.
    from rce_hf.evaluation.clustering import cluster_vectors

    if words is not None and count is not None:
        raise InputError(f"--count {count} has no effect with --words, which lists all words to plot.")
    output_paths = list(dict.fromkeys(map(Path, outputs)))
    for path in output_paths:
        _check_output_path(path, overwrite)
    embedding = Embedding(model)
    selected_words = _select_words(embedding, words, count)
    cluster_count = _resolve_cluster_count(clusters, len(selected_words))
    vectors = embedding.encode(selected_words)
    word_map = WordMap(selected_words, _compute_layout(vectors, seed), cluster_vectors(vectors, cluster_count, seed))
    for path in output_paths:
        word_map.save(path, overwrite)
    return word_map


def _is_html(path: Path) -> bool:
    return path.suffix.lower() in (".html", ".htm")


def _check_output_path(path: Path, overwrite: bool) -> None:
    check_replaceable(path, overwrite)
    if not _is_html(path):
        check_plot_output(path)


def _check_font_coverage(labels: list[str], missing_characters: set[str]) -> None:
    unrenderable_labels = [label for label in labels if missing_characters & set(label)]
    if len(unrenderable_labels) > _MAX_UNRENDERABLE_FRACTION * len(labels):
        raise InputError(
            f"No installed font has the letter {min(missing_characters)!r}. Install one, such as Noto Sans for that "
            "script, or write an .html file."
        )


def _select_words(embedding: Embedding, words: Iterable[str] | None, count: int | None) -> list[str]:
    """Return the distinct `words`, or else the `count` most frequent words. Each must have a vector."""
    if words is None:
        count = _DEFAULT_WORD_COUNT if count is None else count
        selected_words = [word for word in embedding.vocabulary if any(map(str.isalpha, word))][: max(count, 0)]
    else:
        selected_words = list(dict.fromkeys(map(normalize_word, words)))
    if not _MIN_WORD_COUNT <= len(selected_words) <= _MAX_WORD_COUNT:
        raise InputError(
            f"A map needs between {_MIN_WORD_COUNT} and {_MAX_WORD_COUNT:,} words, "
            f"but {len(selected_words):,} were selected."
        )
    if missing_words := [word for word in selected_words if not embedding.has_vector(word)]:
        raise InputError(f"The model has no vector for {len(missing_words):,} words, such as {missing_words[0]!r}.")
    return selected_words


def _resolve_cluster_count(requested_count: int | None, word_count: int) -> int:
    max_count = word_count // 2
    if requested_count is None:
        return min(_DEFAULT_CLUSTER_COUNT, max_count)
    if not 1 <= requested_count <= max_count:
        raise InputError(f"--clusters {requested_count} is not between 1 and {max_count}, half the number of words.")
    return requested_count


def _compute_layout(vectors: np.ndarray, seed: int) -> np.ndarray:
    """Return t-SNE coordinates from 0 to 1, of shape (word_count, 2)."""
    from sklearn.manifold import TSNE
    from sklearn.preprocessing import minmax_scale

    # t-SNE uses 3 * perplexity neighbors for each word.
    perplexity = min(_MAX_TSNE_PERPLEXITY, (len(vectors) - 1) / 3)
    tsne = TSNE(perplexity=perplexity, metric="cosine", random_state=seed)
    return minmax_scale(tsne.fit_transform(vectors).astype(float))
