"""Cross-entropy straight from the head's input, a block of the vocabulary at a time.

The softmax is summed as the blocks go by, as flash attention does, so the full logits never exist.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mpt.devices.local import device_for
from mpt.fastpath.linear import compute_dtype, without_autocast

MIN_BLOCK_WORDS = 512
NEVER = -1e30  # a logit. Overflow diagnosis would take -inf for the fault that it is looking for


class TrainedRows(NamedTuple):
    """Rows that stand in for some of a frozen head's, as those of new tokens do under LoRA."""

    words: Sequence[int]
    ids: Tensor  # the same, on the device
    values: Tensor


def chunked_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    predict: bool = False,
    rows: TrainedRows | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's loss in fp32, and with `predict` its likeliest word. `hidden` is (tokens, width)."""
    trains = torch.is_grad_enabled() and (weight.requires_grad or (bias is not None and bias.requires_grad))
    early = torch.is_grad_enabled() and hidden.requires_grad and not trains
    hidden = hidden.to(compute_dtype(hidden))
    with without_autocast(hidden):
        fixed = rows and rows._replace(values=rows.values.detach().to(hidden.dtype))
        losses, best, log_total = _ChunkedCrossEntropy.apply(
            hidden, weight, bias, targets, predict, early, fixed
        )
        if rows is None or not torch.is_grad_enabled():
            return losses, best
        # This term is zero, and gives the rows their gradient: the softmax, less 1 for the target.
        offsets = None if bias is None else bias.detach()[rows.ids].to(hidden.dtype)
        logits = F.linear(hidden.detach(), rows.values.to(hidden.dtype), offsets).float()
        odds, missed = (logits.detach() - log_total).exp(), losses.detach().neg().expm1()
        slopes = torch.where(targets[:, None] == rows.ids, missed[:, None], odds)
        return losses + (slopes * (logits - logits.detach())).sum(1), best


def _blocks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, rows: TrainedRows | None
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each block's words, its part of the weight, and its logits in fp32."""
    size = device_for(hidden.device).logits_block // max(hidden.shape)
    size = max(MIN_BLOCK_WORDS, size // MIN_BLOCK_WORDS * MIN_BLOCK_WORDS)
    for start in range(0, len(weight), size):
        words = slice(start, min(start + size, len(weight)))
        part = weight[words].to(hidden.dtype)
        if rows and any(start <= word < words.stop for word in rows.words):
            part = _replaced(part, torch.arange(start, words.stop, device=part.device), rows)
        yield (
            words,
            part,
            F.linear(hidden, part, None if bias is None else bias[words].to(part.dtype)).float(),
        )


def _replaced(part: Tensor, ids: Tensor, rows: TrainedRows | None) -> Tensor:
    """Return the head's rows for `ids`, of which `part` holds the frozen ones."""
    if rows is None:
        return part
    matches = ids[:, None] == rows.ids
    return torch.where(matches.any(1, keepdim=True), rows.values[matches.int().argmax(1)], part)


def _targets_within(words: slice, targets: Tensor) -> tuple[Tensor, Tensor]:
    """A column of the block for each token, and whether that column is its target."""
    columns = (targets - words.start).clamp(0, words.stop - words.start - 1)
    return columns[:, None], (columns + words.start == targets)[:, None]


class _ChunkedCrossEntropy(torch.autograd.Function):
    """With `early`, for a frozen head, the forward pass also sums the gradient, so no logit is made twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        predict: bool,
        early: bool,
        rows: TrainedRows | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        top = hidden.new_full((len(hidden), 1), NEVER, dtype=torch.float32)
        chosen, others = top.clone(), torch.zeros_like(top)
        best = torch.zeros_like(targets)
        mixed = torch.zeros_like(hidden, dtype=torch.float32) if early else None
        for words, part, logits in _blocks(hidden, weight, bias, rows):
            highest = logits.amax(1, keepdim=True)
            if predict:
                best = torch.where((highest > top)[:, 0], logits.argmax(1) + words.start, best)
            columns, inside = _targets_within(words, targets)
            picked = logits.gather(1, columns)
            chosen = torch.where(inside, picked, chosen)
            # The target is summed apart, or the gradient of a sure prediction would be lost to rounding.
            logits.scatter_(1, columns, picked.masked_fill(inside, NEVER))
            highest = torch.maximum(top, highest)
            fade, top = (top - highest).exp_(), highest
            odds = logits.sub_(top).exp_()
            others.mul_(fade).add_(odds.sum(1, keepdim=True))
            if mixed is not None:
                mixed.mul_(fade).add_(odds.to(part.dtype) @ part)
        total = others + (chosen - top).exp()
        log_total = top + total.log()
        if mixed is not None:
            wanted = _replaced(weight[targets], targets, rows).float()
            ctx.save_for_backward(mixed.addcmul_(wanted, others, value=-1).div_(total))
        else:
            ctx.save_for_backward(hidden, weight, bias, targets, log_total, others / total)
        ctx.early, ctx.rows = early, rows
        ctx.mark_non_differentiable(best, log_total)
        return (total.log() + (top - chosen))[:, 0], best, log_total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradient = gradient[:, None]
        if ctx.early:
            return ctx.saved_tensors[0] * gradient, None, None, None, None, None, None
        hidden, weight, bias, targets, log_total, missed = ctx.saved_tensors
        for_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        for_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for words, part, logits in _blocks(hidden, weight, bias, ctx.rows):
            columns, inside = _targets_within(words, targets)
            slopes = logits.sub_(log_total).exp_()
            slopes.scatter_(1, columns, torch.where(inside, -missed, slopes.gather(1, columns)))
            slopes = slopes.mul_(gradient).to(part.dtype)
            for_hidden.add_(slopes @ part)
            if for_weight is not None and weight.dtype == hidden.dtype:
                torch.mm(slopes.T, hidden, out=for_weight[words])
            elif for_weight is not None:
                for_weight[words] = slopes.T @ hidden
            if for_bias is not None:
                for_bias[words] = slopes.sum(0)
        return for_hidden, for_weight, for_bias, None, None, None, None
