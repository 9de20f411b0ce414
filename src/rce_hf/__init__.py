"""Rich Character Embeddings for Hugging Face Transformers. Importing this package registers the Auto classes."""

import pkgutil
from typing import TYPE_CHECKING, Any

import transformers

from rce_hf.data.collator import RCEDataCollator
from rce_hf.data.noise import Noise, add_noise
from rce_hf.data.reader import HubDataset
from rce_hf.export import export_onnx
from rce_hf.model.configuration_rce import AUTO_CLASSES, RCEConfig
from rce_hf.model.modeling_rce import (
    RCEBertForPreTraining,
    RCEForMaskedLM,
    RCEForMultipleChoice,
    RCEForQuestionAnswering,
    RCEForSequenceClassification,
    RCEForTokenClassification,
    RCEModel,
)
from rce_hf.model.rce_embedding import RCEEmbedding
from rce_hf.model.tokenization_rce import RCETokenizer
from rce_hf.model.tokenization_rce_aligned import RCEAlignedTokenizer
from rce_hf.utils.errors import InputError
from rce_hf.word_vectors.vectors import WordVectors

if TYPE_CHECKING:
    from rce_hf.alignment.command import align
    from rce_hf.evaluation.robustness import evaluate_robustness
    from rce_hf.evaluation.task_registry import evaluate
    from rce_hf.evaluation.word_map import plot
    from rce_hf.pretraining.command import pretrain
    from rce_hf.vector_training.command import train_vectors

# These need Trainer, datasets or scipy, which a program that only runs a model should not wait for.
_LAZY_MODULES = {
    "evaluate_robustness": "rce_hf.evaluation.robustness",
    "evaluate": "rce_hf.evaluation.task_registry",
    "plot": "rce_hf.evaluation.word_map",
    "align": "rce_hf.alignment.command",
    "pretrain": "rce_hf.pretraining.command",
    "train_vectors": "rce_hf.vector_training.command",
}

__all__ = [
    "HubDataset",
    "InputError",
    "Noise",
    "RCEAlignedTokenizer",
    "RCEBertForPreTraining",
    "RCEConfig",
    "RCEDataCollator",
    "RCEEmbedding",
    "RCEForMaskedLM",
    "RCEForMultipleChoice",
    "RCEForQuestionAnswering",
    "RCEForSequenceClassification",
    "RCEForTokenClassification",
    "RCEModel",
    "RCETokenizer",
    "WordVectors",
    "add_noise",
    "align",
    "evaluate",
    "evaluate_robustness",
    "export_onnx",
    "plot",
    "pretrain",
    "train_vectors",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'rce_hf' has no attribute {name!r}")
    return pkgutil.resolve_name(f"{_LAZY_MODULES[name]}:{name}")


def __dir__() -> list[str]:
    return [*globals(), *_LAZY_MODULES]


def _register_auto_classes() -> None:
    transformers.AutoConfig.register(RCEConfig.model_type, RCEConfig, exist_ok=True)
    # A checkpoint names its tokenizer's class. The last one is the default.
    for tokenizer in (RCEAlignedTokenizer, RCETokenizer):
        transformers.AutoTokenizer.register(RCEConfig, tokenizer, exist_ok=True)
    for auto_class, name in AUTO_CLASSES.items():
        getattr(transformers, auto_class).register(RCEConfig, globals()[name], exist_ok=True)
    if transformers.utils.is_peft_available():
        from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as default_targets

        # The query and value projections, as the backbones name them.
        module_names = ["query", "value", "q_lin", "v_lin", "query_proj", "value_proj", "q", "v", "Wqkv"]
        default_targets.setdefault(RCEConfig.model_type, module_names)


_register_auto_classes()
