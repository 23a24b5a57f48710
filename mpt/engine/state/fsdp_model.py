"""Wrapping a model in torch's FSDP2, a block at a time."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.utils._pytree import tree_leaves, tree_map_only

from mpt.devices.kinds import is_host
from mpt.distributed.group import Group, lone_group
from mpt.distributed.step_stats import Column
from mpt.engine.clock import Clock
from mpt.engine.state.base import NamedTensors
from mpt.engine.state.fsdp_comms import BlockCollectives, Shard
from mpt.engine.state.fsdp_limits import ArgumentGuard, explaining_errors
from mpt.precision.modules import outermost, repeated_blocks


class _Root(nn.Module):
    """Holds the weights outside the blocks, so that a step may call any part of the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, value: Tensor) -> Tensor:
        return value.clone()


class FullyShardedModel:
    """Shards `model` in place. Weights are gathered in the type they have, and each worker autocasts them."""

    def __init__(
        self,
        model: nn.Module,
        frozen_dtypes: dict[str, torch.dtype],
        offload: bool,
        group: Group,
        handle: Any,
        device: torch.device,
        clock: Clock,
    ) -> None:
        """`frozen_dtypes` are the types of the weights that are not to be fp32."""
        self._root = cast(Any, _Root(model))  # FSDP2 adds methods to its class
        self._model, self._group, self._device, self._clock = model, group, device, clock
        handle = lone_group() if group.size == 1 else handle or dist.group.WORLD
        self._collectives = BlockCollectives(group, handle, device)
        self._reached_a_block = self._waiting = False
        self.is_offloaded = offload and not is_host(device)
        self.frozen = [
            n for n, p in model.named_parameters() if not p.requires_grad and p.is_floating_point()
        ]
        self.changed_frozen: set[str] = set()  # by the job, so that checkpoints hold them
        # FSDP2 cannot cut a single number, so every worker keeps those, and their masters beside the shards.
        self.scalars = {name: p for name, p in model.named_parameters() if p.ndim == 0}
        self._masters = {
            n: p.detach().to("cpu" if offload else device, copy=True) for n, p in self.scalars.items()
        }
        for scalar in self.scalars.values():
            scalar.data = scalar.data.to(device)
        options = {
            "mesh": DeviceMesh.from_group(handle, device.type),
            # torch rounds each pinned tensor up to a power of two, which could double the host's memory.
            "offload_policy": CPUOffloadPolicy(pin_memory=False) if offload else OffloadPolicy(),
            "ignored_params": set(self.scalars.values()),
        }
        self._sharded: dict[str, Any] = {}  # the parameters that receive the summed gradients
        blocks = _separable_blocks(model)
        units = [(unit, self._shard(label, unit, frozen_dtypes, options)) for label, unit in blocks.items()]
        outside = self._shard("the weights outside the blocks", self._root, frozen_dtypes, options)
        self._outside = outside
        with torch.no_grad():
            self._root(torch.zeros((), device=device))  # FSDP2 finishes its set-up in the root's first call
        self.gathered: dict[str, Tensor] = dict(self.scalars)  # the whole parameters that passes compute with
        unit: Any
        for unit, names in (*units, (self._root, outside)):
            unit.unshard()
            self.gathered |= {name: model.get_parameter(name) for name in names}
            unit.reshard()
            # Its first weight is the last to get a gradient, after which FSDP2 waits to sum them.
            for name in [name for name in names if self.gathered[name].requires_grad][:1]:
                self.gathered[name].register_hook(self._computed)
        self._root.reset_iter_state()
        for label, block in blocks.items():
            self._time_waits(block)
            ArgumentGuard(label, block)
        # For a step that runs the model again after a backward pass of its own.
        model.register_forward_pre_hook(lambda *_: self.gather_root(), prepend=True)
        for module in model.modules():
            if hasattr(module, "generate"):
                # transformers would have every worker generate in step, where here each does so on its own.
                vars(module)["_is_fsdp_managed_module"] = False
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))

    @property
    def is_independent(self) -> bool:
        return self._collectives.is_independent

    def gather_root(self) -> None:
        """Gather the weights outside the blocks. They stay whole until the end of a backward pass."""
        self._computed()
        self._root.unshard()
        self._waited()

    def local_weight(self, name: str) -> Tensor:
        """This worker's rows of a parameter."""
        return self._masters[name]

    def local_gradient(self, name: str) -> Tensor:
        return self._sharded[name].grad.to_local()

    def own_rows(self, whole: Tensor) -> Tensor:
        rows = -(-len(whole) // self._group.size) if whole.ndim else 0
        return whole[self._group.rank * rows :][:rows] if whole.ndim else whole

    def load(self, weights: NamedTensors) -> None:
        for name, whole in weights:
            if name in self._masters:
                self._masters[name].copy_(self.own_rows(whole))
                self.changed_frozen |= {name} if name in self.frozen else set()
        self.weights_changed()

    def keep_writes(self) -> None:
        """Keep what a forward pass wrote to the weights outside the blocks, which are gathered copies."""
        for name in (*self._outside, *self.scalars):
            if self.gathered[name].untyped_storage().nbytes():
                self._masters[name].copy_(self.own_rows(self.gathered[name].detach()))

    def zero_grad(self) -> None:
        for parameter in self._sharded.values():
            parameter.grad = None

    def weights_changed(self) -> None:
        for name, scalar in self.scalars.items():
            scalar.detach().copy_(self._masters[name])

    @contextlib.contextmanager
    def backward_pass(self) -> Iterator[None]:
        """Make sure that the backward pass inside ends with every gradient summed."""
        self._reached_a_block = False
        yield
        if not self._reached_a_block:
            # FSDP2 sums the root's gradients when a backward pass that it has seen ends.
            self._root(torch.zeros((), device=self._device, requires_grad=True)).backward()
        self._computed()
        self._collectives.finish_pass()
        self._waited()

    @contextlib.contextmanager
    def independent(self) -> Iterator[None]:
        """Let each worker run any passes, or none. All workers enter it, and run no collective inside."""
        with self._collectives.independent(), explaining_errors():
            # The root stays whole throughout, since a replay puts back whatever parameters it found.
            self.gather_root()
            self._set_root_reduces(False)
            yield
            self._set_root_reduces(True)
            for parameter in self.gathered.values():
                parameter.grad = None
            self._root.reset_iter_state()

    def _set_root_reduces(self, reduces: bool) -> None:
        self._root.set_requires_gradient_sync(reduces, recurse=False)
        self._root.set_reshard_after_backward(reduces, recurse=False)

    def _shard(
        self, label: str, unit: Any, dtypes: dict[str, torch.dtype], options: dict[str, Any]
    ) -> list[str]:
        """Move and shard the unit's parameters that no block has taken, and return their names."""
        model, inside = self._model, {id(parameter) for parameter in unit.parameters()}
        names = [n for n, p in model.named_parameters() if id(p) in inside and n not in self._masters]
        for name in names:
            parameter = model.get_parameter(name)
            dtype = dtypes.get(name, torch.float32) if parameter.is_floating_point() else parameter.dtype
            parameter.data = parameter.data.to(self._device, dtype).contiguous()
        fully_shard(unit, **options)
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        unit.set_reduce_scatter_unused_params(True, recurse=False)
        for name in names:
            self._sharded[name] = model.get_parameter(name)
            self._masters[name] = self._sharded[name].detach().to_local()
        # In FSDP2's own order, which is that of the modules' ends.
        order = dict.fromkeys(
            id(p) for module in _children_first(unit) for p in module.parameters(recurse=False)
        )
        shards = {id(self._sharded[n]): Shard(self._masters[n], self._sharded[n].shape) for n in names}
        self._collectives.attach(unit, label, [shards[each] for each in order if each in shards])
        return names

    def _time_waits(self, block: nn.Module) -> None:
        """Time the waits around a block as waits, or a fast worker would seem as slow as the rest."""
        block.register_forward_pre_hook(self._computed, prepend=True)
        block.register_forward_pre_hook(self._waited)
        block.register_forward_hook(self._after_block, prepend=True)
        block.register_forward_hook(lambda _, __, output: _on_gradient(output, self._waited))

    def _after_block(self, _: nn.Module, __: Any, output: Any) -> Any:
        # An in-place op on a view would drop the hook that gathers the block for its backward pass.
        if any(
            isinstance(t, Tensor) and t.requires_grad and t._base is not None for t in tree_leaves(output)
        ):
            output = tree_map_only(Tensor, lambda t: t if t._base is None else t.clone(), output)
        _on_gradient(output, self._reached_block)
        return output

    def _reached_block(self, *_: Any) -> None:
        self._reached_a_block = True
        self._computed()

    def _computed(self, *_: Any) -> None:
        if not (self.is_independent or self._waiting):
            self._clock.work(Column.COMPUTE)
            self._waiting = True

    def _waited(self, *_: Any) -> None:
        if self._waiting:
            self._clock.lap(Column.SYNC)
            self._waiting = False


def _separable_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost repeated blocks that share no weight with the rest of the model, by name."""
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    separable = {
        block
        for block in repeated_blocks(model)
        if (own := Counter(id(p) for _, p in block.named_parameters(remove_duplicate=False)))
        and all(uses[each] == count for each, count in own.items())
    }
    kept = set(outermost(list(separable)))
    return {name: module for name, module in model.named_modules() if module in kept}


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children_first(child)
    yield module


def _on_gradient(values: Any, hook: Any) -> None:
    for value in tree_leaves(values):
        if isinstance(value, Tensor) and value.grad_fn:
            value.register_hook(hook)
