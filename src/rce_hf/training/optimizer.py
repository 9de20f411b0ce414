"""The optimizer of a run, from the parameter groups that modules declare.

A module's `learning_rate_group` selects the learning rate of it and its descendants. `declare_lookup_table` marks a
module whose weight is treated like that of an `nn.Embedding`.
"""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import nn
from transformers import Trainer, TrainingArguments

from rce_hf.training.muon import MuonAdamW
from rce_hf.training.options import RunOptions


def build_optimizer(model: nn.Module, args: TrainingArguments, options: RunOptions) -> torch.optim.Optimizer:
    """Build an optimizer for the trainable parameters.

    Args:
        model: The model.
        args: The learning rate, the weight decay and the optimizer's other arguments.
        options: The learning rate factors, and whether to use Muon.

    Returns:
        `MuonAdamW`, or the optimizer that `args.optim` names.
    """
    factors = {None: 1.0, "embedding": options.embedding_lr_factor, "memory": options.memory_lr_factor}
    declarations = dict(_iterate_declarations(model, None))
    parameters_by_group = defaultdict(list)
    for parameter in model.parameters():
        if parameter.requires_grad:
            learning_rate_group, is_hidden_matrix = declarations[parameter]
            parameters_by_group[factors[learning_rate_group], is_hidden_matrix].append(parameter)
    groups = [
        {
            "params": parameters,
            "lr": args.learning_rate * factor,
            # Most rows of a table get no gradient in a step, so weight decay would shrink them toward zero.
            "weight_decay": args.weight_decay if is_hidden_matrix else 0.0,
            "muon": is_hidden_matrix,
        }
        for (factor, is_hidden_matrix), parameters in parameters_by_group.items()
    ]
    optimizer_class, optimizer_kwargs = Trainer.get_optimizer_cls_and_kwargs(args, model)
    return (MuonAdamW if options.muon else optimizer_class)(groups, **optimizer_kwargs)


def _iterate_declarations(
    module: nn.Module, learning_rate_group: str | None
) -> Iterator[tuple[nn.Parameter, tuple[str | None, bool]]]:
    """Yield each parameter with its learning rate group, and whether it is a hidden matrix."""
    learning_rate_group = getattr(module, "learning_rate_group", learning_rate_group)
    # In reverse order, so that the first owner of a tied parameter is yielded last and decides.
    for child in reversed(list(module.children())):
        yield from _iterate_declarations(child, learning_rate_group)
    is_table = isinstance(module, nn.Embedding) or getattr(module, "is_lookup_table", False)
    for parameter in module.parameters(recurse=False):
        yield parameter, (learning_rate_group, parameter.dim() == 2 and not is_table)
