"""Sparse gradients for the optimizers that treat them differently. Workers sum them as dense ones."""

from collections.abc import Sequence

import torch
from torch import Tensor


def give_sparse_gradients(optimizer: torch.optim.Optimizer, sparse: Sequence[Tensor]) -> None:
    """Before each step, reduce the gradients of `sparse` parameters to the rows that the batch touched."""
    own = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if not isinstance(optimizer, torch.optim.SparseAdam):
        # torch's others either refuse sparse gradients, or do with them what they do with dense ones.
        is_torchs = type(optimizer).__module__.startswith("torch.")
        own = [] if is_torchs else [parameter for parameter in own if any(parameter is p for p in sparse)]

    def convert(*_: object) -> None:
        for parameter in own:
            if parameter.grad is not None and not parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_sparse(1)

    if own:
        optimizer.register_step_pre_hook(convert)
