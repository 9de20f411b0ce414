"""The tasks that fine-tune an encoder: tagging, classification and next-sentence."""

import random
from collections import Counter

import pandas as pd
import pytest
from safetensors.torch import load_file, save_file

import rce_hf
from rce_hf import InputError
from rce_hf.data.sentences import Sentence, read_corpus_sentences
from rce_hf.evaluation.next_sentence import build_questions
from rce_hf.evaluation.tagging import _tokenize_into_windows
from rce_hf.loading import load_tokenizer
from support.helpers import FAST_VECTOR_ARGUMENTS
from support.source_models import save_source_model

WORDS_BY_TAG = {"O": ["the", "is", "of", "e.g."], "B-X": ["function", "Zanzibar"], "B-Y": ["object", "quux"]}
TOPICS = ["function", "object", "class", "module", "string", "name", "value", "list"]
FAST_FINE_TUNING_OPTIONS = {"seeds": 1, "learning_rate": 5e-3}
# More words than any of the encoders has positions.
LONG_SENTENCE_LENGTH = 600


def sample_tagged_sentences(sentence_count, length=6):
    generator = random.Random(0)
    sentences = []
    for _ in range(sentence_count):
        tags = generator.choices(list(WORDS_BY_TAG), k=length)
        sentences.append([(generator.choice(WORDS_BY_TAG[tag]), tag) for tag in tags])
    return sentences


def write_topic_corpus(path, document_count, seed, is_coherent=True):
    """Write documents of five sentences. If `is_coherent`, the sentences of a document have the same topic word."""
    generator = random.Random(seed)
    document_topics = [
        [generator.choice(TOPICS)] * 5 if is_coherent else generator.choices(TOPICS, k=5) for _ in range(document_count)
    ]
    documents = [
        "\n".join(f"The {topic} {topic} is {generator.randrange(10**6)}" for topic in topics)
        for topics in document_topics
    ]
    path.write_text("\n\n".join(documents))
    return path


def compute_scores(task, model, data, **options):
    [result] = rce_hf.evaluate(task, model, data, **options).results.values()
    return result.scores


@pytest.fixture(params=["rce", "cased", "bpe", "unigram"])
def encoder(request, pretrained, corpus, tmp_path):
    if request.param == "rce":
        return pretrained
    return save_source_model(tmp_path / "source", corpus, request.param, "AutoModel", initializer_range=0.02)


def test_each_encoder_learns_to_tag(encoder):
    sentences = sample_tagged_sentences(300) + sample_tagged_sentences(1, LONG_SENTENCE_LENGTH)
    scores = compute_scores("tagging", encoder, sentences, noise=0.5, **FAST_FINE_TUNING_OPTIONS)
    assert scores["accuracy"].mean > 0.9
    assert scores["entity_f1"].mean > 0.85
    assert scores["accuracy"].chance < 0.4
    assert scores["accuracy_noisy"].mean < scores["accuracy"].mean


def test_each_word_starts_at_exactly_one_token(encoder):
    [sentence] = sample_tagged_sentences(1, LONG_SENTENCE_LENGTH)
    windows = _tokenize_into_windows(load_tokenizer(encoder), [[word for word, _ in sentence]])
    word_indices = [index for window in windows for index in window.word_indices if index is not None]
    assert len(windows) > 1
    assert word_indices == list(range(LONG_SENTENCE_LENGTH))


def test_random_tags_score_at_chance(pretrained):
    generator = random.Random(1)
    sentences = [[(word, generator.choice("AB")) for word, _ in sentence] for sentence in sample_tagged_sentences(500)]
    accuracy = compute_scores("tagging", pretrained, sentences, epochs=2, seeds=2)["accuracy"]
    assert accuracy.mean == pytest.approx(0.5, abs=0.06)
    assert len(accuracy.values) == 2


@pytest.mark.parametrize("task", ["tagging", "classification"])
def test_fine_tuning_never_trains_on_the_test_data(pretrained, task):
    def build_data(labels):
        pairs = list(zip(["function", "object"], labels, strict=True)) * 100
        if task == "tagging":
            return [[(word, label)] * 3 for word, label in pairs]
        return [(label, f"the {word}") for word, label in pairs]

    def compute_accuracy(test_labels):
        options = FAST_FINE_TUNING_OPTIONS | {"test": build_data(test_labels), "epochs": 6}
        return compute_scores(task, pretrained, build_data("AB"), **options)["accuracy"].mean

    assert compute_accuracy("AB") == 1
    assert compute_accuracy("BA") == 0


def test_classification_reads_a_table_that_is_sorted_by_label(encoder, tmp_path):
    lines = [f"{tag};{word} {number}" for number in range(40) for tag, words in WORDS_BY_TAG.items() for word in words]
    data_path = tmp_path / "sorted.csv"
    data_path.write_text("\n".join(["Label;Text", *sorted(lines)]))
    options = {"seeds": 1, "learning_rate": 2e-3, "epochs": 12, "batch_size": 16, "word_dropout": 0, "noise": 0.5}
    scores = compute_scores("classification", encoder, data_path, **options)
    assert scores["accuracy"].mean > 0.9
    assert scores["accuracy"].chance == 0.5
    assert scores["accuracy_noisy"].mean < scores["accuracy"].mean
    with pytest.raises(InputError, match="'Z' is in the test split but not in the training split"):
        rce_hf.evaluate("classification", encoder, data_path, test=[("Z", "last")])


def test_a_label_in_two_letter_cases_is_rejected(pretrained):
    rows = [(label, f"text {number}") for number in range(9) for label in ("pos", "neg", "Pos")]
    with pytest.raises(InputError, match="'pos' in some rows and 'Pos' in others"):
        rce_hf.evaluate("classification", pretrained, rows)


def test_models_that_cannot_be_fine_tuned_are_rejected(corpus, tmp_path):
    rce_hf.train_vectors(corpus, tmp_path / "vectors", **FAST_VECTOR_ARGUMENTS)
    with pytest.raises(InputError, match="needs a backbone"):
        rce_hf.evaluate("tagging", tmp_path / "vectors", sample_tagged_sentences(10))

    weights_path = save_source_model(tmp_path / "source", corpus) / "model.safetensors"
    incomplete_weights = {name: weight for name, weight in load_file(weights_path).items() if "layer.1." not in name}
    save_file(incomplete_weights, weights_path)
    with pytest.raises(InputError, match="lacks 16 weights"):
        rce_hf.evaluate("tagging", weights_path.parent, sample_tagged_sentences(10))


def test_the_correct_choice_follows_its_context_in_one_document():
    document_length = 5
    sentences = [Sentence(["this", "is", "number", str(index)], index % document_length == 0) for index in range(500)]
    questions = build_questions(sentences, 1000)
    label_counts = Counter(question.label for question in questions)
    assert len(questions) == 400
    assert all(70 < label_counts[label] < 130 for label in range(4))
    for context, choices, label in questions:
        context_index = int(context.split()[-1])
        choice_indices = [int(choice.split()[-1]) for choice in choices]
        assert choice_indices[label] == context_index + 1
        assert choice_indices[label] % document_length != 0
        assert len({context_index, *choice_indices}) == 5


@pytest.mark.parametrize(
    ("is_coherent", "epochs", "min_accuracy", "max_accuracy"), [(True, 3, 0.45, 1), (False, 1, 0.17, 0.33)]
)
def test_next_sentence_is_above_chance_only_for_coherent_documents(
    pretrained, tmp_path, is_coherent, epochs, min_accuracy, max_accuracy
):
    data_path = write_topic_corpus(tmp_path / "topics.txt", document_count=400, seed=0, is_coherent=is_coherent)
    scores = compute_scores("next-sentence", pretrained, data_path, seeds=1, epochs=epochs, learning_rate=2e-3)
    assert min_accuracy < scores["accuracy"].mean < max_accuracy
    assert scores["accuracy"].chance == 0.25


def test_next_sentence_excludes_the_pretraining_corpus(pretrained, corpus, tmp_path):
    with pytest.raises(InputError, match="would not be held out"):
        rce_hf.evaluate("next-sentence", pretrained, corpus)

    topics_path = write_topic_corpus(tmp_path / "topics.txt", document_count=10, seed=0)
    test_path = write_topic_corpus(tmp_path / "test.txt", document_count=5, seed=1)
    mixed_path = tmp_path / "mixed.txt"
    mixed_path.write_text(corpus.read_text() + "\n\n" + topics_path.read_text())
    assert len(list(read_corpus_sentences(mixed_path, "utf-8"))) > 500
    comparison = rce_hf.evaluate("next-sentence", pretrained, mixed_path, test=test_path, pretraining=[corpus], seeds=1)
    assert comparison.data.startswith("40 questions to train on and 20 to test")


def test_next_sentence_accepts_a_dataframe_as_test_data(pretrained, tmp_path):
    train_path = write_topic_corpus(tmp_path / "train.txt", document_count=10, seed=0)
    test_path = write_topic_corpus(tmp_path / "test.txt", document_count=5, seed=1)
    test_table = pd.DataFrame({"text": test_path.read_text().split("\n\n")})
    comparison = rce_hf.evaluate("next-sentence", pretrained, train_path, test=test_table, seeds=1)
    assert comparison.data.startswith("40 questions to train on and 20 to test")
