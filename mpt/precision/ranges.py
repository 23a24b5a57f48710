"""How each module's values sit in fp16's range. Measured in fp32, where what fp16 loses is still there."""

import math
from collections import defaultdict
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mpt.precision.gradients import local_part
from mpt.precision.mode import Precision
from mpt.precision.replay import Forward, replaying, run_pass

FLUSH_LIMIT = 2.0**-25  # half of fp16's smallest subnormal: this and less round to zero


@dataclass(frozen=True)
class Range:
    """One module. Gradients are scaled; the shares and the mean are of its outputs' gradient."""

    module: str
    activation_max: float
    gradient_max: float
    gradient_mean: float  # of the magnitudes that are not zero
    flushed: float  # the share of non-zero values that fp16 turns to zero
    lost: float  # the share of the summed magnitude that those values carry


class _Readings:
    """One module's readings, left on the device until the pass is over."""

    def __init__(self) -> None:
        self.activations: list[Tensor] = []
        self.gradients: list[Tensor] = []
        self.sums: list[Tensor] = []

    def see_gradient(self, gradient: Tensor | None) -> None:
        if gradient is None or gradient.layout != torch.strided:
            return
        sizes = gradient.detach().abs()
        flushed = sizes * (sizes <= FLUSH_LIMIT)
        self.gradients.append(sizes.max())
        self.sums.append(torch.stack([sizes.sign().sum(), flushed.sign().sum(), sizes.sum(), flushed.sum()]))

    def as_range(self, name: str) -> Range:
        count, flushed, total, lost = torch.stack(self.sums).sum(0).tolist()
        return Range(
            name,
            torch.stack(self.activations).max().item(),
            torch.stack(self.gradients).max().item(),
            total / count if count else 0.0,
            flushed / count if count else 0.0,
            lost / total if total else 0.0,
        )


def _largest(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor.detach(), math.inf)


def sample_ranges(
    model: nn.Module, forward: Forward, device: torch.device, scale: float, skip: Collection[nn.Module] = ()
) -> list[Range]:
    """Replay a pass, and measure each module that has weights of its own or no children."""
    readings: dict[str, _Readings] = defaultdict(_Readings)

    def see_output(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        for each in tree_leaves(output):
            if isinstance(each, Tensor) and each.grad_fn and each.is_floating_point() and each.numel():
                readings[name].activations.append(_largest(each))
                each.register_hook(readings[name].see_gradient)

    watched = {
        name or type(module).__name__: module
        for name, module in model.named_modules()
        if module not in skip
        and not isinstance(module, torch.jit.ScriptModule)
        and (next(module.children(), None) is None or list(module.parameters(recurse=False)))
    }
    fp32 = Precision("fp32", device)
    with replaying(model, fp32), ExitStack() as hooks:
        for name, module in watched.items():
            hooks.enter_context(module.register_forward_hook(partial(see_output, name)))
        run_pass(forward, fp32, scale)
        for name, reading in readings.items():
            weights = watched[name].parameters(recurse=False)
            gradients = (local_part(each.grad) for each in weights if each.grad is not None)
            reading.gradients += [_largest(each) for each in gradients if each.numel() and not each.is_sparse]
    return [reading.as_range(name) for name, reading in readings.items() if reading.sums]
