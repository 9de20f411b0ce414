"""Small source models for `align`, one for each tokenizer type, with vocabularies from Python's documentation."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from support.helpers import SMALL_BACKBONE

FAST_ALIGNMENT_ARGUMENTS = {
    "embedding_size": 32,
    "char_hidden_size": 32,
    "memory_rows": 2000,
    "max_steps": 4,
    "per_device_train_batch_size": 64,
    "save_strategy": "no",
    "bf16": False,
}
_VOCABULARY_SIZE = 1500
_LABELS = {0: "O", 1: "B-X", 2: "I-X"}
_MODEL_TYPES = {"uncased": "bert", "cased": "bert", "bpe": "roberta", "unigram": "roberta"}
_BERT_TOKENS = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
_ROBERTA_TOKENS = {"cls": "<s>", "pad": "<pad>", "sep": "</s>", "unk": "<unk>", "mask": "<mask>"}


def _train_wordpiece_tokenizer(corpus, lowercase):
    backend = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    # The trainer breaks ties by id, and would assign the ids of these pieces in a nondeterministic order.
    letters = sorted(set(backend.normalizer.normalize_str(corpus.read_text())) - {" "})
    initial_tokens = [*_BERT_TOKENS.values(), *(f"##{letter}" for letter in letters)]
    backend.train([str(corpus)], trainers.WordPieceTrainer(vocab_size=_VOCABULARY_SIZE, special_tokens=initial_tokens))
    return transformers.BertTokenizer(backend.get_vocab(), do_lower_case=lowercase)


def _train_roberta_style_tokenizer(corpus, model, trainer, pre_tokenizer, decoder):
    backend = Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizer
    backend.decoder = decoder
    backend.train([str(corpus)], trainer)
    if isinstance(model, models.Unigram):
        # The scores of the rarest characters, and the ids of pieces with equal scores, are nondeterministic.
        pieces = [(piece, round(score)) for piece, score in json.loads(backend.to_str())["model"]["vocab"]]
        special_count = len(_ROBERTA_TOKENS)
        backend.model = models.Unigram(pieces[:special_count] + sorted(pieces[special_count:]), unk_id=3)
    backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    special_tokens = {f"{name}_token": token for name, token in _ROBERTA_TOKENS.items()}
    return transformers.TokenizersBackend(tokenizer_object=backend, **special_tokens)


def _train_tokenizer(tokenizer_type, corpus):
    settings = {"vocab_size": _VOCABULARY_SIZE, "special_tokens": [*_ROBERTA_TOKENS.values()], "show_progress": False}
    if tokenizer_type == "bpe":
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **settings)
        pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        return _train_roberta_style_tokenizer(corpus, models.BPE(), trainer, pre_tokenizer, decoders.ByteLevel())
    if tokenizer_type == "unigram":
        trainer = trainers.UnigramTrainer(unk_token="<unk>", **settings)
        pre_tokenizer = pre_tokenizers.Metaspace()
        return _train_roberta_style_tokenizer(corpus, models.Unigram(), trainer, pre_tokenizer, decoders.Metaspace())
    return _train_wordpiece_tokenizer(corpus, lowercase=tokenizer_type == "uncased")


def save_source_model(
    output_directory, corpus, tokenizer_type="uncased", auto_class="AutoModelForSequenceClassification", **overrides
):
    """Save a model with random weights and a tokenizer that is trained on `corpus`. Return `output_directory`."""
    tokenizer = _train_tokenizer(tokenizer_type, corpus)
    tokenizer.model_max_length = 128
    fields = SMALL_BACKBONE | {"vocab_size": len(tokenizer), "max_position_embeddings": 130, "initializer_range": 0.2}
    if auto_class != "AutoModelForQuestionAnswering":
        fields["id2label"] = _LABELS
    config = transformers.AutoConfig.for_model(_MODEL_TYPES[tokenizer_type], **fields | overrides)
    torch.manual_seed(0)
    getattr(transformers, auto_class).from_config(config).save_pretrained(output_directory)
    tokenizer.save_pretrained(output_directory)
    return output_directory
