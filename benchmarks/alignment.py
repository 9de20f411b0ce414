"""How does a model from `rce-hf align` compare with its source, with and without a spell-checker?

python benchmarks/alignment.py [sentiment] [with_corpus] [clean_text] [speed] [sentences] [entities] [other_tokenizers]

Results and models are kept in runs/alignment.
"""

import json
import statistics
import time
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import torch
from baselines.spell_checker import SpellChecker
from common import run_sections
from experiments.aligned_models import (
    MINILM,
    NOISE_SEEDS,
    add_test_noise,
    align_model,
    align_sentiment_model,
    cache,
    compute_accuracy,
    read_alignment_seconds,
    sample_items,
    sample_news_texts,
    transfer_sentiment_alignment,
)
from harness.data import (
    MULTILINGUAL_BERT,
    SENTIMENT_MODEL,
    get_data_path,
    read_corpus_lines,
    read_evaluation_columns,
    read_labelled_texts,
    split_into_chunks,
)
from harness.tables import print_header, print_row
from sentence_transformers import SentenceTransformer
from transformers import AutoModel, AutoTokenizer, pipeline

from rce_hf import add_noise
from rce_hf.data.reader import read_lines
from rce_hf.evaluation.robustness import TextClassifier

MULTILINGUAL_MINILM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
NER_MODEL = "dslim/bert-base-NER"
ROBERTA = "FacebookAI/roberta-base"
# The first rows of RoCS-MT are a development set.
ROCS_DEVELOPMENT_ROW_COUNT = 600
HELD_OUT_LINE_COUNT = 5000
MULTILINGUAL_SAMPLE_SIZE = 300
AVERAGED_CONDITIONS = ("Random", "Look-alikes", "Misspellings")
TREEBANK_TESTS = {name: f"pos/{name}.test.conllu.gz" for name in ("fi", "la", "fo", "fo_oft", "ko")}
TREEBANK_TESTS |= {"sme": "treebanks/sme_giella-ud-test.conllu.gz", "ta": "treebanks/ta_ttb-ud-test.conllu.gz"}


def read_misspellings(split):
    """Return the (correct, misspelling) pairs of "train" or "test". A hash of the misspelling decides the split."""
    pairs = read_evaluation_columns("noise/en.tsv.gz", "correct", "misspelt")
    remainder = ("train", "test").index(split)
    return [pair for pair in pairs if zlib.crc32(pair[1].lower().encode()) % 2 == remainder]


def read_training_reviews():
    return [text for _, text in read_labelled_texts("sst2.train.csv.gz")]


def build_spell_checker(source, read_corpus=None):
    corpus = read_corpus() if read_corpus else ()
    return SpellChecker(corpus, AutoTokenizer.from_pretrained(source).get_vocab())


def print_score_table(title, scores):
    """Print `scores[condition][system]`."""
    print_header(title, *next(iter(scores.values())))
    for condition, row in scores.items():
        print_row(condition, *(f"{value:.4f}" for value in row.values()))


def build_sentiment_conditions(texts, vocabulary):
    """Return, for each condition, one version of `texts` per noise seed."""
    pairs = read_misspellings("test")
    real_word_pairs = [pair for pair in pairs if pair[1].lower() in vocabulary]
    non_word_pairs = [pair for pair in pairs if pair[1].lower() not in vocabulary]
    add_misspellings = partial(add_noise, texts, 0.5, "misspelling")
    return {
        "Clean": [texts],
        "Random": [add_noise(texts, 0.1, "substitution", seed=seed) for seed in NOISE_SEEDS],
        "Look-alikes": [add_test_noise(texts, 0.1, "lookalike")],
        "Misspellings": [add_misspellings(seed=seed, misspellings=non_word_pairs) for seed in NOISE_SEEDS],
        "Wrong words": [add_misspellings(seed=NOISE_SEEDS[0], misspellings=real_word_pairs)],
    }


def score_sentiment(checkpoint, use_spell_checker=False, read_corpus=None):
    labels, texts = zip(*read_labelled_texts("sst2.dev.csv"), strict=True)
    classifier = TextClassifier(checkpoint)
    preprocess = build_spell_checker(SENTIMENT_MODEL, read_corpus).correct_texts if use_spell_checker else list
    return {
        condition: statistics.mean(compute_accuracy(classifier, preprocess(version), labels) for version in versions)
        for condition, versions in build_sentiment_conditions(texts, classifier.tokenizer.get_vocab()).items()
    }


def print_sentiment_table(scorers):
    """Print the accuracies of the source and of `scorers`, with the fraction of the source's loss recovered."""
    scorers = {"Source": partial(score_sentiment, SENTIMENT_MODEL)} | scorers
    results = {label: cache.compute_result(f"sst2 {label}", scorer) for label, scorer in scorers.items()}
    source = results["Source"]
    print_header("SST-2", *source, "Mean of the first three noise types")
    for label, accuracies in results.items():
        cells = []
        for condition, accuracy in accuracies.items():
            cell = f"{accuracy:.1%}"
            if label != "Source" and condition != "Clean":
                recovered_fraction = (accuracy - source[condition]) / (source["Clean"] - source[condition])
                cell += f" ({recovered_fraction:.0%})"
            cells.append(cell)
        mean_accuracy = statistics.mean(accuracies[condition] for condition in AVERAGED_CONDITIONS)
        print_row(label, *cells, f"{mean_accuracy:.1%}")


def report_sentiment():
    print_sentiment_table(
        {
            "Spell-checker": partial(score_sentiment, SENTIMENT_MODEL, use_spell_checker=True),
            "Aligned": partial(score_sentiment, align_sentiment_model()),
        }
    )
    print(f"\nAligning took {read_alignment_seconds('sentiment'):.0f} s.")


def report_sentiment_with_corpus():
    misspellings_path = cache.directory / "misspellings.tsv"
    lines = (f"{correct}\t{misspelling}\n" for correct, misspelling in read_misspellings("train"))
    misspellings_path.write_text("".join(lines), encoding="utf-8")
    aligned = align_model("reviews", SENTIMENT_MODEL, read_training_reviews, misspellings=str(misspellings_path))
    print_sentiment_table(
        {
            "Spell-checker, with corpus": partial(
                score_sentiment, SENTIMENT_MODEL, use_spell_checker=True, read_corpus=read_training_reviews
            ),
            "Aligned, with corpus and list": partial(score_sentiment, aligned),
        }
    )


@torch.inference_mode()
def measure_batch_seconds(classifier, texts):
    start_time = time.perf_counter()
    classifier.model(**classifier.tokenizer(texts, padding=True, return_tensors="pt"))
    return time.perf_counter() - start_time


def measure_time_ratios(source, aligned):
    """Return the time of `aligned` from text to logits, relative to that of `source`."""
    clean_texts = sorted(sample_items([text for _, text in read_labelled_texts("sst2.dev.csv")], 640), key=len)
    noisy_texts = add_test_noise(clean_texts, 0.1, "substitution")
    classifiers = [TextClassifier(source), TextClassifier(aligned)]
    ratios = {}
    for condition, texts in (("clean", clean_texts), ("noisy", noisy_texts)):
        for batch_size, timed_texts in ((32, texts), (1, texts[::3])):
            batches = split_into_chunks(timed_texts, batch_size)
            # The models alternate at each batch, so that changes in the machine's speed affect both.
            seconds = [
                [measure_batch_seconds(classifier, batch) for classifier in classifiers]
                for batch in (batches[0], *batches)
            ]
            # The first batch runs twice, for warm-up, and is not counted.
            source_seconds, aligned_seconds = np.sum(seconds[2:], axis=0)
            ratios[f"Batch {batch_size}, {condition}"] = aligned_seconds / source_seconds
    return ratios


def report_speed():
    ratios = cache.compute_result("speed", measure_time_ratios, SENTIMENT_MODEL, align_sentiment_model())
    print_header("Time relative to the source", *ratios)
    print_row("DistilBERT", *(f"{ratio:.2f}x" for ratio in ratios.values()))


def compute_mean_cosines(source, aligned, conditions, use_spell_checker=False):
    """Compare each system's vectors of the input texts with the source's vectors of the clean texts.

    `conditions` maps a name to (clean texts, input texts).
    """
    source_encoder = SentenceTransformer(source)
    systems = {"Source": source_encoder.encode, "Aligned": SentenceTransformer(aligned).encode}
    if use_spell_checker:
        spell_checker = build_spell_checker(source)
        systems["Spell-checker"] = lambda texts: source_encoder.encode(spell_checker.correct_texts(texts))
    cosines = {}
    for condition, (clean_texts, input_texts) in conditions.items():
        expected = source_encoder.encode(clean_texts)
        cosines[condition] = {
            system: float(source_encoder.similarity_pairwise(encode(input_texts), expected).mean())
            for system, encode in systems.items()
        }
    return cosines


def report_sentence_encoder():
    rows = read_evaluation_columns("noise/en_rocs_sentences.tsv.gz", "normalised", "written")
    normalised_texts, written_texts = map(list, zip(*rows[ROCS_DEVELOPMENT_ROW_COUNT:], strict=True))
    news_texts = sample_news_texts()
    conditions = {
        "AG News, clean": (news_texts, news_texts),
        "RoCS-MT, normalised": (normalised_texts, normalised_texts),
        "RoCS-MT, as written": (normalised_texts, written_texts),
    }
    aligned = transfer_sentiment_alignment("minilm", MINILM)
    compute_cosines = partial(compute_mean_cosines, MINILM, aligned, conditions, use_spell_checker=True)
    print_score_table("all-MiniLM-L6-v2", cache.compute_result("sentences", compute_cosines))


def extract_entities(tagger, texts):
    """Return (text index, type, start, end) tuples. Spans count words, because a spell-checker shifts characters."""
    return {
        (index, entity["entity_group"], text[: entity["start"]].count(" "), text[: entity["end"]].count(" "))
        for index, (text, entities) in enumerate(zip(texts, tagger(texts), strict=True))
        for entity in entities
    }


def compute_entity_agreement(aligned):
    """Return each system's F1 against the entities that the source finds in clean text."""
    clean_texts = sorted(sample_news_texts(400), key=len)
    noisy_texts = add_test_noise(clean_texts, 0.05, "substitution")
    load_tagger = partial(pipeline, "token-classification", aggregation_strategy="first", batch_size=16)
    source_tagger = load_tagger(NER_MODEL)
    aligned_tagger = load_tagger(aligned)
    spell_checker = build_spell_checker(NER_MODEL)
    expected = extract_entities(source_tagger, clean_texts)
    scores = {}
    for condition, texts in (("Clean", clean_texts), ("5% of letters replaced", noisy_texts)):
        predictions = {
            "Source": expected if texts is clean_texts else extract_entities(source_tagger, texts),
            "Aligned": extract_entities(aligned_tagger, texts),
            "Spell-checker": extract_entities(source_tagger, spell_checker.correct_texts(texts)),
        }
        scores[condition] = {
            system: 2 * len(actual & expected) / (len(actual) + len(expected)) for system, actual in predictions.items()
        }
    return scores


def report_entities():
    aligned = align_model("ner", NER_MODEL, max_steps=1000)
    print_score_table("bert-base-NER, F1", cache.compute_result("entities", compute_entity_agreement, aligned))


def read_clean_sentences():
    """Return test text only. The constants of the segment filter were tuned on the corpora and the training splits."""
    paths = {name: get_data_path(f"eval/{path}") for name, path in TREEBANK_TESTS.items()}
    paths |= {f"udhr {path.stem}": path for path in sorted(get_data_path("unicode/udhr").glob("*.txt"))}
    return {name: list(filter(None, read_lines(path))) for name, path in paths.items()}


def count_changed_sentences(directory):
    """For each set of clean sentences, return the number with a replacement and the total."""
    model = AutoModel.from_pretrained(directory)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    return {
        name: (sum(map(bool, model.list_replacements(tokenizer, texts))), len(texts))
        for name, texts in read_clean_sentences().items()
    }


def print_changed_sentence_row(label, counts):
    udhr_counts = {name.split()[1]: count for name, count in counts.items() if name not in TREEBANK_TESTS}
    columns = [*map(counts.get, TREEBANK_TESTS), np.sum(list(udhr_counts.values()), axis=0)]
    worst_language = max(udhr_counts, key=lambda language: udhr_counts[language][0])
    worst_changed, worst_total = udhr_counts[worst_language]
    worst_cell = f"{worst_changed} of {worst_total} ({worst_language})" if worst_changed else "0"
    print_row(label, *(f"{changed / total:.2%}" for changed, total in columns), worst_cell)


def report_clean_text():
    def align_with_corpus(name, source, language):
        return align_model(f"{name}-{language}", source, partial(read_corpus_lines, language))

    finnish_label = "Multilingual MiniLM, Finnish corpus"
    models = {
        finnish_label: align_with_corpus("minilm", MULTILINGUAL_MINILM, "fi"),
        "Multilingual BERT, Icelandic corpus": align_with_corpus("mbert", MULTILINGUAL_BERT, "is"),
        "Multilingual BERT, Latin corpus": align_with_corpus("mbert", MULTILINGUAL_BERT, "la"),
        "Multilingual MiniLM, no corpus": align_model("minilm-no-corpus", MULTILINGUAL_MINILM),
        "English DistilBERT, no corpus": align_sentiment_model(),
    }
    print_header("Changed sentences", *TREEBANK_TESTS, "UDHR", "Most in one UDHR language")
    for label, directory in models.items():
        counts = cache.compute_result(f"changed {Path(directory).name}", count_changed_sentences, directory)
        print_changed_sentence_row(label, counts)

    texts = sample_items(read_clean_sentences()["fi"], MULTILINGUAL_SAMPLE_SIZE)
    conditions = {
        f"fi, typos in {level:.0%} of letters": (texts, add_test_noise(texts, level)) for level in (0.03, 0.1)
    }
    cosines = cache.compute_result(
        "finnish", compute_mean_cosines, MULTILINGUAL_MINILM, models[finnish_label], conditions
    )
    print_score_table(finnish_label, cosines)


def read_german_and_nepali_lines():
    return [line for language in ("de", "ne") for line in read_corpus_lines(language)[:-HELD_OUT_LINE_COUNT]]


def report_sentencepiece_source():
    conditions = {}
    for language in ("de", "ne"):
        held_out_lines = read_corpus_lines(language)[-HELD_OUT_LINE_COUNT:]
        texts = sample_items([line for line in held_out_lines if len(line.split()) > 4], MULTILINGUAL_SAMPLE_SIZE)
        conditions[f"{language}, clean"] = (texts, texts)
        conditions[f"{language}, 10% of letters replaced"] = (texts, add_test_noise(texts, 0.1, "substitution"))
    aligned = align_model(
        "multilingual", MULTILINGUAL_MINILM, read_german_and_nepali_lines, dictionary=False, max_steps=600
    )
    cosines = cache.compute_result("multilingual", compute_mean_cosines, MULTILINGUAL_MINILM, aligned, conditions)
    print_score_table("paraphrase-multilingual-MiniLM-L12-v2", cosines)


def report_byte_level_source():
    aligned = align_model("roberta", ROBERTA, max_steps=200)
    metrics = json.loads(Path(aligned, "config.json").read_text())["pretraining"]["held_out"]
    cosines = {
        condition: {"Source": metrics[f"source_{condition}"], "Aligned": metrics[f"aligned_{condition}"]}
        for condition in ("clean", "typos", "lookalikes")
    }
    print_score_table("roberta-base, as reported by `align`", cosines)


def report_other_tokenizers():
    report_sentencepiece_source()
    report_byte_level_source()


SECTIONS = {
    "sentiment": report_sentiment,
    "with_corpus": report_sentiment_with_corpus,
    "clean_text": report_clean_text,
    "speed": report_speed,
    "sentences": report_sentence_encoder,
    "entities": report_entities,
    "other_tokenizers": report_other_tokenizers,
}

if __name__ == "__main__":
    run_sections(SECTIONS)
