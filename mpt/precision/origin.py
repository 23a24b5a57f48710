"""Follows a non-finite loss or gradient back to the op that first made it so.

Not every infinity matters: attention masks are full of them. So each non-finite tensor carries the
origin of the values that made it, and only the origin that reaches the loss or a gradient is blamed.
"""

import bisect
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mpt.precision.emulation import EagerMode
from mpt.precision.gradients import has_non_finite, local_part
from mpt.precision.mode import Precision
from mpt.precision.replay import Forward, replaying, run_pass

_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))


@dataclass(frozen=True)
class Origin:
    module: str | None  # "" is the model's own forward; None is outside the model, in the loss
    backward: bool
    op: str
    line: str | None  # the caller's file and line, in the forward pass
    given: bool  # the value came in non-finite, from the batch, a weight or a constant
    before: tuple[str, ...] = field(repr=False)  # the innermost modules that ran earlier, in order


def _address(value: Any) -> int | None:
    if isinstance(value, Tensor) and value.is_floating_point() and value.layout == torch.strided:
        return local_part(value).untyped_storage().data_ptr()
    return None


def _calling_line() -> str | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not run_pass.__code__:
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
        frame = frame.f_back
    return None


class _Tracer(EagerMode):
    def __init__(self) -> None:
        super().__init__()
        self._origins: dict[int | None, tuple[int, Origin]] = {}  # by storage, with the order of birth
        self._born = 0
        self._running: list[str | None] = [None]
        self._finished: list[str] = []
        # Autograd numbers its nodes as it makes them, which tells whose node a backward op belongs to.
        self._marks: list[tuple[int, str | None, int]] = [(-1, None, 0)]

    @contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                    hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            yield

    def _enter(self, name: str, *_: Any) -> None:
        self._running.append(name)
        self._mark()

    def _leave(self, module: nn.Module, *_: Any) -> None:
        name = self._running.pop()
        if name and next(module.children(), None) is None:
            self._finished.append(name)
        self._mark()

    def _mark(self) -> None:
        self._marks.append((torch.autograd._get_sequence_nr(), self._running[-1], len(self._finished)))

    def _here(self, op: str, given: bool) -> tuple[int, Origin]:
        self._born += 1
        node = torch._C._current_autograd_node()
        if node is None:
            return self._born, Origin(
                self._running[-1], False, op, _calling_line(), given, (*self._finished,)
            )
        mark = bisect.bisect_right(self._marks, node._sequence_nr(), key=lambda each: each[0]) - 1
        _, module, finished = self._marks[mark]
        return self._born, Origin(module, True, node.name(), None, given, (*self._finished[:finished],))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, op = kwargs or {}, func.__name__.partition(".")[0].strip("_")
        if getattr(func, "is_view", False):
            return func(*args, **kwargs)
        read = args[1:] if op in ("copy", "fill", "zero") else args
        inputs = tree_leaves((read, kwargs))
        spoilt = [_address(each) for each in inputs if _address(each) and has_non_finite(each)]
        inherited = [self._origins.get(address) or self._here(op, given=True) for address in spoilt]
        result = func(*args, **kwargs)
        for output in tree_leaves(result):
            if _address(output) and "empty" not in op and has_non_finite(output):
                # `set_` is how a deep copy of the batch gets its values.
                given = op == "set" or any(isinstance(each, float) and math.isinf(each) for each in inputs)
                candidates = inherited or [self._here(op, given)]
                self._origins[_address(output)] = min(candidates, key=lambda each: (each[1].given, each[0]))
            elif _address(output) and not func._schema.is_mutable:
                self._origins.pop(_address(output), None)  # the memory has been reused
        return result

    def origin_of(self, tensors: Sequence[Tensor | None]) -> Origin | None:
        spoilt = [_address(each) for each in tensors if has_non_finite([each])]
        known = [self._origins[address] for address in spoilt if address in self._origins]
        return min(known, key=lambda each: each[0])[1] if known else None


def find_origin(model: nn.Module, forward: Forward, precision: Precision, scale: float) -> Origin | None:
    """Replay a pass, watching every op. None if its loss and gradients come out finite."""
    tracer = _Tracer()
    with replaying(model, precision), tracer.following(model):
        loss = run_pass(forward, precision, scale, tracer)
        gradients = [local_part(each.grad) for each in model.parameters() if each.grad is not None]
        return tracer.origin_of([loss]) or tracer.origin_of(gradients)
