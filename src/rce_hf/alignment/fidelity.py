"""Measures how similar an aligned model's outputs are to its source model's, on clean and on noisy text."""

import math
import re
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedTokenizerBase

from rce_hf.data.noise import TYPO_NOISE_TYPES, add_noise
from rce_hf.data.sentences import read_sentences
from rce_hf.data.word_stream import BOUNDARY_ID, WordStream
from rce_hf.model.modeling_rce import RCEPreTrainedModel
from rce_hf.model.rce_compaction import call_with_compacted_inputs
from rce_hf.model.tokenization_rce_aligned import RCEAlignedTokenizer

_NOISE_RATE = 0.1
# The noise rate and the noise types of each condition.
_CONDITIONS = {
    "clean": (0.0, TYPO_NOISE_TYPES),
    "typos": (_NOISE_RATE, TYPO_NOISE_TYPES),
    "lookalikes": (_NOISE_RATE, "lookalike"),
}
_MAX_ENCODED_SENTENCES = 64
_BATCH_SIZE = 16
_MAX_SENTENCE_WORDS = 60
_MAX_SENTENCE_PIECES = 128
_SPACE_BEFORE_PUNCTUATION = re.compile(" (?=[.,;:!?])")
_FALLBACK_SENTENCES = """\
The ferry to Klaksvik was cancelled twice last winter because of the storms.
She thought the second half of the film was tedious, although the music was wonderful.
Shares in the company fell sharply after its chairman, Piet Okonjo, resigned on Tuesday.
Add the flour slowly and keep stirring until the sauce thickens.
I ordered the blue jacket three weeks ago and it still has not arrived.
The committee could not agree on a budget for the new hospital wing.
Volcanic soils hold water well, which makes them unusually good for vineyards.
Our goalkeeper saved two penalties, but we lost the match in extra time.
Please restart the computer before you install the update.
Nobody in the village remembers when the old mill stopped working.
The patients who took the medicine recovered no faster than the others.
What a disappointing hotel: noisy rooms, cold breakfast and unfriendly staff.
Linguists disagree about whether the two dialects share a recent ancestor.
He walked home along the river, happier than he had been for years.
The new telescope can detect planets that orbit very distant stars.
Tickets are cheaper if you travel on a weekday outside the holidays.""".splitlines()


def read_held_out_sentences(stream: WordStream, spans: Sequence[range], language: str | None) -> list[str]:
    """Reconstruct sentences from a word stream.

    The stream does not store spacing, so all words are separated by spaces, except before closing punctuation.

    Args:
        stream: The corpus.
        spans: The held-out positions in `stream`.
        language: The language tag for sentence splitting.

    Returns:
        The sentences at `spans`.
    """
    sentences = []
    for span in spans:
        text = " ".join(
            "\n" if index == BOUNDARY_ID else stream.words[index] for index in stream.read_ids(span).tolist()
        )
        lines = _SPACE_BEFORE_PUNCTUATION.sub("", text).split("\n")
        for sentence in read_sentences(lines, str.split, max_words=_MAX_SENTENCE_WORDS, language=language):
            sentences.append(" ".join(sentence.words))
    return sentences


@torch.no_grad()
def measure_fidelity(
    model: RCEPreTrainedModel,
    tokenizer: RCEAlignedTokenizer,
    source_tokenizer: PreTrainedTokenizerBase,
    held_out_sentences: Sequence[str] | None,
) -> dict[str, float]:
    """Compare mean-pooled hidden states with those of the source model on the clean text.

    Args:
        model: The aligned model. Its backbone also serves as the source model.
        tokenizer: The tokenizer of `model`.
        source_tokenizer: The tokenizer of the source model.
        held_out_sentences: Clean sentences. Without any, built-in English ones are used.

    Returns:
        Mean cosine similarities under the keys `{aligned,source}_{clean,typos,lookalikes}`; `passages`, the number of
        sentences that were encoded; and `from_corpus`. For retrieval also `changed_fraction`, the fraction of clean
        sentences with a replacement. That does not run the encoder, so it covers all `sentence_count` sentences.
    """
    sentences = list(held_out_sentences or _FALLBACK_SENTENCES)
    stride = math.ceil(len(sentences) / _MAX_ENCODED_SENTENCES)
    clean_texts = sentences[::stride]
    metrics: dict[str, float] = {}
    was_training = model.training
    model.eval()
    if model.config.alignment == "retrieval":
        changed_count = sum(map(bool, model.list_replacements(tokenizer, sentences)))
        metrics["changed_fraction"] = changed_count / len(sentences)
        metrics["sentence_count"] = len(sentences)
    reference = _compute_pooled_states(model, source_tokenizer, clean_texts)
    for condition, (noise_rate, noise_types) in _CONDITIONS.items():
        texts = add_noise(clean_texts, noise_rate, noise_types)
        aligned_states = _compute_pooled_states(model, tokenizer, texts)
        source_states = _compute_pooled_states(model, source_tokenizer, texts) if noise_rate else reference
        metrics[f"aligned_{condition}"] = functional.cosine_similarity(aligned_states, reference).mean().item()
        metrics[f"source_{condition}"] = functional.cosine_similarity(source_states, reference).mean().item()
    model.train(was_training)
    return metrics | {"passages": len(clean_texts), "from_corpus": bool(held_out_sentences)}


def _compute_pooled_states(model: RCEPreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> Tensor:
    """Sum each text's last hidden states. With the source's tokenizer, these are the source model's states."""
    max_length = min(_MAX_SENTENCE_PIECES, model.max_words)
    pooled_states = []
    for start in range(0, len(texts), _BATCH_SIZE):
        batch = texts[start : start + _BATCH_SIZE]
        inputs = tokenizer(batch, padding=True, truncation=True, max_length=max_length, return_tensors="pt")
        inputs = inputs.to(model.device)
        if "char_ids" in inputs:
            inputs_embeds, is_merged = model.embed(inputs["input_ids"], inputs["char_ids"])
        else:
            inputs_embeds = model.get_input_embeddings()(inputs["input_ids"])
            is_merged = None
        mask = inputs["attention_mask"]
        encoder = model.stock_model.base_model
        outputs = call_with_compacted_inputs(encoder, is_merged, inputs_embeds=inputs_embeds, attention_mask=mask)
        pooled_states.append((outputs.last_hidden_state.float() * mask[..., None]).sum(1))
    return torch.cat(pooled_states)
