"""One worker's part in a run: set up the trainer, and run it."""

import contextlib

from mpt.distributed.event_queue import EventQueue
from mpt.distributed.group import Group
from mpt.memory.startup import plan_memory, replan_on_out_of_memory
from mpt.runs.folder import RunFolder
from mpt.training.loop import Trainer
from mpt.training.monitoring.profiling import profiling
from mpt.training.plan import plan_run
from mpt.training.setup.build import build_trainer
from mpt.training.setup.host_model import prepare_model
from mpt.training.setup.load import Worker, load
from mpt.training.setup.measure import measure
from mpt.worker.context import WorkerContext
from mpt.worker.job import Job, Outcome
from mpt.worker.memory_plan import MemoryPlan


def set_up(worker: Worker) -> tuple[Trainer, MemoryPlan]:
    """Load, measure, plan and build. Memory is planned first, since it says how a pass can be measured."""
    job, group = worker.job, worker.group
    loaded = load(worker)

    worker.begin("memory")
    memory = job.plan or plan_memory(
        job.config,
        worker.spec,
        loaded.model,
        loaded.data,
        group,
        worker.events,
        local_workers=job.workers,
        retries=job.retries,
        backend=worker.backend,
    )
    with replan_on_out_of_memory(memory, worker.spec, group.rank):
        worker.begin("weights")
        host_model = prepare_model(worker, loaded, memory)

        worker.begin("trials")
        measured = measure(worker, loaded, host_model)
        plan = plan_run(job.config, memory, group.gather(measured), loaded.saved_layout)

        worker.begin("build")
        return build_trainer(worker, loaded, host_model, plan), memory


def train(job: Job, group: Group, context: WorkerContext) -> Outcome:
    """Train until the run ends or is stopped. Under `mpt check`, take one step."""
    with contextlib.closing(EventQueue(group)) as events:
        worker = Worker.start(job, group, context, events)
        trainer, memory = set_up(worker)
        with replan_on_out_of_memory(memory, worker.spec, group.rank):
            if job.check:
                trainer.try_one_round()
                outcome = Outcome(reason="completed")
            else:
                trace = RunFolder(job.run_dir).trace(group.rank) if job.profile else None
                with profiling(trace, worker.device, trainer.steps_left) as after_round:
                    outcome = trainer.run(after_round)
        # Not on an error: peers would see the connection close, and complain, before this worker says why.
        trainer.close()
        worker.backend.close()
        return outcome
