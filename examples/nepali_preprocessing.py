"""Preprocess a corpus as in Pande and Shakya, *Efficient Word Embedding for Nepali*.

python examples/nepali_preprocessing.py corpus.txt cleaned.txt

The corpus is UTF-8 text, optionally compressed. The script keeps Devanagari words, splits off postpositions, and drops
stop words and sentences of three words or fewer. POSTPOSITIONS and STOP_WORDS are model-written; replace them with
your own lists.
"""

import re
import sys
from pathlib import Path

import fsspec

MIN_SENTENCE_WORDS = 4
# Devanagari letters, marks and joiners, without digits and the danda.
WORD_REGEX = re.compile(r"[\u0900-\u0963\u0971-\u097f\u200c\u200d]+")
SENTENCE_END_REGEX = re.compile(r"[।॥?!]")
POSTPOSITIONS = "हरू हरु द्वारा अनुसार माथि भित्र भन्दा सम्म देखि बाट लाई सँग संग बीच प्रति तिर ले को का की मा मै कै"
SUFFIXED_WORD_REGEX = re.compile(f"(.{{3,}}?)({POSTPOSITIONS.replace(' ', '|')})")
STOP_WORDS = set(
    f"""{POSTPOSITIONS} र तर वा पनि नै त भने कि यो त्यो यी ती यस त्यस सो उक्त म हामी तिमी तपाईं ऊ उनी उन छ छन् छैन हो
    होइन थियो थिए हुन्छ हुने भएको भयो गर्न गर्ने गरेको गरे गरी लागि एक केही कुनै सबै अब जुन जो के किन तथा एवं""".split()
)


def split_postpositions(word):
    """Return the stem of `word`, followed by its postpositions."""
    match = SUFFIXED_WORD_REGEX.fullmatch(word)
    return [*split_postpositions(match[1]), match[2]] if match else [word]


def extract_sentences(line):
    """Yield the sentences of `line` that remain after filtering, as lists of words."""
    for sentence in SENTENCE_END_REGEX.split(line):
        parts = [part for word in WORD_REGEX.findall(sentence) for part in split_postpositions(word)]
        words = [part for part in parts if part not in STOP_WORDS]
        if len(words) >= MIN_SENTENCE_WORDS:
            yield words


def main(corpus_path, output_path):
    with (
        fsspec.open(str(corpus_path), "rt", encoding="utf-8-sig", compression="infer") as corpus_file,
        Path(output_path).open("x", encoding="utf-8") as output_file,
    ):
        for line in corpus_file:
            if not line.strip():
                # Keep blank lines, which separate documents.
                output_file.write("\n")
            for words in extract_sentences(line):
                output_file.write(" ".join(words) + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
