"""Inference and fine-tuning throughput of a text classifier, eager and compiled, for RCE and for a WordPiece BERT."""

import random
import tempfile

from harness.data import count_words, split_into_chunks
from transformers import BertConfig, BertForSequenceClassification, DataCollatorWithPadding, Trainer, TrainingArguments

import rce_hf
from gpu_sections.scheduling import Window, attach_timer
from rce_hf.pretraining.build import build_config
from rce_hf.pretraining.options import resolve_options

BATCHES_PER_WINDOW = 8
# Bounds the memory of a large batch.
MAX_SENTENCE_WORDS = 40


def build_classifier(size_settings, wordpiece_tokenizer):
    """Return a tokenizer and a model with random weights: RCE, or given its tokenizer a BERT with the same backbone."""
    config = build_config(resolve_options(size_settings))[0]
    if wordpiece_tokenizer is None:
        return rce_hf.RCETokenizer(), rce_hf.RCEForSequenceClassification(config)
    bert_config = BertConfig.from_dict(config.backbone.to_dict() | {"vocab_size": len(wordpiece_tokenizer)})
    return wordpiece_tokenizer, BertForSequenceClassification(bert_config)


def build_batches(tokenizer, lines, batch_size):
    """Return tokenized batches, sorted by this tokenizer's lengths to minimize its padding, and their word count."""
    lines = [line for line in lines if len(line.split()) <= MAX_SENTENCE_WORDS]
    sample = random.Random(0).sample(lines, batch_size * BATCHES_PER_WINDOW)
    columns = tokenizer(sample, truncation=True, max_length=512)
    features = [
        {key: values[row] for key, values in columns.items()} | {"label": row % 2} for row in range(len(sample))
    ]
    batches = split_into_chunks(sorted(features, key=lambda feature: len(feature["input_ids"])), batch_size)
    return random.Random(0).sample(batches, len(batches)), count_words(sample)


def measure_classifier(wait_for_turn, is_training, size_settings, wordpiece_tokenizer, corpora, batch_sizes, arguments):
    """Return the words per second through `Trainer`, by `((batch_size, language), is_compiled)`."""
    tokenizer, model = build_classifier(size_settings, wordpiece_tokenizer)
    dataset, _ = build_batches(tokenizer, next(iter(corpora.values())), min(batch_sizes))
    windows = [Window(len(dataset), is_compiled=True)]
    for batch_size in batch_sizes:
        for language, lines in corpora.items():
            batches, word_count = build_batches(tokenizer, lines, batch_size)
            for is_compiled in (True, False):
                # The first pass plans attention for each shape.
                windows.append(Window(len(batches), is_compiled))
                windows.append(Window(len(batches), is_compiled, (batch_size, language), word_count))
                dataset += 2 * batches

    pad_batch = DataCollatorWithPadding(tokenizer, pad_to_multiple_of=8)
    with tempfile.TemporaryDirectory() as output_directory:
        # Each item of the data set is a whole batch, so that one run covers all batch sizes.
        args = TrainingArguments(
            output_directory,
            per_device_train_batch_size=1,
            per_device_eval_batch_size=1,
            train_sampling_strategy="sequential",
            num_train_epochs=1,
            remove_unused_columns=False,
            save_strategy="no",
            logging_strategy="no",
            **arguments,
        )
        trainer = Trainer(model, args, lambda items: dict(pad_batch(items[0])), dataset)
        timer = attach_timer(trainer, windows, wait_for_turn, has_dynamic_batch_size=True)
        if is_training:
            trainer.train()
        else:
            trainer.predict(dataset)
    return timer.speeds
