"""The choice of device and precision for a run, and the tuning of its process."""

import ctypes
import os
import platform
import sys
from typing import Any

import torch
from transformers import PreTrainedModel, TrainingArguments

from rce_hf.model.rce_cpu_backend import use_float32_attention

# glibc's M_TRIM_THRESHOLD, and M_MMAP_THRESHOLD at its maximum.
_MALLOC_OPTIONS = {-1: 1 << 30, -3: 1 << 25}
_DEFAULT_WORKER_COUNT = 2
_HALF_PRECISIONS = ("bf16", "fp16")


def reuse_freed_memory() -> None:
    """Stop glibc from returning a step's tensors to the system, which causes page faults in the next step.

    The setting lasts as long as the process, so only the command line calls this.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


def has_fast_bf16(device_type: str) -> bool:
    """Check for bfloat16 multiplication in hardware. Emulated, it is much slower than float32.

    Args:
        device_type: The `type` of a `torch.device`.

    Returns:
        Whether bfloat16 is faster than float32.
    """
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device_type == "cpu" and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


def get_device_arguments(overrides: dict[str, Any]) -> dict[str, Any]:
    """Choose the device, the precision and the data loading for this machine. Apple's GPU is used only on request.

    Args:
        overrides: The `TrainingArguments` that the user has set.

    Returns:
        Defaults for `TrainingArguments`.
    """
    has_cuda = torch.cuda.is_available() and os.environ.get("ACCELERATE_USE_CPU", "").lower() != "true"
    use_cpu = overrides.get("use_cpu", not has_cuda)
    use_cuda = has_cuda and not use_cpu
    # Workers that are not forked import the user's script again, which starts a second run unless it has a guard.
    can_fork = sys.platform == "linux"
    worker_count = overrides.get("dataloader_num_workers", _DEFAULT_WORKER_COUNT if use_cuda and can_fork else 0)
    has_bf16 = has_fast_bf16("cuda") if use_cuda else use_cpu and has_fast_bf16("cpu")
    precision = _select_precision(overrides, has_bf16)
    return {
        "use_cpu": use_cpu,
        "bf16": precision == "bf16",
        "fp16": precision == "fp16",
        "dataloader_num_workers": worker_count,
        "dataloader_multiprocessing_context": "fork" if worker_count and can_fork else None,
        "dataloader_pin_memory": use_cuda,
        # These two keep the host from waiting for the GPU at each step.
        "accelerator_config": {"non_blocking": use_cuda},
        "logging_nan_inf_filter": False,
    }


def _select_precision(overrides: dict[str, Any], has_bf16: bool) -> str:
    """A flag overrides accelerate's `mixed_precision`, which overrides the hardware's default."""
    for precision in _HALF_PRECISIONS:
        if overrides.get(precision):
            return precision
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "bf16" if has_bf16 else "no")
    return "no" if overrides.get(precision) is False else precision


def apply_precision_flags(args: TrainingArguments) -> None:
    """Make `args.bf16` and `args.fp16` final. transformers lets accelerate's config turn either on again.

    Args:
        args: Arguments that were built from `get_device_arguments`. They are changed in place.
    """
    if args.mixed_precision in _HALF_PRECISIONS and not getattr(args, args.mixed_precision):
        args.mixed_precision = "no"


def speed_up_attention(backbone: PreTrainedModel, args: TrainingArguments) -> None:
    """Select the fastest attention kernel for a run.

    Args:
        backbone: A transformers encoder.
        args: The run's device and precision.
    """
    if args.bf16 and args.device.type == "cpu":
        use_float32_attention(backbone)


def describe_hardware(args: TrainingArguments) -> str:
    """Describe where a run trains, for the log and the model card.

    Args:
        args: The run's arguments.

    Returns:
        The device, the number of processes and the precision.
    """
    if args.device.type == "cuda":
        parts = [torch.cuda.get_device_name(args.device)]
    elif args.device.type == "cpu":
        thread_count = torch.get_num_threads()
        threads = "1 thread" if thread_count == 1 else f"{thread_count} threads"
        parts = [torch.cpu.get_capabilities().get("cpu_name") or "CPU", threads]
    else:
        parts = [args.device.type]
    if args.world_size > 1:
        parts.append(f"{args.world_size} processes")
    return ", ".join([*parts, "fp32" if args.mixed_precision == "no" else args.mixed_precision])
