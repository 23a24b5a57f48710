"""Validation and the user's previews, during training."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from mpt.config import Config
from mpt.config.targets import load_target
from mpt.data.source import Source
from mpt.distributed.collective_guard import forbidding_collectives
from mpt.distributed.event_queue import EventQueue
from mpt.distributed.group import Group
from mpt.engine.base import Engine
from mpt.engine.micro_batch import seed_generators
from mpt.engine.micro_batching import MicroBatchLoader
from mpt.precision.replay import preserved
from mpt.runs.events import Answered, Confusion, Event, Note, Previewed
from mpt.runs.folder import RunFolder
from mpt.tasks.objective import GradientsOnDemand
from mpt.tasks.task import Task
from mpt.training.answers import DEFAULT_PROMPTS, answer_prompts
from mpt.training.evaluation import Evaluator
from mpt.training.stage_inference import StageEvaluator
from mpt.worker.context import Phase, WorkerContext

_PREVIEW = -2  # in place of a step, in the seed


@dataclass(kw_only=True)
class Validator:
    """All workers call it alike."""

    config: Config
    model: nn.Module
    task: Task
    source: Source | None
    evaluator: Evaluator | StageEvaluator
    engine: Engine
    loader: MicroBatchLoader  # whose passes are sure to fit
    share: int  # the samples of a step that a worker trains on, about
    moves_weights: bool  # each pass gathers or streams weights
    folder: RunFolder
    group: Group
    context: WorkerContext
    events: EventQueue
    confusion: Confusion | None = None  # of the last validation, without the moving average

    def __post_init__(self) -> None:
        self._preview = load_target(self.config.preview, "preview") if self.config.preview else None
        self._precision, self._gradients = self.evaluator.precision, GradientsOnDemand()

    def validate(self, most_batches: int | None = None) -> dict[str, float] | None:
        """The `val_*` and `val_ema_*` metrics, or None if a worker was asked to stop."""
        if self.source is None:
            return {}
        metrics, batch_size = dict[str, float](), self._batch_size()
        for prefix in ("val_", "val_ema_") if self.config.ema else ("val_",):
            evaluating = functools.partial(self._evaluating, ema=prefix == "val_ema_")
            found = self.evaluator.evaluate(
                evaluating, self.source, batch_size, most_batches, self._most_tokens()
            )
            if found is None:
                return None
            if prefix == "val_":
                self.confusion = self.task.confusion
            metrics |= {prefix + name.removeprefix("val_"): value for name, value in found.items()}
        return metrics

    def validates_at_start(self) -> bool:
        if self.config.train.eval_at_start and self.source is None:
            message = "train.eval_at_start has nothing to validate on. Set data.val or data.val_fraction."
            self.events.announce(Note(severity="warning", code="idle-eval-at-start", message=message))
        return self.config.train.eval_at_start

    def answers(self, step: int) -> list[Event]:
        """Return a generating model's answers to a few held-out prompts. One worker writes them."""
        task, count = self.task, self.config.log.answers
        if self.source is None or not (count and task.generates and task.pretrained):
            return []
        if count == "auto" and self.moves_weights:
            message = (
                "The report has no sample answers, since each of their tokens would move the model's weights "
                "again. Set log.answers=3 to have them all the same."
            )
            at_end = step > 0  # which every run that completes reaches once, resumed or not
            return [Note(severity="info", code="no-answers", message=message)] if at_end else []
        count = DEFAULT_PROMPTS if count == "auto" else count
        with self._evaluating(ema=False) as model, self._precision.forward():
            self.context.beat(Phase.EXEMPT)
            write = functools.partial(self._answer, model, step, count)
            if isinstance(self.evaluator, StageEvaluator):
                event = self.evaluator.generating(model, write)
            else:
                event = write() if self.group.rank == 0 else None
            self.context.beat(Phase.WAITING)
        return [each for each in self.group.gather(event) if each]

    def _answer(self, model: nn.Module, step: int, count: int) -> Event:
        assert self.source is not None
        try:
            with torch.compiler.set_stance("force_eager"):
                return Answered(step=step, answers=answer_prompts(self.task, model, self.source, count))
        except Exception as error:  # an illustration is not worth a run
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            message = f"The report has no sample answers ({reason}). log.answers: 0 turns them off."
            return Note(severity="info", code="no-answers", message=message)

    def preview(self, step: int) -> list[Previewed]:
        """Run the user's `preview` on rank 0, while the others wait."""
        if self._preview is None:
            return []
        folder = self.folder.previews(step)
        with self._evaluating(ema=False) as model:
            if self.group.rank == 0:
                folder.mkdir(parents=True, exist_ok=True)
                self.context.beat(Phase.EXEMPT)
                seed_generators(self._precision.device, self.config.seed, _PREVIEW)
                with self._precision.forward(), forbidding_collectives():
                    self._gradients.call(functools.partial(self._preview, model, folder, step))
                self.context.beat(Phase.WORKING)
            self.context.beat(Phase.WAITING)
        self.group.barrier()
        files = sorted(str(p.relative_to(self.folder.path)) for p in folder.rglob("*") if p.is_file())
        return [Previewed(step=step, files=files)]

    def _batch_size(self) -> int:
        train = self.config.train
        if train.eval_batch_size != "auto":
            return train.eval_batch_size
        self.context.beat(Phase.WAITING)
        return min(self.share, *self.group.gather(self.loader.size or self.share))

    def _most_tokens(self) -> int | None:
        automatic = self.config.train.eval_batch_size == "auto" and self.config.eval_step is None
        return self.loader.tokens if automatic else None

    @contextlib.contextmanager
    def _evaluating(self, ema: bool) -> Iterator[nn.Module]:
        # A CUDA graph overwrites its last output, which the user's code may still hold.
        graphed = self.config.train.compile in ("reduce-overhead", "max-autotune")
        eager = torch.compiler.set_stance("force_eager") if graphed else contextlib.nullcontext()
        with eager, preserved(self.model, self._precision.device), self.engine.evaluating(ema=ema) as model:
            yield model
