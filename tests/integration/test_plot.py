"""`plot`: the layout, the HTML and image outputs, and the command."""

import json
from html.parser import HTMLParser

import numpy as np
import pytest
from gensim.models import KeyedVectors
from matplotlib import font_manager, image

import rce_hf
from rce_hf import InputError
from rce_hf_cli import main

# These have a special meaning in HTML, in matplotlib's math text, in the page template, or in JSON.
WORDS_WITH_MARKUP = ["</script><img src=x>", "<!--<script>", "$a_$", "{{data}}", "x\\"]
CLUSTER_COUNT = 3
VECTOR_SIZE = 8


def build_clustered_vectors(words):
    """Return vectors in which the word at `index` belongs to the cluster `index % CLUSTER_COUNT`."""
    centroids = np.eye(VECTOR_SIZE)[np.arange(len(words)) % CLUSTER_COUNT]
    model = KeyedVectors(VECTOR_SIZE)
    model.add_vectors(words, np.random.default_rng(0).normal(centroids, 0.05))
    return model


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.attribute_names = set()
        self.text_nodes = []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.attribute_names.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text_nodes.append(data)


def test_plot_preserves_clusters_and_escapes_markup(tmp_path):
    words = [*WORDS_WITH_MARKUP, *(f"word{number}" for number in range(115))]
    model = build_clustered_vectors(words)
    word_map = rce_hf.plot(model, tmp_path / "map.html", tmp_path / "map.png", clusters=CLUSTER_COUNT)
    assert len(set(word_map.clusters[:CLUSTER_COUNT])) == CLUSTER_COUNT
    assert (word_map.clusters[CLUSTER_COUNT:] == word_map.clusters[:-CLUSTER_COUNT]).all()
    distances = np.linalg.norm(word_map.points[:, None] - word_map.points, axis=2)
    neighbor_indices = distances.argsort(axis=1)[:, 1]
    assert (neighbor_indices % CLUSTER_COUNT == np.arange(len(words)) % CLUSTER_COUNT).all()

    page = ParsedPage(tmp_path / "map.html")
    assert not {"src", "href"} & page.attribute_names
    [page_data] = [json.loads(text) for text in page.text_nodes if text.startswith('{"words"')]
    assert [word for word, *_ in page_data["words"]] == words

    pixel_sample = image.imread(tmp_path / "map.png").reshape(-1, 4)[::7]
    assert len(np.unique(pixel_sample, axis=0)) > 10


def test_words_without_an_installed_font_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(font_manager, "findSystemFonts", list)
    hangul_syllables = [chr(ord("가") + offset) for offset in range(30)]
    with pytest.raises(InputError, match="No installed font has the letter"):
        rce_hf.plot(build_clustered_vectors(hangul_syllables), tmp_path / "map.png")
    assert not list(tmp_path.iterdir())


def test_cli_replaces_an_existing_file_only_with_overwrite(pretrained, tmp_path):
    words_path = tmp_path / "words.txt"
    words_path.write_text("one\ntwo\n\nthree\nunseenword\n한국어\n", encoding="utf-16")
    output_path = tmp_path / "map.html"
    output_path.write_text("the user's file")
    command = ["plot", str(pretrained), "--output", str(output_path), "--words", str(words_path)]
    with pytest.raises(SystemExit, match="--overwrite"):
        main(command)
    assert output_path.read_text() == "the user's file"
    main([*command, "--overwrite"])
    assert "unseenword" in output_path.read_text()
