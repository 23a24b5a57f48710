"""Finding out whether a Hugging Face model's own loss has terms beside its task's, such as a z-loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mpt.devices.local import is_out_of_memory
from mpt.precision.replay import precision_of_weights, preserved

# Relative errors that rounding explains. Both losses come from the same logits, so it is their summing's.
FP32_TOLERANCE, HALF_TOLERANCE = 2e-6, 1e-4


def probe_tokens(config: Any) -> Tensor:
    """Return two short rows of tokens."""
    words = min(config.get_text_config().vocab_size, 2000)
    return torch.randint(words // 2, words, (2, 8), generator=torch.Generator().manual_seed(0))


def losses_differ(model: nn.Module, first: Callable[[], Tensor], second: Callable[[], Tensor]) -> bool:
    """Return whether two losses of the model differ by more than rounding, given the same dropout.

    It is False if either cannot be computed, as for a model that takes no labels.
    """
    precision = precision_of_weights(model)

    def trial(loss: Callable[[], Tensor]) -> Tensor:
        with preserved(model, precision.device), torch.no_grad(), precision.forward():
            return loss()

    try:
        ours, theirs = trial(first), trial(second)
        rounding = max(
            FP32_TOLERANCE if precision.name == "fp32" else HALF_TOLERANCE, 4 * torch.finfo(theirs.dtype).eps
        )
        gap = (ours - theirs).abs()
        # Some GPU kernels, such as those of a mixture of experts, give another result each time.
        return bool(gap > rounding * ours.abs() and gap > 20 * (ours - trial(first)).abs())
    except Exception as error:  # a model's own code may refuse in any way
        if is_out_of_memory(error):
            raise
        return False
