"""Cutting a model into pipeline stages, with no code for any architecture.

Every stage runs the model's own `forward` on the same batch, so masks and positions are made as usual. What
belongs to earlier stages returns zeros of the right shape, the stage's first block gets the tensor that the
stage before has sent, and the pass ends where the next stage's first block would begin. One pass of the whole
model shows which modules run where, and `check_stage` then proves that the cut changes no value,
and loses no gradient.
"""

import contextlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_leaves

from mpt.devices.kinds import is_host
from mpt.devices.local import is_out_of_memory
from mpt.errors import MptError
from mpt.models.streaming import blocks_of

# A GPU's atomic sums differ from pass to pass, and a loss is fp32 even where they were rounded to half.
_HOST_TOLERANCE, _GPU_TOLERANCE, _HALF_TOLERANCE = 1e-5, 1e-3, 1e-2


class StageDone(Exception):
    """Ends a call of the model on any stage but the last, whose worker alone gets the model's output."""


@dataclass(frozen=True)
class OutputForm:
    """What a module returned, so that zeros can stand in for it."""

    kept_dims: int  # the leading dimensions that it has in common with the input
    rest: tuple[int, ...]
    dtype: str
    members: int  # of the tuple that it came first in; 0 for a bare tensor

    @classmethod
    def of(cls, given: Tensor | None, output: Any) -> "OutputForm | None":
        members = len(output) if isinstance(output, tuple | list) else 0
        tensor = output[0] if members else output
        if given is None or not isinstance(tensor, Tensor):
            return None
        sizes = zip(given.shape, tensor.shape, strict=False)
        kept = next((dim for dim, (a, b) in enumerate(sizes) if a != b), min(given.ndim, tensor.ndim))
        return cls(kept, tuple(tensor.shape[kept:]), str(tensor.dtype).removeprefix("torch."), members)

    def zeros(self, *args: Any, **kwargs: Any) -> Any:
        given = _first_tensor(args, kwargs)
        assert given is not None
        dtype = getattr(torch, self.dtype) if torch.is_autocast_enabled(given.device.type) else torch.float32
        tensor = given.new_zeros((*given.shape[: self.kept_dims], *self.rest), dtype=dtype)
        return (tensor, *[None] * (self.members - 1)) if self.members else tensor


@dataclass(frozen=True)
class Cut:
    """One stage's part of a model, by the names of its modules."""

    entry: str | None  # the block that gets the received tensor; None on the first stage
    exit: str | None  # the next stage's first block; None on the last
    skipped: dict[str, OutputForm]  # the modules of earlier stages
    unreached: list[str]  # those of later stages
    updated_buffers: Collection[str] = ()  # that the whole model has changed by the end of this stage

    def absent(self, model: nn.Module) -> set[nn.Module]:
        return {
            each for name in (*self.skipped, *self.unreached) for each in model.get_submodule(name).modules()
        }

    def held(self, model: nn.Module) -> set[Tensor]:
        """Return the parameters that the stage needs. A tied one may be needed by several stages."""
        absent = self.absent(model)
        return {
            p for module in model.modules() if module not in absent for p in module.parameters(recurse=False)
        }


class Stage:
    """Applies a cut to a model, until `close`. `receive` and `send` carry what crosses its two ends."""

    def __init__(self, model: nn.Module, cut: Cut, device: torch.device) -> None:
        self.is_last = cut.exit is None
        self.receive: Callable[[], Tensor | None]  # None stands for a call that has failed
        self.send: Callable[[Any], None]
        self._is_first, self._input_is_due = cut.entry is None, False
        self.entered: Tensor | None = None  # the input of the latest call, whose gradient goes back
        self._undo = undo = contextlib.ExitStack()
        held = cut.held(model)
        for tensor in (each for each in model.parameters() if each not in held):
            undo.callback(setattr, tensor, "data", tensor.data)
            tensor.data = torch.zeros((), dtype=tensor.dtype, device=device).expand(tensor.shape)
        for name, form in cut.skipped.items():
            undo.enter_context(_called_instead(model.get_submodule(name), form.zeros))
        # On a later stage, what runs before its first block has no effect, whatever its weights.
        for name in cut.unreached if self._is_first else ():
            undo.enter_context(_called_instead(model.get_submodule(name), partial(_refuse_call, name)))
        if cut.entry:
            block = model.get_submodule(cut.entry)
            undo.enter_context(block.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True))
        if cut.exit:
            undo.enter_context(_called_instead(model.get_submodule(cut.exit), self._exit))

    def close(self) -> None:
        self._undo.close()

    def make_permanent(self) -> None:
        """Let go of the other stages' weights."""
        self._undo = contextlib.ExitStack()

    def begin_call(self) -> None:
        """Note that all stages now call the model, so that `abandon_call` knows what is on its way."""
        self._input_is_due = not self._is_first

    def abandon_call(self) -> None:
        """Drop the input of a call that has failed, and make the later stages' calls fail too."""
        if self._input_is_due:
            self._input_is_due = False
            self.receive()
        if not self.is_last:
            self.send(None)

    @contextlib.contextmanager
    def linked(self, receive: Callable[[], Tensor], send: Callable[[Tensor], None]) -> Iterator[None]:
        """Use these for the calls inside. One that ends at the next stage's first block ends quietly."""
        before = vars(self).get("receive"), vars(self).get("send")
        self.receive, self.send, self.entered = receive, send, None
        try:
            with contextlib.suppress(StageDone):
                yield
        finally:
            self.receive, self.send = before  # type: ignore[assignment]

    def _enter(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        own, received = _first_tensor(args, kwargs), self.receive()
        self._input_is_due = False
        assert own is not None
        if received is None:
            raise MptError("an earlier stage of the pipeline has failed")
        if own.shape != received.shape:
            raise MptError(
                f"Under distributed.sharding: pipeline, a stage expects a tensor of {list(own.shape)}, "
                f"not {list(received.shape)}, since the model's layers change a length. Set "
                "distributed.sharding to optimizer or full."
            )
        kind = own.device.type
        # Another precision's values may be past this one's range, and fp32 holds them all.
        same = torch.is_autocast_enabled(kind) and received.dtype == torch.get_autocast_dtype(kind)
        value = received.detach().to(own.device, received.dtype if same else torch.float32)
        self.entered = value.requires_grad_(received.requires_grad and torch.is_grad_enabled())
        given = value.clone()  # the block may write to it in place
        return (
            tuple(given if each is own else each for each in args),
            {name: given if each is own else each for name, each in kwargs.items()},
        )

    def _exit(self, *args: Any, **kwargs: Any) -> None:
        hidden = _first_tensor(args, kwargs)
        assert hidden is not None
        self.send(hidden)
        raise StageDone


def check_stage(
    model: nn.Module,
    blocks: range,
    device: torch.device,
    run: Callable[[bool], Tensor],
    buffers: Collection[str],
) -> Cut | str:
    """Return the cut that gives a stage these blocks, or why no cut keeps the model's values.

    `run` takes a pass and returns its loss. It is told whether the pass is the stage's or the whole model's.
    `buffers` names those that a pass may change.
    """
    whole = _WholePass(model, blocks, buffers)
    with whole.recording():
        loss = whole.end(run(False))
    reason = (
        "a stage does not compute what the whole model does, since more than one tensor passes its blocks"
    )
    # Layers before the blocks are skipped at first. Some models use their weights again, as a tied head does.
    for skips_inputs in (True, False):
        if (cut := whole.cut(skips_inputs)) is None:
            return "its blocks do not each take a tensor and return one"
        stage, entries, found = Stage(model, cut, device), iter(whole.entries), list[Tensor]()
        try:
            with stage.linked(partial(next, entries), found.append):
                found.append(run(True))
        except Exception as error:  # a model's own code may refuse in any way
            if is_out_of_memory(error):
                raise
            reason = f"a stage fails with {type(error).__name__}: {str(error).partition(chr(10))[0]}"
            continue
        finally:
            stage.close()
        expected = whole.exits if cut.exit else [loss]
        if len(found) < len(expected):
            return "the step calls the model more than once"
        if len(found) == len(expected) and all(map(_is_same, found, expected)):
            # Equal values are not enough: a term may be tiny, or pass a gate that starts at zero.
            lost = whole.weights_used - cut.held(model)
            if not lost:
                return replace(cut, updated_buffers=whole.updated_buffers)
            name = next(name for name, weight in model.named_parameters() if weight in lost)
            reason = (
                f"a stage does not compute what the whole model does, since it uses {name} of another stage, "
                "as a mixture's load-balancing loss does"
            )
    return reason


class _WholePass:
    """Records where each part of a model runs, what it returns, and what crosses one stage's ends."""

    def __init__(self, model: nn.Module, own: range, buffers: Collection[str]) -> None:
        self._model, self._blocks, self._own = model, blocks_of(model), own
        self._names = {module: name for name, module in model.named_modules()}
        self._others = list(_parts_outside(model, set(self._blocks)))
        self._begun = 0  # blocks, in this call of the model
        self._places: dict[nn.Module, set[int]] = defaultdict(set)  # how many blocks had begun when it ran
        self._forms: dict[nn.Module, OutputForm | None] = {}
        self.entries: list[Tensor] = []
        self.exits: list[Tensor] = []
        self._buffers = {name: model.get_buffer(name).clone() for name in buffers}
        self._entry_edges: set[tuple[Any, int]] = set()  # of the autograd graph
        self.updated_buffers: list[str] = []  # by the stage's end
        self.weights_used: set[Tensor] = set()  # whose gradients leave the stage other than by its input

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(self._model.register_forward_pre_hook(self._begin_model))
            for number, block in enumerate(self._blocks):
                begin = partial(self._begin_block, number)
                hooks.enter_context(block.register_forward_pre_hook(begin, with_kwargs=True))
            for module in (*self._blocks, *self._others):
                hooks.enter_context(module.register_forward_hook(self._end, with_kwargs=True))
            yield

    def end(self, loss: Tensor) -> Tensor:
        """Return the loss without its graph, which ends the last stage."""
        if self._own.stop == len(self._blocks):
            self._follow_gradient(loss)
        return loss.detach()

    def cut(self, skips_inputs: bool) -> Cut | None:
        own, blocks, names = self._own, self._blocks, self._names
        last = max((number + 1 for number, block in enumerate(blocks) if block in self._forms), default=0)
        earlier = [block for block in blocks[: own.start] if block in self._forms]
        unreached = [block for block in blocks[: own.start] if block not in self._forms] + blocks[own.stop :]
        for module in self._others:
            if own.start and skips_inputs and self._places[module] == {0} and self._forms[module]:
                earlier.append(module)
            elif own.stop < len(blocks) and self._places[module] == {last}:
                unreached.append(module)
        skipped = {names[module]: form for module in earlier if (form := self._forms[module])}
        if len(skipped) < len(earlier):
            return None
        entry = names[blocks[own.start]] if own.start else None
        next_block = names[blocks[own.stop]] if own.stop < len(blocks) else None
        return Cut(entry, next_block, skipped, [names[module] for module in unreached])

    def _begin_block(self, number: int, _: nn.Module, args: Any, kwargs: Any) -> None:
        self._begun = number + 1
        ends = {self._own.start: self.entries, self._own.stop: self.exits}
        if number in ends and (hidden := _first_tensor(args, kwargs)) is not None:
            ends[number].append(hidden.detach().clone())
            if number == self._own.stop:
                self._follow_gradient(hidden)
                self._note_buffers()
            elif number and hidden.requires_grad:
                self._entry_edges.add(get_gradient_edge(hidden)[:2])

    def _follow_gradient(self, output: Tensor) -> None:
        """Walk the autograd graph back from the stage's output, as far as its input."""
        edges: list[tuple[Any, int]] = [(output.grad_fn, output.output_nr)]
        seen = set()
        while edges:
            node, _ = edge = edges.pop()
            if node is not None and node not in seen and edge not in self._entry_edges:
                seen.add(node)
                edges += node.next_functions
        leaves = {node.variable for node in seen if hasattr(node, "variable")}
        self.weights_used |= leaves.intersection(self._model.parameters())

    def _note_buffers(self) -> None:
        now = self._model.get_buffer
        self.updated_buffers = [n for n, before in self._buffers.items() if not torch.equal(now(n), before)]

    def _end(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        self._places[module].add(self._begun)
        self._forms[module] = OutputForm.of(_first_tensor(args, kwargs), output)

    def _begin_model(self, *_: Any) -> None:
        self._begun = 0


def _parts_outside(module: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Module]:
    """Yield the largest modules that have weights and hold no block."""
    for child in module.children():
        if blocks.isdisjoint(child.modules()):
            yield from [child] if next(child.parameters(), None) is not None else []
        elif child not in blocks:
            yield from _parts_outside(child, blocks)


@contextlib.contextmanager
def _called_instead(module: nn.Module, function: Callable[..., Any]) -> Iterator[None]:
    """Replace a module's `forward`, and keep its hooks from running, since they may expect its weights."""
    attributes = vars(module)
    before = {name: attributes.get(name) for name in ("forward", "_forward_pre_hooks", "_forward_hooks")}
    attributes.update(forward=function, _forward_pre_hooks=OrderedDict(), _forward_hooks=OrderedDict())
    yield
    attributes.update(before)
    if before["forward"] is None:
        del attributes["forward"]


def _refuse_call(name: str, *_: Any, **__: Any) -> None:
    raise MptError(
        f"Under distributed.sharding: pipeline, the first stage calls {name}, whose weights are on a later "
        "stage. Set distributed.sharding to optimizer or full."
    )


def _first_tensor(args: Any, kwargs: Any) -> Tensor | None:
    return next((each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)), None)


def _is_same(found: Tensor, expected: Tensor) -> bool:
    in_fp32 = _HOST_TOLERANCE if is_host(expected.device) else _GPU_TOLERANCE
    tolerance = in_fp32 if expected.dtype == torch.float32 else _HALF_TOLERANCE
    found, expected = found.detach().float().nan_to_num(0, 0, 0), expected.float().nan_to_num(0, 0, 0)
    return found.shape == expected.shape and bool((found - expected).norm() <= tolerance * expected.norm())
