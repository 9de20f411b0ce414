from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForTokenClassification

from rce_hf import RCEEmbedding, RCETokenizer
from rce_hf.model import rce_cpu_backend
from support.helpers import BACKBONES, TEXTS, assert_close, build_small_config

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
BATCH = RCETokenizer()(TEXTS, padding=True, return_tensors="pt")


class OneDNNCallCounter(TorchDispatchMode):
    call_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.call_count += func.namespace == "mkldnn"
        return func(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def force_onednn(monkeypatch):
    monkeypatch.setattr(rce_cpu_backend, "_IS_MKL_SLOW", True)
    monkeypatch.setattr(rce_cpu_backend, "_MIN_ONEDNN_MULTIPLICATIONS", 1)


def build_model(backbone="bert"):
    return AutoModelForTokenClassification.from_config(build_small_config(backbone)).eval()


@pytest.mark.parametrize("backbone", BACKBONES)
def test_inference_through_onednn_equals_the_default_kernel(backbone):
    model = build_model(backbone)
    with OneDNNCallCounter() as counter:
        expected = model(**BATCH).logits
        assert counter.call_count == 0
        with torch.no_grad():
            assert_close(model(**BATCH).logits, expected)
    assert counter.call_count >= 8


def test_many_words_get_the_vectors_of_the_default_kernel():
    embedding = RCEEmbedding(build_small_config(None)).eval()
    char_ids = torch.from_numpy(RCETokenizer().spell(str(number**3) for number in range(100)))
    with torch.no_grad(), OneDNNCallCounter() as counter:
        vectors = embedding(char_ids)
    assert counter.call_count == 4
    assert_close(vectors, embedding(char_ids))


@pytest.mark.parametrize(
    ("dtype", "context"),
    [
        (torch.float64, nullcontext),
        (torch.bfloat16, nullcontext),
        (torch.float32, lambda: torch.autocast("cpu")),
        (torch.float32, lambda: torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)),
    ],
)
def test_other_precisions_and_disabled_mkldnn_use_the_default_kernel(dtype, context):
    model = build_model().to(dtype)
    with context(), torch.no_grad(), OneDNNCallCounter() as counter:
        assert model(**BATCH).logits.isfinite().all()
    assert counter.call_count == 0


def test_a_torch_without_the_private_operator_uses_the_default_kernel(monkeypatch):
    model = build_model()
    expected = model(**BATCH).logits
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    with torch.no_grad():
        assert_close(model(**BATCH).logits, expected)


def test_a_compiled_backbone_gives_the_same_results():
    model = build_model()
    expected = model(**BATCH).logits
    model.stock_model.compile(backend="aot_eager")
    with torch.no_grad():
        assert_close(model(**BATCH).logits, expected)
