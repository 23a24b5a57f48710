"""This worker's copy of the model, ready to train."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from mpt.distributed.buffers import LiveBuffers
from mpt.precision.master import MasterWeights
from mpt.precision.mode import Precision
from mpt.training.passes import PassContext


@dataclass
class Replica:
    forward: PassContext
    precision: Precision
    masters: MasterWeights
    buffers: LiveBuffers
    micro_batch_size: int | None  # shrinks when memory runs out
    min_batch_size: int
    moved: set[str] = field(default_factory=set)  # frozen weights that the user's step has changed

    @property
    def module(self) -> nn.Module:
        return self.forward.model

    def named_weights(self, flat: Tensor) -> dict[str, Tensor]:
        """A private CPU copy of the state dict, less frozen weights, with `flat` as the trainable ones."""
        views = self.masters.storage.layout.named_views(flat.to("cpu", copy=True))
        trainable = {id(p): views[name] for name, p in self.module.named_parameters() if name in views}
        return {
            name: trainable[id(tensor)] if id(tensor) in trainable else _private_copy(tensor)
            for name, tensor in saved_tensors(self.module).items()
            if id(tensor) in trainable or name in self.moved or not isinstance(tensor, nn.Parameter)
        }


def saved_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The state dict's own tensors, so that tied names can be told by identity."""
    return {
        name: value for name, value in module.state_dict(keep_vars=True).items() if isinstance(value, Tensor)
    }


def frozen_weights(module: nn.Module) -> dict[str, Tensor]:
    tensors = saved_tensors(module)
    return {name: t for name, t in tensors.items() if isinstance(t, nn.Parameter) and not t.requires_grad}


def _private_copy(buffer: Tensor) -> Tensor:
    half = buffer.dtype in (torch.float16, torch.bfloat16)
    return buffer.detach().to("cpu", torch.float32 if half else buffer.dtype, copy=True)
