"""Building a config's model with its parameters on the meta device: no weights are drawn or downloaded."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from mpt.config import Config
from mpt.data.pretrained import Pretrained, quietly
from mpt.models.build import build_from_spec, check_and_freeze
from mpt.models.hf import auto_class
from mpt.models.lora import add_lora
from mpt.models.spec import ModelSpec


def build_on_meta(config: Config, spec: ModelSpec, pretrained: Pretrained | None) -> nn.Module:
    """The model's structure, unquantized. Of `model.hf` only config.json is read."""
    return (_from_hf_config(config, spec, pretrained) if pretrained else _own(config, spec)).train()


def _own(config: Config, spec: ModelSpec) -> nn.Module:
    config = config.model_copy(update={"model": config.model.model_copy(update={"init_from": None})})
    try:
        with _meta_parameters():
            return build_from_spec(config, spec, None).module
    except Exception:  # it reads its weights, or moves them, as it is built
        return build_from_spec(config, spec, None).module


def _from_hf_config(config: Config, spec: ModelSpec, pretrained: Pretrained) -> nn.Module:
    from transformers import AutoConfig

    assert spec.head is not None
    with pretrained.loading(f"{spec.task} model"), quietly(), _meta_parameters():
        args = config.model.args | spec.args | {"dtype": torch.float32}
        settings = AutoConfig.from_pretrained(pretrained.name, **args, **pretrained.options)
        model = auto_class(spec.head).from_config(settings, trust_remote_code=pretrained.trust_remote_code)
        if config.model.lora is not None:
            model = add_lora(model, config.model.lora, spec.head.peft_type, [], pretrained.revision)
    check_and_freeze(model, config.model.freeze)
    return model


@contextlib.contextmanager
def _meta_parameters() -> Iterator[None]:
    """Unlike `torch.device("meta")`, this leaves buffers real, since forward passes branch on them."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
        if type(parameter) is not nn.Parameter or parameter.is_meta:
            return None
        return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield
