"""bitsandbytes' AdamW, which keeps its two moments in 8 bits."""

from typing import Any

import torch
from torch import Tensor

from mpt.extras import require


def build_adamw_8bit(options: dict[str, Any], groups: list[dict[str, Any]]) -> list[torch.optim.Optimizer]:
    """The optimizer, made safe for weights in channels_last, which it would replace by contiguous copies."""
    optimizer = require("bitsandbytes", "bitsandbytes", "optimizer.name: adamw-8bit").optim.AdamW8bit(
        groups, **options
    )
    strided = {each: each.data for group in groups for each in group["params"] if not each.is_contiguous()}

    def make_contiguous(*_: object) -> None:
        for parameter in strided:
            parameter.data = parameter.data.contiguous()
            state = optimizer.state.get(parameter, {})
            state.update({key: each.contiguous() for key, each in state.items() if isinstance(each, Tensor)})

    def write_back(*_: object) -> None:
        for parameter, home in strided.items():
            parameter.data = home.copy_(parameter.data)

    optimizer.register_step_pre_hook(make_contiguous)
    optimizer.register_step_post_hook(write_back)
    return [optimizer]
