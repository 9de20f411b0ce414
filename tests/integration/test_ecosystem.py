"""`Trainer`, PEFT, ONNX, sentence-transformers and other tools work with RCE models as they do with BERT."""

import copy

import onnxruntime
import pytest
import torch
import transformers
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from sentence_transformers import SentenceTransformer
from transformers import AutoModel, AutoModelForMaskedLM, AutoTokenizer, Trainer, TrainingArguments

from rce_hf import RCEDataCollator, RCEForSequenceClassification, RCEModel, RCETokenizer
from rce_hf_cli import main
from support.helpers import TEXTS, assert_close, build_small_config

TOKENIZER = RCETokenizer()
LABELS = [0, 1, 1]
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def encode_texts(texts=TEXTS, tokenizer=TOKENIZER, **options):
    return tokenizer(texts, padding=True, return_tensors="pt", **options)


def compute_gradients(model):
    torch.manual_seed(0)
    model.zero_grad()
    model.train()(**encode_texts(), labels=torch.tensor(LABELS)).loss.backward()
    return [parameter.grad.clone() for parameter in model.parameters()]


def compute_gradients_and_saved_tensor_count(model):
    saved_tensor_count = 0

    def count_tensor(tensor):
        nonlocal saved_tensor_count
        saved_tensor_count += 1
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count_tensor, lambda tensor: tensor):
        gradients = compute_gradients(model)
    return gradients, saved_tensor_count


def fine_tune_model(model, output_directory, **settings):
    """Train `model` in place on 8 examples, and return the training loss."""
    dataset = Dataset.from_dict({"text": [*TEXTS, "x"] * 2, "label": [*LABELS, 0] * 2})
    dataset = dataset.map(lambda batch: TOKENIZER(batch["text"]), batched=True)
    arguments = TrainingArguments(output_directory, use_cpu=True, disable_tqdm=True, **settings)
    trainer = Trainer(model, arguments, train_dataset=dataset, processing_class=TOKENIZER)
    return trainer.train().training_loss


def test_gradient_accumulation_equals_a_larger_batch(tmp_path):
    large_batch_model = RCEForSequenceClassification(build_small_config(**NO_DROPOUT))
    accumulating_model = copy.deepcopy(large_batch_model)
    settings = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
    expected_loss = fine_tune_model(large_batch_model, tmp_path, per_device_train_batch_size=8, **settings)
    actual_loss = fine_tune_model(
        accumulating_model, tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=4, **settings
    )
    assert actual_loss == pytest.approx(expected_loss, rel=1e-4)
    assert_close(accumulating_model.state_dict(), large_batch_model.state_dict())


def test_the_transformers_trainer_reports_a_loss_without_next_sentence_labels(pretrained, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(pretrained)
    model = AutoModelForMaskedLM.from_pretrained(pretrained)
    collator = RCEDataCollator(tokenizer)
    examples = [{**tokenizer(text), "mask_seed": 0} for text in TEXTS]
    arguments = TrainingArguments(tmp_path, use_cpu=True, remove_unused_columns=False)
    metrics = Trainer(model, arguments, collator).evaluate(examples)
    expected_loss = model(**collator(examples)).loss.item()
    assert metrics["eval_loss"] == pytest.approx(expected_loss, rel=1e-4)


@pytest.mark.parametrize("backbone", ["bert", "modernbert"])
def test_gradient_checkpointing_preserves_the_gradients_and_saves_fewer_tensors(backbone):
    model = RCEForSequenceClassification(build_small_config(backbone))
    expected_gradients, baseline_tensor_count = compute_gradients_and_saved_tensor_count(model)
    model.gradient_checkpointing_enable()
    actual_gradients, tensor_count = compute_gradients_and_saved_tensor_count(model)
    assert_close(actual_gradients, expected_gradients)
    assert tensor_count < baseline_tensor_count - 20


@pytest.mark.parametrize("backbone", ["bert", "modernbert"])
@pytest.mark.parametrize("target_modules", [None, "all-linear"])
def test_lora_trains_saves_loads_and_merges(backbone, target_modules, tmp_path):
    base_model = RCEForSequenceClassification(build_small_config(backbone))
    model = get_peft_model(copy.deepcopy(base_model), LoraConfig(task_type="SEQ_CLS", target_modules=target_modules))
    fine_tune_model(model, tmp_path, max_steps=50, learning_rate=2e-2, save_strategy="no")
    expected_logits = model.eval()(**encode_texts()).logits
    assert expected_logits.argmax(1).tolist() == LABELS
    assert all(parameter.any() for name, parameter in model.named_parameters() if "lora_B" in name)
    assert torch.equal(model.get_input_embeddings().memory.weight, base_model.embedding.memory.weight)

    model.save_pretrained(tmp_path)
    loaded_model = PeftModel.from_pretrained(base_model, tmp_path).eval()
    assert_close(loaded_model(**encode_texts()).logits, expected_logits)
    assert_close(loaded_model.merge_and_unload()(**encode_texts()).logits, expected_logits)


def test_bf16_inference_approximates_fp32(pretrained):
    batch = encode_texts()
    expected = AutoModel.from_pretrained(pretrained)(**batch).last_hidden_state
    actual = AutoModel.from_pretrained(pretrained, dtype=torch.bfloat16)(**batch).last_hidden_state
    assert actual.dtype == torch.bfloat16
    similarities = torch.cosine_similarity(actual.float(), expected, -1)
    assert similarities[batch["attention_mask"] == 1].min() > 0.995


def test_bf16_training_approximates_fp32(tmp_path):
    model = RCEForSequenceClassification(build_small_config(use_cnn=True, **NO_DROPOUT))
    fp32_loss = fine_tune_model(copy.deepcopy(model), tmp_path, max_steps=2, bf16=False)
    bf16_loss = fine_tune_model(copy.deepcopy(model), tmp_path, max_steps=2, bf16=True)
    assert bf16_loss != fp32_loss
    assert bf16_loss == pytest.approx(fp32_loss, rel=0.05)


def test_torch_compile_preserves_outputs_and_gradients():
    model = RCEForSequenceClassification(build_small_config(**NO_DROPOUT))
    compiled_model = torch.compile(model, backend="aot_eager", dynamic=True)
    assert_close(compute_gradients(compiled_model), compute_gradients(model))
    batch = encode_texts(TEXTS[1:], padding_side="left")
    assert_close(compiled_model(**batch).logits, model(**batch).logits)


@pytest.mark.parametrize(
    ("auto_class_name", "backbone"),
    [("AutoModelForPreTraining", "modernbert"), ("AutoModelForTokenClassification", "bert"), ("AutoModel", None)],
)
def test_the_onnx_export_matches_pytorch_at_other_input_shapes(auto_class_name, backbone, tmp_path):
    config = build_small_config(backbone, use_cnn=True, char_letter_positions=backbone is not None)
    model = getattr(transformers, auto_class_name).from_config(config)
    tokenizer = RCETokenizer(["a", "est", "word"])
    model.set_dictionary(tokenizer)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    onnx_path = tmp_path / "model.onnx"
    export_arguments = ["export", str(tmp_path), "--output", str(onnx_path)]
    main(export_arguments)

    session = onnxruntime.InferenceSession(onnx_path)
    # The export omits the pretraining heads.
    reference_model = getattr(transformers, auto_class_name.removesuffix("ForPreTraining")).from_pretrained(tmp_path)
    texts = [*TEXTS, "[MASK] " + "x" * 70, "word " * 40]
    # In the model's dictionary, the `input_ids` of this tokenizer denote other words than its `char_ids`, or no word.
    mismatched_tokenizer = RCETokenizer(["est", "omnis", "a", "in", "partes"])
    batches = [
        encode_texts("a", tokenizer),
        encode_texts(texts, tokenizer, padding_side="left"),
        encode_texts(texts, mismatched_tokenizer),
    ]
    for batch in batches:
        actual = session.run(None, {name: tensor.numpy() for name, tensor in batch.items()})[0]
        expected = reference_model(**batch)[0]
        is_token = batch["attention_mask"] == 1
        assert_close(torch.from_numpy(actual)[is_token], expected[is_token])
    with pytest.raises(SystemExit, match="--overwrite"):
        main(export_arguments)


def test_sentence_transformers_mean_pools_the_hidden_states(pretrained):
    model = AutoModel.from_pretrained(pretrained)
    expected = torch.cat([model(**encode_texts(text)).last_hidden_state.mean(1) for text in TEXTS])
    sentence_encoder = SentenceTransformer(str(pretrained))
    assert_close(sentence_encoder.encode(TEXTS, convert_to_tensor=True), expected.detach())
    assert sentence_encoder.encode("word " * 600).shape == (model.config.hidden_size,)


def test_added_tokens_can_be_encoded_and_predicted(pretrained, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(pretrained)
    model = AutoModelForMaskedLM.from_pretrained(pretrained)
    original_logits = model(**tokenizer("a [MASK]", return_tensors="pt")).logits
    tokenizer.add_tokens(["<e1>", "<e2>"])
    model.resize_token_embeddings(len(tokenizer))
    model.save_pretrained(tmp_path)

    model = AutoModelForMaskedLM.from_pretrained(tmp_path)
    resized_logits = model(**tokenizer("a [MASK]", return_tensors="pt")).logits
    assert resized_logits.shape[-1] == len(tokenizer)
    assert_close(resized_logits[..., :-2], original_logits)
    batch = tokenizer(["a <e1>", "a <e2>"], return_tensors="pt")
    assert batch["input_ids"][:, 2].tolist() == [len(tokenizer) - 2, len(tokenizer) - 1]
    first_logits, second_logits = model(**batch).logits[:, 1]
    assert not torch.allclose(first_logits, second_logits, atol=1e-3)

    # The model needs the spellings of the added tokens to predict them.
    model.set_dictionary(tokenizer)
    assert model(**batch).logits.softmax(-1)[..., -2:].min() > 0


def test_inputs_embeds_give_the_same_output_as_ids():
    model = RCEModel(build_small_config()).eval()
    batch = encode_texts()
    inputs_embeds = model.get_input_embeddings()(batch["char_ids"])
    assert_close(model(inputs_embeds=inputs_embeds, attention_mask=batch["attention_mask"])[0], model(**batch)[0])
