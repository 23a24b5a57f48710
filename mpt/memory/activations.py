"""How much memory one forward and backward pass takes, learnt by tracing it without data."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpt.config import PrecisionConfig
from mpt.errors import InputError
from mpt.memory.planner.inputs import Compute, PassBytes
from mpt.memory.samples import batch_bytes
from mpt.memory.shapes import AllocationCounter, without_data
from mpt.precision.autocast import AutocastState, is_native
from mpt.precision.modules import checkpoint_modules, fp32_parameters, keep_fp32

Loss = Callable[[Any, int], Tensor]  # of a batch and its number of samples

UNKNOWN = PassBytes(((1, 0),))

_HALF = torch.bfloat16  # fp16 takes the same room


class PassTracer:
    """Traces a model's passes as the planner asks for them. It never touches the model's own weights.

    `loss_of` gives the loss function for a copy of the model. `batches` holds a batch of the longest
    samples for each size to trace. Sizes beyond the first that takes over `ceiling` bytes are skipped.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_of: Callable[[nn.Module], Loss],
        batches: Mapping[int, Any],
        precision: PrecisionConfig,
        *,
        on_gpu: bool,
        ceiling: int,
    ) -> None:
        self.failure: str | None = None  # why the model cannot be traced, once that is known
        self._model, self._loss_of, self._batches, self._precision = model, loss_of, batches, precision
        self._on_gpu, self._ceiling = on_gpu, ceiling
        self._traced: dict[tuple[Compute, bool], PassBytes] = {}

    def pass_bytes(self, compute: Compute, checkpointing: bool) -> PassBytes:
        """A pass that cannot be traced counts as nothing, and `failure` says why."""
        key = compute, checkpointing
        if key not in self._traced:
            try:
                self._traced[key] = PassBytes(tuple(self._points(compute, checkpointing)))
            except InputError:
                raise
            except Exception as error:
                self.failure = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
                self._traced[key] = UNKNOWN
        return self._traced[key]

    def _points(self, compute: Compute, checkpointing: bool) -> Iterator[tuple[int, int]]:
        loss = self._loss_of(self._prepared(compute, checkpointing))
        for samples, batch in sorted(self._batches.items()):
            peak = self._trace(loss, compute, batch, samples)
            yield samples, peak
            if peak > self._ceiling:
                return

    def _prepared(self, compute: Compute, checkpointing: bool) -> nn.Module:
        section = self._precision
        kept = fp32_parameters(self._model, section.fp32_modules)

        def dtype_of(name: str, parameter: Tensor) -> torch.dtype:
            if not parameter.is_floating_point():
                return parameter.dtype
            in_half = compute == "cast" or (compute == "autocast" and not parameter.requires_grad)
            return _HALF if in_half and name not in kept else torch.float32

        model = without_data(self._model, dtype_of).train()
        keep_fp32(model, section.fp32_modules)
        if checkpointing:
            checkpoint_modules(model, section.gradient_checkpointing or True)
        for parameter in model.parameters():
            if parameter.requires_grad:
                # As in training, where each gradient is added to a buffer and freed as it arrives.
                parameter.register_post_accumulate_grad_hook(lambda arrived: setattr(arrived, "grad", None))
        return model

    def _trace(self, loss_of: Loss, compute: Compute, batch: Any, samples: int) -> int:
        half = compute != "fp32"
        emulated = half and not self._on_gpu and not is_native(torch.device("cpu"), _HALF)
        state = functools.partial(
            AutocastState, "cpu", dtype=_HALF, fp32_ops=frozenset(self._precision.fp32_ops), emulated=emulated
        )
        batch = copy.deepcopy(batch)  # a step may change it in place
        kernels = _gpu_kernels() if self._on_gpu else contextlib.nullcontext()
        with torch.random.fork_rng(devices=[]), kernels, AllocationCounter() as counter:
            with state(enabled=half).restore():
                loss = loss_of(batch, samples)
            if loss.requires_grad:
                with state(enabled=False).restore():
                    loss.backward()
        return counter.peak + batch_bytes(batch)


@contextlib.contextmanager
def _gpu_kernels() -> Iterator[None]:
    """Make the CPU's operators keep what a GPU's would.

    With dropout, the CPU's attention keeps the whole score matrix and a GPU's fused kernel does not. A
    torch function mode could not do this, since it is off while a checkpointed block is recomputed.
    """
    attention: Any = F.scaled_dot_product_attention

    def without_dropout(*args: Any, **kwargs: Any) -> Tensor:
        if len(args) > 4:
            return attention(*args[:4], 0.0, *args[5:], **kwargs)
        return attention(*args, **kwargs | {"dropout_p": 0.0})

    F.scaled_dot_product_attention = without_dropout
    try:
        yield
    finally:
        F.scaled_dot_product_attention = attention
