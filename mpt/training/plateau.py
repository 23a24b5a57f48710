"""What a run does when validation stops improving: lower the learning rate, or stop early."""

from collections.abc import Mapping
from typing import Any

from mpt.config import Config
from mpt.distributed.event_queue import EventQueue
from mpt.distributed.group import Group
from mpt.errors import InputError
from mpt.optim.patience import Patience
from mpt.optim.schedule import ReduceOnPlateau, Schedule
from mpt.runs.events import Note
from mpt.runs.units import plural
from mpt.worker.job import Outcome


class PlateauWatcher:
    """Follows `checkpoint.best.metric`, for `schedule.name: plateau` and `train.early_stopping`.

    All workers call it alike, and go by rank 0's value.
    """

    def __init__(
        self,
        config: Config,
        total_steps: int,
        validates: bool,
        schedule: Schedule,
        group: Group,
        events: EventQueue,
    ) -> None:
        best, stopping = config.checkpoint.best, config.train.early_stopping
        self._group, self._events, self._total_steps = group, events, total_steps
        self._metric = best.metric if best else ""
        self._parts: dict[str, ReduceOnPlateau | Patience] = {}  # by their keys in the config
        self._schedule = schedule if isinstance(schedule, ReduceOnPlateau) else None
        self._stopping = Patience(best, min_delta=stopping.min_delta) if best and stopping else None
        self._most_misses = stopping.patience if stopping else 0
        self.restores_best = bool(stopping and stopping.restore_best)
        for key, part in ("schedule.name: plateau", self._schedule), ("train.early_stopping", self._stopping):
            if part and not validates:
                raise InputError(f"{key} needs validation data. Set data.val or data.val_fraction.")
            if part:
                self._parts[key] = part

    def observe(self, step: int, metrics: Mapping[str, float]) -> None:
        if not self._parts:
            return
        value = self._group.broadcast(metrics.get(self._metric))
        if value is None:
            message = (
                f'Validation gives no "{self._metric}", so {" and ".join(self._parts)} can do nothing. Set '
                f"checkpoint.best.metric to one of {', '.join(metrics)}."
            )
            self._events.announce(Note(severity="warning", code="plateau-metric", message=message))
            self._parts = {}
            return
        if self._stopping:
            self._stopping.observe(step, value)
        if self._schedule and self._schedule.observe(step, value):
            message = (
                f"{self._metric} has stopped improving at step {step}, so the learning rate falls to "
                f"{self._schedule.scale:.3g} times optimizer.lr."
            )
            self._events.announce(Note(severity="info", code="plateau", message=message, step=step))

    @property
    def ends_with_best(self) -> bool:
        """Whether a run that ends now hands back its best weights. Patience may run out at the last step."""
        stopping = self._stopping
        is_out = stopping and stopping.misses >= self._most_misses and stopping.best_value is not None
        return self.restores_best and bool(is_out)

    def early_stop(self, step: int) -> Outcome | None:
        """How the run ends, if its patience has run out with steps still to go."""
        stopping = self._stopping
        if stopping is None or stopping.misses < self._most_misses or step == self._total_steps:
            return None
        missed = plural(stopping.misses, "validation")
        margin = f" by more than {stopping.min_delta:g}" if stopping.min_delta else ""
        message = f"Stopped early at step {step}: in {missed}, {self._metric} did not improve{margin}."
        if stopping.best_value is not None:
            message += f" It was {stopping.best_value:.4g} at step {stopping.best_step}. " + (
                "The final weights are the best checkpoint's."
                if self.restores_best
                else "The final weights are the last step's; `--checkpoint best` gives the best ones."
            )
        return Outcome(reason="completed", message=message)

    def state_dict(self) -> dict[str, Any]:
        return {key: part.state_dict() for key, part in self._parts.items()}

    def load_state_dict(self, state: Mapping[str, Any], same_data: bool = True) -> None:
        """Without `same_data`, the counts start afresh, as they do for another metric."""
        for key in self._parts.keys() & state.keys():
            self._parts[key].load_state_dict(state[key] if same_data else state[key] | {"best": None})
