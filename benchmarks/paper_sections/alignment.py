"""The experiments of Sooksatra et al., *Resilient Word-Embedding Alignment for BERT*.

Results and models are kept in runs/alignment, together with those of the script `alignment.py`.
"""

import contextlib
import csv
import itertools
import sys

import classification
import numpy as np
import torch
from common import FULL_LENGTH_SUFFIX, IS_FULL_LENGTH
from experiments.aligned_models import (
    MINILM,
    add_test_noise,
    align_model,
    cache,
    compute_accuracy,
    sample_items,
    sample_news_texts,
    transfer_sentiment_alignment,
)
from harness.data import read_corpus_lines, read_labelled_texts
from harness.tables import append_published_values, print_header, print_row
from transformers import AutoModelForPreTraining, AutoTokenizer

from rce_hf.evaluation.robustness import TextClassifier

BERT = "google-bert/bert-base-uncased"
PRESETS = ("char", "char-r", "char-s", "char-e")
SHORT_RUN = {
    "cnn_filters": (32, 32, 64, 64, 64),
    "cnn_highway_layers": 1,
    "embedding_size": 256,
    "char_hidden_size": 256,
    "max_steps": 1000,
    "learning_rate": 3e-3,
}
PRESET_OVERRIDES = {} if IS_FULL_LENGTH else SHORT_RUN
# The paper's name for each noise type.
NOISE_TYPES = {"random": "substitution", "similar": "lookalike"}
# The English corpus starts with WikiText.
WIKITEXT_LINE_COUNT = 6000
BATCH_SIZE = 25
NEWS_SAMPLE_SIZES = {"train": 3000, "test": 100}
# Percentages, for the source and for each of `PRESETS`.
PUBLISHED_ACCURACIES = {
    "WikiText NSP, clean": (94.20, 93.76, 87.79, 73.85, 88.65),
    "WikiText NSP, random 5%": (82.34, 71.54, 67.25, 54.76, 70.60),
    "WikiText NSP, random 10%": (61.38, 55.26, 53.75, 50.86, 55.55),
    "WikiText NSP, similar 5%": (69.21, 71.94, 60.38, 56.06, 72.82),
    "WikiText NSP, similar 10%": (54.04, 55.88, 51.35, 51.34, 56.76),
    "AG News NSP, clean": (61.93, 59.24, 57.63, 53.55, 59.81),
    "AG News NSP, random 5%": (57.25, 53.66, 52.7, 50.99, 54.31),
    "AG News NSP, similar 5%": (53.88, 52.35, 51.55, 51.24, 54.47),
    "AG News topics, clean": (94.49, 77.99, 84.87, 82.06, 82.91),
    "AG News topics, random 5%": (92.37, 64.34, 79.57, 72.12, 72.98),
    "AG News topics, random 10%": (87.23, 50.04, 70.84, 57.84, 54.49),
    "AG News topics, similar 5%": (92.69, 61.93, 67.36, 77.68, 73.31),
    "AG News topics, similar 10%": (87.54, 48.19, 49.32, 70.56, 60.35),
}


def build_noise_conditions(noise_levels):
    """Return the (noise level, noise type) of each condition, by name."""
    conditions = {"clean": (0, None)}
    for name, noise_type in NOISE_TYPES.items():
        conditions |= {f"{name} {level:.0%}": (level, noise_type) for level in noise_levels}
    return conditions


def sample_wikitext_pairs():
    pairs = itertools.pairwise(read_corpus_lines("en")[:WIKITEXT_LINE_COUNT])
    return sample_items([pair for pair in pairs if all(len(sentence.split()) > 5 for sentence in pair)])


def sample_news_pairs():
    """Each pair is the two halves of one AG News item."""
    pairs = []
    for words in map(str.split, sample_news_texts()):
        middle = len(words) // 2
        pairs.append((" ".join(words[:middle]), " ".join(words[middle:])))
    return pairs


def build_next_sentence_examples(pairs):
    """Return (first, second, label) sorted by length. Odd indices get another pair's second text, and the label 1."""
    examples = []
    for index, (first, second) in enumerate(pairs):
        label = index % 2
        if label:
            second = pairs[index - 2][1]
        examples.append((first, second, label))
    return sorted(examples, key=lambda example: len(example[0] + example[1]))


def predict_next_sentence(model, tokenizer, first_texts, second_texts):
    predictions = []
    for start in range(0, len(first_texts), BATCH_SIZE):
        rows = slice(start, start + BATCH_SIZE)
        batch = tokenizer(
            first_texts[rows], second_texts[rows], padding=True, pad_to_multiple_of=8, return_tensors="pt"
        )
        with torch.autocast("cpu", torch.bfloat16):
            predictions += model(**batch).seq_relationship_logits.argmax(1).tolist()
    return predictions


@torch.inference_mode()
def score_next_sentence(checkpoint):
    model = AutoModelForPreTraining.from_pretrained(checkpoint)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    # Skip the masked-word head, whose logits are not used.
    source_model = model if checkpoint == BERT else model.stock_model
    source_model.cls.predictions = torch.nn.Identity()
    datasets = {"WikiText": (sample_wikitext_pairs(), (0.05, 0.1)), "AG News": (sample_news_pairs(), (0.05,))}
    accuracies = {}
    for dataset, (pairs, noise_levels) in datasets.items():
        first_texts, second_texts, labels = zip(*build_next_sentence_examples(pairs), strict=True)
        for condition, noise in build_noise_conditions(noise_levels).items():
            predictions = predict_next_sentence(
                model, tokenizer, add_test_noise(first_texts, *noise), add_test_noise(second_texts, *noise)
            )
            accuracies[f"{dataset} NSP, {condition}"] = float(np.mean(np.equal(predictions, labels)))
    return accuracies


def fine_tune_topic_classifier(output_directory):
    paths = {split: output_directory.with_suffix(f".{split}.csv") for split in NEWS_SAMPLE_SIZES}
    for split, row_count in NEWS_SAMPLE_SIZES.items():
        rows = sample_items(read_labelled_texts(f"ag_news.{split}.csv.gz"), row_count)
        with paths[split].open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("label", "text"), *rows])
    # Keep the log of `Trainer` out of the tables on standard output.
    with contextlib.redirect_stdout(sys.stderr):
        return classification.main(
            MINILM, str(paths["train"]), str(paths["test"]), str(output_directory), epochs=1, learning_rate=1e-4
        )


def score_topics(checkpoint):
    labels, texts = zip(*sample_items(read_labelled_texts("ag_news.test.csv.gz")), strict=True)
    classifier = TextClassifier(checkpoint)
    return {
        f"AG News topics, {condition}": compute_accuracy(classifier, add_test_noise(texts, *noise), labels)
        for condition, noise in build_noise_conditions((0.05, 0.1)).items()
    }


def print_source_rows(name, source, score_checkpoint):
    checkpoints = {f"{name}-source": source}
    for preset in PRESETS:
        model_name = f"{name}-{preset}{FULL_LENGTH_SUFFIX}"
        checkpoints[model_name] = align_model(model_name, source, preset=preset, **PRESET_OVERRIDES)
    checkpoints[f"{name}-default"] = transfer_sentiment_alignment(name, source)
    columns = [
        cache.compute_result(f"paper-{model_name}", score_checkpoint, checkpoint)
        for model_name, checkpoint in checkpoints.items()
    ]
    for condition in columns[0]:
        cells = [f"{100 * accuracies[condition]:.1f}" for accuracies in columns]
        print_row(condition, *append_published_values(cells, PUBLISHED_ACCURACIES[condition], digits=1))


def report_alignment_methods():
    topic_classifier = cache.directory / "news-source"
    cache.compute_result("fine-tune-news", fine_tune_topic_classifier, topic_classifier)
    print_header("Accuracy, %", "Source", *(preset.upper() for preset in PRESETS), "Default")
    print_source_rows("bert", BERT, score_next_sentence)
    print_source_rows("news", str(topic_classifier), score_topics)
