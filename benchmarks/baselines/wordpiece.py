"""The baseline of `rce-hf pretrain`: a `BertForPreTraining` with a WordPiece vocabulary trained on the same corpus.

It shares every part of RCE's training that applies to pieces: the backbone, sentence pairs, length-sorted batches,
initialization from count vectors and with local attention, the objectives, noise, the in-batch softmax, the optimizer
and the schedule.
"""

import copy
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional
from transformers import (
    BertForPreTraining,
    BertTokenizer,
    DataCollatorForLanguageModeling,
    PrinterCallback,
    Trainer,
    TrainerCallback,
)

from rce_hf import RCEConfig, RCEEmbedding, RCETokenizer
from rce_hf.data.collator import get_adjacent_word_indices
from rce_hf.data.reader import read_lines
from rce_hf.hardware import reuse_freed_memory, speed_up_attention
from rce_hf.model.modeling_rce import build_causal_mask
from rce_hf.model.rce_cpu_backend import pad_rows_to_multiple
from rce_hf.model.rce_layers import IGNORE_INDEX, MASKED_LOGIT, gather_rows
from rce_hf.model.rce_mlm_heads import compute_mean_cross_entropy
from rce_hf.pretraining.count_initialization import initialize_memory_from_counts
from rce_hf.pretraining.local_attention import initialize_local_attention
from rce_hf.pretraining.options import resolve_options
from rce_hf.training.optimizer import build_optimizer
from support.helpers import build_pretraining_trainer

WORD_EMBEDDING_STD = 0.6
POSITION_EMBEDDING_STD = 0.25
# The word embeddings are tied to the output layer, so all embeddings are scaled down relative to RCE's.
EMBEDDING_SCALE = 0.1
# The weight of the count vectors against the random initialization.
COUNT_VECTOR_WEIGHT = 0.8


class TargetsOnlyBert(torch.nn.Module):
    """Computes logits only at labelled positions; with `use_sampled_softmax`, only for the pieces in the batch."""

    def __init__(self, pretraining_model, use_sampled_softmax=False):
        super().__init__()
        self.pretraining_model = pretraining_model
        self.use_sampled_softmax = use_sampled_softmax

    def forward(self, input_ids, attention_mask, token_type_ids, labels, next_sentence_label, direction=None):
        is_token = attention_mask == 1
        is_target = labels >= 0
        if direction is not None:
            attention_mask = build_causal_mask(direction, is_token, is_token.cumsum(1) == 1, torch.float32)
        hidden_states, pooled_output = self.pretraining_model.bert(input_ids, attention_mask, token_type_ids)[:2]

        heads = self.pretraining_model.cls
        targets = labels[is_target]
        weight = heads.predictions.decoder.weight
        bias = heads.predictions.decoder.bias
        if self.use_sampled_softmax:
            batch_ids = torch.cat([targets, input_ids[is_token & ~is_target]])
            unique_ids, inverse_indices, counts = batch_ids.unique(return_inverse=True, return_counts=True)
            targets = inverse_indices[: len(targets)]
            weight = pad_rows_to_multiple(gather_rows(weight, unique_ids))
            bias = functional.pad(counts.log(), (0, len(weight) - len(unique_ids)), value=MASKED_LOGIT)
        target_states = heads.predictions.transform(pad_rows_to_multiple(hidden_states[is_target]))
        piece_logits = functional.linear(target_states, weight, bias)[: len(targets)]
        next_sentence_logits = heads.seq_relationship(pooled_output)

        piece_loss = compute_mean_cross_entropy(piece_logits, targets)
        return {"loss": piece_loss + compute_mean_cross_entropy(next_sentence_logits, next_sentence_label)}


class TokenizedPairs(torch.utils.data.Dataset):
    """RCE's sentence pairs, with optional noise, tokenized into pieces."""

    def __init__(self, pairs, tokenizer, noise):
        self.pairs = pairs
        self.tokenizer = tokenizer
        self.noise = noise

    def __len__(self):
        return len(self.pairs)

    def __getitems__(self, indices):
        # The texts are indexed by segment (0 or 1), row and word.
        *clean_texts, labels, seeds = zip(*map(self.pairs.sample_pair, indices), strict=True)
        texts = clean_texts
        if self.noise:
            generator = random.Random(seeds[0])
            texts = [
                [[self.noise.corrupt_word(word, generator) for word in words] for words in segment]
                for segment in clean_texts
            ]
        batch = self.tokenizer(*map(list, texts), is_split_into_words=True, truncation=True)
        examples = []
        for row, index in enumerate(indices):
            example = {key: values[row] for key, values in batch.items()}
            # The pieces of a corrupted word are marked as special, so that they are inputs but never targets.
            example["special_tokens_mask"] = [
                int(segment is None or texts[segment][row][word_index] != clean_texts[segment][row][word_index])
                for segment, word_index in zip(batch.sequence_ids(row), batch.word_ids(row), strict=True)
            ]
            example["next_sentence_label"] = labels[row]
            if self.pairs.one_way_share:
                example["direction"] = self.pairs.get_direction(index)
            examples.append(example)
        return examples


class BaselineCollator:
    """Builds batches for the causal or the masked objective, with the settings of `rce_collator`."""

    def __init__(self, tokenizer, rce_collator):
        names = ("mlm_probability", "mask_replace_prob", "random_replace_prob", "pad_to_multiple_of")
        settings = {name: getattr(rce_collator, name) for name in names}
        self.masking_collator = DataCollatorForLanguageModeling(tokenizer, **settings)
        self.tokenizer = tokenizer
        self.word_dropout = rce_collator.word_dropout

    def __call__(self, examples):
        # A batch that spans the change of objective uses the objective of its last example.
        if examples[-1].get("direction"):
            return self._collate_causal_batch(examples)
        return {key: value for key, value in self.masking_collator(examples).items() if key != "direction"}

    def _collate_causal_batch(self, examples):
        multiple = self.masking_collator.pad_to_multiple_of
        batch = self.tokenizer.pad(examples, pad_to_multiple_of=multiple, return_tensors="np")
        input_ids = batch["input_ids"]
        is_word = batch.pop("special_tokens_mask") == 0
        is_start = input_ids == self.tokenizer.cls_token_id
        target_indices, has_target = get_adjacent_word_indices(is_word, is_start, batch["direction"])
        batch["labels"] = np.where(has_target, input_ids[target_indices], IGNORE_INDEX)
        is_dropped = is_word & (np.random.random(input_ids.shape) < self.word_dropout)
        input_ids[is_dropped] = self.tokenizer.mask_token_id
        return {key: torch.from_numpy(value) for key, value in batch.items()}


class DeadlineCallback(TrainerCallback):
    """Drives the learning-rate schedule and the change of objective by elapsed time, and stops at `end_time`."""

    def __init__(self, pairs, end_time):
        self.pairs = pairs
        self.causal_fraction = pairs.one_way_share
        self.start_time = time.perf_counter()
        self.end_time = end_time

    def on_step_end(self, args, state, control, lr_scheduler, **_):
        progress = (time.perf_counter() - self.start_time) / (self.end_time - self.start_time)
        lr_scheduler.last_epoch = int(progress * args.max_steps)
        self.pairs.one_way_share = 1.0 if progress < self.causal_fraction else 0.0
        control.should_training_stop = progress >= 1


def train_tokenizer(lines, vocabulary_size, min_count=0):
    tokenizer = BertTokenizer(do_lower_case=False, model_max_length=512)
    return tokenizer.train_new_from_iterator(lines, vocabulary_size, min_frequency=min_count, show_progress=False)


def _compute_count_vectors(tokenizer, piece_lines, args):
    """Return RCE's count-based vector for each piece of the vocabulary."""
    config = RCEConfig(backbone=None, use_transformer=False)
    embedding = RCEEmbedding(config)
    rce_tokenizer = RCETokenizer(word_characters="#")
    with tempfile.TemporaryDirectory() as directory:
        initialize_memory_from_counts(embedding, config, rce_tokenizer, [piece_lines], None, args, Path(directory))
    pieces = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    return embedding(torch.from_numpy(rce_tokenizer.spell(pieces)))


@torch.no_grad()
def _initialize_weights(bert, tokenizer, piece_lines, options, args):
    """Initialize `bert` as RCE is initialized. `piece_lines` is the corpus with spaces between its pieces."""
    word_weight, *other_weights = (
        module.weight for module in bert.embeddings.children() if isinstance(module, torch.nn.Embedding)
    )
    word_weight.normal_(std=WORD_EMBEDDING_STD)
    if options.count_start:
        vectors = _compute_count_vectors(tokenizer, piece_lines, args)
        vectors = vectors @ torch.nn.init.orthogonal_(torch.empty(vectors.shape[1], word_weight.shape[1]))
        word_weight.lerp_(vectors * WORD_EMBEDDING_STD / vectors.std(), COUNT_VECTOR_WEIGHT)
    for weight in other_weights:
        weight.normal_(std=POSITION_EMBEDDING_STD)
    initialize_local_attention(bert, word_weight.T)
    for weight in (word_weight, *other_weights):
        weight *= EMBEDDING_SCALE


def build_baseline_trainer(corpus, output_directory, pieces, min_count=0, use_sampled_softmax=True, **settings):
    """Return a `Trainer` that mirrors RCE's for the same `settings`. `pieces` is the vocabulary size."""
    rce_settings = settings | {"disable_tqdm": True, "count_start": False}
    rce_trainer = build_pretraining_trainer(corpus, output_directory, **rce_settings)
    rce_config = rce_trainer.model.config
    options = resolve_options(settings).options
    tokenizer = train_tokenizer(read_lines(corpus), pieces, min_count)

    config = copy.deepcopy(rce_config.backbone)
    config.update({"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id})
    model = TargetsOnlyBert(BertForPreTraining(config), use_sampled_softmax and rce_config.mlm_head == "contrastive")

    [part] = rce_trainer.train_dataset.parts
    sentences = [" ".join(part.corpus.read_words(index)) for index in range(len(part.corpus))]
    sentence_pieces = [
        encoding.tokens for encoding in tokenizer.backend_tokenizer.encode_batch(sentences, add_special_tokens=False)
    ]
    # Batches are sorted by these lengths, which must count pieces here.
    part.corpus.sentence_lengths = np.array(list(map(len, sentence_pieces)))

    if options.local_start:
        piece_lines = map(" ".join, sentence_pieces)
        _initialize_weights(model.pretraining_model.bert, tokenizer, piece_lines, options, rce_trainer.args)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = options.dropout
    speed_up_attention(model.pretraining_model, rce_trainer.args)
    reuse_freed_memory()

    args = copy.copy(rce_trainer.args)
    args.train_sampling_strategy = "sequential"
    args.eval_strategy = "no"
    args.save_strategy = "no"
    dataset = TokenizedPairs(rce_trainer.train_dataset, tokenizer, rce_trainer.data_collator.noise)
    optimizer = build_optimizer(model, args, options)
    collator = BaselineCollator(tokenizer, rce_trainer.data_collator)
    trainer = Trainer(model, args, collator, dataset, optimizers=(optimizer, None))
    trainer.remove_callback(PrinterCallback)
    return trainer


def pretrain_baseline(corpus, output_directory, pieces, budget_seconds=None, **settings):
    """Train and save the baseline, and return its step count.

    With `budget_seconds`, `max_steps` is only an estimate, from which the noise and word dropout are derived.
    """
    start_time = time.perf_counter()
    with tempfile.TemporaryDirectory() as run_directory:
        trainer = build_baseline_trainer(corpus, run_directory, pieces, **settings)
        if budget_seconds:
            # Raise the step limit, so that the deadline ends the run.
            trainer.args.max_steps *= 2
            trainer.train_dataset.pairs.length *= 2
            trainer.add_callback(DeadlineCallback(trainer.train_dataset.pairs, start_time + budget_seconds))
        trainer.train()
    trainer.model.pretraining_model.save_pretrained(output_directory)
    trainer.train_dataset.tokenizer.save_pretrained(output_directory)
    return trainer.state.global_step
