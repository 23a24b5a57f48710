"""Sizing the built-in models to the data."""

import inspect
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from mpt.config import Config
from mpt.config.section import did_you_mean
from mpt.data.batches import input_and_target, outline
from mpt.data.source import Source, spread
from mpt.errors import InputError
from mpt.models.cnn import CNN
from mpt.models.gpt import GPT
from mpt.models.mlp import MLP

MODELS: dict[str, type[nn.Module]] = {"mlp": MLP, "cnn": CNN, "gpt": GPT}
SAMPLES_SCANNED = 2048  # for the largest class or token, where the data is not in memory


def build_builtin(config: Config, sizes: dict[str, Any]) -> nn.Module:
    name, args = str(config.model.name), config.model.args
    known = list(inspect.signature(MODELS[name]).parameters)
    for key, value in args.items():
        if key not in known:
            advice = did_you_mean(key, known) or f"; it has {', '.join(known)}"
            raise InputError(f'model.args: the built-in {name} has no "{key}"{advice}')
        if key not in ("dropout", "shape") and (type(value) is not int or value < (key != "depth")):
            raise InputError(f"model.args.{key}: expected a positive whole number, got {value!r}")
    try:
        return MODELS[name](**sizes | args)
    except (TypeError, ValueError) as error:
        raise InputError(f"model.args: {error}") from None


def sizes_from_data(config: Config, sources: Sequence[Source], classes: list[str] | None) -> dict[str, Any]:
    """The arguments of a built-in model that follow from samples of (input, target)."""
    if config.model.name == "gpt":
        return _gpt_sizes(sources, config.model.args)
    return _feed_forward_sizes(str(config.model.name), config, sources, classes)


def _gpt_sizes(sources: Sequence[Source], args: dict[str, Any]) -> dict[str, Any]:
    vocabulary = context = 0
    for inputs, targets in _scan(sources):
        if inputs.ndim != 2 or inputs.is_floating_point() or targets.shape != inputs.shape:
            raise InputError(
                "the built-in gpt needs text, or samples of (tokens, next tokens). "
                f"A batch holds {outline(inputs)} and {outline(targets)}."
            )
        vocabulary = max(vocabulary, int(inputs.max()) + 1, int(targets.max()) + 1)
        context = max(context, inputs.shape[1])
        if "vocabulary" in args and "context" in args:
            break
    return {"vocabulary": vocabulary, "context": context}


def _feed_forward_sizes(
    name: str, config: Config, sources: Sequence[Source], classes: list[str] | None
) -> dict[str, Any]:
    inputs, targets = next(_scan(sources))
    shape = tuple(inputs.shape[1:])
    if "outputs" in config.model.args:
        outputs = config.model.args["outputs"]
    elif classes is not None and config.loss not in ("mse", "l1", "bce"):
        outputs = len(classes)
    elif targets.is_floating_point() or config.loss in ("mse", "l1", "bce"):
        outputs = math.prod(targets.shape[1:])
    else:
        outputs = max(int(labels.max()) for _, labels in _scan(sources)) + 1
    if name == "mlp":
        return {"inputs": math.prod(shape), "outputs": outputs}
    if len(shape) not in (2, 3) and "shape" not in config.model.args:
        raise InputError(
            f"the built-in cnn needs images of (channels, height, width), but a sample's shape is {shape}. "
            "Use model.name: mlp, or give model.args.shape."
        )
    return {"shape": (1, *shape)[-3:], "outputs": outputs}


def _scan(sources: Sequence[Source]) -> Iterator[tuple[Tensor, Tensor]]:
    for source in sources:
        for indices in _chunks(source):
            inputs, targets = input_and_target(source.fetch(indices, 0))
            if not isinstance(inputs, Tensor) or not isinstance(targets, Tensor):
                raise InputError(
                    f"a built-in model needs tensors, but a batch holds "
                    f"{outline(inputs)} and {outline(targets)}."
                )
            yield inputs, targets


def _chunks(source: Source) -> list[np.ndarray]:
    if source.size is None:
        indices = np.arange(SAMPLES_SCANNED)
    else:
        indices = np.arange(source.size) if source.in_memory else spread(source.size, SAMPLES_SCANNED)
    return np.array_split(indices, math.ceil(len(indices) / 128))
