"""Finding out whether a Hugging Face model's own loss has terms beside its task's, such as a z-loss."""

import ast
import contextlib
import inspect
import math
import re
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from mpt.devices.local import is_out_of_memory
from mpt.precision.replay import precision_of_weights, preserved

# Relative errors that rounding explains. Both losses come from the same logits, so it is their summing's.
FP32_TOLERANCE, HALF_TOLERANCE = 2e-6, 1e-4
# Their models add a term whenever the config asks for one, so a pass shows it.
LIBRARIES = ("torch", "transformers", "peft", "mpt")

Loss = Callable[[], Tensor]


def probe_tokens(config: Any) -> Tensor:
    """Return two short rows of tokens."""
    words = min(config.get_text_config().vocab_size, 2000)
    return torch.randint(words // 2, words, (2, 8), generator=torch.Generator().manual_seed(0))


def losses_differ(model: nn.Module, first: Loss, second: Loss, may_grow: bool = False) -> bool:
    """Return whether two losses of the model differ by more than rounding, given the same dropout.

    With `may_grow`, they also differ if the second has a further term that is zero for now, or if the model's
    code may add one later. It is False if either cannot be computed, as for a model that takes no labels.
    """
    precision = precision_of_weights(model)

    def trial(loss: Loss) -> tuple[Tensor, int]:
        # The graph is only looked at, so it keeps no tensors.
        saves_nothing = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))
        with preserved(model, precision.device), torch.enable_grad(), saves_nothing, precision.forward():
            value = loss()
        return value.detach(), _count_terms(value)

    try:
        (ours, our_terms), (theirs, their_terms) = trial(first), trial(second)
        if may_grow and (their_terms > our_terms or any(map(_adds_to_a_loss, _own_code(model)))):
            return True
        rounding = max(
            FP32_TOLERANCE if precision.name == "fp32" else HALF_TOLERANCE, 4 * torch.finfo(theirs.dtype).eps
        )
        gap = (ours - theirs).abs()
        # Some GPU kernels, such as those of a mixture of experts, give another result each time.
        return bool(gap > rounding * ours.abs() and gap > 20 * (ours - trial(first)[0]).abs())
    except Exception as error:  # a model's own code may refuse in any way
        if is_out_of_memory(error):
            raise
        return False


def _count_terms(loss: Tensor) -> int:
    """Count the places in a loss's graph where a tensor becomes one number, as in a mean."""
    waiting: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen, terms = set(waiting), 0
    while waiting:
        for node, output in waiting.pop().next_functions:
            if node is None:
                continue
            joins_numbers = node.name() == "StackBackward0" and len(node._input_metadata[output].shape) == 1
            if math.prod(node._input_metadata[output].shape) != 1 and not joins_numbers:
                terms += 1
            elif node not in seen:
                seen.add(node)
                waiting.append(node)
    return terms


def _own_code(model: nn.Module) -> Iterator[ast.AST]:
    """Yield the code that comes with a checkpoint, for each of its classes that is a whole model."""
    classes = {
        base
        for module in model.modules()
        if hasattr(module, "save_pretrained")
        for base in type(module).__mro__
    }
    for each in classes:
        if each.__module__.partition(".")[0] not in LIBRARIES:
            with contextlib.suppress(OSError, TypeError, SyntaxError):  # it has no source
                yield ast.parse(textwrap.dedent(inspect.getsource(each)))


def _adds_to_a_loss(code: ast.AST) -> bool:
    """Return whether code has a sum such as `loss += term`, which a branch may pass by until later."""
    for node in ast.walk(code):
        total = node.value if isinstance(node, ast.Assign) else node
        if isinstance(total, ast.AugAssign | ast.BinOp) and isinstance(total.op, ast.Add | ast.Sub):
            sides = [total.target] if isinstance(total, ast.AugAssign) else [total.left, total.right]
            sides += getattr(node, "targets", [])
            if any(re.fullmatch(r"""[\w.\['"]*loss['"\]]*""", ast.unparse(side)) for side in sides):
                return True
    return False
