"""Running the model outside a step when it is cut into pipeline stages: to validate, and to write text."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

from mpt.data.batches import to_device
from mpt.data.source import Source
from mpt.distributed.collective_guard import forbidding_collectives
from mpt.distributed.group import Group
from mpt.engine.micro_batch import seed_generators
from mpt.models.stages import Stage, StageDone
from mpt.precision.mode import Precision
from mpt.tasks.objective import Objective
from mpt.training.evaluation import (
    VALIDATION,
    Evaluating,
    MetricSums,
    cut_batches,
    metrics_by_part,
    passes_of,
)
from mpt.worker.context import Phase, WorkerContext

T = TypeVar("T")
PASSES_BETWEEN_STOPS = 32  # the stages must agree to stop, which empties the pipeline


@dataclass
class StageEvaluator:
    """Every stage takes every pass, and the last one sums the metrics. All workers call it alike."""

    objective: Objective
    precision: Precision
    seed: int
    group: Group
    context: WorkerContext
    stage: Stage
    last_rank: int  # which has the last stage

    def evaluate(
        self,
        evaluating: Evaluating,
        source: Source,
        batch_size: int,
        most_batches: int | None = None,
        most_tokens: int | None = None,
    ) -> dict[str, float] | None:
        """Return the `val_*` metrics, or None if a worker was asked to stop."""
        device, parts = self.precision.device, [MetricSums() for _ in source.by_part()]
        passes = (
            (batch.part, *each)
            for batch in cut_batches(source, batch_size, 1, most_tokens, most_batches)
            for each in itertools.islice(passes_of(batch, source, batch_size, 1), most_batches)
        )
        with evaluating() as model:
            for count, (part, number, samples, indices) in enumerate(passes):
                self.context.beat(Phase.WORKING)
                if count % PASSES_BETWEEN_STOPS == 0 and any(self.group.gather(self.context.stop_signal)):
                    return None
                seed_generators(device, self.seed, VALIDATION, 0, number)
                with contextlib.suppress(StageDone), self.precision.forward(), forbidding_collectives():
                    output = self.objective.evaluate(model, to_device(samples, device), len(indices))
                    parts[part].add(output, indices, device)
        self.context.beat(Phase.WAITING)
        parts = self.group.gather([sums.cpu() for sums in parts])[self.last_rank]
        return metrics_by_part(source, parts, lambda sums: sums.metrics(self.objective))

    def generating(self, model: Any, write: Callable[[], T]) -> T | None:
        """Call `write` on the last stage, while the others run their part of each call that `generate` makes.

        There is no KV cache, since a model would look for its length in a first block that later stages lack.
        An error on any stage is raised inside `write`, and leaves the stages ready for the next step.
        """
        group, inner = self.group, model.get_base_model() if hasattr(model, "get_base_model") else model
        if group.rank != self.last_rank:
            while (inputs := group.gather(None)[self.last_rank]) is not None:
                self.stage.begin_call()
                try:
                    with contextlib.suppress(StageDone):
                        inner(**to_device(inputs, self.precision.device), use_cache=False)
                except Exception:
                    self.stage.abandon_call()
            return None

        def announce(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            group.gather({name: value.cpu() for name, value in kwargs.items() if isinstance(value, Tensor)})
            self.stage.begin_call()

        def generate(whole: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            try:
                return whole(*args, **kwargs | {"use_cache": False})
            except Exception:
                self.stage.abandon_call()
                raise

        with inner.register_forward_pre_hook(announce, with_kwargs=True):
            vars(inner)["generate"] = partial(generate, inner.generate)
            try:
                return write()
            finally:
                del vars(inner)["generate"]
                group.gather(None)
