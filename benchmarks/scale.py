"""How do the time and peak memory of each training command grow with a corpus ten times as large?

python benchmarks/scale.py

This is not a section of `speed.py`, whose imports would count towards the peak memory.
"""

import re
import string
import tempfile
from functools import partial

from common import run_sections
from harness.cache import ResultCache
from harness.data import SENTIMENT_MODEL, read_corpus_lines
from harness.measurement import get_peak_megabytes, measure_seconds
from harness.tables import print_header, print_row

import rce_hf

COPY_COUNTS = (1, 10)
COMMANDS = {
    "vectors": rce_hf.train_vectors,
    # The default step counts of these two do not grow with the corpus, and would dominate the time that does.
    "pretrain": partial(rce_hf.pretrain, max_steps=20, eval_strategy="no", save_strategy="no"),
    "align": partial(rce_hf.align, SENTIMENT_MODEL, max_steps=20, save_strategy="no"),
}
cache = ResultCache("scale")


def write_corpus_copies(copy_count):
    """Repeat the Latin corpus. Each copy rotates the alphabet in words of 8 or more letters, to add new word types."""
    # The long words are at the odd indices.
    segments = re.split(r"(\w{8,})", "\n".join(read_corpus_lines("la")))
    long_words = " ".join(segments[1::2])
    letters = string.ascii_lowercase
    path = cache.directory / f"la-{copy_count}.txt"
    with path.open("w", encoding="utf-8") as file:
        for shift in range(copy_count):
            rotation = str.maketrans(letters, letters[shift:] + letters[:shift])
            segments[1::2] = long_words.translate(rotation).split()
            print("".join(segments), file=file)
    return str(path)


def measure_command(command, corpus):
    with tempfile.TemporaryDirectory() as output_directory:
        return measure_seconds(COMMANDS[command], corpus, output_directory), get_peak_megabytes()


def report_commands():
    corpora = {count: cache.compute_result(f"text-{count}", write_corpus_copies, count) for count in COPY_COUNTS}
    print_header("Command", "Seconds", "Seconds, 10x corpus", "Peak MB", "Peak MB, 10x corpus")
    for command in COMMANDS:
        (seconds, peak), (scaled_seconds, scaled_peak) = (
            cache.compute_result(f"{command}-{count}", measure_command, command, corpus)
            for count, corpus in corpora.items()
        )
        print_row(
            f"`{command}`",
            round(seconds),
            f"{scaled_seconds:.0f} ({scaled_seconds / seconds:.1f}x)",
            peak,
            f"{scaled_peak:,} ({scaled_peak / peak:.1f}x)",
        )


if __name__ == "__main__":
    run_sections({"commands": report_commands})
