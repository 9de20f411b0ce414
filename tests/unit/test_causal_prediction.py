"""The causal phase of pretraining, in which each position predicts the next or the previous word."""

import pytest
import torch

import rce_hf
from rce_hf import RCEBertForPreTraining, RCEDataCollator, RCETokenizer
from rce_hf.model.modeling_rce import CAUSAL_BACKBONES
from support.helpers import FAST_TRAINING_ARGUMENTS, assert_close, build_pretraining_trainer, build_small_config

TOKENIZER = RCETokenizer(["a", "b"])


def collate_texts(texts, directions, **settings):
    features = [
        {**TOKENIZER(*text.split("|")), "direction": direction}
        for text, direction in zip(texts, directions, strict=True)
    ]
    return RCEDataCollator(TOKENIZER, **settings)(features)


def read_spellings(char_ids):
    return [" ".join(TOKENIZER.alphabet.decode_row(row) or "-" for row in text) for text in char_ids.tolist()]


def test_the_targets_are_the_adjacent_words():
    batch = collate_texts(
        ["a b x|y a", "a b x", "a b"], [1, -1, 0], mlm_probability=1, mask_replace_prob=1, random_replace_prob=0
    )
    assert read_spellings(batch["char_ids"]) == [
        "[CLS] a b x [SEP] y a [SEP]",
        "[CLS] a b x [SEP] - - -",
        "[CLS] [MASK] [MASK] [SEP] - - - -",
    ]
    assert read_spellings(batch["target_char_ids"]) == ["- b x - y a - -", "- - a b x - - -", "- a b - - - - -"]
    assert batch["labels"][0].tolist() == [-100, 6, -100, -100, -100, 5, -100, -100]


def test_word_dropout_hides_inputs_and_keeps_targets():
    texts = ["a b x " * 30] * 20
    directions = [1, -1] * 10
    plain, dropped = (collate_texts(texts, directions, word_dropout=rate) for rate in (0, 0.2))
    assert torch.equal(plain["target_char_ids"], dropped["target_char_ids"])
    assert (dropped["input_ids"][:, 1:-1] == TOKENIZER.mask_token_id).float().mean() == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("backbone", CAUSAL_BACKBONES)
@pytest.mark.parametrize(("direction", "affected"), [(1, [0, 3, 4, 5, 6]), (-1, [0, 1, 2, 3])])
def test_no_position_attends_to_the_word_that_it_predicts(backbone, attention, direction, affected):
    model = RCEBertForPreTraining(build_small_config(backbone, attn_implementation=attention)).eval()
    assert model.stock_model.config._attn_implementation == attention
    batch = collate_texts(["a b x y z", "a b other y z", "a longer text , which makes padding"], [direction] * 3)
    states = model(**batch, output_hidden_states=True).hidden_states[-1][:, :7]
    assert ((states[0] - states[1]).abs().amax(1) > 1e-4).nonzero()[:, 0].tolist() == affected
    unpadded_states = model(**collate_texts(["a b x y z"], [direction]), output_hidden_states=True).hidden_states[-1]
    assert_close(unpadded_states[0], states[0])


def test_the_loss_is_a_softmax_over_the_batchs_targets():
    model = RCEBertForPreTraining(build_small_config()).eval()
    batch = collate_texts(["a b x a", "b y a"], [1, -1])
    outputs = model(**batch, output_hidden_states=True)
    targets = ["b", "x", "a", "b", "y", "a"]
    states = torch.cat([outputs.hidden_states[-1][0, 1:4], outputs.hidden_states[-1][1, 2:5]])
    vectors = model.mlm_head.word(model.embedding(torch.from_numpy(TOKENIZER.spell(targets))))
    probabilities = (model.mlm_head.context(states) @ vectors.T / 32**0.5).softmax(1)
    is_same = torch.tensor([[first == second for first in targets] for second in targets])
    assert_close(outputs.loss, -(probabilities * is_same).sum(1).log().mean())


def test_a_run_alternates_directions_and_then_masks(corpus, tmp_path):
    examples = build_pretraining_trainer(
        corpus, tmp_path, **FAST_TRAINING_ARGUMENTS, one_way_share=0.25, count_start=False
    ).train_dataset
    assert [examples[index]["direction"] for index in range(48)] == [1, -1] * 6 + [0] * 36


def test_a_backbone_without_additive_mask_support_is_refused(corpus, tmp_path):
    with pytest.raises(rce_hf.InputError, match="one of these backbones"):
        rce_hf.pretrain(corpus, tmp_path, **FAST_TRAINING_ARGUMENTS, backbone="deberta-v2", one_way_share=0.5)
    with pytest.raises(ValueError, match="one direction"):
        RCEBertForPreTraining(build_small_config("deberta-v2"))(**collate_texts(["a b"], [1]))
