"""With a Turkic `language`, I pairs with ı and İ with i."""

import json
import random
import unicodedata

import numpy as np
import pytest
from transformers import AutoTokenizer

import rce_hf
from rce_hf import RCETokenizer
from rce_hf.cooccurrence.word_types import WordTypes
from rce_hf.data.word_stream import WordStream, write_stream
from rce_hf.evaluation.embeddings import Embedding
from rce_hf.model.rce_alphabet import check_alphabet_version
from rce_hf.training.initialization import build_tokenizer, load_initial_config
from rce_hf.vector_training.options import resolve_options
from rce_hf.vector_training.sampling import ExampleSampler, TypeTargets
from rce_hf_cli import main
from support.helpers import FAST_TRAINING_ARGUMENTS, FAST_VECTOR_ARGUMENTS, run_python

LOWER_CASE = {"Işık": "ışık", "İnsan": "insan", "KIR": "kır", "KİR": "kir", "MİLLÎ": "millî"}
TEXT = " ".join(LOWER_CASE)
LOWER_CASE_WORDS = list(LOWER_CASE.values())


def create_tokenizer(words=(), **settings):
    return build_tokenizer(*load_initial_config(resolve_options(settings)), list(words))


@pytest.fixture(scope="module")
def uncased_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("turkish")
    texts = iter([TEXT, " ".join(LOWER_CASE_WORDS)] * 10)
    rce_hf.train_vectors(texts, directory, language="tr", do_lower_case=True, **FAST_VECTOR_ARGUMENTS)
    return directory


@pytest.mark.parametrize(
    ("languages", "expected"),
    [
        (["tr", "tr-TR", "az", "az-Latn-AZ", "crh", "gag", "tt-Latn", "kk-Latn"], ["ı", "i"]),
        ([None, "en", "trv", "de-Latn", "uz-Latn", "tk", "az-Cyrl", "az-Arab", "tt", "kk-KZ"], ["i", "i\u0307"]),
    ],
)
def test_the_language_and_its_script_select_the_casing(languages, expected):
    for language in languages:
        assert create_tokenizer(language=language, do_lower_case=True).tokenize("I İ") == expected, language


@pytest.mark.parametrize("form", ["NFC", "NFD"])
@pytest.mark.parametrize("options", [{}, {"return_length": True}])
def test_ids_spellings_and_tokens_are_those_of_the_lower_case(form, options):
    tokenizer = create_tokenizer(["IŞIK", "insan"], language="tr", do_lower_case=True)
    encoding = tokenizer(unicodedata.normalize(form, TEXT), add_special_tokens=False, **options)
    assert encoding["input_ids"] == [5, 6, 1, 1, 1]
    assert encoding.tokens() == LOWER_CASE_WORDS
    np.testing.assert_array_equal(encoding["char_ids"], RCETokenizer().spell(LOWER_CASE_WORDS))
    assert tokenizer.convert_tokens_to_ids(["Işık", "İNSAN"]) == [5, 6]


def test_vectors_list_and_look_up_the_lower_case(uncased_directory):
    vectors = rce_hf.WordVectors.from_pretrained(uncased_directory)
    assert vectors.index_to_key == sorted(LOWER_CASE_WORDS)
    np.testing.assert_allclose(vectors[list(LOWER_CASE)], vectors[LOWER_CASE_WORDS], atol=1e-5)


def test_searches_exclude_only_the_query_word(uncased_directory, capsys):
    expected = sorted(set(LOWER_CASE_WORDS) - {"kır"})
    vectors = rce_hf.WordVectors.from_pretrained(uncased_directory)
    assert sorted(word for word, _ in vectors.most_similar("KIR")) == expected
    capsys.readouterr()
    main(["neighbors", str(uncased_directory), "KIR"])
    assert sorted(line.split("\t")[1] for line in capsys.readouterr().out.splitlines()) == expected


def test_evaluation_finds_capitalized_words_in_the_vocabulary(uncased_directory):
    assert all(map(Embedding(uncased_directory).is_in_vocabulary, LOWER_CASE))


def test_init_keeps_the_casing_of_its_checkpoint(uncased_directory, tmp_path):
    texts = iter([TEXT, " ".join(LOWER_CASE_WORDS)])
    settings = FAST_TRAINING_ARGUMENTS | {"max_steps": 1, "init": str(uncased_directory)}
    tokenizer = rce_hf.pretrain(texts, tmp_path / "model", **settings).tokenizer
    assert tokenizer.convert_ids_to_tokens(range(5, len(tokenizer))) == sorted(LOWER_CASE_WORDS)
    RCETokenizer(LOWER_CASE_WORDS, do_lower_case=True).save_pretrained(tmp_path / "model")
    assert create_tokenizer(init=str(tmp_path / "model"), language="tr").tokenize("KIR") == ["kir"]


def test_remote_code_keeps_the_casing(uncased_directory):
    script = (
        "import json, sys; sys.modules['rce_hf'] = None; from transformers import AutoTokenizer; "
        "print(json.dumps(AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=True).tokenize(sys.argv[2])))"
    )
    assert json.loads(run_python("-c", script, uncased_directory, TEXT)) == LOWER_CASE_WORDS


def test_the_version_check_of_earlier_releases_rejects_only_turkic_lower_casing(uncased_directory, tmp_path):
    def check_saved_version(directory):
        check_alphabet_version(json.loads((directory / "tokenizer_config.json").read_text())["alphabet_version"])

    AutoTokenizer.from_pretrained(uncased_directory).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="Upgrade rce_hf"):
        check_saved_version(tmp_path)
    for settings in ({"language": "tr"}, {"do_lower_case": True}):
        create_tokenizer(**settings).save_pretrained(tmp_path)
        check_saved_version(tmp_path)


def test_cased_counting_merges_the_case_variants_of_a_word(tmp_path):
    lines = ["Irmak a", "", "ırmak b", "", "KIR a", "", "kir b"]
    write_stream(tmp_path, [("", lines)], create_tokenizer(language="tr"))
    word_types = WordTypes(WordStream(tmp_path))
    row_count = len(word_types.words)
    counts = word_types.count_contexts(
        np.arange(row_count, dtype=np.int32), [0, 0, 1], np.ones(row_count), seed=0
    ).toarray()
    next_word_counts = {word: row[:2].tolist() for word, row in zip(word_types.words, counts, strict=True)}
    assert next_word_counts == {
        "a": [0, 0],
        "b": [0, 0],
        "Irmak": [1, 1],
        "ırmak": [1, 1],
        "KIR": [1, 0],
        "kir": [0, 1],
    }


def test_cased_vectors_of_one_word_are_close(tmp_path):
    generator = random.Random(0)
    topics = [["".join(generator.choices("bdkmaeou", k=6)) for _ in range(10)] for _ in range(6)]
    topics[0].append("İş")
    topics[1].append("iş")
    texts = (" ".join(generator.choices(topics[index % 6], k=30)) for index in range(300))
    vectors = rce_hf.train_vectors(texts, tmp_path, language="tr", **FAST_VECTOR_ARGUMENTS)
    assert vectors.similarity("İş", "iş") > 0.9


def test_case_augmentation_keeps_the_word(tmp_path):
    tokenizer = create_tokenizer(language="tr")
    write_stream(tmp_path, [("", ["ilık"])], tokenizer)
    types = TypeTargets(["ilık"], np.ones(1), {})
    examples = ExampleSampler(
        ["counts"], WordStream(tmp_path), [], tokenizer, np.zeros(2), window_size=1, type_targets=types
    )
    char_ids = examples(np.random.default_rng(0), range(30))["types"]
    assert set(map(tokenizer.alphabet.decode_row, char_ids.tolist())) == {"ilık", "İlık", "İLIK"}
