"""Sizing the built-in models to the data."""

import inspect
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

from mpt.config import Config
from mpt.config.section import did_you_mean
from mpt.data.batches import outline
from mpt.data.build import Data
from mpt.data.source import Source, spread
from mpt.errors import InputError
from mpt.models.cnn import CNN
from mpt.models.gpt import GPT
from mpt.models.mlp import MLP
from mpt.tasks.losses import input_and_target

MODELS: dict[str, type[nn.Module]] = {"mlp": MLP, "cnn": CNN, "gpt": GPT}
SAMPLES_SCANNED = 2048  # for the largest class or token, where the data is not in memory


def build_builtin(config: Config, data: Data) -> nn.Module:
    name, args = str(config.model.name), config.model.args
    known = list(inspect.signature(MODELS[name]).parameters)
    for key, value in args.items():
        if key not in known:
            advice = did_you_mean(key, known) or f"; it has {', '.join(known)}"
            raise InputError(f'model.args: the built-in {name} has no "{key}"{advice}')
        if key not in ("dropout", "shape") and (type(value) is not int or value < (key != "depth")):
            raise InputError(f"model.args.{key}: expected a positive whole number, got {value!r}")
    sizes = _gpt_sizes(data, args) if name == "gpt" else _feed_forward_sizes(name, config, data)
    try:
        return MODELS[name](**sizes | args)
    except (TypeError, ValueError) as error:
        raise InputError(f"model.args: {error}") from None


def _gpt_sizes(data: Data, args: dict[str, Any]) -> dict[str, Any]:
    if data.vocabulary is not None:
        return {"vocabulary": data.vocabulary, "context": data.max_length}
    vocabulary = context = 0
    for inputs, targets in _scan(data):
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


def _feed_forward_sizes(name: str, config: Config, data: Data) -> dict[str, Any]:
    if data.vocabulary is not None:
        raise InputError(f"the built-in {name} cannot read text. Use model.name: gpt, or model.hf.")
    inputs, targets = next(_scan(data))
    shape = tuple(inputs.shape[1:])
    if "outputs" in config.model.args:
        outputs = config.model.args["outputs"]
    elif data.class_names is not None and config.loss not in ("mse", "l1", "bce"):
        outputs = len(data.class_names)
    elif targets.is_floating_point() or config.loss in ("mse", "l1", "bce"):
        outputs = math.prod(targets.shape[1:])
    else:
        outputs = max(int(labels.max()) for _, labels in _scan(data)) + 1
    if name == "mlp":
        return {"inputs": math.prod(shape), "outputs": outputs}
    if len(shape) not in (2, 3) and "shape" not in config.model.args:
        raise InputError(
            f"the built-in cnn needs images of (channels, height, width), but a sample's shape is {shape}. "
            "Use model.name: mlp, or give model.args.shape."
        )
    return {"shape": (1, *shape)[-3:], "outputs": outputs}


def _scan(data: Data) -> Iterator[tuple[Tensor, Tensor]]:
    for source in filter(None, (data.train, data.val)):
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
