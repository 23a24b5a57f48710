"""Building a config's model with its parameters on the meta device: no weights are drawn or downloaded."""

import contextlib

from torch import nn

from mpt.config import Config
from mpt.data.pretrained import Pretrained
from mpt.models.build import build_from_spec
from mpt.models.hf import meta_parameters
from mpt.models.spec import ModelSpec


def build_on_meta(config: Config, spec: ModelSpec, pretrained: Pretrained | None) -> nn.Module:
    """Build the model's structure. Of `model.hf` only config.json is read."""
    if pretrained is None:
        with contextlib.suppress(Exception), meta_parameters():  # it may read its weights as it is built
            return build_from_spec(config, spec, None, on_meta=True).module.train()
        return build_from_spec(config, spec, None).module.train()
    return build_from_spec(config, spec, pretrained, on_meta=True).module
