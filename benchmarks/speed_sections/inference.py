"""Inference wrappers for the `calls` and `base` sections."""

import contextlib

import torch

from rce_hf.model.rce_cpu_backend import OneDNNLinearMode, prefers_onednn
from speed_sections.comparison import DEVICE, PADDED_TENSOR_OPTIONS


def wrap_text_inference(tokenizer, model):
    """Return a function that tokenizes a list of texts and runs `model` on them."""
    model.to(DEVICE).eval()

    @torch.inference_mode()
    def run_model(texts):
        # The copy to the CPU waits for the GPU to finish.
        return model(**tokenizer(texts, **PADDED_TENSOR_OPTIONS).to(DEVICE))[0][0].cpu()

    return run_model


def wrap_with_rce_kernel(run_model):
    """Make `run_model` use the matrix kernel that an RCE model selects. Transformers has no setting for it."""

    @torch.inference_mode()
    def run_with_kernel(batch):
        with OneDNNLinearMode() if prefers_onednn() else contextlib.nullcontext():
            return run_model(batch)

    return run_with_kernel
