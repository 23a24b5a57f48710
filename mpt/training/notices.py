"""What the run says of itself: how its maths differs from one device's, and what its workers add."""

from collections import deque

from mpt.precision.overflows import OverflowCounter
from mpt.runs.events import Note
from mpt.training.columns import Column
from mpt.training.materials import has_batch_norm
from mpt.training.outlook import Outlook
from mpt.training.rounds import Synced
from mpt.training.trainer import Trainer


def opening_notes(trainer: Trainer) -> list[Note]:
    config, workers = trainer.job.config, trainer.group.size
    el_che, said = config.distributed.el_che, {}
    divided = workers > 1 or any(result.plan.micro_batch_size for result in trainer.results)
    if divided and has_batch_norm(trainer.materials.built.module):
        said["batch-norm"] = (
            "BatchNorm sees only a worker's share of each batch (one pass of it), so the result is not "
            "exactly one device's. Its running statistics are combined by work done."
        )
    if divided and trainer.job.check:
        said["coupled-samples"] = (
            "Random draws, and whatever couples the samples of a pass (mixup, contrastive losses), depend on "
            "how the batch is divided."
        )
    if workers > 1 and any(result.writes_weights for result in trainer.results):
        said["writes-weights"] = (
            "The model writes to its weights in the forward pass, and each worker writes its own values. "
            "They take rank 0's at every validation and checkpoint, so the result is not one device's."
        )
    if config.distributed.policy != trainer.policy_name:
        why = "there is one worker" if workers == 1 else "max_anchor is 0"
        said["el-che-off"] = f"el-che runs as balanced here, since {why}."
    if trainer.policy.own_state:
        each = "whole batches" if el_che.local_batch == "whole" else "its share of each batch"
        said["el-che"] = (
            f"el-che changes the maths: each worker takes its own optimizer steps on {each}, and the weights "
            "are averaged by work after every window."
        )
    return [Note(severity="info", code=code, message=message) for code, message in said.items()]


class Notices:
    def __init__(self, trainer: Trainer) -> None:
        self._mail, self._batch_size = trainer.stepper.mail, trainer.job.config.train.batch_size
        self._windowed, self._local = trainer.policy_name == "el-che", trainer.policy.own_state
        results = trainer.results
        self._outlook = Outlook(
            trainer.job.config,
            [r.plan for r in results],
            [r.fixed_seconds for r in results],
            trainer.links.sharded,
        )
        self._windows: deque[tuple[float, float]] = deque(maxlen=3)
        self._seconds = 0.0
        self._warned_batch = 0
        self._overlapping = False
        self._order = trainer.materials.order
        self._overflows = OverflowCounter()

    @property
    def usual_window(self) -> tuple[float, float]:
        """The samples between two syncs, and those behind one optimizer step."""
        return max(self._windows)

    def spend(self, seconds: float) -> None:
        self._seconds += seconds

    def watch(self, synced: Synced) -> None:
        self._mail.announce(*self._outlook.watch(synced, self._seconds))
        self._seconds = 0.0
        if synced.scale:
            self._count_overflows(synced)
        if self._windowed:
            self._watch_window(synced)

    def conclude(self) -> None:
        self._mail.announce(*self._outlook.conclude())

    def _count_overflows(self, synced: Synced) -> None:
        start, stop = synced.round.start, synced.round.stop
        for number in range(stop - start):
            self._overflows.record(number < synced.skipped)
        if stop == self._order.epoch_end(start) and (warning := self._overflows.end_epoch().warning):
            message = f"Epoch {self._order.epoch(start) + 1}: {warning}"
            self._mail.announce(Note(severity="warning", code="epoch-overflows", message=message, step=stop))

    def _watch_window(self, synced: Synced) -> None:
        samples, step = sum(synced.round.samples), synced.round.stop
        steps = synced.table[:, Column.UPDATES : Column.SKIPPED + 1].sum() if self._local else 1
        self._windows.append((samples, samples / max(1, float(steps))))
        if not self._local and samples >= 2 * self._warned_batch:
            self._warned_batch = samples
            message = (
                f"average: gradients takes one optimizer step a window: the effective batch is {samples} "
                f"samples, where train.batch_size is {self._batch_size}. The learning rate is not adjusted."
            )
            fix = "distributed.el_che.average=weights"
            self._mail.announce(
                Note(severity="warning", code="effective-batch", message=message, fix=fix, step=step)
            )
        if synced.round.overlap and not self._overlapping:
            self._overlapping = True
            message = "Each sync now runs behind the next window, and its average is applied a window late."
            self._mail.announce(Note(severity="info", code="overlap", message=message, step=step))
