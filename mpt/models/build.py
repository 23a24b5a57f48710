"""From the config's `model` section to a module on the CPU."""

from typing import Any

from torch import nn

from mpt.config import Config, Target
from mpt.config.globs import select
from mpt.config.targets import call_target
from mpt.data.batches import outline
from mpt.data.pretrained import Pretrained
from mpt.data.seeding import seed_like_a_script
from mpt.errors import InputError
from mpt.models.builtin import build_builtin
from mpt.models.hf import load_hf
from mpt.models.init_from import start_from
from mpt.models.spec import BuiltModel, ModelSpec
from mpt.models.target import finish_own, starts_base


def build_own(config: Config, spec: ModelSpec) -> nn.Module:
    """The model of `model.target` or `model.name`."""
    settings = config.model
    if settings.target is None:
        return build_builtin(config, spec.args)
    return call_target(Target(target=settings.target, args=settings.args), "model")


def build_from_spec(
    config: Config, spec: ModelSpec, pretrained: Pretrained | None, as_stored: bool = False
) -> BuiltModel:
    """The model that training starts from."""
    settings = config.model
    seed_like_a_script(config.seed)
    if pretrained is not None:
        built = load_hf(settings, spec, pretrained, as_stored)
    else:
        _refuse_unsupported(module := build_own(config, spec))
        built = finish_own(module, settings, spec)
    check_and_freeze(built.module, settings.freeze)
    if built.adapter_only and settings.freeze:
        built.pinned = False  # an adapter that is frozen is not on the hub
    if settings.init_from is not None and not starts_base(settings):
        loaded, notes = start_from(built.module, settings.init_from, built.adapter_only, as_stored)
        built.notes += notes
        trainable = {n for n, p in built.module.named_parameters(remove_duplicate=False) if p.requires_grad}
        built.pinned &= loaded <= trainable | {name for name, _ in built.module.named_buffers()}
    return built


def check_and_freeze(module: Any, freeze: list[str]) -> None:
    """Refuse a model that mpt cannot train, and freeze the parameters that match the globs."""
    _refuse_unsupported(module)
    _freeze(module, freeze)


def _refuse_unsupported(module: Any) -> None:
    if not isinstance(module, nn.Module):
        raise InputError(f"model: the target must return an nn.Module, but it returned {outline(module)}.")
    for name, child in module.named_modules():
        if isinstance(child, nn.SyncBatchNorm):
            raise InputError(
                f'model: "{name}" is a SyncBatchNorm, which needs every worker in every pass, and mpt\'s '
                "workers take different numbers of passes. Use BatchNorm or GroupNorm."
            )
        if isinstance(child, nn.DataParallel | nn.parallel.DistributedDataParallel):
            raise InputError(
                f"model: return the module without {type(child).__name__}. mpt spreads the work."
            )
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise InputError(f'model: "{name}" has no shape yet. Call the model once before you return it.')


def _freeze(module: nn.Module, globs: list[str]) -> None:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for name in select(globs, parameters, "model.freeze"):
        parameters[name].requires_grad = False
    if not any(parameter.requires_grad for parameter in parameters.values()):
        reason = "every parameter is frozen" if parameters else "it has no parameters"
        raise InputError(f"model: there is nothing to train: {reason}.")
