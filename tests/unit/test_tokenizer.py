"""`RCETokenizer`: splitting, encoding, padding, decoding and saving."""

import copy
import inspect
import itertools
import pickle
import random
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from datasets.fingerprint import Hasher
from store_checkpoint import CHECKPOINTS_DIRECTORY
from transformers import AutoTokenizer, BertTokenizer, PreTrainedTokenizer, PreTrainedTokenizerFast

from rce_hf import RCETokenizer
from rce_hf.model import rce_alphabet, rce_word_encoding
from rce_hf.model.rce_alphabet import SPECIAL_TOKENS

WORDS = ["the", "cat", "sat", "on", "a", "mat", ".", ",", "Tórshavn"]


@pytest.fixture
def tokenizer():
    return RCETokenizer(WORDS)


def convert_to_lists(encoding):
    return {key: [np.asarray(row).tolist() for row in value] for key, value in encoding.items()}


def test_is_an_instance_of_both_tokenizer_base_classes(tokenizer):
    assert isinstance(tokenizer, PreTrainedTokenizer)
    assert isinstance(tokenizer, PreTrainedTokenizerFast)
    assert tokenizer.is_fast


@pytest.mark.parametrize(
    "words",
    [
        ["अपने", "यहाँ", "यह", "أهلاً"],
        ["ශ්\u200dරී", "गर्\u200dयो", "می\u200cخواهم"],
        ["İstanbul", "ılık", "I", "Maße", "ẞ", "ΟΔΟΣ", "οδος", "ǅ"],
        ["oʻzbek", "o‘zbek", "o'zbek", "прив'язана", "rock'n'roll"],
        ["👍🏽", "👨\u200d👩\u200d👧", "🇫🇴", "1\ufe0f\u20e3", "❤\ufe0f"],
        ["Silben\u00adtrennung", "zero\u200bwidth"],
    ],
)
@pytest.mark.parametrize("space", [" ", "\u00a0", "\t\r\n", "\u3000"])
def test_words_are_not_split_and_offsets_match_the_text(tokenizer, words, space):
    for form in ("NFC", "NFD"):
        text = unicodedata.normalize(form, space.join(words))
        encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        assert [text[start:end] for start, end in encoding["offset_mapping"]] == text.split()
        assert encoding.tokens() == tokenizer.tokenize(text) == words
        assert tokenizer.decode(encoding) == " ".join(words)


@pytest.mark.parametrize(
    ("text", "settings", "words"),
    [
        ("«Non-stop», 'he' said.", {}, "« Non - stop » , ' he ' said ."),
        ("ʼaka' ma:ori non-stop", {"word_characters": "':-"}, "ʼaka' ma:ori non-stop"),
        ("中文abc🇫🇴🇮🇸😀😀", {}, "中 文 abc 🇫🇴 🇮🇸 😀 😀"),
        ("ÉCOLE ΟΔΟΣ [MASK]", {"do_lower_case": True}, "école οδος [MASK]"),
    ],
)
def test_text_is_split_at_punctuation_and_symbols(text, settings, words):
    assert RCETokenizer(**settings).tokenize(text) == words.split()


def test_unspaced_scripts_are_split_losslessly_to_fit_the_width(tokenizer):
    text = "เราทุกคนเกิดมาอย่างอิสระเราทุกคนมีความคิดและความเข้าใจเป็นของเราเอง" * 3
    words = tokenizer.decode(tokenizer(text), skip_special_tokens=True).split()
    assert "".join(words) == text
    assert all(unicodedata.category(word[0]) == "Lo" for word in words)


def test_composed_and_decomposed_dictionary_words_get_one_id(tokenizer):
    for options in ({}, {"return_offsets_mapping": True}):
        assert tokenizer("To\u0301rshavn Tórshavn x", **options)["input_ids"] == [2, 13, 13, 1, 3]
    assert tokenizer.convert_tokens_to_ids("To\u0301rshavn") == 13
    assert RCETokenizer(["École"], do_lower_case=True)("ÉCOLE")["input_ids"] == [2, 5, 3]


OPTIONS = [
    {},
    {"add_special_tokens": False, "return_token_type_ids": False},
    {"padding": True, "pad_to_multiple_of": 8},
    {"padding": "max_length", "max_length": 40, "padding_side": "left"},
    {"truncation": True, "max_length": 7},
    {"truncation": True, "max_length": 64, "padding": True, "return_tensors": "pt"},
    {"truncation": True, "max_length": 8, "padding": True, "return_tensors": "np", "return_length": True},
    {"return_offsets_mapping": True, "return_special_tokens_mask": True},
    {"return_offsets_mapping": True, "padding": True, "return_tensors": "pt"},
    {"return_offsets_mapping": True, "truncation": True, "max_length": 7},
]
OVERFLOW_OPTIONS = {
    "truncation": "only_first",
    "max_length": 12,
    "stride": 2,
    "return_overflowing_tokens": True,
    "padding": True,
}


@pytest.mark.parametrize("options", [*OPTIONS, OVERFLOW_OPTIONS])
@pytest.mark.parametrize("form", ["single", "pair", "split", "split pair"])
@pytest.mark.parametrize("side", ["right", "left"])
def test_agrees_with_bert_tokenizer(options, form, side):
    """On words that both have in their dictionary, everything but `char_ids` is what `BertTokenizer` returns."""
    vocab = {word: index for index, word in enumerate([*SPECIAL_TOKENS, *WORDS])}
    rce_tokenizer = RCETokenizer(vocab, truncation_side=side)
    bert_tokenizer = BertTokenizer(vocab, do_lower_case=False, truncation_side=side)
    generator = random.Random(0)
    max_word_counts = [14, 2] if "pair" in form else [14]
    inputs = [
        [generator.choices([*WORDS, "cat,"], k=generator.randint(1, max_word_count)) for _ in range(6)]
        for max_word_count in max_word_counts
    ]
    if "split" not in form:
        inputs = [list(map(" ".join, texts)) for texts in inputs]
    options = options | {"is_split_into_words": "split" in form}
    actual = rce_tokenizer(*inputs, **options)
    expected = bert_tokenizer(*inputs, **options)
    assert type(actual["input_ids"]) is type(expected["input_ids"])
    spellings = actual.pop("char_ids")
    assert convert_to_lists(actual) == convert_to_lists(expected)
    for index, rows in enumerate(spellings):
        assert actual.word_ids(index) == expected.word_ids(index)
        assert actual.sequence_ids(index) == expected.sequence_ids(index)
        assert actual.tokens(index) == expected.tokens(index)
        assert [rce_tokenizer.alphabet.decode_row(word.tolist()) or "[PAD]" for word in rows] == expected.tokens(index)


@pytest.mark.parametrize("options", OPTIONS[:6])
def test_the_fast_path_equals_the_backend_on_random_text(tokenizer, options):
    generator = random.Random(0)
    chars = "ab Éé\u0301'’.-\x00\x1c\u0085\u200b\u200d中กิか\u3099가\u1161👩🏽🇫\U0001e030\U00011103\ufeff"
    texts = ["".join(generator.choices(chars, k=generator.randint(0, 18))) for _ in range(500)]
    for inputs in ([texts], [texts, texts[::-1]]):
        expected = tokenizer(*inputs, return_offsets_mapping=True, return_length=True, **options)
        del expected["length"]
        assert convert_to_lists(tokenizer(*inputs, return_offsets_mapping=True, **options)) == convert_to_lists(
            expected
        )
        del expected["offset_mapping"]
        assert convert_to_lists(tokenizer(*inputs, **options)) == convert_to_lists(expected)


def test_output_shapes_and_dtypes(tokenizer):
    assert tokenizer("a dog")["char_ids"].shape == (4, 48)
    assert [rows.shape for rows in tokenizer(["a dog", ""])["char_ids"]] == [(4, 48), (2, 48)]
    assert tokenizer("", add_special_tokens=False)["char_ids"].shape == (0, 48)
    batch = tokenizer("a dog", return_tensors="pt")
    assert (batch["input_ids"].dtype, batch["char_ids"].dtype) == (torch.int64, torch.int32)
    assert batch["char_ids"].shape == (1, 4, 48)
    with pytest.raises(ValueError, match="padding"):
        tokenizer(["a", "a dog"], return_tensors="pt")


def test_lazy_word_ids_use_the_settings_at_the_time_of_the_call(tokenizer):
    encoding = tokenizer(["a", "a b c"], padding=True)
    tokenizer.padding_side = "left"
    tokenizer("x y z", truncation=True, max_length=3)
    assert encoding.word_ids(0) == [None, 0, None, None, None]
    assert pickle.loads(pickle.dumps(tokenizer("a dog"))).tokens() == ["[CLS]", "a", "dog", "[SEP]"]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("convert", [lambda value: value, lambda value: np.asarray(value).tolist(), torch.tensor])
def test_pad_equals_padding_in_the_call(tokenizer, side, convert):
    texts = ["a dog sat", "b"]
    features = [{key: convert(value) for key, value in tokenizer(text).items()} for text in texts]
    options = {"padding_side": side, "pad_to_multiple_of": 4, "return_tensors": "pt"}
    torch.testing.assert_close(
        dict(tokenizer.pad(features, **options)), dict(tokenizer(texts, padding=True, **options))
    )
    options = {"padding": "max_length", "max_length": 9, "padding_side": side}
    assert convert_to_lists(tokenizer.pad(tokenizer("b"), **options)) == convert_to_lists(tokenizer("b", **options))


@pytest.mark.parametrize("tensor_type", [None, "pt"])
def test_pad_rejects_columns_of_different_lengths(tokenizer, tensor_type):
    columns = dict(tokenizer(["a dog sat", "b"]))
    for text_count in (0, 1):
        with pytest.raises(ValueError, match=f"char_ids has length {text_count}, but input_ids has length 2"):
            tokenizer.pad(columns | {"char_ids": columns["char_ids"][:text_count]}, return_tensors=tensor_type)
    truncated_char_ids = [rows[:3] for rows in columns["char_ids"]]
    with pytest.raises(ValueError, match="char_ids has length 3, but input_ids has length 5"):
        tokenizer.pad(columns | {"char_ids": truncated_char_ids}, return_tensors=tensor_type)


@pytest.mark.parametrize("tensor_type", [None, "np", "pt"])
@pytest.mark.parametrize("name", ["v1-default", "v1-aligned"])
def test_pad_accepts_positional_arguments(name, tensor_type):
    tokenizer = AutoTokenizer.from_pretrained(CHECKPOINTS_DIRECTORY / name)
    texts = ["a dog sat on the mat", "b"]
    actual = tokenizer.pad([tokenizer(text) for text in texts], True, None, 4, "left", True, tensor_type)
    expected = tokenizer(texts, padding=True, pad_to_multiple_of=4, padding_side="left", return_tensors=tensor_type)
    assert convert_to_lists(actual) == convert_to_lists(expected)
    assert type(actual["char_ids"]) is type(expected["char_ids"])


@pytest.mark.parametrize("method", ["pad", "get_special_tokens_mask", "convert_ids_to_tokens"])
def test_overrides_have_the_parameters_of_the_base_class(method):
    def get_defaults(tokenizer_class):
        parameters = inspect.signature(getattr(tokenizer_class, method)).parameters.values()
        return [(parameter.name, parameter.default) for parameter in parameters]

    assert get_defaults(RCETokenizer) == get_defaults(PreTrainedTokenizerFast)


def test_batch_decode_defaults_to_the_configured_space_cleanup():
    tokenizer = RCETokenizer(WORDS, clean_up_tokenization_spaces=True)
    input_ids = tokenizer(["the cat."])["input_ids"]
    assert tokenizer.batch_decode(input_ids, True) == ["the cat."]
    assert tokenizer.batch_decode(input_ids, True, False) == ["the cat ."]


def test_decode_uses_the_char_ids_argument_with_a_mapping(tokenizer):
    encoding = tokenizer("the dog")
    assert tokenizer.decode({"input_ids": encoding["input_ids"]}, True, char_ids=encoding["char_ids"]) == "the dog"


def test_special_tokens_mask_rejects_a_second_sequence_with_special_tokens(tokenizer):
    with pytest.raises(ValueError, match="token_ids_1"):
        tokenizer.get_special_tokens_mask([2, 5, 3], [6, 3], True)


def test_unknown_words_are_not_special(tokenizer):
    encoding = tokenizer("the dog [MASK]")
    ids = encoding["input_ids"]
    assert tokenizer.get_special_tokens_mask(ids, already_has_special_tokens=True) == [1, 0, 0, 1, 1]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "the [UNK]"
    assert tokenizer.convert_ids_to_tokens(ids, skip_special_tokens=True) == ["the", "[UNK]"]
    assert tokenizer.decode(ids, char_ids=encoding["char_ids"]) == "[CLS] the dog [MASK] [SEP]"
    batch = tokenizer(["the dog", "emu"], padding=True, return_tensors="pt")
    assert tokenizer.batch_decode(batch["input_ids"], True, char_ids=batch["char_ids"]) == ["the dog", "emu"]
    assert tokenizer.decode(char_ids=batch["char_ids"], skip_special_tokens=True) == ["the dog", "emu"]


def test_saving_preserves_settings_dictionary_and_added_tokens(tmp_path):
    original = RCETokenizer(WORDS, width=20, do_lower_case=True, hangul="cv", word_characters="-", padding_side="left")
    assert original("dog")["input_ids"] == [2, 1, 3]
    original.add_tokens(["<e1>", "dog"])
    original.save_pretrained(tmp_path)
    texts = ["The <e1> non-stop 한국어 TÓRSHAVN dog", "Dog"]
    expected = original(texts, padding=True)
    assert expected["input_ids"] == [[2, 5, 14, 1, 1, 13, 15, 3], [0, 0, 0, 0, 0, 2, 15, 3]]
    for copied in (
        AutoTokenizer.from_pretrained(tmp_path),
        copy.deepcopy(original),
        pickle.loads(pickle.dumps(original)),
    ):
        assert convert_to_lists(copied(texts, padding=True)) == convert_to_lists(expected)


def test_saving_does_not_overwrite_a_users_module(tokenizer, tmp_path):
    path = tmp_path / "rce_alphabet.py"
    path.write_text("user code")
    with pytest.raises(FileExistsError, match=r"rce_alphabet\.py"):
        tokenizer.save_pretrained(tmp_path)
    assert path.read_text() == "user code"
    # A killed save leaves a prefix of the file.
    path.write_text(inspect.getsource(rce_alphabet)[:20])
    tokenizer.save_pretrained(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path)("cat")["input_ids"] == [2, 6, 3]


def test_encoding_does_not_change_the_fingerprint(tokenizer):
    fingerprint = Hasher.hash(tokenizer)
    tokenizer("Þórshöfn")
    assert Hasher.hash(tokenizer) == fingerprint != Hasher.hash(RCETokenizer(WORDS, hangul="cv"))


def test_the_cache_is_bounded(tokenizer, monkeypatch):
    monkeypatch.setattr(rce_word_encoding, "_MAX_CACHE_BYTES", 2000)
    text = " ".join(map(str, range(300)))
    assert tokenizer.decode(tokenizer(text), skip_special_tokens=True) == text
    assert max(len(tokenizer.lexicon._word_cache), len(tokenizer.lexicon._chunk_cache)) < 20


def test_threads_get_the_single_threaded_results(tokenizer):
    def encode_batch(max_length):
        return convert_to_lists(
            tokenizer(["a b c d e f g h"] * 20, truncation=True, max_length=max_length, return_length=True)
        )

    max_lengths = list(itertools.islice(itertools.cycle(range(3, 10)), 300))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(encode_batch, max_lengths)) == list(map(encode_batch, max_lengths))


@pytest.mark.parametrize(
    "settings", [{"width": 8}, {"hangul": "jamo"}, {"word_characters": "- "}, {"alphabet_version": 2}]
)
def test_the_error_for_an_invalid_setting_names_it(settings):
    with pytest.raises(ValueError, match=next(iter(settings)).replace("_", ".")):
        RCETokenizer(**settings)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("has_attention_mask", [False, True])
def test_padding_many_samples_equals_the_base_class(tokenizer, side, has_attention_mask):
    options = {"return_special_tokens_mask": True, "return_attention_mask": has_attention_mask}
    features = [{**tokenizer("a cat " * index, "sat", **options), "label": index} for index in range(12)]
    actual = tokenizer.pad(features, pad_to_multiple_of=8, padding_side=side, return_tensors="pt")
    expected = tokenizer.pad(features, "max_length", max_length=32, padding_side=side, return_tensors="pt")
    torch.testing.assert_close(dict(actual), dict(expected))
