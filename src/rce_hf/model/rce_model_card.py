"""Generates the model card from a model's config, which includes the record of its training run."""

import hashlib
import json
import math
import re
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from transformers import PreTrainedModel

from .configuration_rce import AUTO_CLASSES

_TRANSFORMERS_PLACEHOLDER = "This is the model card of a 🤗 transformers model that has been pushed on the Hub."
_CHECKSUM_COMMENT = "<!-- Generated card {}. Saving the model rewrites it, unless its text has been edited. -->"
_PIPELINE_TAGS = {
    "AutoModel": "feature-extraction",
    "AutoModelForPreTraining": "fill-mask",
    "AutoModelForMaskedLM": "fill-mask",
    "AutoModelForSequenceClassification": "text-classification",
    "AutoModelForTokenClassification": "token-classification",
    "AutoModelForQuestionAnswering": "question-answering",
}
_CORPUS_COLUMNS = {"words": "Words, with punctuation", "sentences": "Sentences", "documents": "Documents"}
_CHECKSUM_LENGTH = 12
# Keeps the perplexity of a diverged run from overflowing.
_MAX_LOSS = 99

_USAGE_TEMPLATE = """\
# {title}

A model with {parameters:,} parameters that computes each word's vector from its characters (Rich Character
Embeddings), {purpose}.

## Usage

```python
from transformers import {auto_class}, AutoTokenizer

name = {name}
tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=True)
model = {auto_class}.from_pretrained(name, trust_remote_code=True)
outputs = model(**tokenizer("Any text at all.", return_tensors="pt"))
```

After `import rce_hf`, `trust_remote_code` is not needed.
"""
_TRAINING_TEMPLATE = """
## Training

This section describes the run of `rce-hf {command}` that the weights come from, and no later training.

{corpora}

Step {step:,} of {steps:,}, after {seconds:,.0f} s on {hardware}.{extent}

### Results

{results}

### Settings

{settings}
"""


def write_model_card(model: PreTrainedModel, directory: Path, model_name: str) -> None:
    """Write `README.md`, unless a user has written or edited its text. Metadata that a user has added is preserved.

    Args:
        model: An RCE model.
        directory: The directory to write into.
        model_name: The name for the title and the usage example.
    """
    path = directory / "README.md"
    metadata = {}
    if path.exists():
        if not is_generated_card(path):
            return
        metadata = _read_card(path).data.to_dict()
    class_names = [model_class.__name__ for model_class in type(model).__mro__]
    auto_class = next((name for name, class_name in AUTO_CLASSES.items() if class_name in class_names), "AutoModel")
    record = model.config.pretraining
    body = _USAGE_TEMPLATE.format(
        title=_format_code_span(model_name),
        parameters=model.num_parameters(),
        auto_class=auto_class.replace("ForPreTraining", "").replace("ForMultipleChoice", ""),
        purpose="so that it reads noisy text" if model.config.alignment else "so it needs no subword vocabulary",
        name=json.dumps(model_name, ensure_ascii=False),
    )
    if record:
        body += _describe_training(record)
    # No license is set: the user chooses it.
    language_tag = record["settings"]["language"] if record else None
    if metadata.get("language", language_tag) == language_tag:
        metadata |= _build_language_metadata(language_tag)
    metadata["library_name"] = "transformers"
    metadata["pipeline_tag"] = _PIPELINE_TAGS.get(auto_class)
    metadata["tags"] = ["rce", "custom_code", *metadata.get("tags", [])]
    front_matter = ModelCardData(**metadata).to_yaml()
    path.write_text(f"---\n{front_matter}\n---\n\n{body}\n{_format_checksum_comment(body)}\n", encoding="utf-8")


def is_generated_card(path: Path) -> bool:
    """Check whether a model card may be overwritten.

    Args:
        path: The path of a `README.md`, which need not exist.

    Returns:
        Whether it is an unedited card from `write_model_card`, or the placeholder card of transformers.
    """
    content = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    comment_prefix, _, _ = _CHECKSUM_COMMENT.partition("{}")
    if comment_prefix not in content:
        return _TRANSFORMERS_PLACEHOLDER in content
    body, _, last_line = _read_card(path).text.strip().rpartition("\n")
    return last_line == _format_checksum_comment(body)


def _read_card(path: Path) -> ModelCard:
    return ModelCard(path.read_text(encoding="utf-8", errors="replace"), ignore_metadata_errors=True)


def _build_language_metadata(language_tag: str | None) -> dict[str, Any]:
    """The Hub accepts only an ISO 639 code as `language`. Release 0.2.0 saved tags without normalizing them."""
    match = re.fullmatch(r"([A-Za-z]{2,3})(-.+)?", (language_tag or "").replace("_", "-"))
    if match is None:
        return {"language": None}
    code = match[1].lower()
    subtags = match[2]
    return {"language": code, "language_bcp47": [code + subtags]} if subtags else {"language": code}


def _format_checksum_comment(body: str) -> str:
    """The last line of a card, by which an edit of `body` other than whitespace is detected."""
    checksum = hashlib.sha256(" ".join(body.split()).encode()).hexdigest()
    return _CHECKSUM_COMMENT.format(checksum[:_CHECKSUM_LENGTH])


def _format_code_span(text: str) -> str:
    """A Markdown code span that shows `text` literally, also inside a table."""
    text = " ".join(text.split()).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if len(fence) > 1 else f"`{text}`"


def _describe_training(record: dict[str, Any]) -> str:
    settings = dict(sorted(record["settings"].items()))
    corpora = settings.pop("data")
    assignments = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]
    fields = {
        "command": "pretrain",
        **record,
        "corpora": _format_corpus_table(corpora) if corpora else "It read no corpus.",
        "steps": settings["max_steps"],
        "extent": f" The whole run reads about {record['words_read']:,} words." if "words_read" in record else "",
        "results": _describe_results(record["held_out"]),
        "settings": ", ".join(map(_format_code_span, assignments)),
    }
    return _TRAINING_TEMPLATE.format(**fields)


def _format_corpus_table(corpora: list[dict[str, Any]]) -> str:
    columns = {key: title for key, title in _CORPUS_COLUMNS.items() if all(key in corpus for corpus in corpora)}
    rows = [["Corpus", *columns.values()], ["---"] * (1 + len(columns))]
    for corpus in corpora:
        rows.append([_format_code_span(corpus["name"]), *(f"{corpus[key]:,}" for key in columns)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _describe_results(metrics: dict[str, float]) -> str:
    if "aligned_clean" in metrics:
        return describe_fidelity(metrics)
    if "loss" in metrics:
        perplexity = math.exp(min(metrics["loss"], _MAX_LOSS))
        return f"The language model's perplexity on held-out text is {perplexity:.1f}."
    rows = []
    if "mlm_loss" in metrics:
        rows += [
            "| Masked words, accuracy | {mlm_accuracy:.1%} | {unigram_accuracy:.1%} (unigram) |",
            "| Masked words, cross-entropy | {mlm_loss:.3f} | {unigram_loss:.3f} (unigram) |",
        ]
    if "nsp_accuracy" in metrics:
        rows.append("| Next sentence, accuracy on {pairs:,.0f} pairs | {nsp_accuracy:.1%} | 50% (chance) |")
    if not rows:
        return "Nothing has been measured on held-out text."
    introduction = (
        "Measured at step {step:,} on sentences held out from the corpus. Model and baseline choose among the "
        "dictionary's words, which cover {scored:,.0f} of the {masked:,.0f} masked words."
    )
    return "\n".join([introduction, "", "| | Model | Baseline |", "|---|---|---|", *rows]).format(**metrics)


def describe_fidelity(metrics: dict[str, float]) -> str:
    """Summarize how closely an aligned model reproduces its source model.

    Args:
        metrics: The fidelity metrics that `align` computes.

    Returns:
        One or two sentences.
    """
    text_type = "held-out sentences" if metrics["from_corpus"] else "English sentences"
    template = (
        "Cosine to the source's mean state for the clean text, on {passages} {text_type}: {aligned_clean:.3f} on clean "
        "text; {aligned_typos:.3f} with typos in 10% of letters (the source: {source_typos:.3f}); "
        "{aligned_lookalikes:.3f} with look-alikes (the source: {source_lookalikes:.3f})."
    )
    if "changed_fraction" in metrics:
        template = "It changes {changed_fraction:.1%} of {sentence_count:,} clean {text_type}. " + template
    return template.format(text_type=text_type, **metrics)
