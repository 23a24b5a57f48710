"""What a run says as it starts: its plan, and how its maths differs from one device's."""

from collections.abc import Sequence

from torch import nn

from mpt.engine.profile import WorkerProfile, policy_in_force, takes_local_steps
from mpt.memory.samples import has_batch_norm
from mpt.models.quantize import element_count
from mpt.optim.groups import group_parameters, muon_summary
from mpt.optim.resume_trial import resume_notes
from mpt.runs.events import Note, Started
from mpt.training.setup.build import Setup
from mpt.training.setup.users_code import data_notes
from mpt.worker.job import Job


def started_event(
    job: Job,
    setup: Setup,
    profiles: Sequence[WorkerProfile],
    samples: Sequence[int],
    transport: str,
    channels_last: bool,
) -> Started:
    """`samples` are each worker's in the first round."""
    config, plans = job.config, [profile.plan for profile in profiles]
    batches = max(1, round(sum(samples) / config.train.batch_size))
    for plan, count in zip(plans, samples, strict=True):
        plan.share = round(count / batches)
        memory = setup.plan.workers[plan.rank]
        plan.memory_limit_bytes, plan.state_share = memory.memory_bytes, memory.state_share
        plan.planned_peak_bytes = memory.peak_bytes if setup.plan.traced else None
        plan.gradient_checkpointing, plan.cast_model = memory.gradient_checkpointing, memory.cast_model
    parameters = list(setup.model.parameters())
    scaled = any(plan.precision == "fp16" for plan in plans) and config.precision.scaler.strategy != "fixed"
    return Started(
        step=setup.saved["step"] if setup.saved else 0,
        total_steps=setup.total_steps,
        steps_per_epoch=setup.order.steps_per_epoch,
        batch_size=config.train.batch_size,
        train_samples=setup.train_data.size,
        val_samples=setup.val_data.size if setup.val_data else None,
        parameters=sum(map(element_count, parameters)),
        trainable_parameters=sum(p.numel() for p in parameters if p.requires_grad),
        policy=policy_in_force(config, len(plans)),
        link=transport,
        sharding=setup.plan.sharding,
        offload=setup.plan.offload,
        channels_last=channels_last,
        sync_delay=config.distributed.sync_delay,
        growth_interval=config.precision.scaler.growth_interval if scaled else None,
        workers=plans,
        resumed_from=job.checkpoint.name if job.checkpoint else None,
        model_origin=setup.model_origin,
    )


def users_code_notes(setup: Setup, profiles: Sequence[WorkerProfile]) -> list[Note]:
    """Where the state of the user's data set or optimizer does not fare as in a plain loop."""
    readers = sum(max(1, profile.plan.loader_workers) for profile in profiles)
    groups = group_parameters(setup.config, setup.model)
    return [
        *data_notes(setup.train_data.moving_state(), readers),
        *resume_notes(setup.config, groups, setup.model),
    ]


def maths_notes(job: Job, model: nn.Module, profiles: Sequence[WorkerProfile]) -> list[Note]:
    config, workers = job.config, len(profiles)
    el_che, said = config.distributed.el_che, {}
    divided = workers > 1 or any(profile.plan.micro_batch_size for profile in profiles)
    if divided and has_batch_norm(model):
        said["batch-norm"] = (
            "BatchNorm sees only a worker's share of each batch (one pass of it), so the result is not "
            "exactly one device's. Its running statistics are averaged, weighted by each worker's samples."
        )
    writes_weights = any(profile.writes_weights for profile in profiles)
    if writes_weights and config.precision.cast_model:
        said["writes-halves"] = (
            "The model writes to its weights in the forward pass. Under precision.cast_model it writes to "
            "half copies, which the next update replaces. Set precision.cast_model=false."
        )
    if workers > 1 and writes_weights:
        said["writes-weights"] = (
            "The model writes to its weights in the forward pass, and each worker writes its own values. "
            "They take rank 0's at every validation and checkpoint, so the result is not one device's."
        )
    if config.optimizer.name == "muon":
        said["muon"] = muon_summary(config, model)
    rnns = [each for each in model.modules() if isinstance(each, nn.RNNBase) and each.num_layers > 1]
    if any(rnn.dropout for rnn in rnns) and any(
        profile.plan.device.startswith("cuda") for profile in profiles
    ):
        said["rnn-dropout"] = (
            "cuDNN draws the dropout between an RNN's layers from a state of its own, so a resume or a "
            "replay draws other masks there. nn.Dropout between one-layer RNNs repeats exactly."
        )
    if config.distributed.policy != policy_in_force(config, workers):
        why = "there is one worker" if workers == 1 else "max_anchor is 0"
        said["el-che-off"] = f"el-che runs as balanced here, since {why}."
    if takes_local_steps(config, workers):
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
