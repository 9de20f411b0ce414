"""Parameter groups, and Muon under `GradScaler`."""

import pytest
import torch
from transformers import TrainingArguments

from rce_hf import RCEBertForPreTraining
from rce_hf.training.muon import MuonAdamW
from rce_hf.training.optimizer import build_optimizer
from rce_hf.training.options import RunOptions
from support.helpers import assert_close, build_small_config


@pytest.mark.parametrize(
    ("name", "learning_rate", "is_hidden_matrix"),
    [
        ("embedding.memory.weight", 3, False),
        ("embedding.transformer.symbols.weight", 2, False),
        ("embedding.transformer.layers.0.qkv_weight", 2, True),
        ("embedding.transformer.layers.0.qkv_bias", 2, False),
        ("backbone.bert.embeddings.position_embeddings.weight", 1, False),
        ("backbone.bert.pooler.dense.weight", 1, True),
        ("mlm_head.context.weight", 1, True),
        ("mlm_head.symbols.weight", 1, False),
        ("nsp_head.weight", 1, False),
    ],
)
def test_a_parameter_is_in_the_group_that_its_modules_declare(name, learning_rate, is_hidden_matrix, tmp_path):
    model = RCEBertForPreTraining(build_small_config(mlm_head="characters"))
    args = TrainingArguments(tmp_path, learning_rate=1, weight_decay=0.1, use_cpu=True)
    optimizer = build_optimizer(model, args, RunOptions(embedding_lr_factor=2, memory_lr_factor=3))
    [group] = (group for group in optimizer.param_groups if model.get_parameter(name) in set(group["params"]))
    assert (group["lr"], group["muon"], group["weight_decay"] > 0) == (
        learning_rate,
        is_hidden_matrix,
        is_hidden_matrix,
    )


def train_with_scaler(scaler, loss_factors):
    torch.manual_seed(0)
    layer = torch.nn.Linear(8, 16)
    inputs = torch.randn(4, 8)
    optimizer = MuonAdamW([{"params": [layer.weight], "muon": True}, {"params": [layer.bias]}], lr=0.1, fused=True)
    for factor in loss_factors:
        scaler.scale(layer(inputs).square().mean() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return list(layer.parameters())


def test_muon_skips_an_overflowing_step_and_unscales_the_others():
    actual = train_with_scaler(torch.amp.GradScaler("cpu"), [1, torch.inf, 1, 1])
    assert_close(actual, train_with_scaler(torch.amp.GradScaler("cpu", enabled=False), [1, 1, 1]))
