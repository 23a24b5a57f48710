"""Refusing collectives in users' code that the workers do not run equally often.

Such a call would meet one of mpt's own on another worker, and gloo answers that by aborting the process.
"""

import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from mpt.errors import InputError

_COLLECTIVES = (
    "allreduce",
    "allgather",
    "_allgather_base",
    "all_gather_single",
    "alltoall",
    "barrier",
    "monitored_barrier",
    "broadcast",
    "gather",
    "scatter",
    "reduce",
    "_reduce_scatter_base",
    "send",
    "recv",
    "all_to_all",
)
_TORCH = Path(torch.__file__).parent
_forbidden = ContextVar("collectives_forbidden", default=False)


@contextlib.contextmanager
def forbidding_collectives(forbidden: bool = True) -> Iterator[None]:
    """Make any collective that this thread starts inside raise an explanation, except for FSDP's own."""
    _install()
    token = _forbidden.set(forbidden)
    try:
        yield
    finally:
        _forbidden.reset(token)


@functools.cache
def _install() -> None:
    # On the class, since users' code may have imported torch.distributed's functions by name.
    for name in dir(dist.ProcessGroup):
        if name.startswith(_COLLECTIVES):
            setattr(dist.ProcessGroup, name, _guarded(getattr(dist.ProcessGroup, name)))


def _guarded(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if _forbidden.get():
            _refuse()
        return method(*args, **kwargs)

    return call


def _refuse() -> None:
    """Raise, naming the first caller outside torch, unless the call came through FSDP or a DTensor."""
    function = "a collective"
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        file = frame.f_code.co_filename
        if file.startswith((f"{_TORCH}/distributed/fsdp/", f"{_TORCH}/distributed/tensor/")):
            return
        if file.startswith(f"{_TORCH}/distributed/") and frame.f_code.co_name != "wrapper":
            function = f"torch.distributed.{frame.f_code.co_name}"
        elif file != __file__ and not file.startswith(f"{_TORCH}/"):
            raise InputError(
                f"{file}:{line} calls {function}. A collective cannot run inside a step, a model or a "
                "preview, since the workers take different numbers of passes and would wait for each other "
                "for ever. mpt sums the gradients and averages what a step logs. For a loss over all "
                'workers\' samples, return {"features": ...} from the step and set `batch_loss`. For a '
                'metric, return "sums" and set `metrics`.'
            )
