"""A model's `state_dict` as it is saved: trainable weights from their masters, and the rest beside them."""

import base64
import contextlib
import math

import torch
from torch import Tensor, nn

from mpt.checkpoint.tensors import Tensors, widened
from mpt.distributed.group import Group
from mpt.distributed.serialization import deserialize, serialize
from mpt.runs.events import Note


def saved_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The state dict's own tensors, so that tied names can be told by identity."""
    return {
        name: value for name, value in module.state_dict(keep_vars=True).items() if isinstance(value, Tensor)
    }


def frozen_weights(module: nn.Module) -> dict[str, Tensor]:
    tensors = saved_tensors(module)
    return {name: t for name, t in tensors.items() if isinstance(t, nn.Parameter) and not t.requires_grad}


def extra_state(model: nn.Module) -> dict[str, str]:
    """Return as text, by module, what `get_extra_state` gives that is plain data but no single tensor."""
    found = {}
    for name, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            with contextlib.suppress(TypeError):  # the run has warned of it
                if not isinstance(value := module.get_extra_state(), Tensor):
                    found[name] = base64.b64encode(serialize(value)).decode()
    return found


def load_extra_state(model: nn.Module, saved: dict[str, str]) -> None:
    """Give the modules what `extra_state` took from them."""
    for name, module in model.named_modules():
        if name in saved and type(module).set_extra_state is not nn.Module.set_extra_state:
            module.set_extra_state(deserialize(base64.b64decode(saved[name])))


def extra_state_entries(saved: dict[str, str]) -> dict[str, object]:
    """Return what `extra_state` took from the modules, under its names in a `state_dict`."""
    return {
        f"{name}._extra_state".removeprefix("."): deserialize(base64.b64decode(text))
        for name, text in saved.items()
    }


class SavedWeights:
    """Leaves frozen weights out, unless the user's step changes them, as it does a teacher's."""

    def __init__(self, module: nn.Module, watches_frozen: bool) -> None:
        self.changed_frozen: set[str] = set()
        self._module = module
        self._unlike: set[str] = set()
        self._frozen = {name for name, weight in module.named_parameters() if not weight.requires_grad}
        self._marks = self._mark_frozen() if watches_frozen else {}

    def complete(self, trainable: Tensors) -> Tensors:
        """Add buffers, changed frozen weights, and each other name of a tied weight."""
        by_identity = {id(p): trainable[n] for n, p in self._module.named_parameters() if n in trainable}
        return {
            name: by_identity[id(tensor)] if id(tensor) in by_identity else widened(tensor)
            for name, tensor in saved_tensors(self._module).items()
            if id(tensor) in by_identity
            or name in self.changed_frozen
            or not isinstance(tensor, nn.Parameter)
        }

    def find_changed_frozen(self) -> list[Note]:
        marks = self._mark_frozen() if self._marks else {}
        new = sorted(
            {name for name, mark in marks.items() if mark != self._marks.get(name, mark)}
            - self.changed_frozen
        )
        if not new:
            return []
        self.changed_frozen.update(new)
        message = (
            f"The step changes {len(new)} weights that have no gradient, such as {new[0]}. Each worker "
            "keeps its own, in its own precision unless precision.fp32_modules names them. "
            "Rank 0's are saved."
        )
        return [Note(severity="warning", code="frozen-moved", message=message)]

    def find_unfrozen(self) -> list[Note]:
        new = [
            n for n, weight in self._module.named_parameters() if weight.requires_grad and n in self._frozen
        ]
        if not new:
            return []
        self._frozen.difference_update(new)
        message = (
            f"Your code has unfrozen {len(new)} weights, such as {new[0]}, but they are not trained: the "
            "optimizer holds only those that were trainable at the start. Return them trainable, and freeze "
            "them in the first steps."
        )
        return [Note(severity="warning", code="unfrozen", message=message)]

    def find_unlike_buffers(self, group: Group) -> list[Note]:
        """The workers average only the buffers that the first pass changes. All workers call it alike."""
        if group.size == 1:
            return []
        buffers = {n: t for n, t in saved_tensors(self._module).items() if not isinstance(t, nn.Parameter)}
        own = {(n, t.shape): t.detach().abs().sum(dtype=torch.float32).item() for n, t in buffers.items()}
        first, *others = group.gather({key: size for key, size in own.items() if math.isfinite(size)})
        unlike = {
            key[0]
            for other in others
            for key in first.keys() & other.keys()
            if not math.isclose(first[key], other[key], rel_tol=1e-4)
        }
        if not (new := sorted(unlike - self._unlike)):
            return []
        self._unlike.update(new)
        message = (
            f"The workers hold different values in {len(new)} buffers, such as {new[0]}, so the result is "
            "not one device's. They average only those that change in the first pass. Rank 0's are saved."
        )
        return [Note(severity="warning", code="unlike-buffers", message=message)]

    def _mark_frozen(self) -> dict[str, str]:
        # As text, so that NaN equals itself.
        frozen = frozen_weights(self._module)
        return {name: repr(t.detach().sum(dtype=torch.float32).item()) for name, t in frozen.items()}
