"""Running a deep model with one block of each kind, so that a check costs the same at any depth."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor, nn

from mpt.precision.replay import is_streamed


@contextlib.contextmanager
def one_block_of_each_kind(model: Any) -> Iterator[int]:
    """Take each block that is like an earlier one out of a Hugging Face model, and yield how many went.

    The last block stays. So does one with hooks, which may rely on its call, or without weights.
    """
    settings = model.config.get_text_config()
    depth, taken = getattr(settings, "num_hidden_layers", None), 0
    per_block = [each for each in vars(settings).values() if isinstance(each, list) and len(each) == depth]
    with contextlib.ExitStack() as undo:
        for blocks in [m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == depth]:
            firsts: dict[Hashable, list[Any]] = {}
            for index, block in enumerate(list(blocks)[:-1]):
                if next(block.parameters(), None) is None or (structure := _structure(block)) is None:
                    continue
                kind = structure, repr([each[index] for each in per_block])
                if kind not in firsts:
                    firsts[kind] = extras = list[Any]()
                    undo.enter_context(block.register_forward_hook(_noting_extras(extras)))
                else:
                    blocks[index], taken = _Skipped(block, firsts[kind]), taken + 1
                    undo.callback(blocks.__setitem__, index, block)
        yield taken


def _structure(block: nn.Module) -> Hashable | None:
    """Return a block's classes, settings and shapes, or None if it has hooks."""
    parts: list[Any] = []
    for name, module in block.named_modules():
        streamers = module is block and any(
            map(is_streamed, block.parameters())
        )  # which has one hook of each kind
        if max(len(module._forward_hooks), len(module._forward_pre_hooks)) > streamers:
            return None
        parts += [name, type(module), "forward" in vars(module)]
        for key, value in vars(module).items():
            if isinstance(value, int | float | str | None) and not key.endswith(("_idx", "_id", "_number")):
                parts += [key, value]
        parts += [
            (w.shape, w.dtype, w.device, w.requires_grad)
            for w in module._parameters.values()
            if w is not None
        ]
    return tuple(parts)


def _noting_extras(extras: list[Any]) -> Any:
    """Return a hook that keeps in `extras` what a block returns after its hidden states, if it is a tuple."""

    def note(_: nn.Module, __: Any, output: Any) -> None:
        extras[:] = [] if isinstance(output, Tensor) else [tuple(output[1:])]

    return note


class _Skipped(nn.Module):
    """Passes the hidden states on, in the form in which the first block of its kind returned them."""

    def __init__(self, block: nn.Module, extras: list[Any]) -> None:
        super().__init__()
        # In a closure, where nothing that walks the model finds the block.
        self._attribute = lambda name: getattr(block, name)
        self._extras = extras

    def __getattr__(self, name: str) -> Any:
        """A model may ask a block for its settings, such as its kind of attention."""
        if name.startswith("_") or isinstance(value := self._attribute(name), nn.Module):
            raise AttributeError(name)
        return value

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Any:
        return (hidden_states, *self._extras[0]) if self._extras else hidden_states
