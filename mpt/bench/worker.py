"""The process that torchrun starts for a benchmark. It takes trials until it is killed."""

import gc
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from mpt.bench.pool import STOCK, TRIAL_FILE, result_file, trial_queue
from mpt.bench.trial import Trial
from mpt.launch.workers.torchrun import ALLOCATOR, SMALL_KERNEL_CACHE
from mpt.runs.folder import replacing
from mpt.worker.context import WorkerContext, pin_threads
from mpt.worker.job import Job, Outcome

if TYPE_CHECKING:
    from mpt.devices.local import Device


def main() -> None:
    if STOCK in sys.argv[1:]:
        # glibc reads its settings once, as a process starts.
        ours = {*ALLOCATOR.items(), *SMALL_KERNEL_CACHE.items()}
        environment = dict(os.environ.items() - ours)
        os.execve(sys.executable, [sys.executable, "-u", "-P", "-m", "mpt.bench.worker"], environment)
    with WorkerContext.attach() as context:
        from mpt.distributed.group import lone_group
        from mpt.distributed.rendezvous import join

        join(context)
        if context.world_size > 1:
            lone_group()
        all_cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
        with trial_queue(context.job.scratch, context.rank).open("rb") as lines:
            for line in lines:
                _take(Path(os.fsdecode(line[:-1])), context.rank, all_cores)


def _take(folder: Path, rank: int, all_cores: list[int] | None) -> None:
    import torch

    from mpt.devices.local import device_for
    from mpt.distributed.group import Group

    trial = Trial.model_validate_json((folder / TRIAL_FILE).read_bytes())
    group = Group(trial.ranks)
    worker = trial.workers[group.rank]
    os.environ.update(RANK=str(group.rank), LOCAL_RANK=str(group.rank), WORLD_SIZE=str(group.size))
    os.chdir(trial.config.workdir)
    torch.set_num_threads(worker.threads)
    if all_cores:
        pin_threads(worker.cores if worker.cores and trial.runner == "mpt" else all_cores)
    device = device_for(worker.device)
    peak_is_fresh = _forget_memory(device)
    if trial.runner == "mpt":
        from mpt.training.run import train

        job = Job(
            config=trial.config,
            workers=trial.workers,
            run_dir=folder,
            scratch=folder,
            keep=False,
            launched_at=time.time(),
        )
        outcome = train(job, group, WorkerContext(job, group.rank, group.rank, group.size))
        memory = device.used_memory()[peak_is_fresh]
    elif trial.config.model.hf:
        from mpt.bench.hf_trainers import run_hf_trainer

        run_hf_trainer(trial, folder)
        outcome, memory = Outcome(reason="completed"), device.used_memory()[peak_is_fresh]
    else:
        from mpt.bench.baselines import run_baseline

        run_baseline(trial, group, folder)
        # The baselines share a process, so each would be charged for the others' libraries.
        outcome, memory = Outcome(reason="completed"), 0
    with replacing(result_file(folder, rank)) as draft:
        draft.write_text(f"{memory}\n{outcome.model_dump_json()}", encoding="utf-8")


def _forget_memory(device: "Device") -> bool:
    """Give back what earlier trials held. Returns whether the peak could be reset too."""
    gc.unfreeze()
    gc.collect()
    device.release_memory()
    return device.reset_peak_memory()


if __name__ == "__main__":
    main()
