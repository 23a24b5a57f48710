"""Users' validation code that fails to order."""

from pathlib import Path

import torch
import torch.nn.functional as F

from tests.support.toys import rank


def _fail_if_ordered(order):
    """`order` is a file. Each call takes a line from it, and the line "fail" does."""
    path = Path(order)
    first, *rest = path.read_text().split() or ["pass"]
    path.write_text("\n".join(rest))
    if first == "fail":
        raise ValueError("my own mistake")


def eval_step(model, batch, order):
    _fail_if_ordered(order)
    return F.cross_entropy(model(batch[0]), batch[1])


def metrics(sums, order):
    _fail_if_ordered(order)
    return {}


def preview(model, folder, step, order):
    _fail_if_ordered(order)


def cramped_step(model, batch, room, cramped_rank=0):
    if rank() == cramped_rank and len(batch[0]) > room:
        torch.empty(2**60, dtype=torch.uint8)
    return F.cross_entropy(model(batch[0]), batch[1])
