"""The published methods: a character CNN learns to predict the source model's embedding of each piece."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rce_hf.alignment.glyphs import GlyphProjection
from rce_hf.alignment.lexicon import read_vocabulary
from rce_hf.alignment.options import PRESET_NOISE_TYPES, AlignOptions
from rce_hf.alignment.source import SourceModel, build_aligned_model, build_aligned_tokenizer
from rce_hf.data.noise import edit_word
from rce_hf.data.word_stream import WordStream
from rce_hf.model.configuration_rce import RCEConfig
from rce_hf.model.modeling_rce import RCEPreTrainedModel
from rce_hf.model.rce_cpu_backend import disable_cpu_autocast
from rce_hf.model.rce_layers import gather_rows
from rce_hf.model.tokenization_rce_aligned import RCEAlignedTokenizer
from rce_hf.training.batches import Batch
from rce_hf.training.heads import ModelWithHeads
from rce_hf.utils.errors import InputError


class RegressionObjective(ModelWithHeads):
    """The published loss: the Euclidean plus the cosine distance from the source model's embedding.

    Args:
        model: The aligned model.
        glyphs: For `char-e`, the module that computes the CNN's symbol vectors.
    """

    def __init__(self, model: RCEPreTrainedModel, glyphs: GlyphProjection | None) -> None:
        super().__init__(model, nn.ModuleDict({} if glyphs is None else {"glyphs": glyphs}))

    def forward(self, char_ids: Tensor, piece_ids: Tensor) -> dict[str, Tensor]:
        """Compute the loss of a batch.

        Args:
            char_ids: The spellings of pieces, of shape (batch, width).
            piece_ids: Their token ids, of shape (batch,).

        Returns:
            The mean loss, under the key `loss`.
        """
        with disable_cpu_autocast():
            vectors = torch.func.functional_call(self.model.embedding, self._compute_glyph_weights(), (char_ids,))
        vectors = self.model.projection(vectors).float()
        targets = gather_rows(self.model.get_input_embeddings().weight, piece_ids)
        losses = (vectors - targets).norm(dim=1) + 1 - functional.cosine_similarity(vectors, targets)
        return {"loss": losses.mean()}

    @torch.no_grad()
    def update_derived_weights(self, step: int, is_last_step: bool) -> None:
        """Copy the glyphs' vectors into the symbol embedding, so that the saved model needs no glyphs.

        Args:
            step: Unused: the copy is made after every step.
            is_last_step: Unused.
        """
        self.model.embedding.load_state_dict(self._compute_glyph_weights(), strict=False)

    def _compute_glyph_weights(self) -> dict[str, Tensor]:
        glyphs = getattr(self.heads, "glyphs", None)
        return {} if glyphs is None else {"cnn.symbols.weight": glyphs(self.model.embedding.cnn.symbols.weight)}


@dataclass
class PieceSampler:
    """Samples the published examples: the pieces of the vocabulary, in the last epochs with one letter replaced.

    Attributes:
        spellings: The text of each piece.
        piece_ids: Their token ids, of shape (pieces,).
        tokenizer: Encodes the texts.
        noise_types: The types of replacement. Without any, all examples are clean.
        first_noisy_index: The index of the first example of the noisy epochs.
    """

    spellings: list[str]
    piece_ids: np.ndarray
    tokenizer: RCEAlignedTokenizer
    noise_types: Sequence[str]
    first_noisy_index: int = 0

    def __call__(self, generator: np.random.Generator, indices: range) -> Batch:
        """Return the arguments of `RegressionObjective.forward`, for `len(indices)` pieces."""
        piece_indices = generator.integers(len(self.piece_ids), size=len(indices))
        rng = random.Random(generator.random())
        texts = [self.spellings[index] for index in piece_indices.tolist()]
        if self.noise_types and indices.start >= self.first_noisy_index:
            texts = [edit_word(text, [rng.randrange(len(text))], rng.choice(self.noise_types), rng) for text in texts]
        return {"char_ids": self.tokenizer.alphabet.spell(texts), "piece_ids": self.piece_ids[piece_indices]}


def prepare_regression(
    source: SourceModel, config: RCEConfig, options: AlignOptions, stream: WordStream | None
) -> tuple[RegressionObjective, RCEAlignedTokenizer, PieceSampler, int]:
    """Build the model and the training data for a `--preset`.

    Args:
        source: The model to align.
        config: The config of the embedding. It is completed in place.
        options: The options of the run.
        stream: Unused: regression trains on the vocabulary only.

    Returns:
        The objective that wraps the aligned model, the tokenizer, the batch sampler, and the examples per epoch.
    """
    if options.build_noise() is not None:
        raise InputError(f"--preset {options.preset} defines its own noise. Omit --noise and --misspellings.")
    tokenizer = build_aligned_tokenizer(source, config, spells_all=True)
    piece_texts = read_vocabulary(source.tokenizer, tokenizer.speller).piece_texts
    model = build_aligned_model(source, config, options.init)
    glyphs = None
    if options.preset == "char-e":
        if not config.use_cnn:
            raise InputError("--preset char-e passes its glyph vectors to the CNN. Omit --no_use_cnn.")
        glyphs = GlyphProjection(tokenizer.alphabet, config.cnn_symbol_size, options.glyph_model)
    spellings = _format_pieces(piece_texts.values())
    noise_types = PRESET_NOISE_TYPES.get(options.preset or "", ())
    sampler = PieceSampler(spellings, np.array(list(piece_texts)), tokenizer, noise_types)
    return RegressionObjective(model, glyphs), tokenizer, sampler, len(spellings)


def _format_pieces(piece_texts: Collection[str]) -> list[str]:
    """Strip the pieces, and prefix `##` to a continuation piece if a word-initial piece has the same letters."""
    initial_pieces = {text[1:] for text in piece_texts if text[0] == " "}
    return [f"##{text}" if text[0] != " " and text in initial_pieces else text.strip() for text in piece_texts]
