"""Low-rank adapters, through peft."""

import contextlib
import functools
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mpt.config import Lora
from mpt.config.globs import select
from mpt.errors import InputError
from mpt.precision.emulation import HALVES

HEADS = ("classifier", "score")  # transformers' names for the layer that scores the classes

# peft imports bitsandbytes if it is installed, which on some CPUs then warns of a kernel for inference.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


def is_transformers_model(model: nn.Module) -> bool:
    return "transformers" in sys.modules and isinstance(model, sys.modules["transformers"].PreTrainedModel)


def add_lora(model: Any, lora: Lora, task_type: str | None, fresh: list[str], revision: str | None) -> Any:
    """`fresh` names the weights that the pretrained model lacked. They train with the adapter."""
    import peft

    whole = _trained_in_full(model, lora, task_type, fresh)
    settings = peft.LoraConfig(
        task_type=task_type,
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=_targets(model, lora, whole),
        modules_to_save=whole or None,
    )
    try:
        return _wrap(model, settings, revision)
    except ValueError as error:
        raise InputError(f"model.lora: {error}") from None


def restore_lora(model: nn.Module, folder: Path, revision: str | None = None) -> Any:
    """The model with the adapter whose config is in `folder`, and not yet with its weights."""
    import peft

    return _wrap(model, peft.LoraConfig.from_pretrained(str(folder)), revision)


def _wrap(model: nn.Module, settings: Any, revision: str | None) -> Any:
    import peft

    if any(isinstance(module, nn.TransformerEncoderLayer) for module in model.modules()):
        # In eval mode its fused kernel reads the layers' weights, and would pass their adapters by.
        torch.backends.mha.set_fastpath_enabled(False)
    with warnings.catch_warnings(), _keeping_drawn_values():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it for each layer
        adapted = peft.get_peft_model(model, settings, revision=revision)
    for module in adapted.modules():
        if isinstance(module, peft.tuners.lora.layer.MultiheadAttention):
            module.forward = functools.partial(_adapted_attention, module)
    return adapted


@contextlib.contextmanager
def _keeping_drawn_values() -> Iterator[None]:
    """peft draws an adapter in fp32, and on a half base it rounds it before it widens it again."""
    drawn: dict[tuple[nn.Module, str], torch.Tensor] = {}

    def record(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if parameter is not None and parameter.dtype == torch.float32 and not parameter.is_meta:
            drawn.setdefault((module, name), parameter.data)

    with nn.modules.module.register_module_parameter_registration_hook(record):
        yield
    for (module, name), values in drawn.items():
        now = module.get_parameter(name).detach()
        if not now.is_meta and any(torch.equal(now, values.to(half).to(now)) for half in HALVES):
            now.copy_(values)


def _adapted_attention(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """peft's forward writes to the frozen weights and replaces them, which mpt's replays cannot undo."""
    if layer.disable_adapters or layer.merged:
        return type(layer).forward(layer, *args, **kwargs)
    base, (adapter,) = layer.base_layer, layer.active_adapters
    weights = {
        name: weight + owner.get_delta_weight(adapter).to(weight.dtype)
        for name, weight, owner in (
            ("in_proj_weight", base.in_proj_weight, layer),
            ("out_proj.base_layer.weight", base.out_proj.weight, base.out_proj),
        )
    }
    return torch.func.functional_call(base, weights, args, kwargs)


def _trained_in_full(model: nn.Module, lora: Lora, task_type: str | None, fresh: list[str]) -> list[str]:
    modules = dict(model.named_modules())
    names = {name.rpartition(".")[0] for name in fresh}
    names |= set(_select(lora.modules_to_save, model, "model.lora.modules_to_save"))
    # Training moves a BatchNorm's statistics, and an adapter must carry all that has moved.
    names |= {name for name, module in modules.items() if isinstance(module, nn.modules.batchnorm._BatchNorm)}
    if task_type is None and is_transformers_model(model):
        names |= set(HEADS) & set(modules)
    return sorted(name for name in names if not _inside(name, names - {name}))


def _targets(model: Any, lora: Lora, whole: list[str]) -> list[str] | str:
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL_TARGETS

    every_linear = lora.targets == ["all-linear"]
    if lora.targets and not every_linear:
        names = _select(lora.targets, model, "model.lora.targets")
        return names if is_transformers_model(model) else "|".join(map(re.escape, names))
    modules = {name: module for name, module in model.named_modules() if name and not _inside(name, whole)}
    convolutions = [name for name, module in modules.items() if _is_plain_convolution(module)]
    if is_transformers_model(model):
        if convolutions and not every_linear and not any(isinstance(m, nn.Linear) for m in modules.values()):
            return convolutions
        return "all-linear" if every_linear else USUAL_TARGETS.get(model.config.model_type, "all-linear")
    # MultiheadAttention never calls its out_proj, so the adapter goes on the whole.
    attentions = [name for name, module in modules.items() if isinstance(module, nn.MultiheadAttention)]
    linears = [
        n for n, module in modules.items() if isinstance(module, nn.Linear) and not _inside(n, attentions)
    ]
    if not (names := attentions + linears + ([] if every_linear else convolutions)):
        raise InputError("model.lora: the model holds no linear layer or convolution to put an adapter on.")
    return "|".join(map(re.escape, names))


def _select(given: list[str], model: nn.Module, key: str) -> list[str]:
    """As in peft, a bare name such as q_proj means every module of that name."""
    names = [name for name, _ in model.named_modules()]
    return select([glob if glob in names or "*" in glob else f"*.{glob}" for glob in given], names, key)


def _inside(name: str, parents: Any) -> bool:
    return any(f"{name}.".startswith(f"{parent}.") for parent in parents)


def _is_plain_convolution(module: nn.Module) -> bool:
    return isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d) and module.groups == 1
