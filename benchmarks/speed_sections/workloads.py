"""The workloads of the `calls` section, and the models that they load.

Each `build_*` function takes `system`, "rce" or "baseline", and returns a callable and a list of inputs. The first
input is for warm-up. Unless a function names another, the baseline is a BERT with RCE's default backbone and 30,522
pieces. Weights are random where they do not affect the time. The text is Icelandic, on which no setting was tuned,
and is disjoint from the text that the vocabularies were built from.
"""

import functools
import itertools
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import datasets
import onnxruntime
import torch
import transformers
from baselines.wordpiece import train_tokenizer
from harness.data import SENTIMENT_MODEL, read_corpus_lines, split_into_chunks, write_documents
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer, BertConfig

import rce_hf
from rce_hf.pretraining.build import build_config
from rce_hf.pretraining.options import resolve_options
from speed_sections.comparison import BASELINE_VOCABULARY_SIZE, DEVICE, cache
from speed_sections.inference import wrap_text_inference, wrap_with_rce_kernel

TRAINING_LINE_COUNT = 40_000
DICTIONARY_SIZE = 20_000
# This many lines exceed 512 positions with either tokenizer.
LINES_PER_LONG_TEXT = 60
MODEL_DIRECTORIES = {"rce": cache.directory / "rce", "baseline": cache.directory / "peer"}
ALIGNED_DIRECTORY = cache.directory / "aligned"
VECTORS_DIRECTORY = cache.directory / "vectors"
FASTTEXT_PATH = cache.directory / "fasttext.bin"
CORPUS_PATH = cache.directory / "is.txt"


def save_models():
    lines = read_corpus_lines("is")[:TRAINING_LINE_COUNT]
    write_documents(CORPUS_PATH, [lines])

    config = build_config(resolve_options({}))[0]
    word_counts = Counter(rce_hf.RCETokenizer().lexicon.split_words(" ".join(lines)))
    tokenizer = rce_hf.RCETokenizer([word for word, _ in word_counts.most_common(DICTIONARY_SIZE)])
    model = rce_hf.RCEBertForPreTraining(config)
    model.set_dictionary(tokenizer)
    tokenizer.save_pretrained(MODEL_DIRECTORIES["rce"])
    model.save_pretrained(MODEL_DIRECTORIES["rce"])

    train_tokenizer(lines, BASELINE_VOCABULARY_SIZE).save_pretrained(MODEL_DIRECTORIES["baseline"])
    bert_config = BertConfig.from_dict(config.backbone.to_dict() | {"vocab_size": BASELINE_VOCABULARY_SIZE})
    transformers.BertForPreTraining(bert_config).save_pretrained(MODEL_DIRECTORIES["baseline"])

    rce_hf.train_vectors(CORPUS_PATH, VECTORS_DIRECTORY, overwrite_output_dir=True)
    rce_hf.align(SENTIMENT_MODEL, None, ALIGNED_DIRECTORY, max_steps=200, overwrite_output_dir=True)


def export_onnx_models():
    rce_hf.export_onnx(MODEL_DIRECTORIES["rce"], _get_onnx_path("rce"), overwrite=True)
    [batch] = _encode_batches("baseline", batch_size=2, call_count=0, is_long=False, tensor_type="pt")
    model = AutoModel.from_pretrained(MODEL_DIRECTORIES["baseline"])
    shapes = {name: {0: "batch", 1: "positions"} for name in batch}
    torch.onnx.export(model, (), _get_onnx_path("baseline"), kwargs=dict(batch), dynamic_shapes=shapes, verbose=False)


def save_fasttext_model():
    import fasttext

    fasttext.train_unsupervised(str(CORPUS_PATH), dim=128, epoch=1, verbose=0).save_model(str(FASTTEXT_PATH))


def _get_onnx_path(system):
    return MODEL_DIRECTORIES[system].with_suffix(".onnx")


def _load_tokenizer(system):
    return AutoTokenizer.from_pretrained(MODEL_DIRECTORIES[system])


def _read_test_lines(language):
    lines = read_corpus_lines(language)
    return lines[TRAINING_LINE_COUNT:] if language == "is" else lines


def _read_batches(batch_size, call_count, language="is", lines_per_text=1):
    """Return `call_count + 1` lists of `batch_size` texts."""
    lines = itertools.cycle(_read_test_lines(language))
    texts = [" ".join(itertools.islice(lines, lines_per_text)) for _ in range(batch_size * (call_count + 1))]
    return split_into_chunks(texts, batch_size)


def _encode_batches(system, batch_size, call_count, is_long, tensor_type):
    """Encode sentences, or with `is_long` texts of 512 positions, which hold more words for RCE than for BERT."""
    tokenizer = _load_tokenizer(system)
    batches = _read_batches(batch_size, call_count, lines_per_text=LINES_PER_LONG_TEXT if is_long else 1)
    return [tokenizer(batch, padding=True, truncation=True, return_tensors=tensor_type) for batch in batches]


def _tokenize_dataset(tokenizer, dataset):
    return dataset.map(lambda batch: tokenizer(batch["text"]), batched=True)


def build_command(system, rce_command, baseline_command):
    program, *arguments = rce_command if system == "rce" else baseline_command
    run_command = functools.partial(subprocess.run, check=True, capture_output=True)
    return run_command, [[Path(sys.executable).with_name(program), *arguments]] * 3


def build_loading(system, auto_class):
    return auto_class.from_pretrained, [MODEL_DIRECTORIES[system]] * 6


def build_tokenization(system, batch_size, call_count, options):
    tokenizer = _load_tokenizer(system)

    def tokenize_batch(batch):
        return tokenizer(batch[0] if batch_size == 1 else batch, **options)

    return tokenize_batch, _read_batches(batch_size, call_count)


def build_dataset_map(system, row_count, call_count):
    tokenizer = _load_tokenizer(system)
    datasets.disable_progress_bars()
    inputs = [datasets.Dataset.from_dict({"text": texts}) for texts in _read_batches(row_count, call_count)]
    return functools.partial(_tokenize_dataset, tokenizer), inputs


def build_collation(system, batch_size, call_count, use_masking):
    tokenizer = _load_tokenizer(system)
    if not use_masking:
        collator = transformers.DataCollatorWithPadding(tokenizer)
    elif system == "rce":
        collator = rce_hf.RCEDataCollator(tokenizer)
    else:
        collator = transformers.DataCollatorForLanguageModeling(tokenizer)
    return collator, [list(map(tokenizer, batch)) for batch in _read_batches(batch_size, call_count)]


def build_forward_pass(system, batch_size, call_count, is_long):
    model = AutoModel.from_pretrained(MODEL_DIRECTORIES[system]).to(DEVICE)

    @torch.inference_mode()
    def run_model(batch):
        # The copy to the CPU waits for the GPU to finish.
        return model(**batch.to(DEVICE))[0][0, 0].cpu()

    return run_model, _encode_batches(system, batch_size, call_count, is_long, "pt")


def build_same_kernel_forward_pass(system, batch_size, call_count, is_long):
    run_model, inputs = build_forward_pass(system, batch_size, call_count, is_long)
    if system == "baseline":
        run_model = wrap_with_rce_kernel(run_model)
    return run_model, inputs


def build_pipeline(system, task, text_count, call_count):
    model_directory = str(MODEL_DIRECTORIES[system])
    pipeline = transformers.pipeline(task, model_directory, batch_size=min(text_count, 32), device=DEVICE)
    batches = _read_batches(text_count, call_count)
    if task == "fill-mask":
        batches = [[f"{text} [MASK]" for text in batch] for batch in batches]
    return pipeline, batches


def build_fine_tuning(system, batch_size, step_count):
    """Fine-tune on a `datasets.Dataset`, as the examples do."""
    tokenizer = _load_tokenizer(system)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL_DIRECTORIES[system])
    datasets.disable_progress_bars()

    def train_model(dataset):
        with tempfile.TemporaryDirectory() as output_directory:
            args = transformers.TrainingArguments(
                output_directory,
                per_device_train_batch_size=batch_size,
                num_train_epochs=1,
                save_strategy="no",
                disable_tqdm=True,
                dataloader_pin_memory=DEVICE == "cuda",
            )
            trainer = transformers.Trainer(model, args, train_dataset=dataset, processing_class=tokenizer)
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()

    warm_up_texts, timed_texts = _read_batches(batch_size * step_count, call_count=1)
    inputs = []
    for texts in (warm_up_texts[:batch_size], timed_texts):
        dataset = datasets.Dataset.from_dict({"text": texts, "label": [0] * len(texts)})
        inputs.append(_tokenize_dataset(tokenizer, dataset))
    return train_model, inputs


def build_onnx_inference(system, batch_size, call_count, is_long):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(_get_onnx_path(system), options)
    return lambda batch: session.run(None, dict(batch)), _encode_batches(system, batch_size, call_count, is_long, "np")


def build_aligned_inference(system, batch_size, call_count, noise_level):
    """Compute logits from English text. The baseline is the source model."""
    checkpoint = ALIGNED_DIRECTORY if system == "rce" else SENTIMENT_MODEL
    batches = [rce_hf.add_noise(batch, noise_level) for batch in _read_batches(batch_size, call_count, "en")]
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    model = AutoModelForSequenceClassification.from_pretrained(checkpoint)
    return wrap_text_inference(tokenizer, model), batches


def build_word_encoding(system, word_count, call_count):
    """Encode the words of running text. The baseline is fastText."""
    import fasttext

    words = " ".join(_read_test_lines("is")).split()
    batches = [words[index * word_count : (index + 1) * word_count] for index in range(call_count + 1)]
    if system == "rce":
        return rce_hf.WordVectors.from_pretrained(VECTORS_DIRECTORY).encode, batches
    get_word_vector = fasttext.load_model(str(FASTTEXT_PATH)).get_word_vector
    return lambda batch: list(map(get_word_vector, batch)), batches


def build_neighbor_search(system):
    """The baseline is gensim, with the same vectors."""
    from gensim.models import KeyedVectors

    rce_vectors = rce_hf.WordVectors.from_pretrained(VECTORS_DIRECTORY)
    vectors = rce_vectors
    if system == "baseline":
        vectors = KeyedVectors(rce_vectors.vector_size)
        vectors.add_vectors(rce_vectors.index_to_key, rce_vectors.vectors)
    return vectors.most_similar, rce_vectors.index_to_key[1000:1500]


def build_vector_training(system, line_count):
    """Train from a text file. The baseline is fastText with its defaults. Only RCE's time includes saving."""
    import fasttext

    def write_corpus(length):
        return write_documents(cache.directory / f"is-{length}.txt", [read_corpus_lines("is")[:length]])

    warm_up_corpus = write_corpus(20)
    timed_corpus = write_corpus(line_count)

    def train_vectors(corpus):
        if system == "baseline":
            return fasttext.train_unsupervised(str(corpus), dim=128, thread=torch.get_num_threads(), verbose=0)
        settings = {"max_steps": 1} if corpus == warm_up_corpus else {}
        with tempfile.TemporaryDirectory() as output_directory:
            return rce_hf.train_vectors(corpus, output_directory, **settings)

    return train_vectors, [warm_up_corpus, timed_corpus]
