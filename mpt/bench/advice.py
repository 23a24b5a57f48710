"""`mpt bench CONFIG`: which precision and policy this model should run with, on these workers."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from mpt.bench.pool import WorkerPool
from mpt.bench.results import LOCAL_STEPS, ROUNDING, Report, Result, TrialCounter, interleave
from mpt.bench.trial import ENDLESS, NO_VALIDATION, Trial
from mpt.config import Config, with_overrides
from mpt.devices.kinds import is_host
from mpt.errors import InputError, MptError
from mpt.launch.placement import place_workers
from mpt.worker.job import WorkerSpec

PRECISIONS = ("fp32", "bf16", "fp16")
POLICIES = ("balanced", "ddp", "el-che")
MARGIN = 1.03  # by which a choice must beat a plainer one: less is noise
PATIENCE = 2.0  # a racer is stopped at this many times the best time so far


@dataclass(frozen=True)
class Advisor:
    config: Config
    progress: TrialCounter
    seconds: float
    rounds: int
    target_loss: float | None = None

    def advise(self) -> Report:
        config = self.config
        if self.target_loss is not None and config.data.val is None and not config.data.val_fraction:
            raise InputError("--target-loss is a validation loss: set data.val or data.val_fraction")
        workers = place_workers(config)
        kinds = [_kind(spec) for spec in workers]
        probes = {kind: self._precisions(workers, kinds.index(kind)) for kind in dict.fromkeys(kinds)}
        tried = [result for results in probes.values() for result in results]
        layouts = len(self._layouts(workers))
        self.progress.expect((len(tried) + layouts) * self.rounds + layouts * (self.target_loss is not None))
        with WorkerPool.open(config) as pool:
            interleave(pool, tried, self.rounds, self.progress)
            fastest = {kind: fastest_precision(results) for kind, results in probes.items()}
            workers = [spec.model_copy(update={"precision": fastest[_kind(spec)]}) for spec in workers]
            results = self._layouts(workers)
            interleave(pool, results, self.rounds, self.progress)
            summed = sum(result.speed for result in results if result.name.endswith(" alone"))
            for result in results:
                result.summed_speed = summed if len(result.trial.workers) > 1 else None
            races = self._race(pool, results) if self.target_loss is not None else []
        report = Report([*tried, *results, *races])
        recommend(report, results, races)
        if len(workers) == 1:
            report.notes.append("No policy was tried, as distributed.workers gives one worker here.")
        if config.distributed.sync_delay or any(spec.slowdown > 1 for spec in workers):
            report.notes.append("The config's slowdown and sync_delay are simulated.")
        return report

    def _timed(self, name: str, overrides: list[str], lone_rank: int = 0) -> Result:
        settings = [*NO_VALIDATION, ENDLESS, *overrides]
        trial = Trial.of(self.config, settings, seconds=self.seconds, lone_rank=lone_rank)
        reasons = [ROUNDING] * any(spec.precision != "fp32" for spec in trial.workers)
        reasons += [LOCAL_STEPS] * ("distributed.policy=el-che" in overrides)
        return Result(name, trial, overrides, "; ".join(reasons) or None)

    def _precisions(self, workers: Sequence[WorkerSpec], rank: int) -> list[Result]:
        return [
            self._timed(
                f"rank {rank} in {name}",
                [_workers([workers[rank].model_copy(update={"precision": name})])],
                rank,
            )
            for name in PRECISIONS
        ]

    def _layouts(self, workers: Sequence[WorkerSpec]) -> list[Result]:
        """The arrangements to try, simplest first: a later one must beat an earlier one by a margin."""
        precisions = self._precision_overrides(workers)
        if len(workers) == 1:
            return [self._timed("rank 0 alone", precisions)]
        results = [
            self._timed(f"rank {rank} alone", [_workers([spec])], rank) for rank, spec in enumerate(workers)
        ]
        if all(is_host(spec.device) and spec.slowdown == 1 for spec in workers):
            merged = workers[0].model_copy(update={"threads": sum(spec.threads for spec in workers)})
            results.append(self._timed(f"one worker of {merged.threads} threads", [_workers([merged])]))
        return results + [self._timed(name, [*precisions, f"distributed.policy={name}"]) for name in POLICIES]

    def _precision_overrides(self, workers: Sequence[WorkerSpec]) -> list[str]:
        shared = [f"precision.mode={workers[0].precision}"]
        outcome = place_workers(with_overrides(self.config, shared))
        same = [spec.precision for spec in outcome] == [spec.precision for spec in workers]
        return shared if same else [_workers(workers)]

    def _race(self, pool: WorkerPool, results: Sequence[Result]) -> list[Result]:
        """Train each contender to the target loss on the config's own schedule, the quickest first."""
        every = self.config.train.eval_every
        often = ["train.eval_every=5%"] if every is None or every.unit == "epochs" else []
        races: list[Result] = []
        for result in sorted(results, key=lambda result: -result.speed):
            best = min(filter(None, (race.seconds_to_target for race in races)), default=None)
            trial = Trial.of(
                self.config,
                [*often, *result.overrides],
                lone_rank=result.trial.lone_rank,
                target_loss=self.target_loss,
                seconds=best and best * PATIENCE,
            )
            races.append(Result(f"race: {result.name}", trial, result.overrides, result.changes_maths))
            interleave(pool, races[-1:], 1, self.progress)
        return races


def recommend(report: Report, results: Sequence[Result], races: Sequence[Result]) -> None:
    """Put the best overrides in the report. El Che's samples are worth less, so speed never picks it."""
    finishers = [race for race in races if race.seconds_to_target is not None]
    if finishers:
        winner = min(finishers, key=lambda race: race.seconds_to_target or 0.0)
    else:
        winner = _best([result for result in results if LOCAL_STEPS not in (result.changes_maths or "")])
        if races:
            report.problems.append("Nothing reached the target loss, so the recommendation is by speed.")
        elif (quickest := max(results, key=lambda result: result.speed)).speed > winner.speed * MARGIN:
            report.notes.append(
                f"{quickest.name} takes {quickest.speed / winner.speed:.2f}× the samples a second, but "
                "changes the maths. Add --target-loss X to see whether it reaches your loss sooner."
            )
    report.recommended = winner.overrides
    if winner.changes_maths:
        report.notes.insert(0, f"The recommendation changes the maths: it {winner.changes_maths}.")


def fastest_precision(results: Sequence[Result]) -> str:
    """The fastest native precision. An emulated one computes in fp32, so any lead of its is noise."""
    real = [result for result in results if not any(each.emulated for each in result.measurements)]
    return _best(real).trial.workers[0].precision


def _best(results: Sequence[Result]) -> Result:
    best = results[0]
    for result in results[1:]:
        if result.speed > best.speed * MARGIN:
            best = result
    if best.failure:
        raise MptError(f"every trial failed. {best.name}: {best.failure}")
    return best


def _kind(spec: WorkerSpec) -> tuple[str, int]:
    return spec.device, spec.threads


def _workers(workers: Sequence[WorkerSpec]) -> str:
    entries = [spec.model_dump(exclude={"cores"}, exclude_defaults=True) for spec in workers]
    return "distributed.workers=" + json.dumps(entries).replace('"', "")
