"""Throughput of `RCETokenizer` and `BertTokenizer` by language. Each RCE pass starts with an empty cache."""

import gc
import statistics
import time

from harness.data import MULTILINGUAL_BERT, count_words, read_corpus_lines
from harness.tables import print_header, print_row
from transformers import BertTokenizer

from rce_hf import RCETokenizer
from speed_sections.comparison import PADDED_TENSOR_OPTIONS, ROUND_COUNT

LANGUAGES = ("la", "en", "fo", "ko", "ne")
ENGLISH_BERT = "google-bert/bert-base-cased"
DICTIONARY_LINE_COUNT = 2000
# Sentences per pass, sentences per call, and the options of the call.
CALLS = {
    "1 sentence": (2000, 1, {}),
    "1,000 sentences": (20_000, 1000, {}),
    "32, as padded tensors": (10_000, 32, PADDED_TENSOR_OPTIONS),
    "1,000, with offsets": (20_000, 1000, {"return_offsets_mapping": True}),
}


def measure_pass_seconds(tokenizer, lines, batch_size, options):
    gc.collect()
    start_time = time.perf_counter()
    for start in range(0, len(lines), batch_size):
        tokenizer(lines[start] if batch_size == 1 else lines[start : start + batch_size], verbose=False, **options)
    return time.perf_counter() - start_time


def report_tokenizer():
    print_header("Language", *CALLS)
    for language in LANGUAGES:
        bert_tokenizer = BertTokenizer.from_pretrained(ENGLISH_BERT if language == "en" else MULTILINGUAL_BERT)
        corpus_lines = read_corpus_lines(language)
        dictionary = sorted({word for line in corpus_lines[-DICTIONARY_LINE_COUNT:] for word in line.split()})
        cells = []
        for line_count, batch_size, options in CALLS.values():
            lines = corpus_lines[:line_count]
            bert_seconds = []
            rce_seconds = []
            for _ in range(ROUND_COUNT):
                rce_tokenizer = RCETokenizer(dictionary)
                bert_seconds.append(measure_pass_seconds(bert_tokenizer, lines, batch_size, options))
                rce_seconds.append(measure_pass_seconds(rce_tokenizer, lines, batch_size, options))
            rce_speed = count_words(lines) / statistics.median(rce_seconds)
            speedup = statistics.median(bert_seconds) / statistics.median(rce_seconds)
            cells.append(f"{rce_speed / 1000:,.0f}k ({speedup:.1f}x)")
        print_row(language, *cells)
