"""The ops of a training step, at sizes that suit tensor cores and stay quick in a CPU's software fp16."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Op:
    name: str
    function: Callable[..., Tensor]
    shapes: tuple[tuple[int, ...], ...]  # of its arguments, each of which gets a gradient


def _cross_entropy(logits: Tensor) -> Tensor:
    targets = torch.arange(len(logits), device=logits.device) * 37 % logits.shape[1]
    targets[::5] = -100
    return F.cross_entropy(logits, targets, reduction="none")


OPS = (
    Op("matmul", torch.matmul, ((96, 256), (256, 128))),
    Op("conv2d", lambda x, w, b: F.conv2d(x, w, b, padding=1), ((2, 16, 12, 12), (16, 16, 3, 3), (16,))),
    Op(
        "attention",
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        ((2, 2, 48, 32),) * 3,
    ),
    Op("layer-norm", lambda x, w, b: F.layer_norm(x, (256,), w, b), ((16, 256), (256,), (256,))),
    Op("rms-norm", lambda x, w: F.rms_norm(x, (256,), w, eps=1e-5), ((16, 256), (256,))),
    Op("group-norm", lambda x, w, b: F.group_norm(x, 4, w, b), ((4, 16, 8, 8), (16,), (16,))),
    Op(
        "batch-norm",
        lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
        ((4, 16, 8, 8), (16,), (16,)),
    ),
    Op("softmax", lambda x: x.softmax(-1), ((32, 200),)),
    Op("cross-entropy", _cross_entropy, ((32, 200),)),
)
