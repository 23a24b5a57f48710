"""Running a sweep's trials to their ends, and ranking them."""

import contextlib
import dataclasses
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mpt.config import Best
from mpt.errors import InputError
from mpt.launch.launcher import config_notes
from mpt.launch.run_folder.lock import locked
from mpt.launch.signals import Signals
from mpt.runs.folder import RunFolder
from mpt.runs.load import is_run
from mpt.runs.migration import read_run_config, with_defaults_of
from mpt.sweep.grid import Trial
from mpt.sweep.inputs import InputFiles, trained_on_other_data
from mpt.sweep.scheduler import Scheduler, sweep_workers
from mpt.sweep.trial_run import TrialRun

_POLL_SECONDS = 0.05
_WORKER_KEYS = {"precision.mode": "precision", "train.micro_batch_size": "micro_batch_size"}


class Sweep:
    def __init__(self, trials: Sequence[Trial], folder: Path) -> None:
        config = next(trial.config for trial in trials if trial.config)
        self.folder, self.keys = folder, list(trials[0].values)
        self.workers = sweep_workers(config)
        for key, field in _WORKER_KEYS.items():
            if key in self.keys and any(getattr(worker, field) for worker in self.workers):
                raise InputError(
                    f"{key} is swept, but a worker's own {field} would win over it. Remove that."
                )
        self.warnings = [note.message for note in config_notes(config)]
        self._best = config.checkpoint.best or Best.model_validate({})
        inputs = InputFiles(folder)
        self.trials = [TrialRun(trial, folder, inputs) for trial in _with_earlier_defaults(trials, folder)]
        self.stop_signal = 0

    @classmethod
    @contextlib.contextmanager
    def open(cls, trials: Sequence[Trial], folder: Path) -> Iterator["Sweep"]:
        """The sweep in `folder`, new or begun earlier, which no other sweep may use meanwhile."""
        if is_run(folder):
            raise InputError(
                f"{folder} holds a run. A sweep needs a folder of its own: choose another --run-dir."
            )
        sweep = cls(trials, folder)
        with contextlib.ExitStack() as stack:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(RunFolder(folder)))
            except OSError as error:
                raise InputError(
                    f"Cannot use {folder}: {error.strerror}. Choose another --run-dir."
                ) from None
            if busy := next((each for each in sweep.trials if each.run.alive), None):
                raise InputError(
                    f"{busy.folder.path} is still training or stopping. Try again when it has ended."
                )
            yield sweep

    def run(self, show: Callable[[], None]) -> None:
        """Train what is left, calling `show` often. A signal stops the running trials after a checkpoint."""
        scheduler = Scheduler([each for each in self.trials if each.status == "waiting"], self.workers)
        with Signals() as signals:
            while True:
                if signals.take_save_request():
                    scheduler.send_signal(signal.SIGUSR1)
                if signals.urgent or signals.stop != self.stop_signal:
                    self.stop_signal = signals.stop
                    scheduler.send_signal(signal.SIGINT if signals.urgent else signals.stop)
                if not scheduler.advance():
                    break
                show()
                time.sleep(_POLL_SECONDS)
        completed = [each for each in self.trials if each.status == "completed"]
        stale = trained_on_other_data([each.folder for each in completed])
        inputs = InputFiles(self.folder)
        for each in completed:
            trial = each.trial
            if each.folder.path in stale or (
                trial.config and inputs.changed_images(trial.name, trial.config)
            ):
                each.error = (
                    "Its data differs from that of later trials, so it is not ranked. "
                    "Delete its folder and run the sweep again."
                )

    @property
    def metric(self) -> str:
        """What ranks the trials: `checkpoint.best.metric`, or the training loss if none has validated."""
        return self._best.metric if any(each.run.validations for each in self.trials) else "train_loss"

    def score(self, trial: TrialRun, metric: str) -> float | None:
        """The trial's best value of `self.metric` so far."""
        if metric == "train_loss":
            return trial.run.train_loss
        best = trial.run.best_validation(metric, self._best.mode)
        return best.metrics[metric] if best else None

    def ranked(self) -> list[TrialRun]:
        """The completed trials that have a score, the best first."""
        metric = self.metric
        sign = -1 if metric != "train_loss" and self._best.mode == "max" else 1
        comparable = [each for each in self.trials if each.status == "completed" and not each.error]
        scores = {each: self.score(each, metric) for each in comparable}
        signed = {each: sign * score for each, score in scores.items() if score is not None}
        return sorted(signed, key=signed.__getitem__)

    @property
    def exit_status(self) -> int:
        statuses = {each.status for each in self.trials}
        if statuses & {"waiting", "interrupted"}:
            return 128 + self.stop_signal if self.stop_signal else 75
        return 0 if "completed" in statuses else 1

    def as_json(self) -> dict[str, Any]:
        ranked, metric = self.ranked(), self.metric
        trials = [
            {
                "run": str(each.folder.path),
                "overrides": each.trial.overrides,
                "status": each.status,
                "final": each.run.final_metrics,
                "score": self.score(each, metric),
                "device": each.device,
                "error": each.error or None,
            }
            for each in self.trials
        ]
        return {"best": str(ranked[0].folder.path) if ranked else None, "metric": metric, "trials": trials}


def _with_earlier_defaults(trials: Sequence[Trial], folder: Path) -> Sequence[Trial]:
    """Give every trial, new ones too, the defaults that the sweep began with, so that they compare."""
    files = (RunFolder(folder / trial.name).config for trial in trials)
    if not (begun := next(filter(Path.exists, files), None)):
        return trials
    saved = read_run_config(begun)
    return [
        dataclasses.replace(trial, config=trial.config and with_defaults_of(saved, trial.config))
        for trial in trials
    ]
