"""The model between loading and building: with its first weights, and ready for trial passes."""

import contextlib
import glob
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from mpt.devices.kinds import is_host
from mpt.memory.startup import releasing_files_if_capped
from mpt.models.mapped import unmap_read_pages
from mpt.models.quantize import quantize_layers
from mpt.models.streaming import blocks_of, move_to_host, visiting
from mpt.precision.modules import checkpoint_modules, keep_fp32
from mpt.precision.placement import FrozenWeights, place_trainable, widen_buffers
from mpt.runs.folder import RunFolder
from mpt.tasks.reference_cache import write_checked
from mpt.training.plan import stays_whole
from mpt.training.setup.load import Loaded, Worker
from mpt.training.setup.weights import load_initial_weights
from mpt.worker.memory_plan import MemoryPlan


@dataclass
class HostModel:
    worker: Worker
    model: nn.Module
    memory: MemoryPlan
    frozen_sha256: str | None  # of the run's file of frozen weights, on rank 0
    frozen: FrozenWeights | None  # of a model that stays whole, which trial passes leave on the device

    @property
    def stays_whole(self) -> bool:
        return self.frozen is not None

    def reading_weights(self) -> contextlib.AbstractContextManager[None]:
        return releasing_files_if_capped(self.worker.spec, self.model)

    @contextlib.contextmanager
    def on_device(self) -> Iterator[FrozenWeights]:
        """Let the whole model run passes on the device. It yields the frozen weights to place."""
        if self.frozen:
            yield self.frozen
            return
        worker, own = self.worker, self.memory.workers[self.worker.group.rank]
        # Where a card has room for all working weights, code may use a block's weights outside that block.
        has_room = self.memory.sharding == "optimizer" and not (own.cast_model or is_host(worker.device))
        kept, capped = worker.job.config.precision.fp32_modules, worker.is_capped_cpu
        with (
            self.reading_weights(),
            visiting(self.model, worker.device, kept, not has_room, capped) as frozen,
        ):
            yield frozen


def prepare_model(worker: Worker, loaded: Loaded, memory: MemoryPlan) -> HostModel:
    """Give the model the weights that the run starts from, quantize it, and apply the per-module settings."""
    job, model, device, section = worker.job, loaded.model, worker.device, worker.job.config.precision
    own = memory.workers[worker.group.rank]
    with releasing_files_if_capped(worker.spec, model):
        if not job.check:  # before a checkpoint's weights replace those that the run started from
            _precompute(worker, loaded)
        if memory.sharding == "none":
            place_trainable(model, device)
        else:
            widen_buffers(model)
        sharded = memory.sharding != "none"
        frozen_sha256 = load_initial_weights(job, worker.group, loaded.built, loaded.checkpoint, sharded)
        if memory.sharding == "pipeline" or memory.offload == "frozen":
            for block in blocks_of(model)[own.first_block :][: own.blocks]:
                quantize_layers(block, device)
                move_to_host(block, worker.is_capped_cpu and own.streamed_blocks > 0)
        else:
            quantize_layers(model, device)
    if worker.is_capped_cpu:  # reading a tensor also maps some pages of its neighbours
        unmap_read_pages(model.parameters())
    keep_fp32(model, section.fp32_modules)
    if recomputed := section.gradient_checkpointing or own.gradient_checkpointing:
        checkpoint_modules(model, recomputed)
    if memory.sharding == "pipeline" and recomputed is not True:
        _recompute_other_stages(model, range(own.first_block, own.first_block + own.blocks))
    frozen = FrozenWeights(model, device, section.fp32_modules) if stays_whole(memory) else None
    return HostModel(worker, model, memory, frozen_sha256, frozen)


def _precompute(worker: Worker, loaded: Loaded) -> None:
    """Have the task compute what it needs of the starting model, and keep that in the run."""
    task, job, group = loaded.data.task, worker.job, worker.group
    if loaded.checkpoint:  # only the first host has the run's folder
        task.precomputed = group.broadcast(task.precomputed)
    kept = set(task.precomputed)
    task.precompute(lambda: loaded.model, worker.device)
    if group.rank == 0 and job.keep and set(task.precomputed) != kept:
        write_checked(RunFolder(job.run_dir).reference, task.precomputed)


def _recompute_other_stages(model: nn.Module, own: range) -> None:
    """Keep no activations of other stages' blocks, which only trial passes run. The plan has no room."""
    names = {module: glob.escape(name) for name, module in model.named_modules()}
    checkpoint_modules(model, [names[each] for at, each in enumerate(blocks_of(model)) if at not in own])
