from collections import Counter

import peft
import pytest
import torch
from torch.nn import functional
from transformers import DataCollatorForLanguageModeling

from rce_hf import Noise, RCEBertForPreTraining, RCEDataCollator, RCEForMaskedLM, RCETokenizer
from rce_hf.model.configuration_rce import MLM_HEADS
from support.helpers import assert_close, build_small_config
from support.literal import build_torch_layer, compute_positional_encoding

DICTIONARY = {"the": 9, "cat": 4, "sat": 2, "purrs": 1, "barks": 1}
TOKENIZER = RCETokenizer(list(DICTIONARY))


def build_model(head, model_class=RCEForMaskedLM, **settings):
    model = model_class(build_small_config("modernbert", mlm_head=head, **settings))
    model.set_dictionary(TOKENIZER, [0] * 5 + list(DICTIONARY.values()))
    return model.eval()


def collate_texts(texts, **settings):
    return RCEDataCollator(TOKENIZER, **settings)([TOKENIZER(text) for text in texts])


def read_spellings(char_ids):
    return [TOKENIZER.alphabet.decode_row(row) for row in char_ids.reshape(-1, 48).tolist()]


def embed_words(model, words):
    return model.embedding(torch.from_numpy(TOKENIZER.spell(words)))


def test_the_collator_masks_replaces_and_keeps_the_configured_fractions():
    texts = [
        " ".join(f"w{row}x{position}" if position % 2 else "cat" for position in range(row % 30 + 20))
        for row in range(400)
    ]
    original = TOKENIZER(texts, padding=True, return_tensors="pt")
    batch = collate_texts(texts)
    is_target = batch["target_char_ids"][..., 0] != 0
    is_word = (original["input_ids"] == 1) | (original["input_ids"] > 4)
    assert not is_target[~is_word].any()
    assert is_target[is_word].float().mean() == pytest.approx(0.15, abs=0.005)
    assert torch.equal(batch["target_char_ids"][is_target], original["char_ids"][is_target])
    assert torch.equal(batch["char_ids"][~is_target], original["char_ids"][~is_target])
    assert torch.equal(batch["labels"], original["input_ids"].where(is_target & (original["input_ids"] > 4), -100))

    unknown = is_target & (original["input_ids"] == 1)
    input_words = read_spellings(batch["char_ids"][unknown])
    original_words = read_spellings(original["char_ids"][unknown])
    assert TOKENIZER.convert_tokens_to_ids(input_words) == batch["input_ids"][unknown].tolist()
    actions = Counter(
        "masked" if a == "[MASK]" else "kept" if a == b else "other"
        for a, b in zip(input_words, original_words, strict=True)
    )
    fractions = {action: count / len(input_words) for action, count in actions.items()}
    assert fractions == pytest.approx({"masked": 0.8, "kept": 0.1, "other": 0.1}, abs=0.04)


def test_a_mask_seed_determines_the_targets_in_any_batch():
    collator = RCEDataCollator(TOKENIZER)
    text = "a b c d e f g h i j k l m n o p q r s t"
    first, other = ({**TOKENIZER(text), "mask_seed": seed} for seed in (1, 2))
    single = collator([first])["target_char_ids"]
    batched = collator([other, first])["target_char_ids"]
    assert torch.equal(single[0], batched[1])
    assert not torch.equal(batched[0], batched[1])


def test_the_contrastive_loss_is_a_softmax_over_the_other_texts_words_and_the_targets():
    model = build_model("contrastive")
    texts = ["the cat sat on the mat", "the dog sat", "a cat purrs loudly"]
    batch = collate_texts(texts, mlm_probability=0.4)
    is_target = batch["target_char_ids"][..., 0] != 0
    inputs = {key: batch[key] for key in ("input_ids", "char_ids", "attention_mask")}
    states = model(**inputs, output_hidden_states=True).hidden_states[-1][is_target]
    targets = read_spellings(batch["target_char_ids"][is_target])
    losses = []
    for state, target, row in zip(states, targets, is_target.nonzero()[:, 0], strict=True):
        others = read_spellings(batch["char_ids"][torch.arange(3) != row])
        candidates = targets + [word for word in others if word and word not in TOKENIZER.all_special_tokens]
        scores = model.mlm_head.word(embed_words(model, candidates)) @ model.mlm_head.context(state) / 32**0.5
        losses.append(-scores.softmax(0)[[word == target for word in candidates]].sum().log())
    assert_close(model(**batch).loss, torch.stack(losses).mean())


def test_an_uninformed_contrastive_head_is_the_unigram_model():
    model = build_model("contrastive")
    for parameter in model.mlm_head.context[-1].parameters():
        parameter.data.zero_()
    probabilities = model(**TOKENIZER("the [MASK]", return_tensors="pt")).logits[0, 2].softmax(0)
    assert_close(probabilities, torch.tensor([0] * 5 + list(DICTIONARY.values())) / 17)


def test_the_decoder_scores_a_word_by_its_symbols():
    model = build_model("characters")
    outputs = model(**TOKENIZER("the [MASK]", return_tensors="pt"), output_hidden_states=True)
    slots = model.mlm_head.context(outputs.hidden_states[-1][0, 2]) + compute_positional_encoding(48, 32)
    for layer in model.mlm_head.layers:
        slots = build_torch_layer(layer).eval()(slots)
    spellings = TOKENIZER.spell(DICTIONARY).tolist()
    symbols = sorted({symbol for row in spellings for symbol in row})
    scores = model.mlm_head.symbols(slots)[:, symbols].log_softmax(1)
    expected = [
        sum(scores[slot, symbols.index(symbol)] for slot, symbol in enumerate(row) if symbol) for row in spellings
    ]
    assert_close(outputs.logits[0, 2, 5:], torch.stack(expected))


@pytest.mark.parametrize("count", [1, 8, 11])
def test_the_decoder_in_mixed_precision_follows_float32(count):
    decoder = build_model("characters").mlm_head.train()
    states = torch.randn(count, 32, requires_grad=True)
    char_ids = torch.from_numpy(TOKENIZER.spell(f"word{number}" for number in range(count)))
    exact, mixed = (
        torch.autograd.grad(decoder.compute_spelling_loss(states, char_ids, None, use_autocast), states)[0]
        for use_autocast in (False, True)
    )
    assert 1e-5 < (mixed - exact).norm() / exact.norm() < 0.05


@pytest.mark.parametrize("head", MLM_HEADS)
@pytest.mark.parametrize("use_transformers_collator", [False, True])
def test_training_learns_masked_words_and_never_the_unknown_id(head, use_transformers_collator):
    model = build_model(head).train()
    texts = ["the cat purrs", "the dog barks", "an emu hums", "an owl hoots"] * 4
    collator = (DataCollatorForLanguageModeling if use_transformers_collator else RCEDataCollator)(
        TOKENIZER, mlm_probability=0.34
    )
    optimizer = torch.optim.Adam(model.parameters(), 1.5e-3)
    for _ in range(200):
        model(**collator([TOKENIZER(text) for text in texts])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    queries = ["the cat [MASK]", "the dog [MASK]", "an emu [MASK]", "an owl [MASK]"]
    logits = model.eval()(**TOKENIZER(queries, return_tensors="pt")).logits[:, 3]
    assert TOKENIZER.convert_ids_to_tokens(logits.argmax(1))[:2] == ["purrs", "barks"]
    assert logits.softmax(1)[:, :5].max() == 0
    # Words outside the dictionary were learned too: they rank first once they are added.
    larger_tokenizer = RCETokenizer([*DICTIONARY, "hums", "hoots"])
    model.set_dictionary(larger_tokenizer, [1] * len(larger_tokenizer))
    logits = model(**larger_tokenizer(queries, return_tensors="pt")).logits[:, 3]
    assert larger_tokenizer.convert_ids_to_tokens(logits.argmax(1))[2:] == ["hums", "hoots"]


@pytest.mark.parametrize("head", MLM_HEADS)
@pytest.mark.parametrize("text", ["Hi", ""])
def test_a_batch_with_few_or_no_targets_has_a_finite_loss_and_all_gradients(head, text):
    model = build_model(head, RCEBertForPreTraining, next_sentence=False).train()
    loss = model(**collate_texts([text])).loss
    loss.backward()
    assert loss.isfinite()
    assert all(value.grad.isfinite().all() for value in model.parameters() if value.requires_grad)
    inputs = TOKENIZER(text, return_tensors="pt")
    for mode in (model.train, model.eval):
        assert mode()(**inputs, labels=torch.full_like(inputs["input_ids"], -100)).loss == 0


@pytest.mark.parametrize("head", MLM_HEADS)
def test_with_labels_alone_the_evaluation_loss_is_berts(head):
    outputs = build_model(head)(
        **TOKENIZER("[MASK] [MASK]", return_tensors="pt"), labels=torch.tensor([[-100, 6, 1, -100]])
    )
    assert_close(outputs.loss, functional.cross_entropy(outputs.logits[0, 1], torch.tensor(6)))


def test_the_next_sentence_loss_is_added():
    model = build_model("contrastive", RCEBertForPreTraining)
    batch = collate_texts(["a b", "c"])
    labels = torch.tensor([1, -100])
    outputs = model(**batch, next_sentence_label=labels)
    expected = functional.cross_entropy(outputs.seq_relationship_logits, labels)
    assert_close(outputs.loss - model(**batch).loss, expected)


def test_a_model_without_dictionary_spellings_raises():
    model = RCEForMaskedLM(build_small_config(vocab_size=len(TOKENIZER))).eval()
    with pytest.raises(ValueError, match="set_dictionary"):
        model(**TOKENIZER("[MASK]", return_tensors="pt"))


def step_in_evaluation_mode(model):
    model(**collate_texts(["the cat sat", "an owl"])).loss.backward()
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()


def add_adapter(model):
    config = peft.LoraConfig(target_modules=["expand"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, model).eval()


CHANGES = {
    "training": step_in_evaluation_mode,
    "loading": lambda model: model.load_state_dict(build_model("contrastive").state_dict()),
    "editing": lambda model: model.embedding.memory.weight.data.add_(0.1),
    "conversion": lambda model: model.double(),
    "order of words": lambda model: model.set_dictionary(RCETokenizer(list(DICTIONARY)[::-1])),
    "adapter": add_adapter,
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_dictionary_is_embedded_once_and_recomputed_after_any_change(change, monkeypatch):
    model = build_model("contrastive")
    inputs = TOKENIZER("[MASK]", return_tensors="pt")
    sizes = []
    encode = model.embedding.forward
    monkeypatch.setattr(
        model.embedding, "forward", lambda rows, **kwargs: sizes.append(len(rows)) or encode(rows, **kwargs)
    )
    with torch.no_grad():
        before = [model(**inputs).logits for _ in range(3)]
    assert sizes.count(len(TOKENIZER)) == 1
    CHANGES[change](model)
    with torch.no_grad():
        after = model(**inputs).logits
    assert_close(after, model(**inputs).logits.detach())
    assert change == "conversion" or not torch.allclose(after, before[0], atol=1e-3)


def test_the_collator_corrupts_words_as_often_as_its_noise_does():
    words = [f"{prefix}{suffix}" for prefix in ("a", "Straße", "한국어", "नेपाली") for suffix in ("", "x", "s" * 9)] * 8
    noise = Noise(0.1)
    features = [TOKENIZER(words, is_split_into_words=True)] * 200
    batch = RCEDataCollator(TOKENIZER, mask_replace_prob=0, random_replace_prob=0, noise=noise)(features)
    is_changed = (batch["char_ids"][:, 1:-1] != torch.from_numpy(TOKENIZER.spell(words))).any(2)
    corrupted_texts = noise.corrupt_texts(f"{index} {' '.join(words)}" for index in range(200))
    expected = torch.tensor([list(map(str.__ne__, text.split()[1:], words)) for text in corrupted_texts])
    rates = (mask.view(-1, 12).float().mean(0) for mask in (is_changed, expected))
    torch.testing.assert_close(*rates, rtol=0, atol=0.05)


@pytest.mark.parametrize("side", ["left", "right"])
def test_position_words_give_the_noise_of_decoded_spellings(side):
    tokenizer = RCETokenizer(padding_side=side)
    texts = ["Straße über den Fluss", "한국어 नेपाली", "a"]
    features = [{**tokenizer(text), "mask_seed": seed} for seed, text in enumerate(texts)]
    with_words = [
        feature | {"position_words": ["", *text.split(), ""]} for feature, text in zip(features, texts, strict=True)
    ]
    collator = RCEDataCollator(tokenizer, noise=Noise(0.5))
    assert_close(collator(with_words), collator(features))
    assert not collator(features)["char_ids"].equal(RCEDataCollator(tokenizer)(features)["char_ids"])
