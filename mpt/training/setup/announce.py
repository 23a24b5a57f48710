"""What a run says as it starts: its plan, and how its maths differs from one device's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from mpt.config import Config
from mpt.devices.kinds import is_host
from mpt.memory.samples import has_batch_norm
from mpt.models.quantize import element_count
from mpt.optim.groups import group_parameters, muon_summary
from mpt.optim.resume_trial import resume_notes
from mpt.runs.events import Note, Started
from mpt.training.plan import RunPlan
from mpt.training.setup.load import Loaded, Worker
from mpt.training.setup.users_code import data_notes


def started_event(
    worker: Worker, loaded: Loaded, plan: RunPlan, samples: Sequence[int], link: str, origin: dict[str, Any]
) -> Started:
    """Describe the start. `samples` are each worker's in the first round."""
    job, order, data, precision = worker.job, loaded.order, loaded.data, worker.job.config.precision
    batches = 1 if plan.cuts else max(1, round(sum(samples) / order.batch_size))
    parameters = list(loaded.model.parameters())
    scaled = any(each.precision == "fp16" for each in plan.workers) and precision.scaler.strategy != "fixed"
    return Started(
        step=loaded.first_step,
        total_steps=loaded.total_steps,
        steps_per_epoch=order.steps_per_epoch,
        batch_size=order.batch_size,
        train_samples=data.train.size,
        val_samples=data.val.size if data.val else None,
        parameters=sum(map(element_count, parameters)),
        trainable_parameters=sum(p.numel() for p in parameters if p.requires_grad),
        policy=plan.policy,
        link=link,
        sharding=plan.memory.sharding,
        offload=plan.memory.offload,
        step_bytes=plan.memory.step_bytes,
        channels_last=plan.channels_last,
        sync_delay=job.config.distributed.sync_delay,
        growth_interval=precision.scaler.growth_interval if scaled else None,
        workers=[replace(each, share=round(samples[each.rank] / batches)) for each in plan.workers],
        resumed_from=job.checkpoint.name if job.checkpoint else None,
        model_origin=origin,
        phase_seconds=worker.phase_seconds(),
    )


def users_code_notes(config: Config, loaded: Loaded, plan: RunPlan) -> list[Note]:
    """Say where the state of the user's data set or optimizer does not fare as in a plain loop."""
    readers = sum(max(1, each.loader_workers) for each in plan.workers)
    return [
        *data_notes(loaded.data.train.moving_state(), readers),
        *resume_notes(config, group_parameters(config, loaded.model), loaded.model),
    ]


def maths_notes(config: Config, model: nn.Module, plan: RunPlan) -> list[Note]:
    """Say where this run's maths is not that of one device."""
    el_che, workers, said = config.distributed.el_che, len(plan.workers), {}
    divided = workers > 1 or any(each.micro_batch_size for each in plan.workers)
    if divided and has_batch_norm(model):
        said["batch-norm"] = (
            "BatchNorm sees only a worker's share of each batch (one pass of it), so the result is not "
            "exactly one device's. Its running statistics are averaged, weighted by each worker's samples."
        )
    if plan.writes_weights and any(each.cast_model for each in plan.workers):
        said["writes-halves"] = (
            "The model writes to its weights in the forward pass. Under precision.cast_model it writes to "
            "half copies, which the next update replaces. Set precision.cast_model=false."
        )
    if workers > 1 and plan.writes_weights:
        said["writes-weights"] = (
            "The model writes to its weights in the forward pass, and each worker writes its own values. "
            "They take rank 0's at every validation and checkpoint, so the result is not one device's."
        )
    if config.optimizer.name == "muon":
        said["muon"] = muon_summary(config, model)
    rnns = [each for each in model.modules() if isinstance(each, nn.RNNBase) and each.num_layers > 1]
    if any(rnn.dropout for rnn in rnns) and not all(is_host(each.device) for each in plan.workers):
        said["rnn-dropout"] = (
            "cuDNN draws the dropout between an RNN's layers from a state of its own, so a resume or a "
            "replay draws other masks there. nn.Dropout between one-layer RNNs repeats exactly."
        )
    if config.distributed.policy != plan.policy:
        why = "there is one worker" if workers == 1 else "max_anchor is 0"
        said["el-che-off"] = f"el-che runs as balanced here, since {why}."
    if plan.local_steps:
        each = "whole batches" if el_che.local_batch == "whole" else "its share of each batch"
        said["el-che"] = (
            f"el-che changes the maths: each worker takes its own optimizer steps on {each}, and the weights "
            "are averaged by work after every window."
        )
    warned = ("writes-weights", "writes-halves")
    return [
        Note(severity="warning" if code in warned else "info", code=code, message=message)
        for code, message in said.items()
    ]
