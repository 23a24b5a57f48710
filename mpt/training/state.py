"""Everything that a checkpoint holds, taken from the workers and given back to them.

Random streams need no saving: they are seeded from the step. The data cursor is the step itself.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from mpt.checkpoint.saver import Snapshot
from mpt.checkpoint.tensors import read_tensors
from mpt.config.compare import differences
from mpt.runs.events import Note
from mpt.training.optimizer import OptimizerState
from mpt.training.trainer import Trainer

# A learning rate that moves by more than this at a resume is worth a warning.
LR_JUMP = 0.05


def capture(trainer: Trainer, step: int, validated: bool, score: float | None) -> Snapshot | None:
    """Called by all workers, with the combined model on each. Rank 0 gets a private copy of the state."""
    group, stepper, own_state = trainer.group, trainer.stepper, trainer.policy.own_state
    optimizer = stepper.optimizer.capture() if own_state or group.rank == 0 else OptimizerState({}, {})
    result = trainer.results[group.rank]
    workers = group.gather(
        {
            "hardware": result.plan.hardware,
            "requested": result.requested,
            "precision": result.plan.precision,
            "optimizer": optimizer.values,
            "scaler": stepper.scaler.state_dict() if stepper.scaler else None,
            "stuck": stepper.stuck,
        }
    )
    files = {
        _optimizer_file(own_state, rank): group.hand_over(optimizer.tensors, rank, 0)
        for rank in range(group.size if own_state else 1)
    }
    if group.rank != 0:
        return None
    files["model"] = stepper.replica.named_weights(stepper.replica.masters.storage.weights)
    if trainer.ema:
        files["ema"] = stepper.replica.named_weights(trainer.ema.average)
    state = {
        "step": step,
        "validated": validated,
        "identity": trainer.materials.identity,
        "model_origin": trainer.materials.origin,
        "frozen_sha256": trainer.materials.frozen_sha256,
        "frozen_moved": sorted(stepper.replica.moved),
        "channels_last": trainer.channels_last,
        "own_state": own_state,
        "workers": workers,
        "planner": trainer.planner.state_dict(),
        "ema_updates": trainer.ema.updates if trainer.ema else None,
        "lr": _last_lr(trainer, step),
        "totals": trainer.ledger.state_dict(),
    }
    return Snapshot(step, files, state, score)


def restore(trainer: Trainer, saved: dict[str, Any]) -> None:
    """Called by all workers, on any hardware. Only rank 0 reads files. The weights are loaded already."""
    group, stepper = trainer.group, trainer.stepper
    changed = differences(saved["identity"]["config"], trainer.materials.identity["config"])
    same_workers = [w["hardware"] for w in saved["workers"]] == [r.plan.hardware for r in trainer.results]
    each_own = saved["own_state"] and trainer.policy.own_state and len(saved["workers"]) == group.size
    stepper.optimizer.restore(
        _own_optimizer(trainer, saved) if each_own else _common_optimizer(trainer, saved)
    )

    sources = [saved["workers"][group.rank]] if each_own else saved["workers"]
    scalers = [worker["scaler"] for worker in sources if worker["scaler"]]
    if stepper.scaler and scalers:
        lowest = min(scalers, key=lambda state: state["scale"])
        if "precision.scaler.initial_scale" in changed:
            lowest = {**lowest, "scale": stepper.scaler.initial_scale}
        stepper.scaler.load_state_dict(lowest, keep_settings=True)
    stuck = max(worker["stuck"] for worker in sources)
    stepper.stuck = stuck if stuck < trainer.job.config.precision.max_skipped_steps else 0
    if same_workers and not any(
        key.startswith(("distributed.policy", "distributed.el_che")) for key in changed
    ):
        trainer.planner.load_state_dict(saved["planner"])
    if trainer.ema and saved["ema_updates"] is not None:
        trainer.ema.updates = saved["ema_updates"]
        if group.rank == 0:
            stored = _read(trainer.job.checkpoint, "ema")
            for name, view in stepper.replica.masters.storage.layout.named_views(trainer.ema.average).items():
                view.copy_(stored[name])
        group.overwrite(trainer.ema.average)
    stepper.replica.moved.update(saved["frozen_moved"])
    trainer.ledger.load_state_dict(saved["totals"])

    before, now = saved["lr"], _last_lr(trainer, saved["step"])
    if abs(now - before) > LR_JUMP * max(now, before):
        message = f"The learning rate jumps from {before:.3g} to {now:.3g} at this resume."
        stepper.mail.announce(Note(severity="warning", code="lr-jump", message=message, step=saved["step"]))


def blend(states: Sequence[OptimizerState], work: Sequence[float]) -> OptimizerState:
    """The workers' moments weighted by work. Counters are those of the one that did the most."""
    busiest = states[max(range(len(states)), key=lambda rank: work[rank])]
    tensors = dict(busiest.tensors)
    for name, tensor in tensors.items():
        parts = [(s.tensors[name], w) for s, w in zip(states, work, strict=True) if w and name in s.tensors]
        if len(parts) > 1 and tensor.is_floating_point() and not name.endswith(".step"):
            total = sum(weight for _, weight in parts)
            tensors[name] = sum((part * (weight / total) for part, weight in parts), tensor.new_zeros(()))
    return OptimizerState(tensors, busiest.values)


def _own_optimizer(trainer: Trainer, saved: dict[str, Any]) -> OptimizerState:
    group, own = trainer.group, {}
    for rank in range(group.size):
        tensors = _read(trainer.job.checkpoint, _optimizer_file(True, rank)) if group.rank == 0 else {}
        own.update(group.hand_over(tensors, 0, rank))
    return OptimizerState(own, saved["workers"][group.rank]["optimizer"])


def _common_optimizer(trainer: Trainer, saved: dict[str, Any]) -> OptimizerState:
    group, state = trainer.group, OptimizerState({}, {})
    if group.rank == 0:
        workers = saved["workers"] if saved["own_state"] else saved["workers"][:1]
        states = [
            OptimizerState(
                _read(trainer.job.checkpoint, _optimizer_file(saved["own_state"], rank)), w["optimizer"]
            )
            for rank, w in enumerate(workers)
        ]
        state = blend(states, [row[0] for row in saved["totals"]["workers"][: len(states)]])
    own = {}
    for rank in range(group.size):
        own.update(group.hand_over(state.tensors, 0, rank))
    return OptimizerState(own, group.broadcast(state.values))


def _optimizer_file(own_state: bool, rank: int) -> str:
    return f"optimizer-rank{rank}" if own_state else "optimizer"


def _read(checkpoint: Path | None, name: str) -> dict[str, Tensor]:
    assert checkpoint
    return read_tensors(checkpoint / f"{name}.safetensors")


def _last_lr(trainer: Trainer, step: int) -> float:
    return trainer.stepper.optimizer.base_lr * trainer.schedule(max(0, step - 1))
