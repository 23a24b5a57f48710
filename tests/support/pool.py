"""Standing gloo ranks that run real training jobs without the cost of a launch."""

import contextlib
import json
import multiprocessing.connection
import os
import signal
import tempfile
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from mpt.checkpoint.store import newest_whole
from mpt.config import dump_config, parse_config
from mpt.errors import MptError
from mpt.runs.folder import RunFolder
from mpt.worker.job import Job, Outcome, WorkerSpec

RANKS = 3
TIMEOUT = 300


class StandInContext:
    """The launcher's side of a worker, less the signals: it asks to stop after so many syncs."""

    def __init__(self, rank, stop_after=None, on_sync=lambda: None):
        self.rank = self.local_rank = rank
        self._syncs, self._stop_after = 0, stop_after
        self._on_sync = on_sync

    @property
    def stop_signal(self):
        return signal.SIGINT if self._stop_after is not None and self._syncs + 1 >= self._stop_after else 0

    def take_save_request(self):
        self._syncs += 1
        self._on_sync()
        return False

    def build_turn(self):
        return contextlib.nullcontext()

    def beat(self, phase):
        pass


@dataclass
class Finished:
    folder: Path
    outcome: Outcome

    def events(self, kind):
        lines = RunFolder(self.folder).worker_events.read_text().splitlines()
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def series(self, name):
        return [value for event in self.events("steps") for value in event[name]]

    @property
    def progress(self):
        return self.events("progress")[-1]

    @property
    def metrics(self):
        return self.events("validated")[-1]["metrics"]

    def notes(self, code=None):
        return [note for note in self.events("note") if code in (None, note["code"])]

    def weights(self):
        from safetensors.torch import load_file

        return load_file(RunFolder(self.folder).model)


def train_on_rank(group, job, stop_after=None, on_sync=lambda: None):
    from mpt.training.run import train

    os.chdir(job.config.workdir)
    return train(job, group, StandInContext(group.rank, stop_after, on_sync))


def train_as_hosts(group, job):
    """As on several hosts, only rank 0 is told where the checkpoint is."""
    return train_on_rank(group, job.model_copy(update={"checkpoint": None}) if group.rank else job)


def _serve(rank, store, pipe):
    import torch.distributed as dist

    from mpt.distributed.group import Group, lone_group

    os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank), LOCAL_RANK=str(rank))
    dist.init_process_group(
        "gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS, timeout=timedelta(seconds=TIMEOUT)
    )
    groups = {size: Group(list(range(size))) for size in range(1, RANKS + 1)}
    lone_group()
    with contextlib.suppress(EOFError):
        while True:
            size, function, arguments = pipe.recv()
            os.environ["WORLD_SIZE"] = str(size)
            try:
                pipe.send((True, function(groups[size], *arguments)))
            except MptError as error:
                pipe.send((False, error))
            except Exception:
                pipe.send((False, RuntimeError(f"on rank {rank}:\n{traceback.format_exc()}")))


class Pool:
    """`train` takes a config as a dict, and runs it on as many ranks as it has workers, three at most."""

    def __init__(self):
        self._processes, self._pipes = [], []
        self._scratch = tempfile.TemporaryDirectory()

    def train(self, mapping, run_dir, *, stop_after=None, **options):
        """With `stop_after`, the run is interrupted at that round."""
        job = self.job(mapping, run_dir, **options)
        return Finished(job.run_dir, self.call(len(job.workers), train_on_rank, job, stop_after)[0])

    def job(self, mapping, run_dir, *, workdir=None, resume=False, **job_fields):
        run_dir = Path(run_dir)
        run_dir.mkdir(parents=True, exist_ok=True)
        config = parse_config(mapping, Path(workdir or run_dir.parent))
        folder = RunFolder(run_dir)
        folder.config.write_text(dump_config(config))
        return Job(
            config=config,
            workers=_worker_specs(config),
            run_dir=run_dir,
            scratch=Path(self._scratch.name),
            checkpoint=newest_whole(folder.checkpoints)[0] if resume else None,
            launched_at=time.time(),
            **job_fields,
        )

    def call(self, size, function, *arguments):
        """`function(group, *arguments)` on each of `size` ranks. It must be importable from tests.support."""
        if not self._processes:
            self._start()
        waiting, results = self._pipes[:size], {}
        for pipe in waiting:
            pipe.send((size, function, arguments))
        errors = []
        while waiting and (ready := multiprocessing.connection.wait(waiting, 1 if errors else TIMEOUT)):
            for pipe in ready:
                waiting.remove(pipe)
                succeeded, value = pipe.recv()
                results[self._pipes.index(pipe)] = value
                errors += [] if succeeded else [value]
        if waiting:
            self.close()
            errors.append(TimeoutError("a rank did not finish"))
        if errors:
            if len(errors) < size or not all(isinstance(error, MptError) for error in errors):
                self.close()  # the ranks may now be out of step, which would hang the next test
            raise errors[0]
        return [results[rank] for rank in range(size)]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["mpt.training.run", "transformers.modeling_utils", "peft"])
        store = Path(tempfile.mkdtemp(dir=self._scratch.name)) / "store"
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            self._processes.append(context.Process(target=_serve, args=(rank, store, theirs)))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()


def _worker_specs(config):
    workers, micro = config.distributed.workers, config.train.micro_batch_size
    common = {"device": "cpu", "threads": 1, "precision": config.precision.mode}
    common["micro_batch_size"] = None if micro == "auto" else micro
    if not isinstance(workers, list):
        return [WorkerSpec(**common)] * (1 if workers == "auto" else workers)
    given = [worker.model_dump(exclude_none=True) | {"memory_bytes": worker.memory} for worker in workers]
    return [WorkerSpec(**common | each) for each in given]
