"""Master weights that each have one owner, and the working copies that every worker computes with."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mpt.distributed.group import Group, as_peer_lost
from mpt.engine.state.base import NamedTensors
from mpt.engine.state.offload import Staging
from mpt.engine.state.owner_buckets import OwnerBucket, cut_owner_buckets
from mpt.optim.groups import ParameterGroup
from mpt.precision.flat import FlatLayout
from mpt.worker.memory_plan import MemoryPlan


class OwnedWeights:
    """Moves a model's trainable weights to the device, a bucket at a time, and keeps the owned masters."""

    def __init__(
        self,
        model: nn.Module,
        groups: Sequence[ParameterGroup],
        plan: MemoryPlan,
        half_dtypes: dict[str, torch.dtype],
        bucket_elements: int,
        group: Group,
        handle: Any,
        device: torch.device,
    ) -> None:
        """`half_dtypes` names the working weights that are not fp32. `handle` is the process group to use."""
        self._group, self._handle, self._device = group, handle, device
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        owners = dict(zip(self.parameters, plan.owners, strict=True))
        names = [[n for g in groups for n in g.names if owners[n] == rank] for rank in range(group.size)]
        self.layout = FlatLayout({name: self.parameters[name] for name in names[group.rank]})
        self.buckets = cut_owner_buckets(self.parameters, names, bucket_elements)
        home = torch.device("cpu") if plan.offload == "optimizer" else device
        self.masters = torch.empty(self.layout.size, dtype=torch.float32, device=home)
        largest = max((bucket.layout.size for bucket in self.buckets), default=0)
        self.staging = None if home.type == device.type else Staging(device, largest)
        self.all_fp32 = not half_dtypes.keys() & self.parameters.keys()
        self._working = [self._place(bucket, half_dtypes) for bucket in self.buckets]

    def load(self, weights: NamedTensors) -> None:
        masters = self.layout.named_views(self.masters)
        for name, saved in weights:
            if name in masters:
                masters[name].copy_(saved)
        self.broadcast()

    def broadcast(self) -> None:
        """Give every worker the owners' masters."""
        for bucket, flat in zip(self.buckets, self._working, strict=True):
            if bucket.owner == self._group.rank and self.staging:
                flat = self._empty(bucket) if flat is None else flat
                self.staging.upload(flat, self.masters[bucket.span])
            elif bucket.owner == self._group.rank:
                masters = self.masters[bucket.span]
                flat = masters if flat is None else _copied(flat, masters)
            elif flat is None:
                flat = self._empty(bucket)
            if self._group.size > 1:
                with as_peer_lost():
                    dist.broadcast(flat, self._group.ranks[bucket.owner], group=self._handle)
            # This rounds half weights, and updates one that the model has moved, as an RNN does.
            for name, view in bucket.layout.named_views(flat).items():
                _copied(self.parameters[name].detach(), view)

    def _place(self, bucket: OwnerBucket, half_dtypes: dict[str, torch.dtype]) -> Tensor | None:
        """Return the flat buffer that the bucket's working weights are views of, if they are fp32."""
        owned = self._fill(self.masters[bucket.span], bucket) if bucket.owner == self._group.rank else None
        if not self.all_fp32:
            for name in bucket.layout.names:
                parameter = self.parameters[name]
                parameter.data = parameter.data.to(self._device, half_dtypes.get(name, torch.float32))
            return None
        on_device = self.masters.device == self._device
        flat = owned if owned is not None and on_device else self._fill(self._empty(bucket), bucket)
        for name, view in bucket.layout.named_views(flat).items():
            self.parameters[name].data = view
        return flat

    def _empty(self, bucket: OwnerBucket) -> Tensor:
        return torch.empty(bucket.layout.size, dtype=torch.float32, device=self._device)

    def _fill(self, flat: Tensor, bucket: OwnerBucket) -> Tensor:
        for name, view in bucket.layout.named_views(flat.zero_()).items():
            view.copy_(self.parameters[name].detach())
        return flat


def _copied(destination: Tensor, source: Tensor) -> Tensor:
    return destination if destination.data_ptr() == source.data_ptr() else destination.copy_(source)
