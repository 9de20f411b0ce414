"""The choice of kernels, precision and tensor shapes that makes the models fast on a CPU."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

FLOAT32_ATTENTION = "float32_attention"

# A checkpoint's code may run under a torch that cannot describe the CPU.
_CPU: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
# PyTorch's default, MKL, gains nothing from the AVX-512 of AMD's CPUs.
_IS_MKL_SLOW = bool("AMD" in _CPU.get("cpu_name", "") and _CPU.get("avx512_f"))
# oneDNN compiles a kernel for each new shape, which costs more than a smaller product saves.
_MIN_ONEDNN_MULTIPLICATIONS = 2**22
_STORAGE_ALIGNMENT_BYTES = 64


def is_exporting() -> bool:
    """Check whether `torch.export` or `torch.jit.trace` is recording a graph.

    Returns:
        True while a graph is recorded.
    """
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def prefers_static_shapes(tensor: Tensor) -> bool:
    """Check whether a computation should be padded to a few fixed shapes, and not trimmed to its data.

    Args:
        tensor: An input of the computation, of any shape.

    Returns:
        False in eager mode on the CPU, where padding costs more than operator calls do. Otherwise True.
    """
    return torch.compiler.is_compiling() or not tensor.is_cpu


def prefers_onednn() -> bool:
    """Check whether float32 linear layers should use oneDNN.

    Returns:
        True in eager inference on a CPU where oneDNN is twice as fast as MKL, if torch has its private operator.
    """
    if not _IS_MKL_SLOW or torch.is_grad_enabled() or torch.compiler.is_compiling() or is_exporting():
        return False
    return bool(torch.backends.mkldnn.enabled) and hasattr(torch.ops.mkldnn, "_linear_pointwise")


class OneDNNLinearMode(TorchFunctionMode):
    """Dispatches large float32 linear layers to oneDNN in one thread.

    The modules are unchanged, so adapters, quantization and export still work.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) == 3 and _is_onednn_faster(*args[:2]):
            return torch.ops.mkldnn._linear_pointwise(*args, "none", [], "")
        return func(*args, **kwargs or {})


def _is_onednn_faster(inputs: Tensor, weight: Tensor) -> bool:
    return (
        type(inputs) is Tensor
        and type(weight) is nn.Parameter
        and all(
            tensor.is_cpu and tensor.dtype == torch.float32 and tensor.layout == torch.strided
            for tensor in (inputs, weight)
        )
        and inputs.numel() * len(weight) >= _MIN_ONEDNN_MULTIPLICATIONS
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    )


def use_onednn_matmul(states: Tensor) -> AbstractContextManager[Any]:
    """Select the matrix kernel for transformer layers.

    Args:
        states: The layers' input, of shape (..., hidden_size).

    Returns:
        The context in which to run the layers.
    """
    if prefers_onednn() and states.is_cpu and states.numel() * states.shape[-1] >= _MIN_ONEDNN_MULTIPLICATIONS:
        return OneDNNLinearMode()
    return nullcontext()


def disable_cpu_autocast() -> AbstractContextManager[None]:
    """Keep operators whose shapes change with every batch in float32: oneDNN compiles a bfloat16 kernel per shape.

    Returns:
        A context that leaves autocast on other devices unchanged.
    """
    return torch.autocast("cpu", enabled=False)


def pad_rows_to_multiple(rows: Tensor, multiple: int = 128) -> Tensor:
    """Append rows of zeros, so that oneDNN sees few distinct shapes. Static shapes need no padding.

    Args:
        rows: Shape (row_count, size).
        multiple: The divisor of the padded row count.

    Returns:
        Shape (padded_row_count, size).
    """
    if prefers_static_shapes(rows):
        return rows
    return functional.pad(rows, (0, 0, 0, -len(rows) % multiple))


def align_parameter_storage(modules: Iterable[nn.Module]) -> None:
    """Copy memory-mapped parameters to aligned addresses. At unaligned ones, matrix products round differently.

    Args:
        modules: The modules whose own parameters to align.
    """
    for module in modules:
        for parameter in module.parameters(recurse=False):
            if type(parameter) is nn.Parameter and parameter.is_cpu and parameter.data_ptr() % _STORAGE_ALIGNMENT_BYTES:
                parameter.data = parameter.data.clone()


class FastDropout(nn.Dropout):
    """Dropout that derives four mask values from each 64-bit random number, since the CPU's generator is slow."""

    def forward(self, values: Tensor) -> Tensor:
        """Apply dropout.

        Args:
            values: Any shape.

        Returns:
            The same shape.
        """
        if not (self.training and 0 < self.p < 1) or prefers_static_shapes(values):
            return super().forward(values)
        bits = torch.empty(values.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        samples = bits.view(torch.int16)[: values.numel()].view_as(values)
        keep_mask = samples >= int(self.p * 2**16) - 2**15
        return values * keep_mask.to(values.dtype).div_(1 - self.p)


def use_float32_attention(backbone: PreTrainedModel) -> None:
    """Exclude a model's attention from CPU autocast, under which it is five times slower.

    Args:
        backbone: A transformers model. Only the `sdpa` implementation is replaced.
    """
    if backbone.config._attn_implementation == "sdpa":
        AttentionInterface.register(FLOAT32_ATTENTION, _compute_float32_attention)
        AttentionMaskInterface.register(FLOAT32_ATTENTION, AttentionMaskInterface()["sdpa"])
        backbone.set_attn_implementation(FLOAT32_ATTENTION)


def _compute_float32_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    with disable_cpu_autocast():
        return sdpa_attention_forward(module, query.float(), key.float(), value.float(), *args, **kwargs)
