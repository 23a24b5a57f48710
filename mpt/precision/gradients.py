"""Checks, norms and clips over gradients. All sums are fp32 or wider, whatever the tensors hold."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

Tensors = Tensor | Iterable[Tensor | None]


def local_part(tensor: Tensor) -> Tensor:
    """This worker's shard of a tensor that FSDP2 has sharded, and any other tensor as it is."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _values(tensors: Tensors) -> list[Tensor]:
    """The stored values of each tensor that has any."""
    given = [tensors] if isinstance(tensors, Tensor) else [each for each in tensors if each is not None]
    dense = [each.coalesce().values() if each.is_sparse else local_part(each) for each in given]
    return [each.detach() for each in dense if each.numel()]


def _stack(scalars: list[Tensor]) -> Tensor:
    return torch.stack([each.to(scalars[0].device) for each in scalars])


def largest_magnitude(tensors: Tensors) -> float:
    """The largest absolute value. It is not finite if any value is not. One read-back."""
    ends = [end for each in _values(tensors) for end in torch.aminmax(each)]
    return _stack(ends).abs().max().item() if ends else 0.0


def has_non_finite(tensors: Tensors) -> bool:
    """Whether any value is infinite or NaN."""
    return not math.isfinite(largest_magnitude(tensors))


def tensor_norm(tensor: Tensor) -> float:
    """The L2 norm of one tensor."""
    return global_norm(tensor)


def global_norm(tensors: Tensors) -> float:
    """The L2 norm of all the tensors taken as one vector."""
    norms = [
        torch.linalg.vector_norm(each, dtype=torch.promote_types(each.dtype, torch.float32))
        for each in _values(tensors)
    ]
    return math.hypot(*_stack(norms).tolist()) if norms else 0.0


def _clippable(gradients: Tensors, limit: float) -> list[Tensor]:
    if not limit > 0:
        raise ValueError(f"a clipping limit must be above 0, not {limit}")
    return [gradients] if isinstance(gradients, Tensor) else [each for each in gradients if each is not None]


@torch.no_grad()
def clip_by_global_norm(gradients: Tensors, max_norm: float) -> float:
    """Shrink the gradients in place to a global norm of at most `max_norm`; return the norm before.

    Gradients whose norm is not finite are left as they are.
    """
    present = _clippable(gradients, max_norm)
    norm = global_norm(present)
    if max_norm < norm < math.inf:
        for gradient in present:
            gradient.mul_(max_norm / norm)
    return norm


@torch.no_grad()
def clip_by_value(gradients: Tensors, limit: float) -> None:
    """Hold every value to [-limit, limit], in place. Check for overflow first: this hides an infinity."""
    for gradient in _clippable(gradients, limit):
        if gradient.is_sparse:
            # Repeated indices add up, so it is their sum that must be held.
            gradient.copy_(gradient.coalesce())
            gradient._values().clamp_(-limit, limit)
        else:
            gradient.clamp_(-limit, limit)
