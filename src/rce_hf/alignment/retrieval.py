"""The default method: the model learns to retrieve and score the lexicon entries that may correct a misspelling."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from rce_hf.alignment.examples import NO_ENTRY, RetrievalSampler
from rce_hf.alignment.lexicon import CorpusWords, count_corpus_words, fill_lexicon, read_vocabulary, select_entries
from rce_hf.alignment.options import AlignOptions
from rce_hf.alignment.source import SourceModel, build_aligned_model, build_aligned_tokenizer
from rce_hf.data.homoglyphs import load_ascii_equivalents
from rce_hf.data.word_stream import WordStream
from rce_hf.model.configuration_rce import RCEConfig
from rce_hf.model.modeling_rce import RCEPreTrainedModel
from rce_hf.model.rce_layers import MASKED_LOGIT, hash_spellings
from rce_hf.model.rce_mlm_heads import compute_mean_cross_entropy
from rce_hf.model.rce_spelling_correction import CANDIDATE_COUNT, NO_MATCH_INDEX, UNCHANGED_INDEX
from rce_hf.model.tokenization_rce_aligned import RCEAlignedTokenizer
from rce_hf.training.heads import ModelWithHeads

_VECTOR_UPDATE_INTERVAL = 100
# The embedding changes fastest at the start of training.
_EARLY_VECTOR_UPDATE_STEPS = (10, 25, 50)
_HARD_NEGATIVE_COUNT = 10
# An excluded entry may be retrieved in two letter cases.
_SPARE_CANDIDATE_COUNT = 2


class RetrievalObjective(ModelWithHeads):
    """Trains the embedding to retrieve a corrupted word's entry, and the corrector to score the retrieved entries.

    Args:
        model: The aligned model.
    """

    def __init__(self, model: RCEPreTrainedModel) -> None:
        super().__init__(model, nn.ModuleDict())

    def forward(
        self, char_ids: Tensor, target_entries: Tensor, excluded_entries: Tensor, is_correct: Tensor
    ) -> dict[str, Tensor]:
        """Compute the loss of a batch.

        Args:
            char_ids: The written words, of shape (words, width).
            target_entries: The entry that each word is a misspelling of, or `NO_ENTRY`. Shape (words,).
            excluded_entries: An entry that is treated as absent from the lexicon, or `NO_ENTRY`. Shape (words,).
            is_correct: Whether each word is uncorrupted, of shape (words,).

        Returns:
            The sum of the retrieval loss and the corrector's loss, under the key `loss`.
        """
        corrector = self.model.corrector
        with torch.autocast(char_ids.device.type, enabled=False):
            queries = self.model.embedding(char_ids)
            candidates = self._retrieve_candidates(queries.detach(), excluded_entries)
            has_target = target_entries != NO_ENTRY
            negatives = candidates[has_target, :_HARD_NEGATIVE_COUNT]
            retrieval_loss = self._compute_retrieval_loss(queries[has_target], target_entries[has_target], negatives)
            word_log_prior = corrector.lexicon.get_log_prior(char_ids)
            word_log_prior = word_log_prior.masked_fill(excluded_entries != NO_ENTRY, MASKED_LOGIT)
            logits = corrector(char_ids, word_log_prior, candidates)
        is_label = torch.zeros_like(logits, dtype=torch.bool)
        is_unmasked = logits[:, :UNCHANGED_INDEX] > MASKED_LOGIT
        is_label[:, :UNCHANGED_INDEX] = (candidates == target_entries[:, None]) & is_unmasked
        is_label[:, UNCHANGED_INDEX] = is_correct
        is_label[:, NO_MATCH_INDEX] = ~is_label.any(1)
        return {"loss": retrieval_loss + functional.cross_entropy(logits, is_label.float().argmax(1))}

    @torch.no_grad()
    def update_derived_weights(self, step: int, is_last_step: bool) -> None:
        """Periodically recompute the lexicon's vectors with the current embedding.

        Args:
            step: The number of completed optimizer steps.
            is_last_step: Whether training ends here, which forces an update.
        """
        is_due = step % _VECTOR_UPDATE_INTERVAL == 0 or step in _EARLY_VECTOR_UPDATE_STEPS
        if not is_due and not is_last_step:
            return
        embedding = self.model.embedding
        lexicon = self.model.corrector.lexicon
        was_training = embedding.training
        embedding.eval()
        lexicon.vectors.copy_(functional.normalize(embedding(lexicon.char_ids)))
        embedding.train(was_training)

    @torch.no_grad()
    def _retrieve_candidates(self, queries: Tensor, excluded_entries: Tensor) -> Tensor:
        """Return the nearest entries of each query, except its excluded entry in any letter case."""
        lexicon = self.model.corrector.lexicon
        nearest_entries = lexicon.find_nearest_entries(queries, CANDIDATE_COUNT + _SPARE_CANDIDATE_COUNT)
        entries = torch.cat([excluded_entries[:, None], nearest_entries], 1)
        hashes = hash_spellings(lexicon.char_ids[entries.flatten()]).view_as(entries)
        is_excluded = (hashes[:, 1:] == hashes[:, :1]) & (excluded_entries != NO_ENTRY)[:, None]
        return nearest_entries.gather(1, is_excluded.long().argsort(stable=True)[:, :CANDIDATE_COUNT])

    def _compute_retrieval_loss(self, queries: Tensor, targets: Tensor, negatives: Tensor) -> Tensor:
        """Approximate the softmax over all entries by one over the batch's targets and hard negatives."""
        lexicon = self.model.corrector.lexicon
        unique_entries, inverse_indices = torch.cat([targets, negatives.flatten()]).unique(return_inverse=True)
        entry_vectors = self.model.embedding(lexicon.char_ids[unique_entries])
        logits = lexicon.score_entries(queries, unique_entries, entry_vectors)
        # A replica of `nn.DataParallel` may get no corrupted word.
        return compute_mean_cross_entropy(logits, inverse_indices[: len(targets)])


def prepare_retrieval(
    source: SourceModel, config: RCEConfig, options: AlignOptions, stream: WordStream | None
) -> tuple[RetrievalObjective, RCEAlignedTokenizer, RetrievalSampler, int]:
    """Build the lexicon, the model and the training data for the default method.

    Args:
        source: The model to align.
        config: The config of the embedding. It is completed in place.
        options: The options of the run.
        stream: The corpus, if there is one.

    Returns:
        The objective that wraps the aligned model, the tokenizer, the batch sampler, and the examples per epoch.
    """
    # The final tokenizer depends on the lexicon, so a preliminary one splits the words.
    speller = build_aligned_tokenizer(source, config).speller
    vocabulary = read_vocabulary(source.tokenizer, speller)
    corpus_words = CorpusWords() if stream is None else count_corpus_words(stream, speller, options)
    entries = select_entries(source.tokenizer, speller, vocabulary, corpus_words.frequent_counts, options)
    tokenizer = build_aligned_tokenizer(
        source, config, look_alikes=load_ascii_equivalents(), native=entries.find_native_homoglyphs()
    )
    config.lexicon_size = len(entries.words)
    config.extra_word_count = len(entries.extra_words)
    model = build_aligned_model(source, config, options.init)
    fill_lexicon(model.corrector.lexicon, entries, tokenizer.alphabet)
    objective = RetrievalObjective(model)
    objective.update_derived_weights(step=0, is_last_step=False)
    sampler = RetrievalSampler(entries, vocabulary.suffixes, corpus_words.rare_words, tokenizer, options)
    return objective, tokenizer, sampler, len(entries.words)
