"""An aligned model corrects typos, and leaves correct text in any language unchanged."""

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

import rce_hf
from rce_hf import add_noise
from support.source_models import FAST_ALIGNMENT_ARGUMENTS

# Most short words of any Latin-script language are one or two edits from an English word.
FOREIGN_SENTENCES = [
    "Hon fór til Havnar í gjár og keypti sær eina nýggja bók.",
    "Tað er ikki lætt at siga, hvussu veðrið verður í morgin.",
    "Hän meni eilen kauppaan ja osti sieltä uuden kirjan.",
    "Vi har ikke tid til å vente på bussen i dag, så vi går hjem.",
    "Wir haben gestern den ganzen Tag im Garten gearbeitet.",
    "Hij heeft gisteren een nieuwe fiets voor zijn zoon gekocht.",
    "Bugün hava çok güzel, bu yüzden sınır köyüne yürüdük.",
    "Mun in dieđe gos son lea dál, muhto son boahtá ihttin.",
    "Men kecha bozorga borib, onamga non va olma oldim.",
    "Jutro rano jedziemy do babci na wieś, a potem nad morze.",
]
PRIVATE_SENTENCE = "Ask Zorblatina why the expresssion is evaluated."


@pytest.fixture(scope="module")
def private_corpus(corpus, tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "private.txt"
    path.write_text(f"{PRIVATE_SENTENCE}\nQuenya and Quenya.\n\n{corpus.read_text()}", encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def output_directory(source, private_corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("aligned")
    rce_hf.align(source, private_corpus, directory, **FAST_ALIGNMENT_ARGUMENTS | {"max_steps": 200})
    return directory


@pytest.fixture(scope="module")
def model(output_directory):
    return AutoModel.from_pretrained(output_directory)


@pytest.fixture(scope="module")
def tokenizer(output_directory):
    return AutoTokenizer.from_pretrained(output_directory)


def find_changed_texts(model, tokenizer, source, texts):
    """Return the texts whose input vectors differ from the source's. This does not use `list_replacements`."""
    source_tokenizer = AutoTokenizer.from_pretrained(source)
    changed_texts = []
    for text in texts:
        inputs = tokenizer(text, return_tensors="pt", verbose=False)
        expected = model.get_input_embeddings()(source_tokenizer(text, return_tensors="pt", verbose=False).input_ids)
        if not torch.equal(model.embed(inputs["input_ids"], inputs["char_ids"])[0], expected):
            changed_texts.append(text)
    return changed_texts


def read_short_texts(corpus):
    return [" ".join(line.split()[:12]) for line in corpus.read_text().splitlines() if len(line) > 80][:70]


def test_other_languages_are_unchanged(model, tokenizer, source):
    texts = [*FOREIGN_SENTENCES, ". ".join(FOREIGN_SENTENCES)]
    assert find_changed_texts(model, tokenizer, source, texts) == []


def test_under_one_percent_of_the_udhr_changes(model, tokenizer, source, data):
    paths = (data / "unicode/udhr").glob("*.txt")
    lines = [line for path in paths for line in path.read_text(encoding="utf-8").splitlines()[:12]]
    assert len(find_changed_texts(model, tokenizer, source, lines)) <= 0.01 * len(lines)


def test_replacements_are_listed_with_their_offsets(model, tokenizer):
    text = "the functoin returns the vаlue of the expresion"
    replacements = model.list_replacements(tokenizer, text)
    assert [(item.word, item.replacement) for item in replacements] == [
        ("functoin", "function"),
        ("vаlue", "value"),
        ("expresion", "expression"),
    ]
    assert all(text[item.start : item.end] == item.word for item in replacements)
    assert model.list_replacements(tokenizer, ["", "the value", text]) == [[], [], replacements]


def test_a_greek_letter_is_corrected_in_a_known_word_only(model, tokenizer):
    replacement_lists = model.list_replacements(tokenizer, ["the name of the vαriable", "the name of TNFα and IFNγ"])
    assert [[item.replacement for item in items] for items in replacement_lists] == [["variable"], []]


def test_list_replacements_agrees_with_the_input_vectors(model, tokenizer, source, corpus):
    texts = add_noise(read_short_texts(corpus), 0.02, ["substitution", "lookalike"])
    replacement_lists = model.list_replacements(tokenizer, texts)
    actual = [text for text, replacements in zip(texts, replacement_lists, strict=True) if replacements]
    assert 10 < len(actual) < len(texts) - 10
    assert actual == find_changed_texts(model, tokenizer, source, texts)


def test_typos_are_corrected_in_a_long_text_and_in_one_text_of_a_pair(model, tokenizer):
    noisy_text = "the functoin retunrs the valeu of the expresion"
    long_text = "each statement in the class is executed once. " * 40 + noisy_text
    assert "function" in [item.replacement for item in model.list_replacements(tokenizer, long_text)]
    inputs = tokenizer(FOREIGN_SENTENCES[1], noisy_text, return_tensors="pt")
    vectors = model.embed(inputs["input_ids"], inputs["char_ids"])[0]
    is_changed = (vectors != model.get_input_embeddings()(inputs["input_ids"])).any(-1)
    assert inputs["token_type_ids"][is_changed].unique().tolist() == [1]


def test_noisy_text_share_shifts_the_noise_test(tokenizer, output_directory, corpus):
    texts = add_noise(read_short_texts(corpus), 0.02)

    def count_changed_texts(noisy_text_share):
        model = AutoModel.from_pretrained(output_directory, noisy_text_share=noisy_text_share)
        return sum(map(bool, model.list_replacements(tokenizer, texts)))

    assert count_changed_texts(0.01) < count_changed_texts(0.3) < count_changed_texts(0.99)


def test_a_word_that_occurs_once_is_neither_correct_nor_saved(model, tokenizer, output_directory):
    words = set(rce_hf.WordVectors.from_pretrained(output_directory))
    assert "quenya" in words
    assert words.isdisjoint({"zorblatina", "expresssion"})
    char_ids = torch.from_numpy(tokenizer.alphabet.spell(["Zorblatina", "Quenya"]))
    log_priors = model.corrector.lexicon.get_log_prior(char_ids)
    assert (log_priors > -100).tolist() == [False, True]
    assert [item.replacement for item in model.list_replacements(tokenizer, "the expresssion")] == ["expression"]


def test_min_count_one_keeps_every_word(source, private_corpus, tmp_path):
    rce_hf.align(source, private_corpus, tmp_path, **FAST_ALIGNMENT_ARGUMENTS, min_count=1)
    assert "zorblatina" in set(rce_hf.WordVectors.from_pretrained(tmp_path))


def test_words_beyond_max_lexicon_count_as_correct(source, private_corpus, tmp_path):
    result = rce_hf.align(source, private_corpus, tmp_path, **FAST_ALIGNMENT_ARGUMENTS, max_lexicon=100)
    assert "quenya" not in set(rce_hf.WordVectors.from_pretrained(tmp_path))
    lexicon = AutoModel.from_pretrained(tmp_path).corrector.lexicon
    assert lexicon.get_log_prior(torch.from_numpy(result.tokenizer.alphabet.spell(["Quenya"]))) > -100


def test_the_report_gives_the_changed_fraction_of_held_out_sentences(source, corpus, tmp_path, capsys):
    # The end of a corpus is held out. Here every second sentence of it has a homoglyph.
    sentences = [f"The {'vаlue' if index % 2 else 'value'} is returned by the function." for index in range(200)]
    (tmp_path / "corpus.txt").write_text("\n".join([corpus.read_text(), *sentences]), encoding="utf-8")
    report = rce_hf.align(source, tmp_path / "corpus.txt", tmp_path / "model", **FAST_ALIGNMENT_ARGUMENTS).fidelity
    assert report["sentence_count"] > 40
    assert report["changed_fraction"] == pytest.approx(0.5, abs=0.03)
    expected = f"It changes {report['changed_fraction']:.1%} of {report['sentence_count']} clean held-out sentences"
    assert expected in capsys.readouterr().err
    assert expected in (tmp_path / "model/README.md").read_text()
