"""One worker's part in a run, from its job to its outcome."""

import contextlib
import time

from mpt.distributed.group import Group
from mpt.runs.events import Started
from mpt.runs.folder import RunFolder
from mpt.runs.writer import EventWriter
from mpt.training.loop import Loop
from mpt.training.mail import Mail
from mpt.training.materials import gather_materials
from mpt.training.notices import opening_notes
from mpt.training.profiling import profiling
from mpt.training.state import restore
from mpt.training.trainer import Trainer, assemble
from mpt.worker.context import WorkerContext
from mpt.worker.job import Job, Outcome


def train(job: Job, group: Group, life: WorkerContext) -> Outcome:
    folder = RunFolder(job.run_dir)
    with contextlib.closing(Mail(group)) as mail:
        materials = gather_materials(job, group, life, mail)
        trainer = assemble(job, group, life, materials, mail)
        saved = materials.saved
        if saved:
            restore(trainer, saved)
        step = saved["step"] if saved else 0
        loop = Loop(trainer, step)
        shares = loop.upcoming().samples if step < materials.total_steps else [0] * group.size
        mail.announce(*opening_notes(trainer))
        group.barrier()
        if group.rank == 0:
            # Nothing is written until here, so that a refused start leaves the folder as it was.
            mail.open(EventWriter(folder.worker_events))
            mail.send(_started(trainer, step, shares))
        mail.deliver()
        trainer.ledger.totals.startup_seconds += time.time() - job.launched_at
        if job.check:
            loop.rehearse()
            outcome = Outcome(reason="completed")
        else:
            trace = folder.trace(group.rank) if job.profile else None
            keeper, steps_left = loop.pauses.keeper, materials.total_steps - step
            if steps_left:
                keeper.set_aside(step)
            with contextlib.closing(keeper), profiling(trace, materials.device, steps_left) as after_round:
                outcome = loop.run(bool(saved and not saved["validated"]), after_round)
        # Not on an error: peers would see the link close, and complain, before this worker says why.
        trainer.policy.close()
        trainer.feed.close()
        trainer.stepper.replica.masters.close()
        return outcome


def _started(trainer: Trainer, step: int, samples: list[int]) -> Started:
    job, materials = trainer.job, trainer.materials
    config, data = job.config, materials.data
    plans = [result.plan for result in trainer.results]
    batches = max(1, round(sum(samples) / config.train.batch_size))
    for plan, count in zip(plans, samples, strict=True):
        plan.share = round(count / batches)
    parameters = list(materials.built.module.parameters())
    scaled = any(plan.precision == "fp16" for plan in plans) and config.precision.scaler.strategy != "fixed"
    return Started(
        step=step,
        total_steps=materials.total_steps,
        steps_per_epoch=materials.order.steps_per_epoch,
        batch_size=config.train.batch_size,
        train_samples=data.train.size,
        val_samples=data.val.size if data.val else None,
        parameters=sum(p.numel() for p in parameters),
        trainable_parameters=sum(p.numel() for p in parameters if p.requires_grad),
        policy=trainer.policy_name,
        link=trainer.links.name,
        channels_last=trainer.channels_last,
        sync_delay=config.distributed.sync_delay,
        growth_interval=config.precision.scaler.growth_interval if scaled else None,
        workers=plans,
        resumed_from=job.checkpoint.name if job.checkpoint else None,
        model_origin=materials.origin,
    )
