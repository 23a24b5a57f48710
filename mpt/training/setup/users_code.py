"""What a run says about users' models, steps and data sets where it cannot give a plain loop's result."""

import functools
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from mpt.config import Config, Target
from mpt.object_state import TOO_LARGE, ObjectState, has_own_memory
from mpt.runs import units
from mpt.runs.events import Note

listed = functools.partial(units.listed, most=3)


def runs_users_code(config: Config) -> bool:
    """Whether a training pass runs anything but mpt's own tasks on mpt's own or transformers' models."""
    own = config.model.target, config.step, config.data.collate, config.batch_loss
    return any(own) or isinstance(config.loss, Target)


def start_training_mode(config: Config, model: nn.Module) -> list[Note]:
    """Call `model.train()`, but leave in eval mode any part that the user's target put there."""
    kept = dict(_evaluating_parts(model, "")) if config.model.target and model.training else {}
    was_evaluating = config.model.target and not model.training and not hasattr(model, "from_pretrained")
    modes = {module: module.training for part in kept.values() for module in part.modules()}
    model.train()
    for module, training in modes.items():
        module.training = training
    if was_evaluating:
        message = "model.target returned a model in eval mode. It is trained in training mode."
    elif kept:
        message = f"model.target left {listed(list(kept))} in eval mode, and so it stays during training."
    else:
        return []
    return [Note(severity="warning" if was_evaluating else "info", code="eval-mode", message=message)]


def _evaluating_parts(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if child.training:
            yield from _evaluating_parts(child, f"{prefix}{name}.")
        # from_pretrained gives eval mode unasked, which nobody wants of weights that they train.
        elif not (_is_pretrained(child) and any(p.requires_grad for p in child.parameters())):
            yield prefix + name, child


def _is_pretrained(module: nn.Module) -> bool:
    return any(
        hasattr(each, "from_pretrained") and not isinstance(each, nn.Embedding | nn.EmbeddingBag)
        for each in module.modules()
    )


def model_notes(config: Config, model: nn.Module, functions: Mapping[str, object]) -> list[Note]:
    """Call it on the model as its target returned it. `functions` are the step and the losses."""
    state, said = ObjectState({"model": model} if config.model.target else {}), {}
    beside = ObjectState(functions, apart_from=model)
    own_losses = [name for name, function in functions.items() if isinstance(function, nn.Module)]
    if idle := [
        n for n, p in beside.parameters.items() if p.requires_grad and n.partition(".")[0] in own_losses
    ]:
        said["outside-weights"] = (
            f"{listed(idle)} is not trained, since it is not in the model. Move it there."
        )
    if views := _views_of_weights(state):
        said["weight-views"] = (
            f"{listed(views)} shares its memory with a trainable weight, and will not follow it, since mpt "
            "moves the weights. Tie weights by assigning one Parameter to both, and take views in forward."
        )
    if iterators := [
        name for name, value in (state.opaque | beside.opaque).items() if isinstance(value, Iterator)
    ]:
        said["iterator"] = (
            f"{listed(iterators)} is an iterator. mpt runs trial passes before training, and cannot put back "
            "what they take from it."
        )
    return [Note(severity="warning", code=code, message=message) for code, message in said.items()]


def data_notes(moving: Sequence[str], copies: int) -> list[Note]:
    """`moving` is the state that every fetch changes, and `copies` how many processes fetch."""
    if written := [name.removesuffix(TOO_LARGE) for name in moving if name.endswith(TOO_LARGE)]:
        message = (
            f"Reading a sample writes to {listed(written)} in place, and mpt reads some samples for trials "
            "before training. Copy the sample before you change it."
        )
    elif moving and copies > 1:
        message = (
            f"Reading a sample changes {listed(moving)}. Each of {copies} processes has its own copy, so "
            "the samples differ from one process's, and a generator repeats its draws. Derive a sample from "
            "its index alone, and draw from torch's, NumPy's or Python's global generator, which mpt seeds."
        )
    else:
        return []
    return [Note(severity="warning", code="dataset-state", message=message)]


def _views_of_weights(state: ObjectState) -> list[str]:
    """The tensors that overlap a trainable weight. Weights may lie side by side in one storage."""
    tensors = {
        name: tensor
        for name, tensor in (state.parameters | state.tensors).items()
        if has_own_memory(tensor) and tensor.layout == torch.strided and tensor.numel()
    }
    trainable = {name for name, parameter in state.parameters.items() if parameter.requires_grad}
    views, holder, end = [], "", 0
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].data_ptr()):
        if tensor.data_ptr() < end and {name, holder} & trainable:
            views.append(name if holder in trainable else holder)
        if _end(tensor) > end:
            holder, end = name, _end(tensor)
    return views


def _end(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize
