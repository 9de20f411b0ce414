"""The models that the Auto classes load: an `RCEEmbedding`, and a transformers encoder that is fed `inputs_embeds`."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AutoModel,
    AutoModelForMaskedLM,
    AutoModelForMultipleChoice,
    AutoModelForPreTraining,
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    initialization,
)
from transformers.modeling_outputs import (
    BaseModelOutputWithPooling,
    MaskedLMOutput,
    QuestionAnsweringModelOutput,
    SequenceClassifierOutput,
)
from transformers.models.bert.modeling_bert import BertForPreTrainingOutput
from transformers.utils import ModelOutput, can_return_tuple

from .configuration_rce import RCEConfig
from .rce_alphabet import CLS_ID, MASK_ID, PAD, PAD_ID, SPECIAL_TOKENS, UNKNOWN_ID
from .rce_compaction import (
    WordIndex,
    are_valid_spellings,
    build_word_index,
    call_with_compacted_inputs,
    describes_batch,
    has_batch_shape,
    remove_static_padding,
)
from .rce_cpu_backend import FLOAT32_ATTENTION, align_parameter_storage, prefers_static_shapes
from .rce_embedding import RCEEmbedding
from .rce_input_strategies import INPUT_STRATEGIES, Replacement, list_replacements
from .rce_layers import IGNORE_INDEX, copy_to_device, declare_lookup_table, gather_rows, is_replica
from .rce_mlm_heads import MLM_HEAD_CLASSES, compute_mean_cross_entropy
from .rce_model_card import write_model_card
from .rce_serialization import (
    RCESerializationMixin,
    check_no_conflicting_code_files,
    check_no_pickled_weights,
    replace_saved_model,
)

# The backbones and attention implementations that take a four-dimensional additive mask unchanged.
CAUSAL_BACKBONES = ("bert", "distilbert", "electra", "roberta", "xlm-roberta")
_ADDITIVE_MASK_IMPLEMENTATIONS = ("eager", "sdpa", FLOAT32_ATTENTION)
_POSITION_STD = 0.25


class RCEPreTrainedModel(RCESerializationMixin, PreTrainedModel):
    """The base class of all heads. Parameters have the same names under each, so any head loads from any checkpoint.

    Args:
        config: The architecture.
    """

    config: RCEConfig
    config_class = RCEConfig
    base_model_prefix = ""
    supports_gradient_checkpointing = True
    # The losses are means already; otherwise Trainer would not divide them by the accumulation steps.
    accepts_loss_kwargs = False
    _supports_sdpa = True
    _supports_flash_attn = True
    _no_split_modules = ["RCEEmbedding"]
    _keys_to_ignore_on_load_unexpected = [r"^mlm_head\.", r"^nsp_head\."]

    # The Auto class that builds the backbone.
    _backbone_class: type = AutoModel
    # Replaces it in an aligned model, which keeps its source's masked-LM head.
    _aligned_backbone_class: type | None = None
    _needs_backbone = True

    def __init__(self, config: RCEConfig) -> None:
        super().__init__(config)
        self.input_strategy = INPUT_STRATEGIES[config.alignment]()
        self.embedding = RCEEmbedding(config)
        if config.backbone is not None:
            self._add_backbone(config)
        elif self._needs_backbone:
            raise ValueError(
                f"{type(self).__name__} needs a backbone, and this checkpoint holds word vectors only. Load it with "
                "AutoModel, or give it a backbone with `rce-hf pretrain CORPUS --init THIS_CHECKPOINT`."
            )
        if self._has_word_backbone:
            self._add_heads(config)
        self.post_init()
        self.freeze_unused_parameters()
        if self._has_word_backbone:
            self._initialize_position_tables()

    @property
    def stock_model(self) -> PreTrainedModel:
        """The transformers model that computes everything after the embedding."""
        return next(self.backbone.children()) if isinstance(self.backbone, nn.ModuleDict) else self.backbone

    @property
    def _has_word_backbone(self) -> bool:
        return self.config.backbone is not None and not self.input_strategy.is_aligned

    @classmethod
    def from_pretrained(
        cls, name: str | os.PathLike[str] | None, *args: Any, output_loading_info: bool = False, **kwargs: Any
    ) -> Any:
        """Load a checkpoint. The head of another task is discarded, and only a head may be newly initialized.

        Args:
            name: A directory, or a repository on the Hub.
            *args: As in transformers.
            output_loading_info: Whether to return the missing and unexpected keys too.
            **kwargs: As in transformers. Pickled weights are opened only with `use_safetensors=False`.

        Returns:
            The model, or with `output_loading_info` the model and a dictionary of keys.
        """
        kwargs["use_safetensors"] = kwargs.get("use_safetensors") is not False
        if kwargs["use_safetensors"]:
            check_no_pickled_weights(name, **kwargs)
        ignore_mismatched_sizes = kwargs.pop("ignore_mismatched_sizes", False)
        model, loading_info = super().from_pretrained(
            name, *args, output_loading_info=True, ignore_mismatched_sizes=True, **kwargs
        )
        resized_keys = [] if ignore_mismatched_sizes else [key for key, *_ in loading_info["mismatched_keys"]]
        if missing_keys := sorted(filter(model._is_shared_weight, [*loading_info["missing_keys"], *resized_keys])):
            raise ValueError(
                f"{name} lacks {len(missing_keys)} of the weights that its config describes, such as {missing_keys[0]}."
            )
        if resized_keys and cls.__name__ in (model.config.architectures or ()):
            raise ValueError(
                f"The head in {name} has another size ({resized_keys[0]}). "
                "Pass ignore_mismatched_sizes=True for a new head."
            )
        # The large tables are only indexed, so they stay memory-mapped.
        align_parameter_storage(set(model.modules()) - {model.embedding.memory, model.get_input_embeddings()})
        model.freeze_unused_parameters()
        return (model, loading_info) if output_loading_info else model

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], is_main_process: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        """Save the weights, the code and a model card.

        Args:
            save_directory: The output directory.
            is_main_process: Whether this process writes.
            *args: As in transformers.
            **kwargs: As in transformers.
        """
        check_no_conflicting_code_files(save_directory)
        directory = Path(save_directory)
        is_writer = is_main_process and (not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0)
        # An adapter or a variant is saved beside the directory's model, and does not replace it.
        is_addition = getattr(self, "_hf_peft_config_loaded", False) or kwargs.get("variant")
        with replace_saved_model(directory) if is_writer and not is_addition else nullcontext():
            super().save_pretrained(save_directory, is_main_process, *args, **kwargs)
        if is_writer and not kwargs.get("push_to_hub"):
            write_model_card(self, directory, directory.resolve().name)

    def freeze_unused_parameters(self) -> None:
        """Freeze the parameters that get no gradient, which would break distributed training."""
        for module in self.input_strategy.list_frozen_modules(self):
            module.requires_grad_(False)

    def get_input_embeddings(self) -> Any:
        """Return the module that maps inputs to vectors.

        Returns:
            The `RCEEmbedding`, or the source's table in an aligned model.
        """
        return self.input_strategy.get_input_embeddings(self)

    def set_input_embeddings(self, value: nn.Module) -> None:
        """Replace the module that `get_input_embeddings` returns.

        Args:
            value: The replacement.
        """
        self.input_strategy.set_input_embeddings(self, value)

    def get_output_embeddings(self) -> None:
        """Tell transformers that there is no output table to tie or resize."""

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
    ) -> nn.Module:
        """Resize the dictionary, or an aligned model's table. Elsewhere an added token needs no new weights.

        Args:
            new_num_tokens: The number of ids; by default unchanged.
            pad_to_multiple_of: Rounds that number up.
            mean_resizing: As in transformers, for an aligned model.

        Returns:
            The input embeddings.
        """
        size = new_num_tokens or self.config.vocab_size
        size += -size % (pad_to_multiple_of or 1)
        if size != self.config.vocab_size:
            self.input_strategy.resize_vocabulary(self, size, mean_resizing)
            self.config.vocab_size = size
        return self.get_input_embeddings()

    def set_dictionary(self, tokenizer: PreTrainedTokenizerBase, counts: Sequence[int] | None = None) -> None:
        """Set the words that a masked-LM head has logits for.

        Args:
            tokenizer: The tokenizer whose vocabulary to use.
            counts: The corpus frequency of each id.
        """
        self.resize_token_embeddings(len(tokenizer))
        if not self._has_word_backbone:
            return
        char_ids = torch.from_numpy(tokenizer.spell(tokenizer.convert_ids_to_tokens(range(len(tokenizer)))))
        char_ids[[*range(len(SPECIAL_TOKENS)), *tokenizer.all_special_ids]] = PAD
        self.dictionary.char_ids.copy_(char_ids)
        if counts is not None:
            self.dictionary.counts.copy_(torch.tensor(counts))

    def embed(self, input_ids: Tensor | None, char_ids: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Compute the vectors that `inputs_embeds` stands for.

        Args:
            input_ids: Shape (..., length).
            char_ids: Shape (..., length, width).

        Returns:
            Vectors of shape (..., length, size), and a mask of shape (..., length) of the positions that an aligned
            model has merged into the preceding word, or None.
        """
        return self.input_strategy.embed(self, input_ids, char_ids)

    def list_replacements(
        self, tokenizer: PreTrainedTokenizerBase, texts: str | Sequence[str]
    ) -> list[Replacement] | list[list[Replacement]]:
        """List the words that an aligned model reads differently from its source, without running the encoder.

        Args:
            tokenizer: The tokenizer that was saved with this model.
            texts: One text, or a sequence of texts.

        Returns:
            A list of `Replacement` for one text, or such a list for each text.
        """
        if isinstance(texts, str):
            return list_replacements(self, tokenizer, [texts])[0]
        return list_replacements(self, tokenizer, texts)

    def _add_backbone(self, config: RCEConfig) -> None:
        config.backbone.id2label = config.id2label
        config.backbone.label2id = config.label2id
        auto_class: Any = self._backbone_class
        if self.input_strategy.is_aligned:
            auto_class = self._aligned_backbone_class or auto_class
        backbone = auto_class.from_config(config.backbone)
        self.input_strategy.add_modules(self, backbone)
        # A bare encoder gets the prefix that it has under a head.
        is_bare = backbone.base_model is backbone
        self.backbone = nn.ModuleDict({backbone.base_model_prefix: backbone}) if is_bare else backbone
        # RoBERTa and its variants number their positions from the padding id on.
        padding_id = getattr(getattr(backbone.base_model, "embeddings", None), "padding_idx", None)
        self.max_words = config.backbone.max_position_embeddings - (0 if padding_id is None else padding_id + 1)

    def _add_heads(self, config: RCEConfig) -> None:
        """Add the heads that are not part of the backbone."""

    def _initialize_position_tables(self) -> None:
        # At transformers' initial scale, position and type vectors would be negligible beside the word vectors.
        for table in getattr(self.stock_model.base_model, "embeddings", nn.Identity()).children():
            if isinstance(table, nn.Embedding) and not table.weight.is_meta:
                initialization.normal_(table.weight, std=_POSITION_STD)

    def _init_weights(self, module: nn.Module) -> None:
        # The backbone initializes itself. transformers guards `nn.init` here, so loaded weights are unchanged.
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()  # type: ignore[operator]

    def _is_shared_weight(self, key: str) -> bool:
        """Check whether a state-dict key belongs to the model under every head."""
        if key.startswith("backbone."):
            return key.startswith(f"backbone.{self.stock_model.base_model_prefix}.") and ".pooler." not in key
        return key.startswith(("embedding.", "projection.", "dictionary.", "corrector."))

    def _upload_modified_files(
        self, working_dir: str | os.PathLike[str], repo_id: str, *args: Any, **kwargs: Any
    ) -> Any:
        # transformers has put the repository's current card, or a placeholder, into `working_dir`.
        write_model_card(self, Path(working_dir), repo_id)
        return super()._upload_modified_files(working_dir, repo_id, *args, **kwargs)

    def _run_backbone(
        self,
        input_ids: Tensor | None,
        char_ids: Tensor | None,
        attention_mask: Tensor | None,
        inputs_embeds: Tensor | None = None,
        **inputs: Any,
    ) -> ModelOutput:
        """Embed the words, unless `inputs_embeds` holds their vectors, and run the backbone."""
        merged_mask = None
        if inputs_embeds is None:
            inputs_embeds, merged_mask = self.embed(input_ids, char_ids)
        if inputs_embeds.shape[-2] > self.max_words:
            raise ValueError(
                f"The input has {inputs_embeds.shape[-2]} positions, and this model has {self.max_words}. Tokenize "
                f"with truncation=True, max_length={self.max_words}; return_overflowing_tokens=True keeps the rest."
            )
        if attention_mask is None:
            attention_mask = self.input_strategy.infer_attention_mask(inputs_embeds)
        if getattr(self.config.backbone, "type_vocab_size", 0) < 2:
            inputs.pop("token_type_ids", None)
        inputs.pop("num_items_in_batch", None)
        for name in ("output_hidden_states", "output_attentions"):
            if inputs.get(name) is None:
                inputs[name] = getattr(self.config, name) or None
        inputs = {name: value for name, value in inputs.items() if value is not None}
        inputs_embeds = self.input_strategy.project(self, inputs_embeds)
        inputs.update(inputs_embeds=inputs_embeds, attention_mask=attention_mask, return_dict=True)
        with self.input_strategy.select_kernels(inputs_embeds):
            return call_with_compacted_inputs(self.stock_model, merged_mask, **inputs)


class RCEModel(RCEPreTrainedModel):
    """The embedding and the backbone. Without a backbone, `last_hidden_state` holds the word vectors."""

    _needs_backbone = False

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        char_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPooling:
        """Encode a batch.

        Args:
            input_ids: Shape (batch_size, length).
            attention_mask: 0 at padding, of shape (batch_size, length).
            token_type_ids: The segment of each position, of shape (batch_size, length).
            char_ids: Shape (batch_size, length, width).
            **kwargs: Arguments of the backbone, such as `inputs_embeds` and `output_hidden_states`.

        Returns:
            The backbone's output, with `last_hidden_state` of shape (batch_size, length, hidden_size).
        """
        if self.config.backbone is not None:
            return self._run_backbone(input_ids, char_ids, attention_mask, token_type_ids=token_type_ids, **kwargs)
        vectors, _ = self.embed(input_ids, char_ids)
        output_hidden_states = kwargs.get("output_hidden_states") or self.config.output_hidden_states
        hidden_states = (vectors,) if output_hidden_states else None
        return BaseModelOutputWithPooling(last_hidden_state=vectors, hidden_states=hidden_states)


class _Classifier(RCEPreTrainedModel):
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        char_ids: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> SequenceClassifierOutput:
        """Classify a batch.

        Args:
            input_ids: Shape (batch_size, length).
            attention_mask: 0 at padding, of shape (batch_size, length).
            token_type_ids: The segment of each position, of shape (batch_size, length).
            char_ids: Shape (batch_size, length, width).
            labels: As for the backbone's head: (batch_size,), (batch_size, num_labels) or (batch_size, length).
            **kwargs: Arguments of the backbone.

        Returns:
            The output of the backbone's head, with `logits`, and with `loss` if there are `labels`.
        """
        # The backbone infers the problem type from the first labels, and pipelines read it from the outer config.
        self.stock_model.config.problem_type = self.config.problem_type
        kwargs.update(token_type_ids=token_type_ids, labels=labels)
        outputs = self._run_backbone(input_ids, char_ids, attention_mask, **kwargs)
        self.config.problem_type = self.stock_model.config.problem_type
        return outputs


class RCEForSequenceClassification(_Classifier):
    """Predicts one label, several labels or a number for each text. `logits` have shape (batch_size, num_labels)."""

    _backbone_class = AutoModelForSequenceClassification


class RCEForTokenClassification(_Classifier):
    """Predicts a label for each word. `logits` have shape (batch_size, length, num_labels)."""

    _backbone_class = AutoModelForTokenClassification


class RCEForMultipleChoice(_Classifier):
    """Scores choices. Each input has a choice axis after the batch axis, and `logits` have those two axes."""

    _backbone_class = AutoModelForMultipleChoice


class RCEForQuestionAnswering(RCEPreTrainedModel):
    """Predicts the first and the last word of an answer."""

    _backbone_class = AutoModelForQuestionAnswering

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        char_ids: Tensor | None = None,
        start_positions: Tensor | None = None,
        end_positions: Tensor | None = None,
        **kwargs: Any,
    ) -> QuestionAnsweringModelOutput:
        """Score the boundaries of answers.

        Args:
            input_ids: Shape (batch_size, length).
            attention_mask: 0 at padding, of shape (batch_size, length).
            token_type_ids: The segment of each position, of shape (batch_size, length).
            char_ids: Shape (batch_size, length, width).
            start_positions: The first position of each answer, of shape (batch_size,).
            end_positions: The last position of each answer, of shape (batch_size,).
            **kwargs: Arguments of the backbone.

        Returns:
            `start_logits` and `end_logits` of shape (batch_size, length), and `loss` if there are positions.
        """
        kwargs.update(token_type_ids=token_type_ids, start_positions=start_positions, end_positions=end_positions)
        return self._run_backbone(input_ids, char_ids, attention_mask, **kwargs)


def build_causal_mask(direction: Tensor, is_token: Tensor, is_cls: Tensor, dtype: torch.dtype) -> Tensor:
    """Build an attention mask that hides the positions in each text's direction of prediction.

    `[CLS]` attends to the whole text, for next-sentence prediction, so no other position may attend to it.

    Args:
        direction: 1 to hide the following positions, -1 the preceding ones, and 0 none, of shape (batch_size,).
        is_token: False at padding, of shape (batch_size, length).
        is_cls: True at `[CLS]`, of shape (batch_size, length).
        dtype: The type of the mask.

    Returns:
        An additive mask of shape (batch_size, 1, length, length).
    """
    positions = torch.arange(is_token.shape[1], device=is_token.device)
    distances = positions - positions[:, None]
    direction = direction[:, None, None]
    is_hidden = ((distances * direction > 0) | (is_cls[:, None] & (direction != 0))) & ~is_cls[..., None]
    is_hidden = (is_hidden | ~is_token[:, None]) & (distances != 0)
    return _convert_to_additive_mask(is_hidden[:, None], dtype)


def _convert_to_additive_mask(is_hidden: Tensor, dtype: torch.dtype) -> Tensor:
    return is_hidden.to(dtype) * torch.finfo(dtype).min


def _is_word_id(input_ids: Tensor) -> Tensor:
    return (input_ids >= len(SPECIAL_TOKENS)) | (input_ids == UNKNOWN_ID)


class _MaskedWordModel(RCEPreTrainedModel):
    def freeze_unused_parameters(self) -> None:
        super().freeze_unused_parameters()
        # The pooler stays in the checkpoint for other heads.
        pooler = getattr(self.stock_model, "pooler", None)
        if pooler is not None and getattr(self, "nsp_head", None) is None:
            pooler.requires_grad_(False)

    def _add_heads(self, config: RCEConfig) -> None:
        self.mlm_head = MLM_HEAD_CLASSES[config.mlm_head](config)

    def _predict_words(
        self,
        input_ids: Tensor,
        char_ids: Tensor | None,
        labels: Tensor | None,
        target_char_ids: Tensor | None,
        logits_to_keep: Tensor | None = None,
        direction: Tensor | None = None,
        **inputs: Any,
    ) -> tuple[ModelOutput, Tensor | None, Tensor | None]:
        """Return the backbone's outputs, the masked-LM loss, and in evaluation mode the logits."""
        index_tensors = [inputs.pop(name, None) for name in WordIndex._fields]
        word_index = None if any(tensor is None for tensor in index_tensors) else WordIndex(*index_tensors)
        if target_char_ids is None and labels is not None and self.training:
            target_char_ids = self._spell_labels(labels, char_ids)
        loss = None
        if target_char_ids is None:
            outputs = self._run_backbone(input_ids, char_ids, **inputs)
        else:
            char_ids = self.embedding.resolve_spellings(input_ids, char_ids)
            outputs, loss = self._run_with_targets(input_ids, char_ids, target_char_ids, word_index, direction, inputs)
        if self.training and loss is not None:
            return outputs, loss, None

        selection = ... if logits_to_keep is None else logits_to_keep
        states = outputs.last_hidden_state[selection]
        self.dictionary.check_initialized()
        logits = self.mlm_head.compute_logits(states.flatten(0, -2), self.dictionary, self.embedding)
        logits = logits.view(*states.shape[:-1], logits.shape[1])
        if loss is None and labels is not None:
            is_word = self.dictionary.word_mask[labels.clamp(min=0)]
            loss = compute_mean_cross_entropy(logits, labels.masked_fill(~is_word, IGNORE_INDEX)[selection])
        return outputs, loss, logits

    def _run_with_targets(
        self,
        input_ids: Tensor,
        char_ids: Tensor,
        target_char_ids: Tensor,
        word_index: WordIndex | None,
        direction: Tensor | None,
        inputs: dict[str, Any],
    ) -> tuple[ModelOutput, Tensor]:
        attention_mask = inputs["attention_mask"]
        is_verified = self._verify_word_index(word_index, char_ids, target_char_ids, attention_mask)
        is_static = prefers_static_shapes(char_ids)
        if word_index is None or not is_verified:
            word_index = self._build_word_index(char_ids, target_char_ids, is_static)
        elif not is_static:
            word_index = remove_static_padding(word_index)
        # Hooks on the input embeddings, such as NEFTune's, expect a batch axis.
        vectors = self.embedding(word_index.unique_char_ids[None], is_deduplicated=True)[0]
        inputs["inputs_embeds"] = gather_rows(vectors, word_index.word_indices)

        negative_mask = _is_word_id(input_ids)
        if direction is not None:
            if self.config.backbone.model_type not in CAUSAL_BACKBONES:
                raise ValueError(f"Only these backbones can read in one direction: {', '.join(CAUSAL_BACKBONES)}.")
            is_token = input_ids != PAD_ID
            inputs["attention_mask"] = build_causal_mask(direction, is_token, input_ids == CLS_ID, vectors.dtype)
            # The words of a causal text are negatives already, as targets.
            negative_mask = negative_mask & (direction == 0)[:, None]
        elif is_verified and self._can_prebuild_mask(attention_mask):
            # Given a two-dimensional mask, both compaction and the backbone would synchronize to inspect it.
            inputs["attention_mask"] = _convert_to_additive_mask(attention_mask[:, None, None] == 0, vectors.dtype)

        outputs = self._run_backbone(None, None, **inputs)
        states = gather_rows(outputs.last_hidden_state.flatten(0, 1), word_index.target_indices[:, 0])
        return outputs, self.mlm_head.compute_loss(states.to(vectors.dtype), word_index, vectors, negative_mask)

    def _verify_word_index(
        self, word_index: WordIndex | None, char_ids: Tensor, target_char_ids: Tensor, attention_mask: Tensor | None
    ) -> bool:
        """Check that a collator's index describes this batch, and in eager mode that there is no left padding.

        This is the only synchronization of a training step. A compiled graph cannot branch on it, and asserts it.
        """
        if word_index is None or is_replica(self) or not has_batch_shape(word_index, char_ids):
            return False
        is_valid = describes_batch(word_index, char_ids, target_char_ids)
        is_valid = is_valid & are_valid_spellings(word_index.unique_char_ids, self.embedding.alphabet_size)
        if torch.compiler.is_compiling():
            torch._assert_async(
                is_valid,
                "unique_char_ids does not describe this batch. Remove that key after editing a collated batch, "
                "and use the tokenizer that was saved with this model.",
            )
            return True
        if attention_mask is not None and attention_mask.dim() == 2:
            is_valid = is_valid & (attention_mask[:, 0] != 0).all()
        return bool(is_valid)

    def _can_prebuild_mask(self, attention_mask: Tensor | None) -> bool:
        if attention_mask is None or attention_mask.dim() != 2 or torch.compiler.is_compiling():
            return False
        config = self.stock_model.config
        is_encoder = config.model_type in CAUSAL_BACKBONES and not getattr(config, "is_decoder", False)
        return is_encoder and config._attn_implementation in _ADDITIVE_MASK_IMPLEMENTATIONS

    @torch.compiler.disable
    def _build_word_index(self, char_ids: Tensor, target_char_ids: Tensor, is_static: bool) -> WordIndex:
        # Stacked, they need one synchronization.
        host_char_ids, host_target_char_ids = torch.stack([char_ids, target_char_ids]).cpu().numpy()
        word_index = build_word_index(host_char_ids, host_target_char_ids, is_static)
        self.embedding.validate_spellings(word_index.unique_char_ids)
        return WordIndex(*(copy_to_device(tensor, char_ids.device) for tensor in word_index))

    def _spell_labels(self, labels: Tensor, char_ids: Tensor | None) -> Tensor:
        """Derive `target_char_ids` for a collator that masks only ids, so that `char_ids` still spell unknown words."""
        char_ids = self.embedding.resolve_spellings(labels.clamp(min=UNKNOWN_ID), char_ids)
        dictionary_rows = gather_rows(self.dictionary.char_ids, labels.clamp(min=0)).to(char_ids.dtype)
        mask_row = self.embedding.resolve_spellings(labels.new_full((1,), MASK_ID), char_ids[0, :1])
        is_spelled = _is_word_id(labels) & (char_ids != mask_row).any(-1)
        return torch.where(dictionary_rows[..., :1] != PAD, dictionary_rows, char_ids * is_spelled[..., None])


class RCEForMaskedLM(_MaskedWordModel):
    """Predicts masked words."""

    _aligned_backbone_class = AutoModelForMaskedLM

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        char_ids: Tensor | None = None,
        labels: Tensor | None = None,
        target_char_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> MaskedLMOutput:
        """Predict the masked words of a batch.

        Args:
            input_ids: Shape (batch_size, length).
            attention_mask: 0 at padding, of shape (batch_size, length).
            token_type_ids: The segment of each position, of shape (batch_size, length).
            char_ids: Shape (batch_size, length, width).
            labels: The ids to predict, -100 elsewhere, of shape (batch_size, length).
            target_char_ids: The spellings to predict, zero elsewhere, shaped like `char_ids`. They override `labels`.
            **kwargs: The other outputs of `RCEDataCollator`, and arguments of the backbone. A boolean `logits_to_keep`
                of shape (batch_size, length) limits the logits to one row for each selected position.

        Returns:
            `loss` if there are targets, and `logits` of shape (batch_size, length, vocab_size). A training step with
            targets does not compute the logits.
        """
        kwargs.update(attention_mask=attention_mask, token_type_ids=token_type_ids)
        if self.input_strategy.is_aligned:
            return self._run_backbone(input_ids, char_ids, labels=labels, **kwargs)
        outputs, loss, logits = self._predict_words(input_ids, char_ids, labels, target_char_ids, **kwargs)
        return MaskedLMOutput(loss, logits, outputs.hidden_states, outputs.attentions)


class RCEBertForPreTraining(_MaskedWordModel):
    """Predicts masked words and, unless `config.next_sentence` is off, whether the second text follows the first."""

    _aligned_backbone_class = AutoModelForPreTraining

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        char_ids: Tensor | None = None,
        labels: Tensor | None = None,
        target_char_ids: Tensor | None = None,
        next_sentence_label: Tensor | None = None,
        **kwargs: Any,
    ) -> BertForPreTrainingOutput:
        """Predict the masked words and the sentence relations of a batch.

        Args:
            input_ids: Shape (batch_size, length).
            attention_mask: 0 at padding, of shape (batch_size, length).
            token_type_ids: The segment of each position, of shape (batch_size, length).
            char_ids: Shape (batch_size, length, width).
            labels: The ids to predict, -100 elsewhere, of shape (batch_size, length).
            target_char_ids: The spellings to predict, zero elsewhere, shaped like `char_ids`. They override `labels`.
            next_sentence_label: 0 if the second text follows the first, as in BERT, or 1, of shape (batch_size,).
            **kwargs: As for `RCEForMaskedLM`.

        Returns:
            The sum of the losses, `prediction_logits` like the `logits` of `RCEForMaskedLM`, and
            `seq_relationship_logits` of shape (batch_size, 2).
        """
        kwargs.update(attention_mask=attention_mask, token_type_ids=token_type_ids)
        if self.input_strategy.is_aligned:
            kwargs.update(labels=labels, next_sentence_label=next_sentence_label)
            return self._run_backbone(input_ids, char_ids, **kwargs)
        outputs, loss, logits = self._predict_words(input_ids, char_ids, labels, target_char_ids, **kwargs)
        relation_logits = None if self.nsp_head is None else self.nsp_head(_pool_first_token(outputs, attention_mask))
        if relation_logits is not None and next_sentence_label is not None:
            relation_loss = compute_mean_cross_entropy(relation_logits, next_sentence_label)
            loss = relation_loss if loss is None else relation_loss + loss
        return BertForPreTrainingOutput(loss, logits, relation_logits, outputs.hidden_states, outputs.attentions)

    def _add_heads(self, config: RCEConfig) -> None:
        super()._add_heads(config)
        self.nsp_head = declare_lookup_table(nn.Linear(config.hidden_size, 2)) if config.next_sentence else None


def _pool_first_token(outputs: ModelOutput, attention_mask: Tensor | None) -> Tensor:
    if "pooler_output" in outputs:
        return outputs.pooler_output
    states = outputs.last_hidden_state
    first_positions = 0 if attention_mask is None else attention_mask.argmax(1)
    return states[torch.arange(len(states), device=states.device), first_positions]
