"""Starting from saved weights."""

from pathlib import Path

import torch
from torch import Tensor, nn

from mpt.checkpoint.weights import load_weights
from mpt.errors import InputError
from mpt.models.mapped import releasing_files
from mpt.runs.events import Note
from mpt.runs.units import listed

WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # left by DistributedDataParallel and torch.compile


def start_from(
    module: nn.Module, path: Path, adapter_only: bool, as_stored: bool = False
) -> tuple[set[str], list[Note]]:
    """Load what fits by name and shape, so that a new head is allowed. Returns the names loaded.

    `as_stored` says that the module may be in a half type, which must not round what is loaded.
    """
    if not path.exists():
        raise InputError(f"model.init_from: there is no {path}.")
    own = module.state_dict(keep_vars=True)
    saved = {_unwrapped(name, own): tensor for name, tensor in load_weights(path).items()}
    fitting = {
        name: tensor for name, tensor in saved.items() if name in own and own[name].shape == tensor.shape
    }
    if not fitting:
        raise InputError(
            f"model.init_from: nothing in {path} fits the model by name and shape. "
            f"It has {listed(list(saved))}; the model has {listed(list(own))}."
        )
    for tensor in (own[name] for name in fitting if as_stored and own[name].is_floating_point()):
        tensor.data = torch.empty_like(tensor, dtype=torch.float32)
    with releasing_files(fitting.values()):
        module.load_state_dict(fitting, strict=False)
    loaded = {id(own[name]) for name in fitting}  # a tied weight may be saved under any one of its names
    fresh = [n for n, t in own.items() if id(t) not in loaded and (t.requires_grad or not adapter_only)]
    remarks = {
        "have another shape, and start fresh": [name for name in fresh if name in saved],
        "are missing, and start fresh": [name for name in fresh if name not in saved],
        "have no place in the model": [name for name in saved if name not in own],
    }
    notes = [
        Note(
            severity="warning",
            code="init-from",
            message=f"model.init_from: these tensors of {path.name} {remark}: {listed(names)}.",
        )
        for remark, names in remarks.items()
        if names
    ]
    return set(fitting), notes


def _unwrapped(name: str, own: dict[str, Tensor]) -> str:
    while name not in own and name.startswith(WRAPPER_PREFIXES):
        name = name.partition(".")[2]
    return name
