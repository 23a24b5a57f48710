"""Measuring whether users' code gives another result when a batch is divided.

It compares one pass over a few samples with two passes over their halves: the loss and its gradient, and the
state that they leave behind.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpt.devices.local import is_out_of_memory, tf32_allowed
from mpt.distributed.collective_guard import forbidding_collectives
from mpt.engine.micro_batch import ForwardContext, MicroBatch, seed_generators
from mpt.errors import InputError
from mpt.object_state import Drawn, ObjectState
from mpt.precision.emulation import HALVES
from mpt.precision.mode import Precision
from mpt.precision.probe import sample_gradient, sample_gradients, without_dropout
from mpt.precision.replay import preserved
from mpt.tasks.features import join_rows

SAMPLES = 8
LOSS_TOLERANCE = {"fp32": 1e-4, "fp16": 5e-3, "bf16": 3e-2}  # as a share of the loss
GRADIENT_TOLERANCE = 2e-3  # as a share of its norm, in fp32 alone
# With random draws the comparison is repeated. By Student's t, chance gives this many errors once in 20,000.
TRIALS, STANDARD_ERRORS = 24, 5.0
FEWEST_TRIALS, PATIENCE_SECONDS = 4, 0.2  # after both, it goes on only while a difference seems to show


@dataclass(frozen=True)
class Coupling:
    """The loss of some samples in one pass, and in two. Where these agree, the gradients differ."""

    samples: int
    whole: float
    halves: float
    in_features: bool = False  # under `batch_loss`, which gets all rows either way


@dataclass(frozen=True)
class SplitEffects:
    coupling: Coupling | None = None
    # The names of the state that comes out differently,
    by_passes: Sequence[str] = ()  # when one worker takes both halves in turn
    by_workers: Sequence[str] = ()  # and when two workers take one each
    unsaved: Sequence[str] = ()  # state that each pass moves on, and that no checkpoint holds
    created: Sequence[str] = ()  # weights that a pass adds to the model
    nonlinear_hooks: Sequence[str] = ()  # weights whose gradient hooks are not linear
    unmeasured: bool = False  # for lack of memory
    balances_experts: bool = False  # mpt adds a router's loss, which is known to depend on the pass


@dataclass(frozen=True)
class _Result:
    loss: float
    weight: float
    gradients: dict[str, Tensor]


class SplitCheck:
    def __init__(
        self,
        forward: ForwardContext,
        batch: np.ndarray,
        least_samples: int,
        most_samples: int | None,
        precision: Precision,
        has_room: bool,
    ) -> None:
        """`has_room` says that the device can hold all gradients, which are then compared too."""
        self._forward, self._model, self._batch, self._least = forward, forward.model, batch, least_samples
        in_fp32 = not any(parameter.dtype in HALVES for parameter in self._model.parameters())
        self._precision = Precision("fp32", forward.device) if in_fp32 else precision
        self._by_gradients = in_fp32 and has_room
        self._whole = self._batch[: max(2 * self._least, min(SAMPLES, most_samples or SAMPLES))]

    @property
    def _halves(self) -> list[np.ndarray]:
        return np.array_split(self._whole, 2)

    def run(self) -> SplitEffects:
        if len(self._whole) < 2 * self._least:
            return SplitEffects()
        try:
            with tf32_allowed(False), torch.enable_grad():
                self._whole = self._counted_samples()
                return replace(self._measure(), nonlinear_hooks=self._nonlinear_hooks())
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        return SplitEffects(unmeasured=True)

    def _counted_samples(self) -> np.ndarray:
        """Samples whose halves both count. A half that is all masked or None would hide any difference."""
        size = len(self._whole)
        if size == len(self._batch):  # there are no others to choose
            return self._whole
        for start in range(min(SAMPLES, len(self._batch) - size + 1)):
            chosen = self._batch[start : start + size]
            if all(self._fresh_pass(half).weight for half in np.array_split(chosen, 2)):
                return chosen
        return self._whole

    def _nonlinear_hooks(self) -> list[str]:
        """Tried with a huge gradient too, since the first real ones may lie within a hook's clamp."""
        named = self._model.named_parameters() if self._by_gradients else ()
        hooked = {name: weight for name, weight in named if weight.requires_grad and weight._backward_hooks}
        if hooked:
            with suppress(Exception), self._from_the_start():  # a hook may refuse a made-up gradient
                return [
                    name
                    for name, weight in hooked.items()
                    if not self._agree(_hook_gain(weight, 1.0), _hook_gain(weight, 2.0**20))
                ]
        return []

    def _measure(self) -> SplitEffects:
        with self._from_the_start() as before:
            versions = {name: t._version for name, t in before.tensors.items() if name in before.values}
            whole = self._pass(self._whole, gradients=True)
            once = self._state()
            written = [name for name in versions if before.tensors[name]._version != versions[name]]
        coupling = (
            self._feature_coupling(whole) if self._forward.objective.whole_batch else self._coupling(whole)
        )
        created = [name for name in once.parameters if name not in before.parameters]
        changed = _changes(before, once)
        per_pass = self._moved_by_each_pass(written)
        if not changed:
            return SplitEffects(coupling, per_pass, created=created)
        next_loss, twice = self._after([self._whole])
        moving = [name for name in _changes(once, twice) if name in changed]
        saved = {f"model.{name}" for name in self._model.state_dict(keep_vars=True)}
        if moving:
            by_passes, by_workers = self._compare_values(moving, once, saved)
        else:  # a cache, or a value that the first batch sets: only its effect on the next pass tells which
            by_passes, by_workers = (
                [] if self._agree(self._after(parts)[0], next_loss) else changed
                for parts in (self._halves, self._halves[:1])
            )
        by_passes = list(dict.fromkeys([*by_passes, *per_pass]))
        return SplitEffects(coupling, by_passes, by_workers, [n for n in moving if n not in saved], created)

    def _moved_by_each_pass(self, written: list[str]) -> list[str]:
        """Those of the tensors written in place that two passes leave at other values than one does.

        They are shifted first. Some start at a fixed point, as spectral norm's vectors do, and would show
        nothing until the weights move.
        """
        if written:
            with suppress(Exception):  # the model may refuse made-up values
                once, twice = (self._values_after([self._whole] * n, shifted=written) for n in (1, 2))
                return [name for name in written if not self._agree(once.get(name), twice.get(name))]
        return []

    def _feature_coupling(self, whole: _Result) -> Coupling | None:
        try:
            found = self._coupling(replace(whole, gradients={}))
        except InputError:  # the halves' rows differ in shape, which training refuses if it meets that
            return None
        return found and replace(found, in_features=True)

    def _in_halves(self, trial: int = 0, gradients: bool = False) -> _Result:
        objective = self._forward.objective
        if not objective.whole_batch:
            return _combined([self._fresh_pass(half, trial, gradients) for half in self._halves])
        parts = []
        for places in np.array_split(np.arange(len(self._whole)), 2):
            with self._from_the_start(trial):
                micro_batch, batch = self._fetched(self._whole[places], trial)
                with self._precision.forward():
                    features = micro_batch.features(batch)
            if features:
                parts.append((places, features.detached()))
                last = features
        if not parts:
            return _Result(0.0, 0.0, {})
        with self._from_the_start(trial), self._precision.forward(), forbidding_collectives():
            seed_generators(self._forward.device, self._forward.seed, trial)  # for the loss's own draws
            output = objective.trial_loss(self._model, replace(last, tensors=join_rows(parts)))
        return _Result(output.loss.item(), float(output.weight), {})

    def _coupling(self, whole: _Result) -> Coupling | None:
        halves = self._in_halves(gradients=True)
        if not math.isfinite(whole.loss):
            return None
        if self._agree(whole.loss, halves.loss) and not _gradients_differ(whole, halves):
            return None
        losses, start = [(whole.loss, halves.loss)], time.perf_counter()
        for trial in range(1, TRIALS):
            losses.append((self._fresh_pass(self._whole, trial).loss, self._in_halves(trial).loss))
            if trial == 2 and np.allclose(losses, losses[0], 1e-5, 0, True):  # no draws have a say
                return Coupling(len(self._whole), *losses[0])
            late = len(losses) >= FEWEST_TRIALS and time.perf_counter() - start > PATIENCE_SECONDS
            if late and standard_errors(losses) < 2:
                return None
        one, two = np.mean(losses, axis=0).tolist()
        differ = standard_errors(losses) > STANDARD_ERRORS and not self._agree(one, two)
        return Coupling(len(self._whole), one, two) if differ else None

    def _compare_values(
        self, names: list[str], wanted: ObjectState, saved: set[str]
    ) -> tuple[list[str], ...]:
        in_turn, first, second = (
            self._values_after(parts) for parts in (self._halves, self._halves[:1], self._halves[1:])
        )
        share = len(self._halves[0]) / len(self._whole)
        for name in saved & {*names} & first.keys() & second.keys() & wanted.tensors.keys():
            if first[name].shape == second[name].shape:  # the workers average a buffer by their samples
                first[name] = share * first[name] + (1 - share) * second[name]
        return tuple(
            [name for name in names if not self._agree(values.get(name), wanted.values.get(name))]
            for values in (in_turn, first)
        )

    def _values_after(self, parts: Sequence[np.ndarray], shifted: Sequence[str] = ()) -> dict[str, Any]:
        with self._from_the_start() as before:
            for tensor in (before.tensors[name] for name in shifted):
                if tensor.is_floating_point() and not tensor.is_sparse:
                    tensor.data = tensor.data + 0.5
            for indices in parts:
                self._pass(indices)
            return self._state().values

    def _after(self, parts: Sequence[np.ndarray]) -> tuple[float, ObjectState]:
        """The loss of a pass over all samples that follows these passes, and the state that it leaves."""
        with self._from_the_start():
            for indices in parts:
                self._pass(indices)
            return self._pass(self._whole).loss, self._state()

    def _fresh_pass(self, indices: np.ndarray, trial: int = 0, gradients: bool = False) -> _Result:
        with self._from_the_start(trial):
            return self._pass(indices, trial, gradients)

    def _fetched(self, indices: np.ndarray, trial: int) -> tuple[MicroBatch, Any]:
        micro_batch, source = MicroBatch(self._forward, trial, trial, 0, indices), self._forward.source
        with source.preserved() as before:
            before.reseed(trial)
            return micro_batch, micro_batch.fetch()

    def _pass(self, indices: np.ndarray, trial: int = 0, gradients: bool = False) -> _Result:
        micro_batch, batch = self._fetched(indices, trial)
        with self._precision.forward():
            output = micro_batch.run(batch)
        sampled = {}
        if gradients and self._by_gradients and output.loss.requires_grad and output.weight:
            self._model.zero_grad()
            output.loss.backward()
            sampled = sample_gradients(self._model)
            self._model.zero_grad()
        return _Result(output.loss.item(), float(output.weight), sampled)

    @contextmanager
    def _from_the_start(self, trial: int = 0) -> Iterator[ObjectState]:
        """Without dropout, which would hide a difference, and BatchNorm, which has a note of its own."""
        forward = self._forward
        norms = [m for m in self._model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
        with (
            without_dropout(self._model),
            _in_eval_mode(norms),
            preserved(self._model, forward.device, forward.objective.functions) as before,
        ):
            before.reseed(trial)
            yield before

    def _state(self) -> ObjectState:
        return ObjectState({"model": self._model, **self._forward.objective.functions})

    def _agree(self, one: Any, other: Any) -> bool:
        try:
            one, other = (torch.as_tensor(value).double().cpu() for value in (one, other))
        except (TypeError, ValueError, RuntimeError):
            return type(one) is type(other) and bool(np.all(one == other))
        tolerance = LOSS_TOLERANCE[self._precision.name]
        return one.shape == other.shape and torch.allclose(one, other, tolerance, tolerance / 100, True)


def standard_errors(pairs: Sequence[tuple[float, float]]) -> float:
    """How far the mean difference within the pairs is from 0."""
    differences = np.subtract(*np.transpose(pairs))
    error = differences.std(ddof=1) / math.sqrt(len(differences))
    return float(abs(differences.mean()) / max(error, 1e-30))


def _changes(earlier: ObjectState, later: ObjectState) -> list[str]:
    """Random draws depend on the split anyway."""
    return [n for n in later.changes_since(earlier) if not isinstance(later.values.get(n), Drawn)]


def _combined(parts: Sequence[_Result]) -> _Result:
    """What training makes of several passes."""
    parts = [part for part in parts if part.weight]
    weight = sum(part.weight for part in parts)
    gradients: dict[str, Any] = {}
    for part in parts:
        for name, gradient in part.gradients.items():
            gradients[name] = gradients.get(name, 0) + gradient * (part.weight / weight)
    return _Result(sum(part.loss * part.weight / weight for part in parts), weight, gradients)


def _hook_gain(weight: Tensor, gradient: float) -> Tensor:
    """What the weight's hooks multiply a gradient of this size by."""
    (hooked,) = torch.autograd.grad(weight.view_as(weight), weight, torch.full_like(weight, gradient))
    return sample_gradient(hooked) / gradient


def _gradients_differ(one: _Result, other: _Result) -> bool:
    names = one.gradients.keys() | other.gradients.keys()
    gap = math.hypot(*(torch.norm(one.gradients.get(n, 0) - other.gradients.get(n, 0)) for n in names))
    return gap > GRADIENT_TOLERANCE * math.hypot(*map(torch.norm, one.gradients.values())) + 1e-7


@contextmanager
def _in_eval_mode(modules: Sequence[nn.Module]) -> Iterator[None]:
    modes = [module.training for module in modules]
    for module in modules:
        module.training = False
    try:
        yield
    finally:
        for module, training in zip(modules, modes, strict=True):
            module.training = training
