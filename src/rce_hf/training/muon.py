"""Muon (Jordan et al., 2024) for the hidden matrices and AdamW for the other parameters, as one optimizer."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from rce_hf.hardware import has_fast_bf16
from rce_hf.training.sharding import gather_shards, shard_like

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATION_COUNT = 3
_MOMENTUM = 0.95
_MIN_NORM = 1e-7
# The size of a typical AdamW update. Matching it lets one learning rate serve both.
_ADAM_RMS = 0.2


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the larger singular values of each matrix close to 1.

    The usual five iterations start from the Frobenius norm. Here the first iteration's products give a tighter bound.

    Args:
        matrices: Shape (matrix_count, row_count, column_count), with `row_count <= column_count`.

    Returns:
        The same shape, in bfloat16 if the device supports it.
    """
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=_MIN_NORM)
    if has_fast_bf16(matrices.device.type):
        matrices = matrices.bfloat16()
    gram = matrices @ matrices.mT
    squared_gram = gram @ gram
    bound = squared_gram.norm(dim=(1, 2), keepdim=True).pow(0.25).clamp(min=_MIN_NORM)
    polynomial = squared_gram.mul_(c / bound**4).addcmul_(gram, b / bound**2)
    matrices = torch.baddbmm(matrices, polynomial, matrices, beta=a).div_(bound)
    for _ in range(_ITERATION_COUNT - 1):
        gram = matrices @ matrices.mT
        matrices = torch.baddbmm(matrices, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), matrices, beta=a)
    return matrices


class MuonAdamW(torch.optim.AdamW):
    """Updates the groups with `"muon": True` by Muon, and the others by AdamW.

    `torch.optim.Muon` takes one matrix at a time, and always in bfloat16, which most laptops can only emulate.

    Args:
        params: The parameter groups.
        **kwargs: The arguments of `torch.optim.AdamW`.
    """

    def __init__(self, params: Iterable[dict[str, Any]], **kwargs: Any) -> None:
        super().__init__(params, **kwargs)
        # Fused AdamW unscales and skips overflows inside its kernel. Muon needs `GradScaler` to do both beforehand.
        self._step_supports_amp_scaling = False

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update all parameters.

        Args:
            closure: Recomputes the loss, as in `torch.optim.Optimizer.step`.

        Returns:
            The result of `closure`.
        """
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group.get("muon")]
        try:
            loss = super().step(closure)
        finally:
            self.param_groups = groups
        for group in groups:
            if group.get("muon"):
                self._step_muon_group(group)
        return loss

    @torch.no_grad()
    def _step_muon_group(self, group: dict[str, Any]) -> None:
        weights = [parameter for parameter in group["params"] if parameter.grad is not None]
        if not weights:
            return
        gradients = [weight.grad for weight in weights]
        momenta = [self._get_momentum(weight) for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        nesterov_updates = torch._foreach_lerp(gradients, momenta, _MOMENTUM)
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])

        # A matrix and its transpose share a batch. Wide matrices come first.
        indices_by_shape: dict[tuple[int, ...], tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for index, weight in enumerate(weights):
            is_tall = weight.shape[0] > weight.shape[1]
            indices_by_shape[tuple(sorted(weight.shape))][is_tall].append(index)
        for (_, column_count), (wide_indices, tall_indices) in indices_by_shape.items():
            matrices = [gather_shards(nesterov_updates[index]) for index in wide_indices]
            matrices += [gather_shards(nesterov_updates[index]).T for index in tall_indices]
            wide_updates, tall_updates = orthogonalize(torch.stack(matrices)).split(
                [len(wide_indices), len(tall_indices)]
            )
            step_size = group["lr"] * _ADAM_RMS * column_count**0.5
            _subtract_updates([weights[index] for index in wide_indices], wide_updates, step_size)
            _subtract_updates([weights[index] for index in tall_indices], tall_updates.mT, step_size)

    def _get_momentum(self, weight: Tensor) -> Tensor:
        state = self.state[weight]
        if not state:
            # AdamW expects a step in every state that it loads.
            state.update(momentum=torch.zeros_like(weight), step=torch.zeros(()))
        return state["momentum"]


def _subtract_updates(weights: list[Tensor], updates: Tensor, step_size: float) -> None:
    if weights:
        # A GPU runs one kernel for all weights only if the dtypes and strides match.
        updates = updates.to(weights[0].dtype, memory_format=torch.contiguous_format).contiguous()
        shards = [shard_like(update, weight) for update, weight in zip(updates, weights, strict=True)]
        torch._foreach_add_(weights, shards, alpha=-step_size)
