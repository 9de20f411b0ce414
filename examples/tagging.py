"""Fine-tune a part-of-speech tagger or a named-entity recognizer.

python examples/tagging.py MODEL train.conllu test.conllu OUTPUT_DIR

In a .conllu file, a word's tag is its part of speech with its case and number. Any other file is read as CoNLL without
a header: one word per line, the word in WORD_COLUMN, its tag in TAG_COLUMN, and a blank line after each sentence.
`rce-hf evaluate tagging` detects other column layouts automatically.
"""

import itertools
import re
import sys
from collections import Counter, defaultdict

import conllu
import fsspec
from datasets import Dataset
from transformers import (
    AutoModelForTokenClassification,
    AutoTokenizer,
    DataCollatorForTokenClassification,
    Trainer,
    TrainingArguments,
    set_seed,
)

import rce_hf  # noqa: F401  (registers the Auto classes; the rest is the same as for BERT)

TAG_FEATURES = ("Case", "Number")
WORD_COLUMN = 0
TAG_COLUMN = -1
# A comment such as "# sent_id = 1", or a document separator.
METADATA_REGEX = re.compile(r"#\s*[\w .]+\s=\s|-DOCSTART-")
IGNORE_INDEX = -100


def read_tagged_sentences(path):
    """Return the sentences of a CoNLL-U or CoNLL file, optionally compressed, as lists of (word, tag)."""
    parse_sentences = parse_conllu if ".conllu" in str(path) else parse_conll
    with fsspec.open(str(path), "rt", encoding="utf-8-sig", compression="infer") as file:
        return [sentence for sentence in parse_sentences(file) if sentence]


def parse_conllu(file):
    # Multiword ranges and empty nodes have a tuple as their id.
    return [
        [(token["form"], format_tag(token)) for token in sentence if isinstance(token["id"], int)]
        for sentence in conllu.parse_incr(file)
    ]


def format_tag(token):
    """Return a tag such as NOUN|Case=Nom|Number=Sing."""
    features = token["feats"] or {}
    return "|".join([token["upos"], *(f"{name}={features[name]}" for name in TAG_FEATURES if name in features)])


def parse_conll(file):
    lines = [line.strip() for line in file if not METADATA_REGEX.match(line)]
    rows = [line.split("\t") if "\t" in line else line.split() for line in lines]
    check_columns([row for row in rows if row])
    return [
        [(row[WORD_COLUMN], row[TAG_COLUMN]) for row in sentence_rows]
        for is_sentence, sentence_rows in itertools.groupby(rows, key=bool)
        if is_sentence
    ]


def check_columns(rows):
    """Raise a ValueError for CoNLL rows whose layout would otherwise produce wrong words or tags."""
    column_counts = {len(row) for row in rows}
    if len(column_counts) != 1 or column_counts == {1}:
        raise ValueError(f"All rows must have the same column count, at least 2, but got {sorted(column_counts)}.")
    words = {row[WORD_COLUMN] for row in rows}
    tags = {row[TAG_COLUMN] for row in rows}
    if all(word.isdigit() for word in words) or len(tags) > len(words):
        raise ValueError(f"WORD_COLUMN={WORD_COLUMN} contains indices or tags. Set WORD_COLUMN and TAG_COLUMN.")


def encode_sentence(sentence, tokenizer, labels):
    encoding = tokenizer([word for word, _ in sentence], is_split_into_words=True)
    label_ids = []
    previous_word_index = None
    for word_index in encoding.word_ids():
        # A word that contains punctuation has several positions. Only the first is labeled.
        if word_index is None or word_index == previous_word_index:
            label_ids.append(IGNORE_INDEX)
        else:
            _, tag = sentence[word_index]
            label_ids.append(labels.index(tag))
        previous_word_index = word_index
    return {**encoding, "labels": label_ids}


def compute_baseline_accuracy(train_sentences, test_sentences):
    """Score a baseline that predicts each word's most frequent tag, or the most frequent tag overall if unseen."""
    tag_counts_by_word = defaultdict(Counter)
    tag_counts = Counter()
    for word, tag in itertools.chain.from_iterable(train_sentences):
        tag_counts_by_word[word][tag] += 1
        tag_counts[tag] += 1
    is_correct = [
        tag_counts_by_word.get(word, tag_counts).most_common(1)[0][0] == tag
        for word, tag in itertools.chain.from_iterable(test_sentences)
    ]
    return sum(is_correct) / len(is_correct)


def main(checkpoint, train_file, test_file, output_dir, epochs=8, learning_rate=1e-3, seed=0):
    train_sentences = read_tagged_sentences(train_file)
    test_sentences = read_tagged_sentences(test_file)
    labels = sorted({tag for sentence in train_sentences + test_sentences for _, tag in sentence})
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)

    def build_dataset(sentences):
        return Dataset.from_list([encode_sentence(sentence, tokenizer, labels) for sentence in sentences])

    set_seed(seed)
    model = AutoModelForTokenClassification.from_pretrained(checkpoint, id2label=dict(enumerate(labels)))
    arguments = TrainingArguments(
        output_dir,
        num_train_epochs=epochs,
        learning_rate=learning_rate,
        per_device_train_batch_size=32,
        warmup_steps=0.1,
        seed=seed,
    )
    collator = DataCollatorForTokenClassification(tokenizer)
    trainer = Trainer(model, arguments, collator, build_dataset(train_sentences), processing_class=tokenizer)
    trainer.train()
    trainer.save_model()

    output = trainer.predict(build_dataset(test_sentences))
    is_correct = output.predictions.argmax(-1) == output.label_ids
    return {
        "accuracy": float(is_correct[output.label_ids != IGNORE_INDEX].mean()),
        "most frequent tag": compute_baseline_accuracy(train_sentences, test_sentences),
    }


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    print(main(*sys.argv[1:]))
