"""Throughput of the optimized character transformer and of the literal one, on Latin sentence pairs."""

import random
import time

import torch
from harness.data import read_corpus_lines
from harness.tables import print_header, print_row

from rce_hf import RCEConfig, RCEEmbedding, RCETokenizer
from rce_hf.pretraining.options import PRESETS
from rce_hf.training.options import CONFIG_NAMES
from speed_sections.comparison import DEVICE, PADDED_TENSOR_OPTIONS
from support.literal import LiteralTransformer

BATCH_SIZE = 128 if DEVICE == "cuda" else 12
TIMED_BATCH_COUNT = 20
COMPARED_BATCH_COUNT = 3
ENCODER_SETTINGS = {
    "paper": {name: value for name, value in PRESETS["paper"].items() if name in CONFIG_NAMES},
    "default": {"use_memory": False},
}


def sample_batches(batch_count):
    """Yield `char_ids` of the shape (position_count, width). Padding positions are rows of zeros."""
    lines = read_corpus_lines("la")
    tokenizer = RCETokenizer()
    generator = random.Random(0)
    for _ in range(batch_count):
        indices = generator.sample(range(len(lines) - 1), BATCH_SIZE)
        pairs = [(lines[index], lines[index + 1]) for index in indices]
        batch = tokenizer(pairs, max_length=128, **PADDED_TENSOR_OPTIONS)
        yield batch["char_ids"].flatten(0, 1).to(DEVICE)


def measure_pass_seconds(encoder, char_ids, is_training):
    encoder.train(is_training).zero_grad()
    start_time = time.perf_counter()
    with torch.set_grad_enabled(is_training):
        vectors = encoder(char_ids)
        if is_training:
            vectors.square().sum().backward()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


@torch.no_grad()
def compute_max_difference(literal, optimized, char_ids):
    differences = literal.eval()(char_ids) - optimized.eval()(char_ids)
    return differences[char_ids[:, 0] != 0].abs().max()


def report_encoder():
    batches = list(sample_batches(1 + TIMED_BATCH_COUNT))
    # The first batch is for warm-up.
    timed_batches = batches[1:]
    word_count = sum(int(char_ids[:, 0].count_nonzero()) for char_ids in timed_batches)
    print_header("Encoder", "Mode", "Literal, words/s", "Optimized, words/s", "Speedup", "Largest difference")
    for name, settings in ENCODER_SETTINGS.items():
        optimized = RCEEmbedding(RCEConfig(backbone=None, **settings)).to(DEVICE)
        literal_transformer = LiteralTransformer(optimized.transformer, optimized.alphabet.width)
        literal = torch.nn.Sequential(literal_transformer, optimized.merge).to(DEVICE)
        difference = max(
            compute_max_difference(literal, optimized, char_ids) for char_ids in timed_batches[:COMPARED_BATCH_COUNT]
        )
        for mode in ("training", "inference"):
            literal_seconds = []
            optimized_seconds = []
            for char_ids in batches:
                literal_seconds.append(measure_pass_seconds(literal, char_ids, mode == "training"))
                optimized_seconds.append(measure_pass_seconds(optimized, char_ids, mode == "training"))
            literal_speed = word_count / sum(literal_seconds[1:])
            optimized_speed = word_count / sum(optimized_seconds[1:])
            speedup = f"{optimized_speed / literal_speed:.1f}x"
            print_row(name, mode, round(literal_speed), round(optimized_speed), speedup, f"{difference:.0e}")
