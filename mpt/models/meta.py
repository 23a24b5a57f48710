"""Building a config's model with its parameters on the meta device: no weights are drawn or downloaded."""

import torch
from torch import nn

from mpt.config import Config
from mpt.data.pretrained import Pretrained, quietly
from mpt.models.build import build_from_spec, check_and_freeze
from mpt.models.hf import auto_class
from mpt.models.lora import add_lora
from mpt.models.meta_parameters import meta_parameters
from mpt.models.spec import ModelSpec


def build_on_meta(config: Config, spec: ModelSpec, pretrained: Pretrained | None) -> nn.Module:
    """The model's structure, unquantized. Of `model.hf` only config.json is read."""
    return (_from_hf_config(config, spec, pretrained) if pretrained else _own(config, spec)).train()


def _own(config: Config, spec: ModelSpec) -> nn.Module:
    config = config.model_copy(update={"model": config.model.model_copy(update={"init_from": None})})
    try:
        with meta_parameters():
            return build_from_spec(config, spec, None).module
    except Exception:  # it reads its weights, or moves them, as it is built
        return build_from_spec(config, spec, None).module


def _from_hf_config(config: Config, spec: ModelSpec, pretrained: Pretrained) -> nn.Module:
    from transformers import AutoConfig

    assert spec.head is not None
    with pretrained.loading(f"{spec.task} model"), quietly(), meta_parameters():
        args = config.model.args | spec.args | {"dtype": torch.float32}
        settings = AutoConfig.from_pretrained(pretrained.name, **args, **pretrained.options)
        model = auto_class(spec.head).from_config(settings, trust_remote_code=pretrained.trust_remote_code)
        if config.model.lora is not None:
            model = add_lora(model, config.model.lora, spec.head.peft_type, [], pretrained.revision)
    check_and_freeze(model, config.model.freeze)
    return model
