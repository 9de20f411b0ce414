"""What GPUs, launchers and their `TrainingArguments` do to a run, reproduced on the CPU."""

import sys

import pytest
import torch
from accelerate.utils import concatenate, slice_tensors
from store_checkpoint import CHECKPOINTS_DIRECTORY
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForPreTraining, AutoTokenizer, Trainer

import rce_hf
from rce_hf.hardware import get_device_arguments
from support.data_parallel import run_replicas
from support.helpers import (
    FAST_TRAINING_ARGUMENTS,
    FAST_VECTOR_ARGUMENTS,
    TEXTS,
    assert_close,
    build_pretraining_trainer,
    load_weights,
    remove_word_index,
    run_python,
)
from support.source_models import FAST_ALIGNMENT_ARGUMENTS

PRETRAINING_ARGUMENTS = FAST_TRAINING_ARGUMENTS | {"count_start": False}
MISSPELT_TEXTS = ["The funtcion retunrs an objcet", "a statement"]


@pytest.fixture(scope="module")
def aligned(source, corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("aligned")
    rce_hf.align(source, corpus, directory, **FAST_ALIGNMENT_ARGUMENTS | {"max_steps": 100})
    return directory


@pytest.fixture
def run_command(corpus, source, tmp_path):
    commands = {
        "pretrain": lambda **settings: rce_hf.pretrain(corpus, tmp_path, **PRETRAINING_ARGUMENTS | settings),
        "vectors": lambda **settings: rce_hf.train_vectors(corpus, tmp_path, **FAST_VECTOR_ARGUMENTS | settings),
        "align": lambda **settings: rce_hf.align(source, corpus, tmp_path, **FAST_ALIGNMENT_ARGUMENTS | settings),
    }
    return lambda command, **settings: commands[command](**settings)


def collate_texts(directory, texts):
    tokenizer = AutoTokenizer.from_pretrained(directory)
    return rce_hf.RCEDataCollator(tokenizer, pad_to_multiple_of=16)([tokenizer(text) for text in texts])


@pytest.mark.parametrize("replica_count", [2, 7, 8])
def test_each_replica_trains_on_its_own_rows(pretrained, replica_count):
    model = AutoModelForPreTraining.from_pretrained(pretrained)
    batch = collate_texts(pretrained, [f"the value {index} is returned" for index in range(replica_count)])
    actual = [outputs.loss for outputs in run_replicas(model, batch, replica_count)]
    rows = [
        {key: values[[index]] for key, values in remove_word_index(batch).items()} for index in range(replica_count)
    ]
    assert_close(actual, [model(**row).loss for row in rows])


def test_replicas_score_the_dictionary(pretrained):
    model = AutoModelForMaskedLM.from_pretrained(pretrained)
    batch = dict(AutoTokenizer.from_pretrained(pretrained)(TEXTS[:2], padding=True, return_tensors="pt"))
    with torch.no_grad():
        assert_close(torch.cat([outputs.logits for outputs in run_replicas(model, batch)]), model(**batch).logits)


def test_replicas_of_an_aligned_model_correct_words(aligned):
    model = AutoModel.from_pretrained(aligned)
    batch = dict(AutoTokenizer.from_pretrained(aligned)(MISSPELT_TEXTS, padding=True, return_tensors="pt"))
    assert model.embed(batch["input_ids"], batch["char_ids"])[1].any()
    actual = torch.cat([outputs.pooler_output for outputs in run_replicas(model, batch)])
    assert_close(actual, model(**batch).pooler_output)


@pytest.mark.parametrize(
    ("command", "settings"),
    [
        ("pretrain", {}),
        ("vectors", {"objectives": ["counts", "context_spelling", "context_dictionary"]}),
        ("align", {}),
        ("align", {"preset": "char-r", "cnn_filters": [4, 4]}),
    ],
)
def test_each_command_trains_through_replicas(run_command, command, settings, monkeypatch):
    losses = []

    def compute_loss(self, model, inputs, **kwargs):
        losses.append(torch.stack([outputs["loss"] for outputs in run_replicas(model, inputs)]))
        return losses[-1].mean()

    monkeypatch.setattr(Trainer, "compute_loss", compute_loss)
    run_command(command, **settings)
    assert torch.stack(losses).shape[1] == 2
    assert torch.stack(losses).isfinite().all()


def test_dispatched_batches_give_each_process_the_loss_of_its_rows(pretrained):
    model = AutoModelForPreTraining.from_pretrained(pretrained)
    batches = [collate_texts(pretrained, TEXTS[:2]), collate_texts(pretrained, ["a new object", "the class"])]
    dispatched = concatenate(batches)
    for index, batch in enumerate(batches):
        assert_close(model(**slice_tensors(dispatched, slice(2 * index, 2 * index + 2))).loss, model(**batch).loss)


@pytest.mark.parametrize("name", ["v1-aligned", "v1-aligned-paper", "v1-default"])
def test_distributed_data_parallel_broadcasts_every_buffer(name, tmp_path):
    model = AutoModel.from_pretrained(CHECKPOINTS_DIRECTORY / name)
    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        assert torch.nn.parallel.DistributedDataParallel(model).module is model
    finally:
        torch.distributed.destroy_process_group()


def test_no_operator_is_an_integer_scatter_reduction_which_apple_gpus_lack(pretrained):
    names = set()

    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.add(func.overloadpacket.__name__)
            return func(*args, **kwargs or {})

    model = AutoModel.from_pretrained(pretrained).train()
    with OperatorRecorder():
        model(**AutoTokenizer.from_pretrained(pretrained)(TEXTS, padding=True, return_tensors="pt"))
    assert "index_select" in names
    assert not names & {"scatter_reduce", "scatter_reduce_"}


@pytest.mark.parametrize(
    ("configured", "flags", "expected"),
    [
        ("no", {}, "fp32"),
        ("fp16", {}, "fp16"),
        ("bf16", {}, "bf16"),
        ("no", {"bf16": True}, "bf16"),
        ("bf16", {"fp16": True}, "fp16"),
        ("bf16", {"bf16": False}, "fp32"),
        (None, {}, "bf16"),
    ],
)
def test_precision_follows_flags_then_accelerate_then_hardware(
    corpus, tmp_path, monkeypatch, configured, flags, expected
):
    monkeypatch.setattr("rce_hf.hardware.has_fast_bf16", lambda device_type: True)
    monkeypatch.delenv("ACCELERATE_MIXED_PRECISION", raising=False)
    if configured is not None:
        monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", configured)
    settings = {name: value for name, value in PRETRAINING_ARGUMENTS.items() if name != "bf16"}
    trainer = build_pretraining_trainer(corpus, tmp_path, **settings | flags, use_cpu=True)
    assert trainer.accelerator.mixed_precision == expected.replace("fp32", "no")
    assert trainer.run_metadata["hardware"].endswith(expected)


UNGUARDED_SCRIPT = """
import multiprocessing, sys
import rce_hf

# The default of Python 3.14.
multiprocessing.set_start_method("forkserver", force=True)
rce_hf.pretrain(sys.argv[1], sys.argv[2], **{settings}, dataloader_num_workers=2)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
def test_a_script_without_a_main_guard_trains_with_workers(corpus, tmp_path, run_command):
    script = tmp_path.with_suffix(".py")
    script.write_text(UNGUARDED_SCRIPT.format(settings=PRETRAINING_ARGUMENTS))
    run_python(script, corpus, tmp_path.with_suffix(".model"), timeout=120)
    run_command("pretrain")
    assert_close(load_weights(tmp_path.with_suffix(".model")), load_weights(tmp_path))


@pytest.mark.parametrize(("platform", "expected"), [("linux", 2), ("win32", 0)])
def test_a_gpu_gets_workers_by_default_only_where_they_fork(monkeypatch, platform, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("rce_hf.hardware.has_fast_bf16", lambda device_type: True)
    monkeypatch.setattr(sys, "platform", platform)
    assert get_device_arguments({})["dataloader_num_workers"] == expected


@pytest.mark.parametrize("settings", [{"eval_do_concat_batches": False}, {"batch_eval_metrics": True}])
def test_held_out_metrics_do_not_depend_on_how_batches_are_collected(run_command, settings):
    arguments = {"per_device_eval_batch_size": 4, "eval_steps": 3, "overwrite_output_dir": True}
    actual, expected = (run_command("pretrain", **arguments | extra).held_out for extra in (settings, {}))
    for name in ("masked", "mlm_loss", "nsp_accuracy"):
        assert actual[name] == pytest.approx(expected[name])


def test_neftune_adds_noise_in_pretraining(run_command):
    results = (run_command("pretrain", neftune_noise_alpha=alpha, overwrite_output_dir=True) for alpha in (5, None))
    noisy_loss, clean_loss = (result.held_out["mlm_loss"] for result in results)
    assert noisy_loss != clean_loss == pytest.approx(noisy_loss, rel=0.05)


@pytest.mark.parametrize("command", ["vectors", "align"])
@pytest.mark.parametrize("settings", [{"neftune_noise_alpha": 5}, {"gradient_checkpointing": True}])
def test_a_command_without_a_backbone_refuses_its_flags(run_command, command, settings):
    with pytest.raises(rce_hf.InputError, match="trains no backbone"):
        run_command(command, **settings)


@pytest.mark.parametrize("command", ["pretrain", "vectors", "align"])
@pytest.mark.parametrize("scheduler", ["reduce_lr_on_plateau", "greedy"])
def test_a_schedule_that_reads_metrics_is_refused(run_command, command, scheduler):
    with pytest.raises(rce_hf.InputError, match=f"--lr_scheduler_type {scheduler} does not work"):
        run_command(command, lr_scheduler_type=scheduler, eval_strategy="steps")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_a_dynamically_quantized_aligned_model_corrects_the_same_words(aligned):
    tokenizer = AutoTokenizer.from_pretrained(aligned)
    model = AutoModel.from_pretrained(aligned)
    quantized = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    expected = model.list_replacements(tokenizer, MISSPELT_TEXTS)
    assert expected[0]
    assert quantized.list_replacements(tokenizer, MISSPELT_TEXTS) == expected
    batch = tokenizer(MISSPELT_TEXTS, padding=True, return_tensors="pt")
    assert torch.cosine_similarity(quantized(**batch).pooler_output, model(**batch).pooler_output).min() > 0.9


def test_compiled_pretraining_equals_eager_pretraining_and_compiles_once(run_command, tmp_path):
    # Compiled dropout would draw other random numbers, but the default rate is 0.
    settings = {"max_steps": 20, "muon": False, "overwrite_output_dir": True}
    expected = run_command("pretrain", **settings).held_out
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    actual = run_command("pretrain", **settings, torch_compile_backend="aot_eager").held_out
    assert actual["mlm_loss"] == pytest.approx(expected["mlm_loss"], rel=1e-3)
    assert counters["stats"]["unique_graphs"] == 1
    assert not counters["graph_break"]
    assert not any(key.startswith("_orig_mod") for key in load_weights(tmp_path))
