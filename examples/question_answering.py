"""Fine-tune extractive question answering on JSON Lines with SQuAD's `question`, `context` and `answers`.

python examples/question_answering.py MODEL train.jsonl test.jsonl OUTPUT_DIR
"""

import sys

import torch
from datasets import load_dataset
from transformers import AutoModelForQuestionAnswering, AutoTokenizer, Trainer, TrainingArguments

import rce_hf  # noqa: F401  (registers the Auto classes; the rest is the same as for BERT)

# Split a long context into overlapping windows.
WINDOW_OPTIONS = {"truncation": "only_second", "max_length": 128, "stride": 32, "return_overflowing_tokens": True}
CONTEXT_SEQUENCE_ID = 1
CLS_POSITION = 0


def encode_batch(batch, tokenizer):
    """Tokenize the rows into windows, and label each window with the token span of the row's first answer."""
    encoding = tokenizer(batch["question"], batch["context"], **WINDOW_OPTIONS)
    start_positions = []
    end_positions = []
    for window_index, row_index in enumerate(encoding.pop("overflow_to_sample_mapping")):
        answers = batch["answers"][row_index]
        first_character = answers["answer_start"][0]
        last_character = first_character + len(answers["text"][0]) - 1
        start = encoding.char_to_token(window_index, first_character, sequence_index=CONTEXT_SEQUENCE_ID)
        end = encoding.char_to_token(window_index, last_character, sequence_index=CONTEXT_SEQUENCE_ID)
        contains_answer = start is not None and end is not None
        start_positions.append(start if contains_answer else CLS_POSITION)
        end_positions.append(end if contains_answer else CLS_POSITION)
    return {**encoding, "start_positions": start_positions, "end_positions": end_positions}


@torch.no_grad()
def predict_answer(model, tokenizer, question, context):
    """Return the span of `context` with the highest score in any window."""
    encoding = tokenizer(question, context, padding=True, return_tensors="pt", **WINDOW_OPTIONS)
    del encoding["overflow_to_sample_mapping"]
    outputs = model(**encoding.to(model.device))
    is_context = torch.tensor(
        [[sequence_id == CONTEXT_SEQUENCE_ID for sequence_id in window.sequence_ids] for window in encoding.encodings]
    )
    # Both tensors have the shape (window, start, end).
    span_scores = (outputs.start_logits[:, :, None] + outputs.end_logits[:, None, :]).cpu()
    is_valid_span = (is_context[:, :, None] & is_context[:, None, :]).triu()
    span_scores[~is_valid_span] = -torch.inf
    window_index, start, end = map(int, torch.unravel_index(span_scores.argmax(), span_scores.shape))
    return context[encoding.token_to_chars(window_index, start).start : encoding.token_to_chars(window_index, end).end]


def main(checkpoint, train_file, test_file, output_dir, epochs=3, learning_rate=5e-4):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    dataset = load_dataset("json", data_files={"train": train_file, "test": test_file})
    train_windows = dataset["train"].map(
        encode_batch, batched=True, remove_columns=dataset["train"].column_names, fn_kwargs={"tokenizer": tokenizer}
    )
    trainer = Trainer(
        model_init=lambda: AutoModelForQuestionAnswering.from_pretrained(checkpoint),
        args=TrainingArguments(output_dir, num_train_epochs=epochs, learning_rate=learning_rate),
        train_dataset=train_windows,
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()

    model = trainer.model.eval()
    correct_count = sum(
        predict_answer(model, tokenizer, row["question"], row["context"]) in row["answers"]["text"]
        for row in dataset["test"]
    )
    return {"exact match": correct_count / len(dataset["test"])}


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    print(main(*sys.argv[1:]))
