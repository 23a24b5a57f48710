"""mpt beside other trainers: the same model, batches, steps and cores, and a check on the loss."""

import importlib.util
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from mpt.bench.pool import WorkerPool
from mpt.bench.results import LOCAL_STEPS, Ratio, Report, Result, TrialCounter, interleave
from mpt.bench.trial import ENDLESS, NO_VALIDATION, Runner, Trial
from mpt.config import Config, Target, with_overrides
from mpt.devices.kinds import is_host
from mpt.errors import InputError
from mpt.extras import install_command
from mpt.launch.placement import place_workers

AS_DOCUMENTED: tuple[Runner, ...] = ("DDP", "Accelerate", "Lightning")
ALL_PEERS: tuple[Runner, ...] = (*AS_DOCUMENTED, "hand-tuned")
FASTEST_PEER = "the fastest as-documented peer"
MIN_STEPS = 32
# Rounding, dropout and BatchNorm's view of a share move a short run's loss by less than this.
LOSS_TOLERANCE = 0.05
# What the baselines don't do is switched off for mpt too.
COMMON_GROUND = [
    *NO_VALIDATION,
    "data.drop_last=true",
    "optimizer.groups=[]",
    "ema=null",
    "train.clip_value=null",
    "train.compile=false",
]
CONDITIONS = (
    "The baselines read batches that are already in memory, and run with glibc's default allocator and "
    "unpinned threads, as a script under torchrun does."
)


@dataclass(frozen=True)
class Case:
    """One set of workers, the forms of mpt to run on them, and the baselines."""

    name: str
    workers: list[str]
    forms: dict[str, list[str]]
    peers: tuple[Runner, ...]

    @property
    def contenders(self) -> int:
        return len(self.forms) + len(self.peers)


def require_peers(cases: Sequence[Case]) -> None:
    packages = {peer.lower() for case in cases for peer in case.peers} & {"accelerate", "lightning"}
    if missing := sorted(name for name in packages if importlib.util.find_spec(name) is None):
        raise InputError(f"--peers needs {' and '.join(missing)}. Run: {install_command('bench')}")


def compare_config(config: Config, progress: TrialCounter, seconds: float, rounds: int) -> Report:
    """`mpt bench CONFIG --peers`."""
    _refuse_unfair(config)
    case, report = Case("", [], {"mpt": []}, ALL_PEERS), Report(notes=[CONDITIONS])
    require_peers([case])
    progress.expect(1 + case.contenders * rounds)
    with WorkerPool.open(config) as pool:
        compare(pool, config, [case], report, progress, seconds, rounds)
    return report


def common_ground(config: Config) -> list[str]:
    """Return the overrides that leave a job which every contender can run alike."""
    return [*COMMON_GROUND, f"train.batch_size={config.train.batch_size_for()}"]


def compare(
    pool: WorkerPool,
    config: Config,
    cases: Sequence[Case],
    report: Report,
    progress: TrialCounter,
    seconds: float,
    rounds: int,
) -> None:
    """Add one model's results to the report. All take as many steps as mpt does in `seconds`."""
    progress.begin(f"{config.name}: warming up")
    config = with_overrides(config, [*common_ground(config), ENDLESS])
    pace = pool.run(Trial.of(config, seconds=seconds / 2)).samples_per_second / config.train.batch_size_for()
    config = with_overrides(config, [f"train.steps={max(MIN_STEPS, math.ceil(pace * seconds))}"])
    for case in cases:
        place = ", ".join(filter(None, [config.name, case.name]))
        ours = {
            name: Result(f"{place}: {name}", Trial.of(config, [*case.workers, *overrides]), overrides)
            for name, overrides in case.forms.items()
        }
        for result in ours.values():
            if result.trial.config.distributed.policy == "el-che" and len(result.trial.workers) > 1:
                result.changes_maths = LOCAL_STEPS
        theirs: dict[str, Result] = {
            peer: Result(f"{place}: {peer}", Trial.of(config, case.workers, runner=peer))
            for peer in case.peers
        }
        results = [*ours.values(), *theirs.values()]
        interleave(pool, results, rounds, progress)
        report.results += results
        report.problems += check_losses(results)
        documented = [theirs[peer] for peer in AS_DOCUMENTED if peer in theirs]
        if documented:
            theirs[FASTEST_PEER] = max(documented, key=lambda result: result.speed)
        report.ratios += [
            Ratio.of(f"{own.name} against {name}", own.speeds, other.speeds)
            for own in ours.values()
            for name, other in theirs.items()
            if own.measurements and other.measurements and (name not in AS_DOCUMENTED or not case.name)
        ]


def check_losses(results: Sequence[Result]) -> list[str]:
    """Check that all took the same steps, and that those which keep the maths ended at one loss."""
    problems = [f"{result.name} failed: {result.failure}" for result in results if result.failure]
    finished = [result for result in results if result.measurements]
    for result in finished:
        wanted = result.trial.config.train.steps
        if short := [each.steps[-1] for each in result.measurements if each.steps[-1] != wanted]:
            problems.append(f"{result.name} took {short[0]} steps, not {wanted}")
    losses = {result.name: result.loss for result in finished if not result.changes_maths}
    usual = statistics.median([loss for loss in losses.values() if loss is not None] or [0.0])
    for name, loss in losses.items():
        if loss is None:
            problems.append(f"{name} has no finite loss")
        elif not math.isclose(loss, usual, rel_tol=LOSS_TOLERANCE, abs_tol=1e-3):
            problems.append(f"{name} ended at a loss of {loss:.4f}, where the median is {usual:.4f}")
    return problems


def _refuse_unfair(config: Config) -> None:
    workers = place_workers(config)
    if any(not is_host(worker.device) for worker in workers):
        raise InputError("--peers compares CPU workers only: add 'distributed.workers=[cpu, cpu]'")
    if config.step or config.batch_loss or isinstance(config.loss, Target) or not config.optimizer.is_flat:
        raise InputError("--peers needs a named loss, adamw, adam or sgd, and no `step`")
    if config.train.batch_size_for() % len(workers):
        raise InputError(f"--peers needs a train.batch_size that {len(workers)} workers can share equally")
    if config.distributed.sync_delay:
        raise InputError("--peers cannot delay the baselines' syncs: add distributed.sync_delay=0")
