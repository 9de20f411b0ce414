import random
import unicodedata

import numpy as np
import pandas as pd
import pytest
from rapidfuzz.distance import OSA

from rce_hf import InputError, Noise, RCEDataCollator, RCETokenizer, add_noise
from rce_hf.data.homoglyphs import load_ascii_equivalents
from rce_hf.data.noise import NOISE_TYPES

TEXT = "The quick brown fox, aged 12, jumps over the lazy dog!  " * 200
LETTER_NOISE_TYPES = [noise_type for noise_type in NOISE_TYPES if noise_type != "misspelling"]


def sample_corruptions(word, noise_type, rate=1):
    return set(add_noise(f"{word} " * 400, rate, noise_type).split())


@pytest.mark.parametrize("noise_type", LETTER_NOISE_TYPES)
def test_noise_depends_on_the_seed_and_edits_only_letters(noise_type):
    noisy_text = add_noise(TEXT, 0.1, noise_type, seed=1)
    assert noisy_text != TEXT
    assert noisy_text == add_noise(["other", TEXT], 0.1, noise_type, seed=1)[1]
    assert noisy_text != add_noise(TEXT, 0.1, noise_type, seed=2)
    for substring in (" ", ", ", " 12, "):
        assert noisy_text.count(substring) == TEXT.count(substring)
    assert add_noise(TEXT, 0, noise_type) == TEXT


@pytest.mark.parametrize("noise_type", ["substitution", "symbol", "keyboard", "insertion", "deletion", "doubling"])
def test_the_rate_is_the_fraction_of_edited_letters(noise_type):
    edit_count = OSA.distance(TEXT, add_noise(TEXT, 0.1, noise_type))
    letter_count = sum(map(str.isalpha, TEXT))
    assert edit_count / letter_count == pytest.approx(0.1, abs=0.012)


def test_each_noise_type_produces_its_documented_edits():
    assert sample_corruptions("G", "keyboard") == set("FHTYVB")
    assert sample_corruptions("ab", "transposition") == {"ba"}
    assert sample_corruptions("a", "deletion") == {"a"}
    assert sample_corruptions("te", "vowel") == {"ta", "ti", "to", "tu", "ty"}
    assert sample_corruptions("ll", "doubling", rate=0.3) >= {"l", "lll"}
    homoglyphs = sample_corruptions("a", "lookalike")
    assert {"а", "α"} < homoglyphs
    assert {load_ascii_equivalents()[char] for char in homoglyphs} == {"a"}


@pytest.mark.parametrize(("word", "script"), [("नेपाल", "DEVANAGARI"), ("привет", "CYRILLIC"), ("Größe", "LATIN")])
def test_substitution_preserves_the_script_in_any_normalization_form(word, script):
    text = f"{word} " * 50
    noisy_text = add_noise(text, 0.5, "substitution")
    assert {unicodedata.name(char).split()[0] for char in noisy_text if char != " "} == {script}
    assert noisy_text.count(word) < 10
    noisy_decomposed_text = add_noise(unicodedata.normalize("NFD", text), 0.5, "substitution")
    assert unicodedata.normalize("NFC", noisy_decomposed_text) == unicodedata.normalize("NFC", noisy_text)


def test_misspellings_preserve_the_letter_case(tmp_path):
    path = tmp_path / "list.tsv"
    path.write_text("weird\twierd\nnull\tnul\n")
    assert add_noise("Weird, WEIRD, weird null.", 1, "misspelling", misspellings=path) == "Wierd, WIERD, wierd nul."


def test_misspellings_are_read_from_a_data_frame_by_column_name():
    misspellings = pd.DataFrame({"misspelt": ["teh"], "correct": ["the"]})
    assert add_noise("the end", 1.0, "misspelling", misspellings=misspellings) == "teh end"


@pytest.mark.parametrize(
    ("arguments", "message"), [((10,), "0.1"), ((0.1, "x"), "kinds"), ((0.1, "misspelling"), "list")]
)
def test_invalid_arguments_raise_an_input_error(arguments, message):
    with pytest.raises(InputError, match=message):
        Noise(*arguments)


@pytest.mark.parametrize("rate", [0, 0.2, 1])
@pytest.mark.parametrize(("noise_type", "edited_indices"), [("substitution", [0, 1, 3]), ("misspelling", [0])])
def test_sampling_the_first_edit_separately_preserves_the_edit_rates(rate, noise_type, edited_indices):
    word = "ab1c"
    noise = Noise(rate, noise_type, [(word, "xb1c")])
    generator = random.Random(0)
    first_edits = noise.sample_first_edits(np.random.default_rng(0).random(5000))
    noisy_words = [noise.corrupt_from(word, first_edit, generator) for first_edit in first_edits.tolist()]
    for index, char in enumerate(word):
        actual_rate = np.mean([noisy_word[index] != char for noisy_word in noisy_words])
        expected_rate = rate if index in edited_indices else 0
        assert actual_rate == pytest.approx(expected_rate, rel=0.1)


def test_the_collator_corrupts_the_inputs_but_not_the_targets():
    tokenizer = RCETokenizer(["quick", "fox"])
    features = [{**tokenizer(TEXT[:500]), "mask_seed": 0}]
    clean_batch = RCEDataCollator(tokenizer)(features)
    noisy_batch = RCEDataCollator(tokenizer, noise=Noise(0.2))(features)
    for key in ("target_char_ids", "labels"):
        assert np.array_equal(clean_batch[key], noisy_batch[key])
    is_corrupted = (clean_batch["char_ids"] != noisy_batch["char_ids"]).any(2)
    assert 0.25 < is_corrupted.float().mean() < 0.6
    noisy_words = [tokenizer.alphabet.decode_row(row) for row in noisy_batch["char_ids"][0].tolist()]
    assert tokenizer.convert_tokens_to_ids(noisy_words) == noisy_batch["input_ids"][0].tolist()
