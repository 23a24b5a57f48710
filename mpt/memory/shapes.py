"""Running a model on tensors that have shapes and no data, and counting the bytes that it would allocate.

Meta tensors alone would escape autocast and take the wrong attention kernel. torch's `FakeTensorMode` has
neither fault, but takes seconds over one pass of a language model, and a plan needs a dozen.
"""

import copy
import math
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import return_and_correct_aliasing

from mpt.precision.emulation import EagerMode

# What follows from the batch alone (masks, positions, labels) is really computed, because models branch
# on it. Floats beyond this many elements are not.
REAL_ELEMENTS = 2**22

_aten = torch.ops.aten
_CONVOLUTIONS = (_aten.convolution.default, _aten.convolution_backward.default)
_INDEXING = (_aten.index.Tensor, _aten.index_put.default, _aten.index_put_.default)
# The place of a matrix product's first factor among the operator's arguments.
_PRODUCTS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}
_NEEDS_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class ShapeTensor(Tensor):
    """A meta tensor that claims to be on the CPU. It computes only inside an `AllocationCounter`."""

    meta: Tensor
    was_replaced = False  # by an assignment to `data`
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type, meta: Tensor) -> "ShapeTensor":
        tensor: Any = Tensor._make_wrapper_subclass(
            cls,
            meta.shape,
            meta.stride(),
            meta.storage_offset(),
            dtype=meta.dtype,
            device=torch.device("cpu"),
        )
        tensor.meta = meta
        return tensor

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, _: Tensor) -> None:
        self.was_replaced = True

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShapeTensor({tuple(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return AllocationCounter().__torch_dispatch__(func, types, args, kwargs)


class AllocationCounter(EagerMode):
    """Follows the bytes of the tensors that are created inside it and are still alive, and their flops.

    An operation on a `ShapeTensor` gives another. Code that asks for the value of one gets 1, or False,
    and as a mask it selects everything.
    """

    def __init__(self) -> None:
        super().__init__()
        self.peak = self.live = self._high = 0
        self.flops = 0.0
        self.watcher: Callable[[Any, Sequence[Any], dict[str, Any], Any], None] | None = None
        self._layouts: dict[Hashable, Any] = {}  # of results; a model's blocks repeat the same few calls

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.is_view or func is _aten._unsafe_view.default:
            if not types:
                return func(*args, **kwargs)
            return _map(ShapeTensor, func(*_map(_meta, args), **kwargs))
        if func._schema.is_mutable:
            result = _run_in_place(func, args, kwargs) if types else func(*args, **kwargs)
        else:
            result = (self._run_on_shapes if types else self._run_if_small)(func, args, kwargs)
            _map(self._count, result)
        self.flops += _flops(func.overloadpacket.__name__, args, result)
        if self.watcher:
            self.watcher(func, args, kwargs, result)
        if func is _aten.add.Tensor and not torch.is_grad_enabled():
            return result  # autograd sums two gradients in place, unless they are of a subclass
        # oneDNN and cuDNN copy a convolution's operands into a layout of their own.
        workspace = _total_bytes([args, result]) if func in _CONVOLUTIONS else 0
        self._high = max(self._high, self.live + workspace)
        self.peak = max(self.peak, self._high)
        return result

    def take_high(self) -> int:
        """Return the most bytes that were live since the last call."""
        high, self._high = max(self._high, self.live), self.live
        return high

    def _count(self, tensor: Tensor) -> None:
        storage = storage_of(tensor)
        self.live += storage.nbytes()
        weakref.finalize(storage, self._release, storage.nbytes())

    def _release(self, size: int) -> None:
        self.live -= size

    def _run_on_shapes(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func is _aten._local_scalar_dense.default:
            dtype = args[0].dtype
            return False if dtype == torch.bool else 1.0 if dtype.is_floating_point else 1
        if func is _aten.nonzero.default:
            return _empty((args[0].numel(), args[0].ndim), torch.int64)
        if func is _aten._grouped_mm.default:  # of a mixture of experts; its meta kernel takes bf16 alone
            first, second = args[:2]
            shape = (len(args[2]),) if first.ndim == second.ndim == 2 else ()
            return _empty((*shape, *first.shape[:-1], second.shape[-1]), first.dtype)
        if func in _INDEXING:
            args = (args[0], [part for index in args[1] for part in _positions(index)], *args[2:])
        key = (func, _signature(args), _signature(list(kwargs.items())))
        if key not in self._layouts:
            options = {name: _map(_meta, value) for name, value in kwargs.items()}
            options |= {"device": "meta"} if "device" in kwargs else {}
            self._layouts[key] = func(*_map(_meta, args), **options)
        return _map(_like, self._layouts[key])

    def _run_if_small(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # A cast of the batch's own pixels keeps its values, since a model looks there for padding.
        is_cast = func is _aten._to_copy.default and args[0].ndim == 5
        if not _NEEDS_DATA.intersection(func.tags) and not is_cast:
            shapes = self._run_on_shapes(func, args, kwargs)
            if isinstance(shapes, Tensor) and shapes.is_floating_point() and shapes.numel() > REAL_ELEMENTS:
                return shapes
        return func(*args, **kwargs)


def storage_of(tensor: Tensor) -> torch.UntypedStorage:
    return (tensor.meta if isinstance(tensor, ShapeTensor) else tensor).untyped_storage()


def without_data(
    model: nn.Module, dtype_of: Callable[[Tensor], torch.dtype], twins: Mapping[nn.Module, nn.Module]
) -> nn.Module:
    """Copy a model, real or on the meta device, with `ShapeTensor`s of given types for its parameters.

    A block that is a key of `twins` is not copied: it shares the insides of the copy of its value.
    """
    replaced: dict[int, Any] = {}
    for _, module in model.named_modules(memo=set(twins)):
        for parameter in module.parameters(recurse=False):
            shape = _empty(parameter.shape, dtype_of(parameter))
            replaced[id(parameter)] = nn.Parameter(shape, parameter.requires_grad)
        for buffer in module.buffers(recurse=False):
            if buffer.is_meta or buffer.numel() > REAL_ELEMENTS:
                replaced[id(buffer)] = _empty(buffer.shape, buffer.dtype)
    for block, original in twins.items():
        replaced.setdefault(id(block), copy.copy(copy.deepcopy(original, replaced)))
    return copy.deepcopy(model, replaced)


def _flops(name: str, args: Sequence[Any], result: Any) -> float:
    """Return the arithmetic of a product, a convolution or causal attention. All else counts as none."""
    if name in _PRODUCTS:
        first, second = args[_PRODUCTS[name] :][:2]
        return 2 * first.numel() * second.shape[-1]
    if name == "convolution":
        return 2 * result.numel() * math.prod(args[1].shape[1:])
    if name == "convolution_backward":
        return 2 * args[0].numel() * math.prod(args[2].shape[1:]) * sum(args[-1][:2])
    if name.startswith("_scaled_dot_product"):
        backward = name.endswith("backward")
        queries, keys = args[backward:][:2]
        return (5 if backward else 2) * queries.numel() * keys.shape[-2]
    return 0


def _run_in_place(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if func.overloadpacket.__name__.endswith("_") and torch.Tag.inplace_view not in func.tags:
        return args[0] if func._schema.returns else None
    options = {name: _map(_meta, value) for name, value in kwargs.items()}
    result = _map(ShapeTensor, func(*_map(_meta, args), **options))
    return return_and_correct_aliasing(func, tuple(args), kwargs, result)


def _positions(index: Tensor | None) -> Sequence[Tensor | None]:
    """A mask as the positions that it selects, so that the shape of what it indexes is known."""
    if index is None or index.dtype != torch.bool:
        return [index]
    if isinstance(index, ShapeTensor):
        return [_empty([index.numel()], torch.int64)] * index.ndim
    return index.nonzero(as_tuple=True)


def _empty(shape: Sequence[int], dtype: torch.dtype) -> ShapeTensor:
    return ShapeTensor(torch.empty(shape, dtype=dtype, device="meta"))


def _like(tensor: Tensor) -> ShapeTensor:
    return ShapeTensor(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"))


def _meta(tensor: Tensor) -> Tensor:
    return tensor.meta if isinstance(tensor, ShapeTensor) else _like(tensor).meta


def _map(function: Callable[[Tensor], Any], value: Any) -> Any:
    """torch's `tree_map`, for what an operator takes and gives, at a tenth of the cost."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list):
        return [_map(function, each) for each in value]
    return tuple(_map(function, each) for each in value) if isinstance(value, tuple) else value


def _signature(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


def _total_bytes(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_total_bytes, value))
    return value.nbytes if isinstance(value, Tensor) else 0
