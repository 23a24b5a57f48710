"""Following a traced pass block by block, and replaying a block's cost in place of tracing its like again."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten

from mpt.memory.shapes import AllocationCounter, ShapeTensor, storage_of


class PartCost(NamedTuple):
    """Of one block, or of all that runs before or after the blocks. See `mpt.memory.planner.inputs.Part`."""

    flops: float = 0
    kept: int = 0
    passing: int = 0


@dataclass
class _Span:
    """A stretch of a pass that belongs to one part: 0 is before the blocks, and 1 is the first block."""

    part: int
    start: int  # the bytes that were live then
    end: int = 0
    high: int = 0
    flops: float = 0
    backward: bool = False
    replayed: "_Recording | None" = None

    @property
    def base(self) -> int:
        """Return the live bytes that include all that the part keeps."""
        return self.start if self.backward else self.end


class _Layout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


class _Passed(NamedTuple):
    place: int  # among the input tensors, of one that the block returns as it is


@dataclass
class _Recording:
    """What one call of a block did, in enough detail to stand for the same call of a block of its kind."""

    structure: TreeSpec
    outputs: list[Any]  # a `_Layout` for each new tensor, a `_Passed`, or a plain value
    saved: list[bool]  # for each input tensor and each new one: whether the backward pass needs it
    ballast: int  # the bytes that it keeps besides
    spans: dict[bool, _Span] = field(default_factory=dict)  # by whether it is the backward one


def block_kinds(blocks: Sequence[nn.Module], *marked: set[nn.Module], unique: set[int]) -> list[int]:
    """Return for each block the index of the first one that computes alike.

    Modules differ if one is in a set of `marked` and the other is not. The blocks in `unique` match no other.
    """
    first: dict[Hashable, int] = {}
    return [
        index if index in unique else first.setdefault(_description(block, marked), index)
        for index, block in enumerate(blocks)
    ]


class BlockCosts:
    """The costs of one pass by its parts. Blocks must be called through `run`."""

    def __init__(self, counter: AllocationCounter, kinds: Sequence[int]) -> None:
        self.boundary = 0  # the bytes of the largest tensor that a later block is given first
        self.traced = 0  # calls of blocks that were not replayed
        self._counter, self._kinds = counter, kinds
        self._recordings: dict[Hashable, _Recording] = {}
        self._spans, self._flops = [_Span(0, counter.live)], counter.flops
        self._latest = -1
        self._backward = False

    def run(self, index: int, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._backward:  # the model's own checkpointing recomputes it
            return forward(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        inputs = [each for each in leaves if isinstance(each, Tensor)]
        if self._latest < 0:
            self._on_gradient(inputs, 0)
        elif self._latest < index:  # what ran since the block before counts with that block
            self._spans[-1].part = self._latest + 1
            self.boundary = max(self.boundary, inputs[0].nbytes if inputs else 0)
        self._latest = index
        key = self._kinds[index], torch.is_grad_enabled(), structure.num_leaves, *map(_signature, leaves)
        known, fresh = self._recordings.get(key), None
        span = self._begin(index + 1, replayed=known)
        if known:
            output = _replay(known, inputs)
        else:
            self.traced += 1
            output, fresh = self._record(inputs, lambda: forward(*args, **kwargs), self._has_twin(index))
        if fresh:
            self._recordings[key], fresh.spans[False] = fresh, span
        self._begin(len(self._kinds) + 1)
        self._on_gradient(tree_leaves(output), index + 1, known, fresh)
        return output

    def start_backward(self) -> None:
        self._backward = True
        self._begin(len(self._kinds) + 1)

    def finish(self) -> tuple[int, list[PartCost]]:
        """Return the pass's peak, and the cost of each part."""
        self._begin(0)
        peak, parts = self._counter.peak, [PartCost()] * (len(self._kinds) + 2)
        for span in self._spans[:-1]:
            traced = span.replayed.spans.get(span.backward, span) if span.replayed else span
            passing, (flops, kept, most) = traced.high - traced.base, parts[span.part]
            growth = 0 if span.backward else span.end - span.start
            parts[span.part] = PartCost(flops + traced.flops, kept + growth, max(most, passing))
            peak = max(peak, span.base + passing)
        return peak, [part._replace(kept=max(0, part.kept)) for part in parts]

    def _has_twin(self, index: int) -> bool:
        return self._kinds.count(self._kinds[index]) > 1

    def _begin(self, part: int, replayed: _Recording | None = None) -> _Span:
        counter, ended = self._counter, self._spans[-1]
        ended.end, ended.high, ended.flops = counter.live, counter.take_high(), counter.flops - self._flops
        self._flops = counter.flops
        self._spans.append(_Span(part, counter.live, backward=self._backward, replayed=replayed))
        return self._spans[-1]

    def _on_gradient(
        self,
        values: list[Any],
        part: int,
        replayed: _Recording | None = None,
        fresh: _Recording | None = None,
    ) -> None:
        """Begin the part's backward span when the gradient of its output arrives."""

        def begin(_: Tensor) -> None:
            if self._backward:
                span = self._begin(part, replayed)
                if fresh:
                    fresh.spans[True] = span

        for value in [each for each in values if isinstance(each, Tensor) and each.grad_fn][:1]:
            value.register_hook(begin)

    def _record(
        self, inputs: list[Tensor], call: Callable[[], Any], wanted: bool
    ) -> tuple[Any, _Recording | None]:
        if not wanted:
            return call(), None
        saved, start = weakref.WeakSet[torch.UntypedStorage](), self._counter.live

        def pack(tensor: Tensor) -> Tensor:
            saved.add(storage_of(tensor))
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            output = call()
        leaves, structure = tree_flatten(output)
        places = {id(tensor): place for place, tensor in enumerate(inputs)}
        new = [each for each in leaves if isinstance(each, Tensor) and id(each) not in places]
        if not new or not all(isinstance(each, ShapeTensor) for each in new):  # values cannot be made up
            return output, None
        outputs = [
            (_Passed(places[id(each)]) if id(each) in places else _layout(each))
            if isinstance(each, Tensor)
            else each
            for each in leaves
        ]
        ballast = max(0, self._counter.live - start - sum(each.nbytes for each in new))
        return output, _Recording(
            structure, outputs, [storage_of(t) in saved for t in (*inputs, *new)], ballast
        )


def _replay(recording: _Recording, inputs: list[Tensor]) -> Any:
    made = iter(_StandIn.apply(recording, _ANCHOR, *inputs))
    leaves = (
        next(made) if isinstance(each, _Layout) else inputs[each.place] if isinstance(each, _Passed) else each
        for each in recording.outputs
    )
    return tree_unflatten(list(leaves), recording.structure)


# It stands for the block's weights, so that an output has a gradient even where no input has.
_ANCHOR = ShapeTensor(torch.empty(0, device="meta")).requires_grad_()


class _StandIn(torch.autograd.Function):
    """Allocates what a recorded block returned and kept, and frees it in the backward pass."""

    @staticmethod
    def forward(ctx: Any, recording: _Recording, anchor: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        layouts = [each for each in recording.outputs if isinstance(each, _Layout)]
        outputs = tuple(anchor.new_empty_strided(e.shape, e.stride, dtype=e.dtype) for e in layouts)
        needed = (each for each, saved in zip((*inputs, *outputs), recording.saved, strict=True) if saved)
        ctx.save_for_backward(anchor.new_empty(recording.ballast, dtype=torch.uint8), *needed)
        ctx.mark_non_differentiable(
            *(t for t, e in zip(outputs, layouts, strict=True) if not e.requires_grad)
        )
        ctx.set_materialize_grads(False)
        ctx.inputs = [_layout(each) for each in inputs]
        return outputs

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradients = (
            _ANCHOR.new_empty(e.shape, dtype=e.dtype) if e.requires_grad else None for e in ctx.inputs
        )
        return None, None, *gradients


def _layout(tensor: Tensor) -> _Layout:
    return _Layout(tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad)


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return type(value), _layout(value)
    return value if isinstance(value, int | float | str) else type(value)


def _description(block: nn.Module, marked: Sequence[set[nn.Module]]) -> tuple[Any, ...]:
    """Return what decides a block's cost. A number, such as the block's index, counts only as 0 or not."""
    return tuple(
        (
            type(module),
            *(module in each for each in marked),
            *((p.shape, p.dtype, p.requires_grad) for p in module.parameters(recurse=False)),
            *(
                bool(value) if isinstance(value, int | float) else repr(value)
                for value in vars(module).values()
                if value is None or isinstance(value, int | float | str | tuple)
            ),
        )
        for module in block.modules()
    )
