"""`log.wandb`: a run's events in Weights & Biases."""

from typing import Any

import wandb

from mpt.config.secrets import without_secrets
from mpt.runs.events import Event, Status
from mpt.runs.trackers import TrackedRun
from mpt.runs.trackers.scalars import TaggedScalars


class WandbTracker:
    def __init__(self, run: TrackedRun) -> None:
        given: dict[str, Any] = run.log.wandb if isinstance(run.log.wandb, dict) else {}
        defaults: dict[str, Any] = {
            "name": run.config.name,
            "id": run.id,
            "resume": "allow",
            "allow_val_change": True,
        }
        config = run.config.model_dump(mode="json") | without_secrets(given.get("config", {}))
        options: dict[str, Any] = defaults | given | {"config": config, "reinit": "finish_previous"}
        self._run = wandb.init(**options)
        self.id: str = self._run.id
        # W&B drops a row whose own step goes back, as it does after a crash, so ours is a metric.
        self._run.define_metric("step")
        self._run.define_metric("*", step_metric="step")
        self._scalars = TaggedScalars()
        if not (self._run.offline or self._run.disabled):
            run.tell("info", f"logging to {self._run.url}")

    def write(self, event: Event) -> None:
        for row in self._scalars.rows(event):
            self._run.log({"step": row.step, **row.values})

    def close(self, status: Status) -> None:
        self._run.summary["status"] = status
        self._run.finish(exit_code=int(status in ("failed", "diverged")))
