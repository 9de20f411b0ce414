"""The experiments of Park and Shin, *Grapheme-level Awareness in Word Embeddings*.

Each model's word map is written to runs/paper-korean.
"""

import json
import math
import re
import unicodedata
from collections import Counter

from baselines.word_vectors import CLASSIC_TRAINERS, read_split_sentences
from common import FULL_LENGTH_SUFFIX, IS_FULL_LENGTH
from harness.cache import ResultCache, slugify_label
from harness.data import evaluate_model, get_data_path, read_corpus_documents, write_documents
from harness.tables import format_chance, format_score, print_header, print_row

import rce_hf
from rce_hf.data.tagged import read_tagged_sentences

# The small model of Kim et al., with an optimizer that needs fewer steps.
SHORT_RUN = {
    "lstm_size": 300,
    "embedding_size": 300,
    "char_hidden_size": 300,
    "cnn_highway_layers": 1,
    "optim": "adamw_torch_fused",
    "learning_rate": 2e-3,
    "max_steps": 450,
    "eval_steps": 450,
    "save_strategy": "no",
}
GRAPHEME_SETTINGS = {"preset": "graphemes"}
SYLLABLE_SETTINGS = {"preset": "syllables"}
if not IS_FULL_LENGTH:
    GRAPHEME_SETTINGS |= SHORT_RUN | {"cnn_filters": (25, 50, 75, 100, 125, 150)}
    SYLLABLE_SETTINGS |= SHORT_RUN
RCE_SETTINGS = {
    "Graphemes, IMF": GRAPHEME_SETTINGS,
    "Graphemes, CV": GRAPHEME_SETTINGS | {"hangul": "cv"},
    "Syllables": SYLLABLE_SETTINGS,
    "Default": {},
}
SYSTEMS = ("CBOW", "Skip-gram", *RCE_SETTINGS)
# The paper's example words.
QUERIES = ("기쁜", "기뻐", "확률이", "확률을")
# The paper replaces Latin letters, Hanja, digits and rare words with placeholders.
PLACEHOLDER_PATTERNS = {"R": "[A-Za-z]", "H": r"[\u3400-\u9fff\uf900-\ufaff]", "N": r"\d"}
RARE_WORD_PLACEHOLDER = "U"
MIN_WORD_COUNT = 5
HELD_OUT_STRIDE = 10
# The evaluation, the metric and the number of digits of each column.
COLUMNS = {
    "Perplexity, frozen vectors": ("perplexity", "perplexity", 1),
    "Clusters: mutual information": ("clusters", "mutual_information", 2),
    "Purity": ("clusters", "purity", 2),
    "Neighbours: same tag": ("clusters", "neighbors_with_same_tag", 2),
    "Same last letter": ("endings", "neighbors_with_same_tag", 2),
}
cache = ResultCache(f"paper-korean{FULL_LENGTH_SUFFIX}")


def insert_placeholders(text):
    for placeholder, pattern in PLACEHOLDER_PATTERNS.items():
        text = re.sub(pattern, placeholder, text)
    return text


def write_preprocessed_splits():
    """Return the paths of the training corpus and of the held-out corpus, which has every tenth document."""
    split_words = rce_hf.RCETokenizer().lexicon.split_words
    documents = [[split_words(insert_placeholders(line)) for line in lines] for lines in read_corpus_documents("ko")]
    train_documents = [document for index, document in enumerate(documents) if index % HELD_OUT_STRIDE]
    word_counts = Counter(word for document in train_documents for words in document for word in words)

    def format_sentence(words):
        return " ".join(word if word_counts[word] >= MIN_WORD_COUNT else RARE_WORD_PLACEHOLDER for word in words)

    def write_split(file_name, split_documents):
        formatted_documents = (map(format_sentence, document) for document in split_documents)
        return write_documents(cache.directory / file_name, formatted_documents)

    return write_split("train.txt", train_documents), write_split("apart.txt", documents[::HELD_OUT_STRIDE])


def get_last_jamo(word):
    """NFD distinguishes a syllable-final consonant from the same consonant in initial position."""
    return unicodedata.normalize("NFD", word)[-1]


def find_nearest_words(vectors, query):
    return [word for word, _ in vectors.most_similar(query, topn=3)] if query in vectors else []


def train_and_evaluate_vectors(system, train_corpus, held_out_corpus):
    output_directory = cache.directory / slugify_label(system)
    sentences = read_split_sentences(train_corpus)
    if system in CLASSIC_TRAINERS:
        vectors = CLASSIC_TRAINERS[system](sentences, size=100, window=5)
        held_out_loss = None
    else:
        vectors = rce_hf.train_vectors(
            train_corpus, output_directory, overwrite_output_dir=True, **RCE_SETTINGS[system]
        )
        config = json.loads((output_directory / "config.json").read_text())
        held_out_loss = config["pretraining"]["held_out"].get("loss")
    rce_hf.plot(vectors, output_directory.with_suffix(".html"), overwrite=True)

    # Evaluate only the words that every system was trained on.
    vocabulary = {word for words in sentences for word in words}
    treebank = read_tagged_sentences(get_data_path("eval/pos/ko.test.conllu.gz"), "utf-8")
    tagged_by_pos = [[(word, tag) for word, tag in sentence if word in vocabulary] for sentence in treebank]
    tagged_by_jamo = [[(word, get_last_jamo(word)) for word, _ in sentence] for sentence in tagged_by_pos]
    return {
        "own": math.exp(held_out_loss) if held_out_loss else None,
        "perplexity": evaluate_model("perplexity", vectors, held_out_corpus, epochs=4),
        "clusters": evaluate_model("clusters", vectors, tagged_by_pos),
        "endings": evaluate_model("clusters", vectors, tagged_by_jamo, seeds=1),
        "neighbors": [find_nearest_words(vectors, query) for query in QUERIES],
    }


def format_columns(result, format_cell):
    return [format_cell(result[name]["scores"][metric], digits) for name, metric, digits in COLUMNS.values()]


def report_graphemes():
    corpora = write_preprocessed_splits()
    results = cache.compute_in_parallel({system: (train_and_evaluate_vectors, system, *corpora) for system in SYSTEMS})
    print_header("", "Own perplexity", *COLUMNS)
    for system, result in results.items():
        own_perplexity = f"{result['own']:.1f}" if result["own"] else "-"
        print_row(system, own_perplexity, *format_columns(result, format_score))
    print_row("Chance", "", *format_columns(results["Default"], format_chance))
    print_header("Nearest words", *QUERIES)
    for system, result in results.items():
        print_row(system, *(", ".join(words) or "no vector" for words in result["neighbors"]))
