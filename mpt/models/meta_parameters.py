"""Building modules whose parameters hold no data."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn


@contextlib.contextmanager
def meta_parameters() -> Iterator[None]:
    """Unlike `torch.device("meta")`, this leaves buffers real, since forward passes branch on them."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
        if type(parameter) is not nn.Parameter or parameter.is_meta:
            return None
        return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield
