"""Fine-tune a text classifier on CSV files with the columns `text` and `label`.

python examples/classification.py MODEL train.csv test.csv OUTPUT_DIR
"""

import sys
from collections import Counter

from datasets import Features, Value, load_dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

import rce_hf  # noqa: F401  (registers the Auto classes; the rest is the same as for BERT)


def main(checkpoint, train_file, test_file, output_dir, epochs=3, learning_rate=5e-4):
    features = Features({"text": Value("string"), "label": Value("string")})
    data_files = {"train": train_file, "test": test_file}
    # keep_default_na=False prevents "null" and "NA" from being parsed as missing values.
    dataset = load_dataset("csv", data_files=data_files, features=features, keep_default_na=False)
    labels = sorted({*dataset["train"]["label"], *dataset["test"]["label"]})
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)

    def encode_batch(batch):
        label_ids = [labels.index(label) for label in batch["label"]]
        return {**tokenizer(batch["text"], truncation=True), "labels": label_ids}

    encoded_dataset = dataset.map(encode_batch, batched=True, remove_columns=list(features))
    set_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(checkpoint, id2label=dict(enumerate(labels)))
    arguments = TrainingArguments(
        output_dir,
        num_train_epochs=epochs,
        learning_rate=learning_rate,
        per_device_train_batch_size=32,
        warmup_steps=0.1,
    )
    trainer = Trainer(model, arguments, train_dataset=encoded_dataset["train"], processing_class=tokenizer)
    trainer.train()
    trainer.save_model()

    output = trainer.predict(encoded_dataset["test"])
    majority_label = Counter(dataset["train"]["label"]).most_common(1)[0][0]
    return {
        "accuracy": float((output.predictions.argmax(-1) == output.label_ids).mean()),
        "majority class": float((output.label_ids == labels.index(majority_label)).mean()),
    }


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    print(main(*sys.argv[1:]))
