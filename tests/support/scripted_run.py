"""Run folders written from a script, for what a real run cannot give: exact timings, damage, great length."""

import math

import yaml

from mpt.runs import events
from mpt.runs.folder import RunFolder
from mpt.runs.writer import EventWriter

SCALER = {
    "loss_scale": 32768.0,
    "total_steps": 100,
    "overflow_steps": 3,
    "steps_since_increase": 80,
    "num_scale_increases": 2,
    "num_scale_decreases": 3,
    "consecutive_overflows": 0,
}


def falling(step):
    return 1 + 3 / math.sqrt(step) + 0.02 * math.sin(step * 12.9898)


def plan(rank, **fields):
    defaults = {"host": "host", "device": "cpu", "hardware": "a CPU", "threads": 1, "precision": "fp32"}
    return events.WorkerPlan(rank=rank, **defaults | fields)


class ScriptedRun:
    """Workers share each batch of 64 equally, and spend nine tenths of a step computing."""

    def __init__(self, path, name="scripted", config=None):
        self.folder = RunFolder(path)
        self.launcher = EventWriter(self.folder.launcher_events)
        self.workers = EventWriter(self.folder.worker_events)
        self.folder.config.write_text(yaml.safe_dump({"name": name} | (config or {})))
        self.name = name
        self.step = 0
        self.plans = []

    def start(self, total_steps=100, workers=2, step=0, **fields):
        self.step = step
        self.plans = (
            [plan(r, share=64 // workers) for r in range(workers)] if isinstance(workers, int) else workers
        )
        self.launcher.write(
            events.Launched(name=self.name, host="host", pid=1, command=["mpt"], versions={"torch": "2.13.0"})
        )
        defaults = {"steps_per_epoch": 50, "batch_size": 64, "train_samples": 3200, "val_samples": 100}
        defaults |= {"parameters": 1000, "trainable_parameters": 1000, "policy": "balanced", "link": "gloo"}
        self.workers.write(
            events.Started(step=step, total_steps=total_steps, workers=self.plans, **defaults | fields)
        )
        return self

    def train(
        self, until, loss=falling, step_seconds=0.1, flush=10, scale=None, skipped=(), own=None, **fields
    ):
        while self.step < until:
            steps = list(range(self.step + 1, min(until, self.step + flush) + 1))
            self.step = steps[-1]
            self.workers.write(
                events.Steps(
                    step=steps,
                    seconds=[step * step_seconds for step in steps],
                    loss=[loss(step) for step in steps],
                    lr=[1e-3] * len(steps),
                    grad_norm=[falling(step) for step in steps],
                    scale=[scale(step) for step in steps] if scale else [],
                    skipped=[step for step in steps if step in skipped],
                )
            )
            skips = sum(step <= self.step for step in skipped)
            self._progress(self.step * step_seconds, skips, own or {}, **fields)
        return self

    def _progress(self, seconds, skips, own, parts=None, **fields):
        each = {"samples": self.step * 64 // len(self.plans), "share": 1 / len(self.plans)}
        parts = parts or {"compute": 0.9, "wait": 0.02, "sync": 0.05}
        each |= {f"{part}_seconds": share * seconds for part, share in parts.items()}
        each |= {"memory_bytes": 300 << 20, "peak_memory_bytes": 310 << 20}
        self.workers.write(
            events.Progress(
                step=self.step,
                epoch=self.step / 50,
                samples=self.step * 64,
                skipped_steps=skips,
                train_seconds=seconds,
                startup_seconds=3.0,
                validation_seconds=0.5,
                checkpoint_seconds=0.25,
                workers=[events.WorkerTotals(rank=plan.rank, **each | own) for plan in self.plans],
                **fields,
            )
        )

    def validate(self, loss, **metrics):
        metrics = {"val_loss": loss} | metrics
        self.workers.write(events.Validated(step=self.step, seconds=self.step * 0.1, metrics=metrics))
        return self

    def emit(self, event):
        self.workers.write(event)
        return self

    def end(self, status="completed", exit_status=0, **fields):
        self.launcher.write(events.Ended(status=status, exit_status=exit_status, **fields))
        return self
