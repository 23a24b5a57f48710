"""Running a training pass again without leaving a trace."""

import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from mpt.devices.local import device_for
from mpt.object_state import ObjectState, restored
from mpt.precision.emulation import HALVES
from mpt.precision.gradients import has_non_finite
from mpt.precision.mode import Precision

_STREAMED = "_mpt_streamed"

Forward = Callable[[], Tensor]
"""Seeds itself, runs the user's step on one micro-batch, and returns the mean loss."""


class ReplayablePass(Protocol):
    @property
    def batch(self) -> Any: ...

    @property
    def indices(self) -> Any:
        """The dataset index of each sample in the batch."""

    def forward(self) -> Tensor: ...


@contextmanager
def preserved(
    model: nn.Module, device: torch.device, others: Mapping[str, object] | None = None
) -> Iterator[ObjectState]:
    """Put back the random streams and all of the model's state on exit. Inside, each `.grad` starts as None.

    That covers its buffers, attributes, modes and hooks, and the state of any `others`, such as the step.
    """
    python_stream, numpy_stream = random.getstate(), np.random.get_state()
    try:
        with (
            restored({"model": model, **(others or {})}) as before,
            device_for(device).fork_rng(),
        ):
            for parameter in model.parameters():  # the model may have a zero_grad of its own
                parameter.grad = None
            yield before
    finally:
        random.setstate(python_stream)
        np.random.set_state(numpy_stream)


@contextmanager
def mark_streamed(tensor: Tensor) -> Iterator[None]:
    """Keep `fp32_weights` from a tensor that is converted whenever it visits the device."""
    vars(tensor)[_STREAMED] = True
    yield
    vars(tensor).pop(_STREAMED, None)


def is_streamed(tensor: Tensor) -> bool:
    return _STREAMED in vars(tensor)


def precision_of_weights(model: nn.Module) -> Precision:
    """Return the precision, with the device, in which a model's weights have been placed."""
    placed = [weight for weight in model.parameters() if not (weight.is_meta or is_streamed(weight))]
    types = {weight.dtype for weight in placed}
    name = "bf16" if torch.bfloat16 in types else "fp16" if torch.float16 in types else "fp32"
    return Precision(name, placed[0].device)


@contextmanager
def fp32_weights(model: nn.Module) -> Iterator[None]:
    """Stand fp32 copies in for any half weights and buffers. Their gradients are dropped on exit."""
    tensors = (*model.parameters(), *model.buffers())
    halves = [(each, each.data) for each in tensors if each.dtype in HALVES and not is_streamed(each)]
    try:
        for tensor, data in halves:
            tensor.grad = None
            tensor.data = data.float()
        yield
    finally:
        for tensor, data in halves:
            tensor.grad = None
            tensor.data = data


def _uncompiled() -> AbstractContextManager[Any]:
    """Compiled code would skip hooks, or compile again for each precision tried."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@contextmanager
def replaying(model: nn.Module, precision: Precision) -> Iterator[None]:
    """Everything that a replay in this precision needs around it."""
    with ExitStack() as stack:
        stack.enter_context(preserved(model, precision.device))
        stack.enter_context(_uncompiled())
        if precision.name == "fp32":
            stack.enter_context(fp32_weights(model))
        yield


def run_pass(
    forward: Forward,
    precision: Precision,
    scale: float = 1.0,
    watcher: AbstractContextManager[Any] | None = None,
) -> Tensor:
    """Forward and backward. Returns the loss. `watcher` is entered for each, above any emulation."""
    watcher = watcher or nullcontext()
    with torch.enable_grad():
        with precision.forward(), watcher:
            loss = forward()
        if loss.requires_grad:
            with precision.backward(), watcher:
                (loss.float() * scale).backward()
    return loss.detach()


def stays_finite(model: nn.Module, forward: Forward, precision: Precision, scale: float = 1.0) -> bool:
    """Replay a pass, and tell whether its loss and all its gradients are finite."""
    with replaying(model, precision):
        loss = run_pass(forward, precision, scale)
        return not has_non_finite([loss, *(parameter.grad for parameter in model.parameters())])
