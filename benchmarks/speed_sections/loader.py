"""Throughput of one data loader worker: from sentence pairs to a masked batch, on one core."""

import os
import tempfile
import time

import torch
from harness.data import MULTILINGUAL_BERT, get_corpus_path, split_into_chunks
from harness.tables import print_header, print_row
from transformers import AutoTokenizer, DataCollatorForLanguageModeling

from rce_hf import Noise
from speed_sections.comparison import compare_systems, format_baseline_speed
from speed_sections.pretraining_steps import BERT_MASKING
from support.helpers import build_pretraining_trainer

LANGUAGES = ("is", "fi", "ko", "ne")
BATCH_SIZE = 128
BATCH_COUNT = 64
# The highest rate that `pretrain` chooses by itself.
NOISE_RATE = 0.08


def measure_loader(system, language):
    """Return words per second of CPU time. RCE reads the stored corpus, adds noise and deduplicates; BERT does not."""
    torch.set_num_threads(1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    settings = BERT_MASKING | {
        "per_device_train_batch_size": BATCH_SIZE,
        "max_steps": BATCH_COUNT,
        "count_start": False,
    }
    with tempfile.TemporaryDirectory() as output_directory:
        trainer = build_pretraining_trainer(get_corpus_path(language), output_directory, **settings)
        pairs = trainer.train_dataset
        texts = [[" ".join(words) for words in pairs.sample_pair(index)[:2]] for index in range(len(pairs))]
        if system == "rce":
            collator = trainer.data_collator
            collator.noise = Noise(NOISE_RATE)
            collator.deduplicate = True

            def read_features(indices):
                return [pairs[index] for index in indices]
        else:
            tokenizer = AutoTokenizer.from_pretrained(MULTILINGUAL_BERT)
            collator = DataCollatorForLanguageModeling(tokenizer)

            def read_features(indices):
                columns = tokenizer([texts[index] for index in indices], return_special_tokens_mask=True)
                return [{key: values[row] for key, values in columns.items()} for row in range(len(indices))]

        start_time = time.process_time()
        for indices in split_into_chunks(range(len(pairs)), BATCH_SIZE):
            collator(read_features(indices))
        seconds = time.process_time() - start_time
    return [sum(len(text.split()) for pair in texts for text in pair) / seconds]


def report_loader():
    print_header("Words per second", "RCE, with noise", "`BertTokenizer` and masking collator")
    for language in LANGUAGES:
        (rce_speed,), (bert_speed,) = compare_systems(f"loader {language}", measure_loader, ("rce", "bert"), language)
        print_row(language, round(rce_speed), format_baseline_speed(bert_speed, rce_speed))
