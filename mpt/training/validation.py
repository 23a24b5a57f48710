"""Validation and the user's previews, during training."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import nn

from mpt.config.targets import load_target
from mpt.distributed.collective_guard import forbidding_collectives
from mpt.distributed.event_queue import EventQueue
from mpt.distributed.group import Group
from mpt.engine.base import Engine
from mpt.engine.micro_batch import seed_generators
from mpt.precision.mode import Precision
from mpt.precision.replay import preserved
from mpt.runs.events import Answered, Confusion, Event, Note, Previewed
from mpt.runs.folder import RunFolder
from mpt.tasks.objective import GradientsOnDemand
from mpt.training.answers import DEFAULT_PROMPTS, answer_prompts
from mpt.training.evaluation import Evaluator
from mpt.training.setup.build import Setup
from mpt.worker.context import Phase, WorkerContext

_PREVIEW = -2  # in place of a step, in the seed


class Validator:
    """All workers call it alike."""

    def __init__(
        self,
        setup: Setup,
        engine: Engine,
        precision: Precision,
        folder: RunFolder,
        group: Group,
        context: WorkerContext,
        events: EventQueue,
    ) -> None:
        config = self._config = setup.config
        self._engine, self._folder, self._group, self._context = engine, folder, group, context
        self._model, self._source, self._gradients = setup.model, setup.val_data, GradientsOnDemand()
        self._objective, self._events = setup.objective, events
        self._gathers_weights = setup.plan.sharding == "full"
        self._preview = load_target(config.preview, "preview") if config.preview else None
        frozen = (p for p in setup.model.parameters() if not p.requires_grad and p.is_floating_point())
        has_fp32_weights = engine.evaluates_in_fp32 and not any(p.itemsize == 2 for p in frozen)
        in_fp32 = config.precision.fp32_validation and has_fp32_weights
        self._precision = Precision("fp32", setup.device) if in_fp32 else precision
        self._evaluator = Evaluator(setup.objective, self._precision, config.seed, group, context, events)
        self.confusion: Confusion | None = None  # of the last validation, without the moving average

    def validate(self, most_batches: int | None = None) -> dict[str, float] | None:
        """The `val_*` and `val_ema_*` metrics, or None if a worker was asked to stop."""
        if self._source is None:
            return {}
        metrics, batch_size = dict[str, float](), self._batch_size()
        for prefix in ("val_", "val_ema_") if self._config.ema else ("val_",):
            evaluating = functools.partial(self._evaluating, ema=prefix == "val_ema_")
            found = self._evaluator.evaluate(
                evaluating, self._source, batch_size, most_batches, self._most_tokens()
            )
            if found is None:
                return None
            if prefix == "val_":
                self.confusion = self._objective.confusion
            metrics |= {prefix + name.removeprefix("val_"): value for name, value in found.items()}
        return metrics

    def validates_at_start(self) -> bool:
        if self._config.train.eval_at_start and self._source is None:
            message = "train.eval_at_start has nothing to validate on. Set data.val or data.val_fraction."
            self._events.announce(Note(severity="warning", code="idle-eval-at-start", message=message))
        return self._config.train.eval_at_start

    def answers(self, step: int) -> list[Event]:
        """A generating model's answers to a few held-out prompts, from rank 0, while the others wait."""
        task, count, events = self._objective.task, self._config.log.answers, list[Event]()
        if self._source is None or not (count and task.generates and task.pretrained):
            return []
        if count == "auto" and self._gathers_weights:
            message = (
                "The report has no sample answers, since each of their tokens would gather the whole model "
                "again. Set log.answers=3 to have them all the same."
            )
            at_end = step > 0  # which every run that completes reaches once, resumed or not
            return [Note(severity="info", code="no-answers", message=message)] if at_end else []
        count = DEFAULT_PROMPTS if count == "auto" else count
        with self._evaluating(ema=False) as model:
            if self._group.rank == 0:
                self._context.beat(Phase.EXEMPT)
                try:
                    with self._precision.forward(), torch.compiler.set_stance("force_eager"):
                        events.append(
                            Answered(step=step, answers=answer_prompts(task, model, self._source, count))
                        )
                except Exception as error:  # an illustration is not worth a run
                    reason = str(error).strip().partition("\n")[0] or type(error).__name__
                    message = f"The report has no sample answers ({reason}). log.answers: 0 turns them off."
                    events.append(Note(severity="info", code="no-answers", message=message))
            self._context.beat(Phase.WAITING)
        self._group.barrier()
        return events

    def preview(self, step: int) -> list[Previewed]:
        """Run the user's `preview` on rank 0, while the others wait."""
        if self._preview is None:
            return []
        folder = self._folder.previews(step)
        with self._evaluating(ema=False) as model:
            if self._group.rank == 0:
                folder.mkdir(parents=True, exist_ok=True)
                self._context.beat(Phase.EXEMPT)
                seed_generators(self._precision.device, self._config.seed, _PREVIEW)
                with self._precision.forward(), forbidding_collectives():
                    self._gradients.call(functools.partial(self._preview, model, folder, step))
                self._context.beat(Phase.WORKING)
            self._context.beat(Phase.WAITING)
        self._group.barrier()
        files = sorted(str(p.relative_to(self._folder.path)) for p in folder.rglob("*") if p.is_file())
        return [Previewed(step=step, files=files)]

    def _batch_size(self) -> int:
        train = self._config.train
        if train.eval_batch_size != "auto":
            return train.eval_batch_size
        # What every worker trains on in one pass is sure to fit.
        share = -(-train.batch_size // self._group.size)
        self._context.beat(Phase.WAITING)
        return min(share, *self._group.gather(self._engine.micro_batch_size or share))

    def _most_tokens(self) -> int | None:
        automatic = self._config.train.eval_batch_size == "auto" and self._config.eval_step is None
        return self._engine.micro_batch_tokens if automatic else None

    @contextlib.contextmanager
    def _evaluating(self, ema: bool) -> Iterator[nn.Module]:
        # A CUDA graph overwrites its last output, which the user's code may still hold.
        graphed = self._config.train.compile in ("reduce-overhead", "max-autotune")
        eager = torch.compiler.set_stance("force_eager") if graphed else contextlib.nullcontext()
        with eager, preserved(self._model, self._precision.device), self._engine.evaluating(ema=ema) as model:
            yield model
