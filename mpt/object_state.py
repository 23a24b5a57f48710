"""Recording what Python objects hold, so that it can be compared and put back.

It follows modules, data sets, containers, and the objects, classes and functions of users' own code. It stays
out of other libraries' objects, such as loggers, whose state is not the model's.
"""

import argparse
import contextlib
import functools
import io
import pickle
import random
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.data import Dataset

# Data that is reached from a model or a data set may be of any size. A module's own tensors always count.
MOST_COPIED_BYTES = 32 * 2**20
MOST_FOLLOWED_ITEMS, LONGEST_FOLLOWED = 20_000, 1_000
TOO_LARGE = " (too large to copy)"  # ends the name of a count of the writes to such a tensor

SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)
GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_SPECIAL_METHODS = ("__call__", "__getitem__", "__getitems__", "__iter__", "__next__")
_WRITTEN = "_mpt_written"


@dataclass(frozen=True)
class _Place:
    """How an object was reached."""

    name: str
    in_module: bool = False  # as an attribute of a module, or in a container that is one

    def attribute(self, key: object, in_module: bool = False) -> "_Place":
        return _Place(f"{self.name}.{key}", in_module)

    def item(self, key: object) -> "_Place":
        return _Place(f"{self.name}[{key!r}]", self.in_module)


class ObjectState:
    """The state of `roots`, each under its name. Parameters are copied only after `mark_written`.

    It includes the global variables that their code names, and nothing of the model `apart_from`.
    """

    def __init__(self, roots: Mapping[str, object], apart_from: nn.Module | None = None) -> None:
        self.values: dict[str, Any] = {}  # numbers, strings, and copies of arrays and tensors, by name
        self.parameters: dict[str, nn.Parameter] = {}
        self.tensors: dict[str, Tensor] = {}  # all others, themselves
        self.generators: dict[str, Any] = {}
        self.opaque: dict[str, Any] = {}  # what was not followed
        self._undo: list[Callable[[], object]] = []
        self._packages: set[str] = set()  # that define the modules and data sets met
        self._bytes_left, self._items_left = MOST_COPIED_BYTES, MOST_FOLLOWED_ITEMS
        self._queue = deque((_Place(name), root) for name, root in roots.items())
        self._to_copy: list[tuple[_Place, Tensor]] = []
        left_out = (
            [*apart_from.modules(), *apart_from.parameters(), *apart_from.buffers()]
            if apart_from is not None
            else []
        )
        seen = {id(each): each for each in left_out}  # holds each object, so that its id is not used again
        while self._queue:
            place, value = self._queue.popleft()
            if isinstance(value, SCALARS):
                self.values[place.name] = value
            elif id(value) not in seen:
                seen[id(value)] = value
                self._record(place, value)
        self._copy_tensors()

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def reseed(self, seed: int) -> None:
        """Give other draws to each random generator that the objects hold, until `restore`."""
        for number, generator in enumerate(self.generators.values(), 1000 * seed):
            if isinstance(generator, torch.Generator):
                generator.manual_seed(number)
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(number).state
            else:
                generator.seed(number)

    def changes_since(self, earlier: "ObjectState") -> list[str]:
        """The names of the values that differ, or that only one of the two has."""
        names = dict.fromkeys([*self.values, *earlier.values])
        return [n for n in names if not same_value(self.values.get(n, ...), earlier.values.get(n, ...))]

    def _record(self, place: _Place, value: Any) -> None:
        if isinstance(value, Tensor):
            self._record_tensor(place, value)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and not isinstance(value, np.memmap) and self._afford(value.nbytes):
                self.values[place.name] = copy = value.copy()
                self._undo.append(lambda: np.copyto(value, copy))
        elif isinstance(value, GENERATORS):
            self._record_generator(place, value)
        elif isinstance(value, io.IOBase) and (value.closed or value.seekable() or not value.readable()):
            with contextlib.suppress(OSError, ValueError):
                if value.readable():
                    self.values[f"{place.name}.tell()"] = position = value.tell()
                    self._undo.append(functools.partial(_seek, value, position))
        elif isinstance(value, dict | list | tuple | set | deque):
            self._record_container(place, value)
        elif isinstance(value, types.MethodType):
            self._queue += [(place, value.__self__), (place, value.__func__)]
        elif isinstance(value, functools.partial):
            self._queue += [(place, value.func), (place, value.args), (place, value.keywords)]
        elif isinstance(value, types.FunctionType):
            self._record_function(place, value)
        elif isinstance(value, type):
            self._record_class(value)
        elif not self._record_instance(place, value):
            self.opaque[place.name] = value
            self.values[place.name] = type(value).__name__

    def _record_instance(self, place: _Place, value: Any) -> bool:
        kind, is_module = type(value), isinstance(value, nn.Module)
        package = str(kind.__module__).partition(".")[0]
        if is_module or isinstance(value, Dataset):
            self._packages |= {package} - {"torch", "mpt"}
        elif not (
            package in self._packages
            or _is_users(kind.__module__)
            or isinstance(value, types.SimpleNamespace | argparse.Namespace)
        ):
            return False
        self._queue.append((place, kind))
        if isinstance(table := getattr(value, "__dict__", None), dict):
            self._record_attributes(place, table, is_module)
        if isinstance(value, torch.jit.ScriptModule):  # its tables lie in C++
            held = [*value.named_buffers(recurse=False), *value.named_parameters(recurse=False)]
            self._undo += [functools.partial(setattr, value, *each) for each in held]
            self._queue += [(place.attribute(n, True), each) for n, each in (*held, *value.named_children())]
        for base in () if is_module else kind.__mro__:
            for slot in vars(base).values() if "__slots__" in vars(base) else ():
                if isinstance(slot, types.MemberDescriptorType):
                    with contextlib.suppress(AttributeError):  # not assigned yet
                        self._queue.append((place.attribute(slot.__name__), item := slot.__get__(value)))
                        self._undo.append(functools.partial(slot.__set__, value, item))
        return True

    def _record_attributes(
        self, place: _Place, table: dict[str, Any], is_module: bool = False, of_parameters: bool = False
    ) -> None:
        refill = _refill_parameters if of_parameters else _refill_container
        self._undo.append(functools.partial(refill, table, table.copy()))
        for key, value in table.items():
            if not is_module:
                if not key.startswith("__"):
                    self._queue.append((place.attribute(key), value))
            elif key in _MODULE_TABLES and isinstance(value, dict):
                self._record_attributes(place, value, True, key == "_parameters")
            elif isinstance(value, dict | set) and not value:  # as most tables of hooks are
                self._undo.append(value.clear)
            else:
                self._queue.append((place.attribute(key, True), value))

    def _record_container(self, place: _Place, value: Any) -> None:
        if not isinstance(value, tuple):
            copy = dict(value) if isinstance(value, dict) else list(value)
            self._undo.append(functools.partial(_refill_container, value, copy))
        self.values[f"len({place.name})"] = len(value)
        if len(value) <= min(LONGEST_FOLLOWED, self._items_left) and not isinstance(value, set):
            self._items_left -= len(value)
            items = value.items() if isinstance(value, dict) else enumerate(value)
            self._queue += [(place.item(key), item) for key, item in items]

    def _record_function(self, place: _Place, function: types.FunctionType) -> None:
        self._queue += [(place, function.__wrapped__)] if hasattr(function, "__wrapped__") else []
        if not _is_users(function.__globals__.get("__name__")):
            return
        self._record_attributes(place, vars(function))
        self._queue.append((place, function.__defaults__ or ()))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                self._undo.append(functools.partial(setattr, cell, "cell_contents", cell.cell_contents))
                self._queue.append((place.attribute(name), cell.cell_contents))
        self._record_globals(function.__globals__, _names_in(function.__code__))

    def _record_globals(self, own: dict[str, Any], names: list[str]) -> None:
        """Those with these names, in a function's own file and in the users' modules that it names."""
        tables = [own]
        for table in tables:
            for name in names:
                value = table.get(name, ...)
                if not isinstance(value, types.ModuleType):
                    self._undo.append(functools.partial(_rebind, table, name, value))
                    self._queue += [] if value is ... or name.startswith("__") else [(_Place(name), value)]
                elif _is_users(value.__name__) and not any(vars(value) is each for each in tables):
                    tables.append(vars(value))

    def _record_class(self, kind: type) -> None:
        if _is_users(kind.__module__):
            self._undo.append(functools.partial(_refill_class, kind, table := dict(vars(kind))))
            place = _Place(kind.__name__)
            followed = (k for k in table if k in _SPECIAL_METHODS or not k.startswith(("__", "_abc_")))
            self._queue += [(place.attribute(key), table[key]) for key in followed]
            self._queue += [(place, base) for base in kind.__bases__]

    def _record_generator(self, place: _Place, value: Any) -> None:
        self.generators[place.name] = value
        state: Any
        if isinstance(value, np.random.Generator):
            state = value.bit_generator.state
            self._undo.append(functools.partial(setattr, value.bit_generator, "state", state))
        elif isinstance(value, random.SystemRandom):
            return
        elif isinstance(value, random.Random):
            self._undo.append(functools.partial(value.setstate, state := value.getstate()))
        else:
            self._undo.append(functools.partial(value.set_state, state := value.get_state()))
        self.values[place.name] = Drawn(pickle.dumps(state.numpy() if isinstance(state, Tensor) else state))

    def _record_tensor(self, place: _Place, tensor: Tensor) -> None:
        if isinstance(tensor, nn.Parameter):
            self.parameters[place.name] = tensor
        else:
            self.tensors[place.name] = tensor
        if vars(tensor):
            self._record_attributes(place, vars(tensor))
        else:
            self._undo.append(vars(tensor).clear)
        if tensor.is_leaf:
            self._undo.append(_LeafState(tensor).restore)
        if has_own_memory(tensor) and (not isinstance(tensor, nn.Parameter) or is_written(tensor)):
            self._to_copy.append((place, tensor))

    def _copy_tensors(self) -> None:
        """Last, since a tensor that lies in a parameter's memory is a weight, and too large to copy."""
        weights = {_address(p) for p in self.parameters.values() if has_own_memory(p)} - {None}
        for place, tensor in self._to_copy:
            size = tensor.numel() * tensor.itemsize
            own = _address(tensor) not in weights
            if is_written(tensor) or (own and (place.in_module or self._afford(size))):
                self.values[place.name] = copy = tensor.detach().clone()
                self._undo.append(functools.partial(_refill_tensor, tensor, copy))
            elif own:
                self.values[f"{place.name}{TOO_LARGE}"] = tensor._version

    def _afford(self, size: int) -> bool:
        if fits := size <= self._bytes_left:
            self._bytes_left -= size
        return fits


@dataclass(frozen=True)
class Drawn:
    """The state of a random generator, among `ObjectState.values`."""

    state: bytes


class _LeafState:
    """Where a leaf tensor's values lie, its gradient, and its hooks."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._grad, self._requires_grad = tensor, tensor.grad, tensor.requires_grad
        self._data = tensor.data if has_own_memory(tensor) else None
        self._hooks = [dict(table or {}) for table in self._hook_tables()]

    def restore(self) -> None:
        tensor = self._tensor
        if not tensor.is_leaf:  # written in place with something that has a gradient
            tensor.detach_()
        if self._data is not None:
            tensor.data = self._data
        tensor.requires_grad, tensor.grad = self._requires_grad, self._grad
        for table, hooks in zip(self._hook_tables(), self._hooks, strict=True):
            if table is not None:
                _refill_container(table, hooks)

    def _hook_tables(self) -> tuple[Any, Any]:
        return self._tensor._backward_hooks, self._tensor._post_accumulate_grad_hooks


@contextlib.contextmanager
def restored(roots: Mapping[str, object], apart_from: nn.Module | None = None) -> Iterator[ObjectState]:
    """Put back the state of `roots` on exit."""
    state = ObjectState(roots, apart_from)
    try:
        yield state
    finally:
        state.restore()


def mark_written(parameter: nn.Parameter) -> None:
    """Note that the model's own code writes to this weight, which is then state like any other."""
    setattr(parameter, _WRITTEN, True)


def is_written(tensor: Tensor) -> bool:
    return hasattr(tensor, _WRITTEN)


def same_value(one: Any, other: Any) -> bool:
    """Whether two of `ObjectState.values` are equal. NaN equals itself."""
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        one, other = one.to_dense(), other.to_dense()
        return one.shape == other.shape and bool(((one == other) | (one.isnan() & other.isnan())).all())
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return one.shape == other.shape and one.tobytes() == other.tobytes()
    return type(one) is type(other) and bool(one == other or (one != one and other != other))


def has_own_memory(tensor: Tensor) -> bool:
    """False for a tensor that only stands for others, as a sharded one does."""
    return not (is_traceable_wrapper_subclass(tensor) or tensor.is_meta or tensor.is_inference())


@functools.cache
def _is_users(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    own = (module or "").partition(".")[0] in ("mpt", "mpt_cli", "__main__", "__mp_main__")
    if not isinstance(file, str) or own or file.startswith(sysconfig.get_path("stdlib")):
        return False
    return not {"site-packages", "dist-packages"} & set(Path(file).parts)


def _names_in(code: types.CodeType) -> list[str]:
    inner = (name for each in code.co_consts if isinstance(each, types.CodeType) for name in _names_in(each))
    return list(dict.fromkeys([*code.co_names, *inner]))


def _rebind(table: dict[str, Any], name: str, value: Any) -> None:
    if value is not ...:
        table[name] = value
    elif not isinstance(table.get(name), types.ModuleType):  # a second import would not bind it again
        table.pop(name, None)


def _address(tensor: Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else None


def _seek(file: io.IOBase, position: int) -> None:
    if not file.closed:
        file.seek(position)


def _refill_container(container: Any, items: Any) -> None:
    """Only what has changed is written, since another thread may be reading."""
    if isinstance(container, dict):
        if len(container) != len(items) or any(container.get(k, ...) is not v for k, v in items.items()):
            for key in container.keys() - items.keys():
                del container[key]
            for key, value in items.items():
                container[key] = value
    elif len(container) != len(items) or any(a is not b for a, b in zip(container, items, strict=True)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def _refill_parameters(table: dict[str, Any], items: dict[str, Any]) -> None:
    """FSDP2 swaps a module's sharded and gathered parameters, and keeps its own record of which are in."""
    if all(each is None or has_own_memory(each) for each in (*table.values(), *items.values())):
        _refill_container(table, items)


def _refill_class(kind: type, table: dict[str, Any]) -> None:
    for key in vars(kind).keys() - table.keys():
        delattr(kind, key)
    for key, value in table.items():
        if vars(kind).get(key, ...) is not value:
            setattr(kind, key, value)


def _refill_tensor(tensor: Tensor, values: Tensor) -> None:
    # Others may hold views of the tensor, so it keeps its memory wherever it can be written to.
    if tensor.layout != torch.strided or tensor.shape != values.shape:
        tensor.data = values
    elif 0 not in tensor.stride() and not (tensor.is_cpu and torch.equal(tensor, values)):  # maybe read-only
        tensor.data.copy_(values)
