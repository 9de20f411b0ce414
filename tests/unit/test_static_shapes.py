"""The path that GPUs and `torch.compile` take: static shapes, few synchronizations, and the same results."""

import copy
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DataCollatorForLanguageModeling

from rce_hf import RCEBertForPreTraining, RCEDataCollator, RCEEmbedding, RCETokenizer
from rce_hf.model import rce_cpu_backend
from rce_hf.model.configuration_rce import MLM_HEADS
from rce_hf.model.rce_compaction import PackedWords, deduplicate_words
from support.helpers import assert_close, build_small_config, remove_word_index
from support.literal import compute_literal_embedding, compute_literal_pretraining_loss

TOKENIZER = RCETokenizer(["the", "a", "is", "of", "."])
SYNCHRONIZING_OPERATORS = {
    "_local_scalar_dense",
    "_unique2",
    "bincount",
    "equal",
    "is_nonzero",
    "item",
    "masked_select",
    "nonzero",
    "repeat_interleave",
    "unique_consecutive",
    "unique_dim",
}


class SynchronizationCounter(TorchDispatchMode):
    """Counts the operators whose result the host must wait for."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        is_indexing = name in ("index", "index_put", "index_put_", "_index_put_impl_")
        has_boolean_index = is_indexing and any(index is not None and index.dtype == torch.bool for index in args[1])
        if name in SYNCHRONIZING_OPERATORS or has_boolean_index:
            self.counts[name] += 1
        return func(*args, **kwargs or {})


@pytest.fixture
def static_shapes(monkeypatch):
    """Take an accelerator's path on the CPU."""
    original = rce_cpu_backend.prefers_static_shapes
    for module in list(sys.modules.values()):
        if vars(module).get("prefers_static_shapes") is original:
            monkeypatch.setattr(module, "prefers_static_shapes", lambda tensor: True)


@pytest.fixture
def paragraphs(corpus):
    return [line for line in corpus.read_text(encoding="utf-8").splitlines() if line]


def build_model(head="contrastive", **settings):
    config = build_small_config(mlm_head=head, **settings)
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = 0.0
    model = RCEBertForPreTraining(config)
    model.set_dictionary(TOKENIZER)
    return model.train()


def collate_texts(texts, collator_class=RCEDataCollator, **extra_columns):
    features = [{**TOKENIZER(text, truncation=True, max_length=64), **extra_columns} for text in texts]
    return {**collator_class(TOKENIZER)(features), "next_sentence_label": torch.arange(len(texts)) % 2}


def compute_gradients(model, loss):
    return [loss, *torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])]


def count_synchronizations(model, batch, monkeypatch):
    counter = SynchronizationCounter()
    # These copy to the host without an operator of their own.
    for name in ("tolist", "cpu"):
        method = getattr(torch.Tensor, name)
        monkeypatch.setattr(
            torch.Tensor, name, lambda x, name=name, method=method: counter.counts.update([name]) or method(x)
        )
    with counter:
        model(**batch).loss.backward()
    return counter.counts


@pytest.mark.usefixtures("static_shapes")
@pytest.mark.parametrize("head", MLM_HEADS)
@pytest.mark.parametrize("extra_columns", [{}, {"direction": 1}])
def test_a_training_step_synchronizes_once(paragraphs, head, extra_columns, monkeypatch):
    batch = collate_texts(paragraphs[:8], **extra_columns)
    assert count_synchronizations(build_model(head), batch, monkeypatch) == {"_local_scalar_dense": 1}


@pytest.mark.usefixtures("static_shapes")
@pytest.mark.parametrize("head", MLM_HEADS)
def test_a_batch_from_the_transformers_collator_needs_two_more_synchronizations(paragraphs, head, monkeypatch):
    counts = count_synchronizations(
        build_model(head), collate_texts(paragraphs[:8], DataCollatorForLanguageModeling), monkeypatch
    )
    assert counts["cpu"] == 1
    assert counts.total() <= 3


@pytest.mark.parametrize("seed", range(20))
def test_each_word_fits_its_static_bucket(seed):
    generator = np.random.default_rng(seed)
    lengths = generator.integers(1, generator.choice([5, 12, 20, 60]), generator.integers(1, 400))
    char_ids = TOKENIZER.spell("".join(generator.choice(list("abc"), length)) for length in lengths)
    unique_rows, inverse_indices = map(np.asarray, deduplicate_words(torch.from_numpy(char_ids), is_static=True))
    np.testing.assert_array_equal(unique_rows[inverse_indices], char_ids)
    assert unique_rows.any(1).sum() == len(np.unique(char_ids, axis=0))
    words = PackedWords.from_static_buckets(torch.from_numpy(unique_rows))
    assert words.pack(words.char_ids).count_nonzero() == np.count_nonzero(unique_rows)


@pytest.mark.usefixtures("static_shapes")
@pytest.mark.parametrize("settings", [{"use_cnn": True}, {"char_letter_positions": False, "width": 16}])
def test_static_buckets_equal_the_literal_embedding(paragraphs, settings):
    embedding = RCEEmbedding(build_small_config(None, **settings))
    words = [*" ".join(paragraphs[:5]).split()[:100], "x" * 60, "Straße" * 3]
    char_ids = torch.from_numpy(RCETokenizer(width=embedding.width).spell(words))
    weights = torch.randn(len(words), embedding.embedding_dim)
    actual = compute_gradients(embedding, (embedding(char_ids) * weights).sum())
    expected = compute_gradients(embedding, (compute_literal_embedding(embedding, char_ids) * weights).sum())
    assert_close(actual, expected)


@pytest.mark.usefixtures("static_shapes")
@pytest.mark.parametrize("head", MLM_HEADS)
def test_the_static_loss_equals_the_literal_loss(paragraphs, head):
    model = build_model(head)
    batch = collate_texts(paragraphs[:4])
    expected = compute_gradients(model, compute_literal_pretraining_loss(model, batch))
    assert_close(compute_gradients(model, model(**batch).loss), expected)


def edit_spelling(batch):
    batch["char_ids"][0, 1:4] = torch.from_numpy(TOKENIZER.spell(["edited"]))
    return batch


def remove_target(batch):
    batch["target_char_ids"][0] = 0
    return batch


EDITS = {
    "spelling": edit_spelling,
    "target": remove_target,
    "first rows": lambda batch: {key: values[:4] for key, values in batch.items()},
    "last rows": lambda batch: {key: values[2:] for key, values in batch.items()},
    "halves": lambda batch: {key: values.chunk(2)[0] for key, values in batch.items()},
    "reversed": lambda batch: {key: values.flip(0) for key, values in batch.items()},
}


@pytest.mark.usefixtures("static_shapes")
@pytest.mark.parametrize("head", MLM_HEADS)
@pytest.mark.parametrize("edit", EDITS)
def test_a_batch_that_is_edited_after_collation_is_read_as_edited(paragraphs, head, edit):
    model = build_model(head)
    batch = EDITS[edit](collate_texts(paragraphs[:8]))
    assert_close(model(**batch).loss, model(**remove_word_index(batch)).loss)


@pytest.mark.usefixtures("static_shapes")
def test_left_padding_gives_the_same_loss(paragraphs):
    model = build_model()
    left_tokenizer = copy.deepcopy(TOKENIZER)
    left_tokenizer.padding_side = "left"
    features = [{**TOKENIZER(text[:200]), "mask_seed": seed} for seed, text in enumerate(paragraphs[:4])]
    left, right = (RCEDataCollator(tokenizer)(features) for tokenizer in (left_tokenizer, TOKENIZER))
    assert not left["attention_mask"][:, 0].all()
    assert_close(model(**left).loss, model(**right).loss)


@pytest.mark.usefixtures("static_shapes")
def test_a_collated_batch_of_another_alphabet_is_refused():
    tokenizer = RCETokenizer(hangul="syllable")
    with pytest.raises(ValueError, match="tokenizer that was saved with this model"):
        build_model()(**RCEDataCollator(tokenizer)([tokenizer("한국어 a")]))


@pytest.mark.parametrize("head", MLM_HEADS)
def test_a_full_graph_trains_on_real_text_with_few_compilations(paragraphs, head):
    torch.compiler.reset()
    model = build_model(head)
    counter = CompileCounterWithBackend("eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    generator = np.random.default_rng(0)
    probe_batch = collate_texts(paragraphs[:32])
    initial_loss = model(**probe_batch).loss
    for step in range(100):
        batch = collate_texts(generator.choice(paragraphs, 4).tolist())
        loss = compiled(**batch).loss
        if step % 33 == 0:
            assert_close(loss, compute_literal_pretraining_loss(model, batch))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert 1 <= counter.frame_count <= 4
    assert model(**probe_batch).loss < initial_loss - 0.1
    with pytest.raises(RuntimeError, match="does not describe this batch"):
        compiled(**edit_spelling(batch))
