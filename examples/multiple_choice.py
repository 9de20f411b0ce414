"""Fine-tune a multiple-choice model on JSON Lines files.

python examples/multiple_choice.py MODEL train.jsonl test.jsonl OUTPUT_DIR

Each row has a `context`, a list of `choices`, and the zero-based index of the correct choice as its `label`. All rows
have the same number of choices.
"""

import sys

from datasets import load_dataset
from transformers import (
    AutoModelForMultipleChoice,
    AutoTokenizer,
    DataCollatorForMultipleChoice,
    Trainer,
    TrainingArguments,
)

import rce_hf  # noqa: F401  (registers the Auto classes; the rest is the same as for BERT)


def main(checkpoint, train_file, test_file, output_dir, epochs=3, learning_rate=5e-4):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)

    def encode_row(row):
        contexts = [row["context"]] * len(row["choices"])
        return tokenizer(contexts, row["choices"], truncation=True)

    dataset = load_dataset("json", data_files={"train": train_file, "test": test_file}).map(encode_row)
    trainer = Trainer(
        model_init=lambda: AutoModelForMultipleChoice.from_pretrained(checkpoint),
        args=TrainingArguments(output_dir, num_train_epochs=epochs, learning_rate=learning_rate),
        data_collator=DataCollatorForMultipleChoice(tokenizer),
        train_dataset=dataset["train"],
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()

    output = trainer.predict(dataset["test"])
    accuracy = float((output.predictions.argmax(-1) == output.label_ids).mean())
    choice_count = output.predictions.shape[1]
    return {"accuracy": accuracy, "chance": 1 / choice_count}


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    print(main(*sys.argv[1:]))
