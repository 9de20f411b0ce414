"""The baseline of an aligned model: symspellpy and homoglyph folding, applied to the source model's input."""

import re
from collections import Counter
from functools import cache
from importlib.resources import files

from symspellpy import SymSpell, Verbosity

from rce_hf.data.homoglyphs import load_ascii_equivalents

_WORD_PATTERN = re.compile(r"[^\W_]+(?:\|[^\W_]+)*")


class SpellChecker:
    """Corrects English texts. The words of `corpus` and of `vocabulary` also count as correct."""

    def __init__(self, corpus=(), vocabulary=()):
        self.symspell = SymSpell(max_dictionary_edit_distance=2)
        dictionary_path = files("symspellpy") / "frequency_dictionary_en_82_765.txt"
        self.symspell.load_dictionary(str(dictionary_path), term_index=0, count_index=1)
        word_counts = Counter(word for text in corpus for word in _WORD_PATTERN.findall(text.lower()))
        # Give the corpus the same total count as symspellpy's English dictionary.
        count_scale = sum(self.symspell.words.values()) // max(word_counts.total(), 1)
        for word, count in word_counts.items():
            self.symspell.create_dictionary_entry(word, count * count_scale)
        self.vocabulary = set(vocabulary)
        self.homoglyph_table = {ord(character): letter for character, letter in load_ascii_equivalents().items()}
        self.correct_word = cache(self._correct_word)

    def _correct_word(self, word):
        letter_count = sum(map(str.isalpha, word))
        if word.lower() in self.vocabulary or letter_count < len(word) / 2:
            return word
        return self.symspell.lookup(word, Verbosity.TOP, include_unknown=True, transfer_casing=True)[0].term

    def correct_texts(self, texts):
        folded_texts = (text.translate(self.homoglyph_table) for text in texts)
        return [_WORD_PATTERN.sub(lambda match: self.correct_word(match[0]), text) for text in folded_texts]
