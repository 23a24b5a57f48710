"""Warnings that the result depends on how a batch is divided, given once it is divided."""

import functools

from mpt.config.distributed import ElCheConfig
from mpt.distributed.step_stats import Column
from mpt.engine.micro_batching import MicroBatchLoader
from mpt.engine.rounds import RoundResult
from mpt.runs import units
from mpt.runs.events import Note
from mpt.training.plan import RunPlan
from mpt.training.split_check import LOSS_TOLERANCE, Coupling

listed = functools.partial(units.listed, most=3)


class SplitWarnings:
    """A worker may begin with whole batches, and divide them once memory or its token budget runs out."""

    def __init__(self, plan: RunPlan, el_che: ElCheConfig, batch_size: int, loader: MicroBatchLoader) -> None:
        whole = bool(plan.cuts) or (plan.policy == "el-che" and el_che.local_batch == "whole")
        effects = self._effects = plan.split_effects
        self._loader, self._among_workers = loader, len(plan.workers) > 1 and not whole
        self._in_passes = any((each.micro_batch_size or batch_size) < batch_size for each in plan.workers)
        # The workers average their buffers, but nothing brings other state up to date after an idle step.
        self._may_lag = effects.unsaved if self._among_workers else ()

    def at_start(self, divided: bool, checking: bool) -> list[Note]:
        """`divided` says that a worker cuts its first batch, as it may by tokens under any size."""
        effects = self._effects
        self._in_passes |= divided
        notes = self._split_notes()
        if checking and effects.coupling and not (self._among_workers or self._in_passes):
            message = f"{_coupling(effects.coupling)} Here each batch is one pass, so the result is right."
            notes.append(
                Note(severity="info", code="coupled-samples", message=f"{message} {_cures(effects.coupling)}")
            )
        if effects.created:
            message = (
                f"The model creates {listed(effects.created)} in its forward pass. Such a weight is neither "
                "trained nor saved. Create it in __init__, or call the model once before you return it."
            )
            notes.append(Note(severity="warning", code="late-weights", message=message))
        if effects.unsaved:
            message = (
                f"Each pass changes {listed(effects.unsaved)}, which no checkpoint holds, so it starts "
                "afresh at a resume. Keep it in a buffer if it matters to training."
            )
            notes.append(Note(severity="info", code="unsaved-state", message=message))
        return notes

    def during_training(self) -> list[Note]:
        if self._in_passes or not self._loader.has_divided:
            return []
        said, self._in_passes = {note.code for note in self._split_notes()}, True
        return [note for note in self._split_notes() if note.code not in said]

    def after_round(self, result: RoundResult) -> list[Note]:
        """Warn, once, if a worker sat out a step while each pass moves some state on."""
        if not self._may_lag:
            return []
        loaded = result.table[:, Column.LOADED]
        if loaded.all() or not loaded.any():
            return []
        message = (
            f"Rank {loaded.argmin()} had no samples in a step, so {listed(self._may_lag)}, which each pass "
            "changes, may have fallen behind there. If training depends on that, the result is not one "
            "device's. Keep such state in a buffer, which the workers average."
        )
        self._may_lag = ()
        return [Note(severity="warning", code="split-state", step=result.round.stop, message=message)]

    def _split_notes(self) -> list[Note]:
        effects, said = self._effects, {}
        if not (self._among_workers or self._in_passes):
            return []
        if effects.coupling:
            said["coupled-samples"] = (
                f"{_coupling(effects.coupling)} Here the batch is divided, so this trains another objective "
                f"than one device would. {_cures(effects.coupling)}"
            )
        elif effects.nonlinear_hooks:
            said["coupled-samples"] = (
                f"A gradient hook on {listed(effects.nonlinear_hooks)} is not linear, and it runs after each "
                "pass. Here the batch is divided, so the result may not be one device's. To clip the whole "
                "batch's gradient, use train.max_grad_norm."
            )
        if effects.balances_experts:
            said["router-loss"] = (
                "The experts' load-balancing loss is a statistic of the tokens in one pass. Here the batch "
                "is divided, so it differs from that of one pass over the whole batch."
            )
        if effects.unmeasured:
            said["split-unmeasured"] = (
                "There is too little memory to compare one pass with its halves, so it is not known whether "
                "the loss depends on how the batch is divided."
            )
        by_passes = effects.by_passes if self._in_passes else ()
        if names := list(dict.fromkeys([*by_passes, *(effects.by_workers if self._among_workers else ())])):
            said["split-state"] = (
                f"A pass changes {listed(names)}, and leaves other values there when the batch is divided, "
                "as it is here. If training depends on them, the result is not one device's."
            )
        return [Note(severity="warning", code=code, message=message) for code, message in said.items()]


def _cures(found: Coupling) -> str:
    if found.in_features:
        return "A sample's features depend on the others'. Move what compares samples into `batch_loss`."
    return (
        'If the loss compares samples, as a contrastive one does, return {"features": ...} from `step` and '
        'set `batch_loss`. If it is a sum, or a mean over tokens, return the mean with its count as "weight".'
    )


def _coupling(found: Coupling) -> str:
    if abs(found.whole - found.halves) <= LOSS_TOLERANCE["fp32"] * abs(found.whole):
        outcome = "another gradient in one pass than in two"
    else:
        outcome = f"a loss of {found.whole:.5g} in one pass, and {found.halves:.5g} in two"
    return f"The loss depends on which samples share a pass: {found.samples} samples give {outcome}."
