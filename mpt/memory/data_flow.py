"""Watching a traced forward pass for what sharding, pipeline stages or streaming would get wrong."""

import random
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mpt.memory.shapes import storage_of


@dataclass
class Behaviour:
    """What a pass was seen to do. Each text is a clause about its first example, or empty."""

    writes_trainable: str = ""
    writes_frozen: str = ""
    reads_outside: str = ""  # a block's weight is used outside that block
    leaks: str = ""  # a block's result reaches the loss, but not by being returned
    varies: str = ""  # which blocks run may depend on the data, or on chance
    not_a_chain: str = ""
    before: set[str] = field(default_factory=set)  # the parameters that only run before the blocks
    after: set[str] = field(default_factory=set)  # and those that only run after them
    idle_blocks: tuple[int, int] = (0, 0)  # at the start and the end, that did not run

    def note(self, kind: str, text: str) -> None:
        setattr(self, kind, getattr(self, kind) or text)


class DataFlow:
    """Follows where each value that depends on the weights is made, and where it is read.

    A call of the model goes through numbered places: 0 is before its first block, 1 is inside that block,
    2 is after it, and so on. In a chain, each place reads only what the one before it made.
    """

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module], behaviour: Behaviour) -> None:
        self._model, self._blocks, self._found = model, blocks, behaviour
        names = {module: name for name, module in model.named_modules()}
        self._block_names = [names[block] for block in blocks]
        self._weights = {storage_of(p): (name, p) for name, p in model.named_parameters()}
        self._of_blocks = {storage_of(p) for block in blocks for p in block.parameters()}
        self._read_at: dict[str, set[int]] = defaultdict(set)  # of the weights outside the blocks
        self._made_at = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()
        self._unreturned = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()  # by the block's index
        self._calls: list[list[int]] = [[]]  # the blocks that each call of the model has run
        self._calls_with_gradients: set[int] = set()
        self._place, self._entering = 0, 0
        self._read_a_value, self._chance = False, _python_generators()

    def begin_call(self, *_: Any) -> None:
        if self._calls[-1]:
            self._calls.append([])
            self._place = 0

    def around_block(self, index: int, inputs: Any, call: Callable[[], Any]) -> Any:
        found, name, ran = self._found, self._block_names[index], self._calls[-1]
        if ran and (self._read_a_value or self._chance != _python_generators()):
            found.note("varies", f"the model reads a value or draws a random number before it runs {name}")
        if ran and index != ran[-1] + 1:
            found.note("not_a_chain", f"{name} runs after {self._block_names[ran[-1]]}, and so out of order")
        ran.append(index)
        if torch.is_grad_enabled():
            self._calls_with_gradients.add(len(self._calls))
        tensors = _tensors(inputs)
        self._place, self._entering = self._place + 1, id(storage_of(tensors[0])) if tensors else 0
        for tensor in tensors:
            self._read(tensor)
        output = call()
        for tensor in _tensors(output):
            self._made_at[storage_of(tensor)] = self._place
            self._unreturned.pop(storage_of(tensor), None)
        self._place, self._read_a_value, self._chance = self._place + 1, False, _python_generators()
        return output

    def see(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        """Take note of one operation, other than a view."""
        name = func.overloadpacket.__name__
        if name == "set_" and len(args) == 2 and args[0] is args[1]:
            return  # as torch's `parametrize` does, with which peft adapts a mixture's experts
        self._read_a_value |= name == "_local_scalar_dense"
        reads_shapes = name.startswith("new_") or name.endswith("_like")
        derived = [not reads_shapes and self._read(tensor) for tensor in _tensors((args, kwargs))]
        written = _written(func, args, kwargs) if func._schema.is_mutable else []
        for storage in map(storage_of, (*written, *_tensors(result))):
            if storage in self._weights:
                self._wrote(*self._weights[storage])
            elif self._place % 2 or any(derived):
                self._made_at[storage] = self._place
                if self._place % 2:
                    self._unreturned[storage] = self._calls[-1][-1]

    def finish(self) -> None:
        """Conclude from the whole forward pass."""
        found, ran, now = self._found, self._calls[0], set(self._model.parameters())
        for name, parameter in self._weights.values():
            if parameter not in now or getattr(parameter, "was_replaced", False):
                self._wrote(name, parameter)
        if not ran:
            found.note("not_a_chain", "a pass runs no repeated blocks")
            found.note("varies", "a pass leaves the model's blocks out" if self._blocks else "")
            return
        if len(self._calls_with_gradients) > 1 or any(call != ran for call in self._calls if call):
            found.note("not_a_chain", "a pass calls the model more than once")
        found.idle_blocks = min(ran), len(self._blocks) - 1 - max(ran)
        for name, places in self._read_at.items():
            if not places <= {0, 2 * len(ran)}:
                found.note("not_a_chain", f"{name} belongs to no block, and is used between the blocks")
            elif len(places) == 1:
                (found.before if 0 in places else found.after).add(name)

    def _wrote(self, name: str, parameter: Tensor) -> None:
        kind = "writes_trainable" if parameter.requires_grad else "writes_frozen"
        self._found.note(kind, f"a pass writes to {name}")

    def _read(self, tensor: Tensor) -> bool:
        """Take note of a read, and return whether the tensor depends on the weights."""
        storage, place, found = storage_of(tensor), self._place, self._found
        if storage in self._weights:
            name = self._weights[storage][0]
            if storage not in self._of_blocks:
                self._read_at[name].add(place)
            elif not place % 2:
                found.note("reads_outside", f"{name} is used outside its block")
            return True
        if (origin := self._made_at.get(storage)) is None or origin == place:
            return origin is not None
        if storage in self._unreturned and tensor.requires_grad:
            block = self._block_names[self._unreturned[storage]]
            found.note("leaks", f"{block} hands on a result that it does not return")
        if place % 2:
            follows = origin >= place - 2 and origin < place and (place == 1 or id(storage) == self._entering)
        else:
            follows = origin == place - 1 and storage not in self._unreturned
        if not follows:
            where = self._block_names[self._calls[-1][-1]] if self._calls[-1] else "the model"
            found.note("not_a_chain", f"more than one block's output is in use at or after {where}")
        return True


def _tensors(value: Any) -> list[Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, Tensor) and each.layout == torch.strided]


def _written(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    declared = func._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return _tensors(
        [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
    )


def _python_generators() -> object:
    return random.getstate(), repr(np.random.get_state(legacy=False)["state"]["pos"])
