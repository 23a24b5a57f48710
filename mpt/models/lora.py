"""Low-rank adapters, through peft."""

import contextlib
import dataclasses
import difflib
import fnmatch
import functools
import logging
import re
import sys
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mpt.config import Lora
from mpt.config.globs import select
from mpt.errors import InputError
from mpt.extras import require
from mpt.models.tokens import prepare_token_layers, reaches_tables, trainable_indices
from mpt.precision.emulation import HALVES
from mpt.runs.units import listed

RANK, ALPHA = 8, 16.0
FUSED = "gate_up_proj"
_HELD = {FUSED: ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}  # by a stacked weight
HEADS = ("classifier", "score")  # transformers' names for the layer that scores the classes
_UNSUPPORTED = {  # arguments of peft's LoraConfig, each with the reason
    "alora_invocation_tokens": "such an adapter cannot be merged, and its samples cannot be joined",
    "layer_replication": "it changes the model's blocks",
    "arrow_config": "it routes among adapters that are already trained",
    "megatron_config": "the model is not Megatron's",
    "use_qalora": "it is for models in GPTQ",
    "inference_mode": "the adapter would not train",
}
_OTHER_SETTINGS = "Remove the key. For other settings, merge that adapter and name the result in model.hf."
_STARTS_FROM_DATA = ("eva", "corda", "astra", "lora_ga")  # values of init_lora_weights

# peft imports bitsandbytes if it is installed, which on some CPUs then warns of a kernel for inference.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


def is_transformers_model(model: nn.Module) -> bool:
    return "transformers" in sys.modules and isinstance(model, sys.modules["transformers"].PreTrainedModel)


def add_lora(
    model: Any,
    lora: Lora | None,
    task_type: str | None,
    fresh: list[str],
    revision: str | None,
    start: Path | None = None,
    tokens: Sequence[int] = (),
    stop_token: int | None = None,
) -> Any:
    """Put a new adapter on the model, or one like that whose adapter_config.json is `start`.

    `fresh` names the weights that the pretrained model lacked. They train with the adapter, as do the rows
    of `tokens`, and those of `stop_token` unless the adapter has another way to the embedding or the head.
    """
    peft, lora = require("peft", "hf", "model.lora"), lora or Lora()
    whole = _trained_in_full(model, lora, task_type, fresh)
    known = [field.name for field in dataclasses.fields(peft.LoraConfig) if field.init]
    for name in (each for each in lora.args if each not in known):
        hint = "".join(f' Did you mean "{each}"?' for each in difflib.get_close_matches(name, known, 1))
        raise InputError(f'model.lora.args: peft\'s LoraConfig has no argument "{name}".{hint}')
    _refuse_unsupported(lora.args, "model.lora.args")
    settings = _continued_settings(start, lora, whole) if start else _new_settings(model, lora, whole)
    wanted = _targets(model, lora, whole) if start and lora.targets else None
    settings.task_type = task_type
    if isinstance(rows := settings.trainable_token_indices, dict):  # another task may have no head for tokens
        settings.trainable_token_indices = {
            k: v for k, v in rows.items() if reaches_tables(model, [k])
        } or None
    if tokens or stop_token is not None:
        whole, targets = settings.modules_to_save or [], settings.target_modules
        if isinstance(targets, str):
            targets = [name for name, _ in model.named_modules() if re.fullmatch(targets, name)]
        if stop_token is not None and not reaches_tables(model, [*whole, *targets]):
            tokens = [*tokens, stop_token]
        earlier = settings.trainable_token_indices
        settings.trainable_token_indices = trainable_indices(model, tokens, whole, targets, earlier)
    adapted = _wrap(model, settings, revision)
    if wanted is not None:
        names = set(wanted.replace("\\", "").split("|") if isinstance(wanted, str) else wanted)
        if unlike := sorted(set(_in_chosen_layers(names, vars(settings))) ^ {*adapted.targeted_module_names}):
            raise InputError(
                "model.lora.targets differs from the targets of the adapter that the run starts from, in "
                f"{listed(unlike)}. {_OTHER_SETTINGS}"
            )
    return adapted


def restore_lora(model: nn.Module, lora: Lora | None, file: Path, revision: str | None) -> Any:
    """Return the model with the adapter that a run's adapter_config.json describes, without its weights."""
    settings = _read_settings(file, lora or Lora())
    settings.lora_alpha = (lora and lora.alpha) or settings.lora_alpha
    return _wrap(model, settings, revision)


def language_modules(model: Any) -> set[nn.Module]:
    """Return the modules that text passes through: all of them, unless the model is multimodal."""
    if not is_transformers_model(model) or model.config.is_encoder_decoder or not model.can_generate():
        return set(model.modules())
    if model.config.get_text_config() is model.config:
        return set(model.modules())
    parts = (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings())
    return {module for part in parts if part is not None for module in part.modules()}


def _read_settings(file: Path, lora: Lora) -> Any:
    peft = require("peft", "hf", "loading an adapter")
    try:
        settings = peft.PeftConfig.from_pretrained(str(file.parent))
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{file} is not the config of a peft adapter: {error}") from None
    if not isinstance(settings, peft.LoraConfig):
        raise InputError(
            f"{file} describes a {settings.peft_type.value} adapter, and mpt trains LoRA only. "
            "Merge it with peft, and name the result in model.hf."
        )
    settings.inference_mode, settings.base_model_name_or_path = False, None
    _refuse_unsupported(vars(settings) | {"init_lora_weights": None}, str(file))
    settings.lora_dropout = settings.lora_dropout if lora.dropout is None else lora.dropout
    return settings


def _new_settings(model: Any, lora: Lora, whole: list[str]) -> Any:
    import peft

    rank, alpha, args = lora.rank or RANK, lora.alpha or ALPHA, dict(lora.args)
    (experts, fused), targets = _expert_targets(model, lora), _targets(model, lora, whole)
    try:
        for key, size in (("rank_pattern", rank), ("alpha_pattern", alpha)):
            # As in peft, a weight that holds two projections gets both their ranks, at the same scale.
            args[key] = (args.get(key) or {}) | {rf".*\.{name}": 2 * size for name in fused}
        return peft.LoraConfig(
            r=rank,
            lora_alpha=alpha,
            lora_dropout=lora.dropout or 0.0,
            target_modules=targets if isinstance(targets, str) else _in_chosen_layers(targets, args),
            modules_to_save=whole or None,
            **{"target_parameters": _in_chosen_layers(experts, args) or None} | args,
        )
    except (ValueError, TypeError, ImportError) as error:
        raise InputError(f"model.lora.args: {error}") from None


def _continued_settings(file: Path, lora: Lora, whole: list[str]) -> Any:
    """The settings of an adapter give its weights their meaning, so the config may only repeat them."""
    settings = _read_settings(file, lora)
    pairs: dict[str, tuple[Any, Any]]
    pairs = {"rank": (lora.rank, settings.r), "alpha": (lora.alpha, settings.lora_alpha)}
    pairs |= {f"args.{name}": (given, getattr(settings, name)) for name, given in lora.args.items()}
    for key, (given, own) in pairs.items():
        same = set(given) == own if isinstance(own, set) and isinstance(given, list) else given == own
        if given is not None and not same:
            given, own = (f"{each:g}" if isinstance(each, float) else each for each in (given, own))
            raise InputError(
                f"model.lora.{key} is {given}, but the adapter that the run starts from has {own}. "
                + _OTHER_SETTINGS
            )
    settings.modules_to_save = outermost({*(settings.modules_to_save or ()), *whole}) or None
    return settings


def _refuse_unsupported(args: dict[str, Any], place: str) -> None:
    for name, reason in _UNSUPPORTED.items():
        if args.get(name):
            raise InputError(f"{place}: mpt cannot train with {name}, since {reason}.")
    if (method := args.get("init_lora_weights")) in _STARTS_FROM_DATA:
        raise InputError(
            f"{place}: init_lora_weights: {method} needs a pass over the data before training. Make the "
            "adapter with peft, and name it in model.init_from."
        )


def _in_chosen_layers(names: Any, args: dict[str, Any]) -> list[str]:
    """Apply peft's `layers_to_transform`, which peft itself leaves out for a module that is named in full."""
    if (chosen := args.get("layers_to_transform")) in (None, []):
        return list(names)
    numbers = set(map(str, chosen if isinstance(chosen, list) else [chosen]))
    return [name for name in names if next(filter(str.isdigit, name.split(".")), None) in (None, *numbers)]


def _wrap(model: nn.Module, settings: Any, revision: str | None) -> Any:
    import peft

    if any(isinstance(module, nn.TransformerEncoderLayer) for module in model.modules()):
        # In eval mode its fused kernel reads the layers' weights, and would pass their adapters by.
        torch.backends.mha.set_fastpath_enabled(False)
    method = settings.init_lora_weights
    if next(model.parameters()).is_meta:  # PiSSA and its like read the base, and change it
        settings.init_lora_weights = True
    try:
        with warnings.catch_warnings(), _keeping_drawn_values():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it for each layer
            adapted = peft.get_peft_model(model, settings, revision=revision)
    except ValueError as error:
        raise InputError(f"model.lora: {error}") from None
    adapted.active_peft_config.init_lora_weights = method
    prepare_token_layers(adapted)
    if _expert_weights(model):
        # peft shortens the names, and on loading would take a short one to mean the experts too.
        adapted.active_peft_config.target_modules = set(adapted.targeted_module_names)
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
    # peft adds a classifier's head itself, and neither trains nor loads it if a part of it is named too.
    if task_type in (None, "SEQ_CLS", "TOKEN_CLS") and is_transformers_model(model):
        names |= set(HEADS) & set(modules)
    return outermost(names)


def outermost(names: Collection[str]) -> list[str]:
    """Return the names of modules that lie inside none of the others."""
    return sorted(name for name in names if not _inside(name, set(names) - {name}))


def _targets(model: Any, lora: Lora, whole: list[str]) -> list[str] | str:
    """Return the names of the modules to adapt. For a user's model they are joined into a pattern."""
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL_TARGETS

    every_linear, text = lora.targets == ["all-linear"], language_modules(model)
    modules = {n: m for n, m in model.named_modules() if n and m in text and not _inside(n, whole)}
    if lora.targets and not every_linear:
        names: list[str] = []
        for target in lora.targets:
            try:
                found = _select([target], model, "model.lora.targets")
            except InputError:
                if not _experts_named(model, target):
                    raise
                continue
            # A name that the language model has does not also mean the vision tower's.
            names += [name for name in found if name in modules] or found
        return names if is_transformers_model(model) else "|".join(map(re.escape, names))
    convolutions = [name for name, module in modules.items() if _is_plain_convolution(module)]
    if is_transformers_model(model):
        if convolutions and not every_linear and not any(isinstance(m, nn.Linear) for m in modules.values()):
            return convolutions
        usual = None if every_linear else USUAL_TARGETS.get(model.config.model_type)
        if isinstance(usual, str) or (usual and len(text) == len(list(model.modules()))):
            return usual
        head = model.get_output_embeddings()
        return [
            name
            for name, module in modules.items()
            if (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D")
            and module is not head
            and _takes_adapter(model, name)
            and not _inside(name, HEADS)
            and (not usual or name.rpartition(".")[2] in usual)
        ]
    # MultiheadAttention never calls its out_proj, so the adapter goes on the whole.
    attentions = [name for name, module in modules.items() if isinstance(module, nn.MultiheadAttention)]
    linears = [
        n for n, module in modules.items() if isinstance(module, nn.Linear) and not _inside(n, attentions)
    ]
    if not (names := attentions + linears + ([] if every_linear else convolutions)):
        raise InputError("model.lora: the model holds no linear layer or convolution to put an adapter on.")
    return "|".join(map(re.escape, names))


def _takes_adapter(model: nn.Module, name: str) -> bool:
    """Some routers are linear layers that return a tuple, and Mamba reads two weights without a call."""
    parent, _, own = name.rpartition(".")
    if type(mixer := model.get_submodule(parent)).__name__.endswith("Mixer") and hasattr(mixer, "A_log"):
        return own not in ("out_proj", "dt_proj")
    return not type(model.get_submodule(name)).__name__.endswith("Router")


def _expert_weights(model: nn.Module) -> list[str]:
    """A mixture of experts stacks each projection of all its experts in one weight, which is no module."""
    return [name for name, weight in model.named_parameters() if weight.ndim == 3 and "experts" in name]


def _experts_named(model: nn.Module, target: str) -> list[str]:
    """Return the stacked weights that hold the projection `target`."""
    glob = target if "*" in target else f"*{target}" if "." in target else f"*.{target}"
    return [
        name
        for name in _expert_weights(model)
        for parent, _, own in [name.rpartition(".")]
        if any(fnmatch.fnmatchcase(f"{parent}.{each}", glob) for each in (own, *_HELD.get(own, ())))
    ]


def _expert_targets(model: Any, lora: Lora) -> tuple[list[str], list[str]]:
    """Return the stacked weights to adapt, and the last names of those that hold two projections."""
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL_TARGETS

    if not is_transformers_model(model):
        return [], []
    if lora.targets == ["all-linear"] or not (lora.targets or model.config.model_type in USUAL_TARGETS):
        names = _expert_weights(model)
    else:
        names = sorted({name for target in lora.targets for name in _experts_named(model, target)})
    return names, [FUSED] if any(name.endswith(FUSED) for name in names) else []


def _select(given: list[str], model: nn.Module, key: str) -> list[str]:
    """As in peft, a bare name such as q_proj means every module of that name."""
    names = [name for name, _ in model.named_modules()]
    return select([glob if glob in names or "*" in glob else f"*.{glob}" for glob in given], names, key)


def _inside(name: str, parents: Any) -> bool:
    return any(f"{name}.".startswith(f"{parent}.") for parent in parents)


def _is_plain_convolution(module: nn.Module) -> bool:
    return isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d) and module.groups == 1
