"""Each vector task detects a signal in synthetic vectors, and scores at chance on random vectors."""

import itertools
import json
import random

import numpy as np
import pytest
from gensim.models import KeyedVectors
from pytest import approx

import rce_hf
from rce_hf import InputError
from rce_hf_cli import main

VECTOR_SIZE = 16
CLASS_COUNT = 4
WORDS = ["".join(letters) for letters in itertools.product("w", "abcdef", "abcdefghij", "abcdefghij")]
CLASS_BY_WORD = {word: index % CLASS_COUNT for index, word in enumerate(WORDS)}
CATEGORY_ROWS = [(CLASS_BY_WORD[word], word) for word in WORDS[:400]]


def build_keyed_vectors(signal_strength=12):
    """Return standard normal vectors plus `signal_strength` times the one-hot encoding of each word's class."""
    vectors = np.random.default_rng(0).standard_normal((len(WORDS), VECTOR_SIZE))
    vectors[np.arange(len(WORDS)), list(CLASS_BY_WORD.values())] += signal_strength
    model = KeyedVectors(VECTOR_SIZE)
    model.add_vectors(WORDS, vectors)
    return model


def compare_with_random_vectors(task, data, **options):
    """Return the result of vectors that encode the class, and that of random vectors."""
    models = {"informative": build_keyed_vectors(), "random": build_keyed_vectors(signal_strength=0)}
    results = rce_hf.evaluate(task, models, data, **options).results
    return results["informative"], results["random"]


def sample_word(generator, class_id):
    return generator.choice(WORDS[class_id % CLASS_COUNT :: CLASS_COUNT])


def sample_pairs(pair_count):
    """Return rows of two words and a label, which is 1 if their classes differ. The labels alternate."""
    generator = random.Random(0)
    class_ids = [generator.randrange(CLASS_COUNT) for _ in range(pair_count)]
    return [
        (sample_word(generator, class_id), sample_word(generator, class_id + label), label)
        for class_id, label in zip(class_ids, itertools.cycle([0, 1]))
    ]


def build_similarity_rows():
    return [(first, second, 1 if is_different else 8) for first, second, is_different in sample_pairs(600)]


def build_case_number_rows():
    return [(index // CLASS_COUNT, word, CLASS_BY_WORD[word], "sg") for index, word in enumerate(WORDS)]


def build_chiasmus_records():
    """Return candidates that are chiasmi if A and A' have the same class."""
    return [
        {"label": 1 - is_different, "tokens": [first, "x", "wfff", ",", "wffg", "x", last], "positions": [0, 2, 4, 6]}
        for first, last, is_different in sample_pairs(400)
        if len({first, last, "wfff", "wffg"}) == 4
    ]


def build_entity_sentences():
    tag_by_class = ["O", "O", "O", "B-X"]
    return [[(word, tag_by_class[CLASS_BY_WORD[word]])] for word in WORDS]


# The data and the options of each task.
TASK_INPUTS = {
    "topk": (CATEGORY_ROWS, {}),
    "odd-one-out": (CATEGORY_ROWS, {"seeds": 2}),
    "similarity": (build_similarity_rows(), {}),
    "declension": ([(WORDS[0], word, CLASS_BY_WORD[word]) for word in WORDS], {"folds": 2}),
    "case-number": (build_case_number_rows(), {}),
    "clusters": ([list(CLASS_BY_WORD.items())], {"clusters": CLASS_COUNT, "seeds": 2}),
    "chiasmus": (build_chiasmus_records(), {}),
    "metaphor": (sample_pairs(600), {"folds": 2}),
    "ner": (build_entity_sentences(), {"folds": 2}),
}


@pytest.mark.parametrize("task", TASK_INPUTS)
def test_task_separates_informative_from_random_vectors(task):
    data, options = TASK_INPUTS[task]
    informative_result, random_result = compare_with_random_vectors(task, data, **options)
    assert informative_result.covered == 1
    for name, score in informative_result.scores.items():
        baseline = random_result.scores[name]
        if name.endswith("no_vectors"):
            assert score == baseline
        else:
            assert score.mean > max(0.6, score.chance + 0.15), name
        # On random vectors a tagger predicts almost no entities, so its precision has a high variance.
        tolerance = 0.3 if name == "token_precision" else 0.09
        assert baseline.mean < baseline.chance + tolerance, name
        # Random predictions score below the chance level, which is that of the most frequent label.
        assert baseline.mean > baseline.chance - 0.17 or task == "ner", name


def test_perplexity_is_low_only_with_informative_vectors():
    # The class of the first word determines the second. Each first word occurs once, so only its vector has the class.
    corpus = iter([f"{word} next{'abcd'[CLASS_BY_WORD[word]]}" for word in WORDS])
    informative_result, random_result = compare_with_random_vectors("perplexity", corpus)
    # Half of the targets are first words, which are all in the rare class. The others are one of four words.
    assert informative_result.scores["perplexity"].mean == approx(1, abs=0.1)
    assert random_result.scores["perplexity"].mean > 1.9
    assert random_result.scores["perplexity"].chance == approx((2 * 8) ** 0.5, rel=0.02)


def test_forms_of_a_lemma_stay_in_one_fold():
    # Each lemma has the same form in two rows. If folds split them, high-dimensional vectors could be memorized.
    rows = [(word, word, case, CLASS_BY_WORD[word]) for word in WORDS[:40] for case in ("nom", "acc")]
    random_model = KeyedVectors(200)
    random_model.add_vectors(WORDS, np.random.default_rng(0).standard_normal((len(WORDS), 200)))
    results = rce_hf.evaluate("case-number", [random_model, build_keyed_vectors()], rows).results
    assert results["model 1"].scores["accuracy"].mean < 0.5
    assert results["model 2"].scores["accuracy"].mean > 0.9


def test_missing_words_score_at_chance_and_lower_the_coverage():
    unknown_rows = [(category, f"{word}x") for category, word in CATEGORY_ROWS]
    case_variant_rows = [(9, "WAAA"), (9, "Waae")]
    result = rce_hf.evaluate("topk", build_keyed_vectors(), unknown_rows + case_variant_rows).results["model 1"]
    assert result.covered == result.listed == 2 / 402
    assert result.scores["topk_euclidean"].mean == approx(0.25, abs=0.04)


def test_cli_compares_a_checkpoint_with_vector_files(pretrained, tmp_path, capsys):
    vectors = rce_hf.WordVectors.from_pretrained(pretrained)
    vector_paths = [tmp_path / "a|b.vec", tmp_path / "v.bin"]
    for path in vector_paths:
        vectors.save_word2vec_format(path, binary=path.suffix == ".bin")
    words = [word for word in vectors.index_to_key if word.isalpha() and word.islower()][:40]
    rows = [(first, second, len(first) % 5 + 0.5) for first, second in itertools.pairwise(words)]
    data_path = tmp_path / "pairs.csv"
    # The file has semicolons as delimiters, and decimal commas.
    lines = [f"{first};{second};{rating}\n".replace(".", ",") for first, second, rating in rows]
    data_path.write_text("Word1;Word2;Score\n" + "".join(lines))
    command = ["evaluate", "similarity", str(pretrained), *map(str, vector_paths), "--data", str(data_path)]

    main([*command, "--json"])
    results = json.loads(capsys.readouterr().out)["results"]
    errors = [abs(abs(vectors.similarity(first, second)) - rating / 5) for first, second, rating in rows]
    means = [result["scores"]["one_minus_error"]["mean"] for result in results.values()]
    assert means == approx([1 - np.mean(errors)] * 3, abs=1e-5)

    main(command)
    table = capsys.readouterr().out
    assert f"| {means[1]:.3f} | 100% | 100% |" in table
    assert "| a\\|b.vec |" in table
    assert "| Chance | 0.000 |" in table


@pytest.mark.parametrize(
    ("task", "content", "message"),
    [
        ("topk", "Kategorie,Wort\na,x\na,y\nb,z\nb,w", "'Kategorie' has 1 of the 2 rows"),
        ("topk", "a,x\na,y\nb,x\nb,w", "'x' is in two categories"),
        ("odd-one-out", "a,x\na,y\nb,z\nb,w", "Pass --size 2"),
        ("similarity", "a,b,1\nc,d,high", "line 2: 'high' is not a finite number"),
        ("similarity", "a,b,1\nc,d,-1", "from -1 to 1"),
        ("metaphor", "a,b,1\nc,d,2", "line 2: '2' is neither 0 nor 1"),
        ("chiasmus", '{"label": 1, "tokens": ["a"]}', "Line 1 of the data has no 'positions'"),
        (
            "chiasmus",
            '{"label": 1, "tokens": ["a"], "positions": [0, 1, 2, 3]}',
            "Line 1 of the data is not a valid candidate",
        ),
        ("ner", "a NOUN\nb VERB", "the tag O"),
        ("ner", "a O\nb B-X", "5 folds need 5 different sentences"),
        ("perplexity", "Too short.", "needs 10 sentences"),
        ("next-sentence", "Too short.", "usable sentences"),
    ],
)
def test_invalid_data_is_rejected_before_a_model_is_loaded(task, content, message, tmp_path):
    (tmp_path / "data.txt").write_text(content)
    with pytest.raises(InputError, match=message):
        rce_hf.evaluate(task, "no-such-model", tmp_path / "data.txt")
