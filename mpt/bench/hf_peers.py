"""`mpt bench CONFIG --peers` for a Hugging Face job: mpt beside `transformers.Trainer` and TRL."""

import importlib.metadata
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mpt import cache
from mpt.bench.hf_workload import HfWorkload
from mpt.bench.peers import common_ground
from mpt.bench.pool import TrialFailed, WorkerPool
from mpt.bench.results import Ratio, Report, Result, TrialCounter, interleave
from mpt.bench.trial import WARM_UP, Measurement, Runner, Trial
from mpt.bench.workload import OPTIMIZERS
from mpt.config import Config, with_overrides
from mpt.errors import InputError
from mpt.extras import require
from mpt.launch.placement import place_workers

PEERS: tuple[Runner, ...] = ("Trainer", "TRL")
MIN_STEPS = 3
# How far a step's loss may be from mpt's: by rounding in fp32, in a half precision, and by dropout's draws.
FP32_GAP, HALF_GAP, DROPOUT_GAP = 1e-3, 2e-2, 0.15
CONDITIONS = (
    "All ran on one worker, in mpt's precision, on the same tokens and batches, each trial in a new process. "
    "The peers have glibc's default allocator, oneDNN's default cache and unpinned threads, as a script does."
)


@dataclass
class TokenResult(Result):
    """A contender whose steps differ in size. Its speed is over all steps after the warm-up."""

    tokens: list[int] = field(default_factory=list)  # in each step, without padding

    @property
    def warm_up(self) -> int:
        return min(math.ceil(WARM_UP * len(self.tokens)), len(self.tokens) - 1)

    @property
    def speeds(self) -> list[float]:
        samples = (len(self.tokens) - self.warm_up) * self.trial.config.train.batch_size_for()
        return [samples / self._seconds(each) for each in self.measurements]

    @property
    def tokens_per_second(self) -> float:
        return (
            self.speed
            * statistics.fmean(self.tokens[self.warm_up :])
            / self.trial.config.train.batch_size_for()
        )

    @property
    def peaks(self) -> list[int]:
        return [each.memory_bytes for each in self.measurements if each.memory_bytes]

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"tokens_per_second": self.tokens_per_second or None}

    def _seconds(self, measurement: Measurement) -> float:
        ends = dict(zip(measurement.steps, measurement.seconds, strict=True))
        return measurement.seconds[-1] - ends.get(self.warm_up, 0.0)


def compare_fine_tune(config: Config, progress: TrialCounter, seconds: float, rounds: int) -> Report:
    """Each peer at its defaults and at its fastest. All take as many steps as mpt does in `seconds`."""
    require("trl", "bench", "--peers on a Hugging Face model")
    config = on_one_worker(config)
    HfWorkload.build(config).batch(0)  # refuses what the peers cannot train
    with WorkerPool.open(config, fresh_processes=True) as pool:
        progress.expect(1 + rounds * (1 + 2 * len(PEERS)))
        progress.begin("warming up")
        first = pool.run(Trial.of(config, ["train.steps=2"]))
        steps = math.ceil(seconds / (first.seconds[-1] / 2))
        settled = [f"precision.mode={first.precision}", f"train.steps={max(MIN_STEPS, steps)}"]
        config = with_overrides(config, settled)
        sizes = {peer: fastest_pass(config, peer, progress) for peer in PEERS}
        peers = [contender(config, peer, size) for peer in PEERS for size in (None, sizes[peer])]
        ours = contender(config, "mpt")
        interleave(pool, [ours, *peers], rounds, progress)
    return report_of(ours, peers)


def on_one_worker(config: Config) -> Config:
    """The job on its first GPU, or on all CPU cores, and without what the peers would not do."""
    device = place_workers(config)[0].device
    if config.optimizer.name not in OPTIMIZERS:
        raise InputError(f"--peers needs optimizer.name to be one of {', '.join(OPTIMIZERS)}")
    common = [*common_ground(config), "data.sample_weights=null", f"distributed.workers=['{device}']"]
    return with_overrides(config, common)


def contender(config: Config, runner: Runner, pass_samples: int | None = None) -> TokenResult:
    name = runner if runner == "mpt" else f"{runner}, defaults"
    if pass_samples:
        name = f"{runner}, tuned ({pass_samples} a pass)"
    trial = Trial.of(config, runner=runner, pass_samples=pass_samples)
    return TokenResult(name, trial, tokens=HfWorkload.build(config).tokens_by_step())


def fastest_pass(config: Config, peer: Runner, progress: TrialCounter) -> int:
    """The samples in a pass at which a peer is fastest. Sizes are doubled until one is clearly slower."""
    batch, worker = config.train.batch_size_for(), place_workers(config)[0]
    job = config.model_dump(mode="json", include={"model", "data", "precision"})
    versions = [importlib.metadata.version(name) for name in ("torch", "transformers", "trl")]
    key = [peer, job, config.train.steps, batch, worker.device, worker.threads, versions]
    if remembered := cache.recall("bench-peers", key):
        return int(remembered)
    speeds: dict[int, float] = {}
    with WorkerPool.open(config) as pool:
        for size in (size for size in range(1, batch + 1) if batch % size == 0):
            if speeds and size < min(batch, 2 * max(speeds)):
                continue
            result = contender(config, peer, size)
            progress.expect(1)
            progress.begin(f"trying {result.name}")
            try:
                result.measurements.append(pool.run(result.trial))
            except TrialFailed:  # out of memory; any other fault shows in the comparison itself
                break
            speeds[size] = result.speed
            if result.speed < 0.95 * max(speeds.values()):
                break
    if not speeds:
        return 1
    fastest = max(speeds, key=speeds.__getitem__)
    cache.remember("bench-peers", key, fastest)
    return fastest


def report_of(ours: TokenResult, peers: Sequence[TokenResult]) -> Report:
    report = Report([ours, *peers], notes=[CONDITIONS])
    finished = [peer for peer in peers if peer.measurements]
    # A peer that runs out of memory at its defaults has lost, and is no fault of the comparison.
    for result in (result for result in report.results if result.failure):
        lost = result is not ours and "out of memory" in str(result.failure).lower()
        (report.notes if lost else report.problems).append(f"{result.name} failed: {result.failure}")
    if not ours.measurements or not finished:
        return report
    fastest = max(finished, key=lambda peer: peer.speed)
    named = {peer.name: peer for peer in finished} | {"the fastest peer": fastest}
    report.ratios = [
        Ratio.of(f"mpt against {name}", ours.speeds, peer.speeds) for name, peer in named.items()
    ]
    if ours.peaks and fastest.peaks:
        memory = max(ours.peaks) / max(fastest.peaks)  # only mpt's first trial searches for its pass size
        report.notes.append(f"mpt's peak memory is {memory:.2f}× that of the fastest peer, {fastest.name}.")
    gaps = {peer.name: _loss_gap(ours, peer) for peer in finished}
    allowed = FP32_GAP if ours.measurements[0].precision == "fp32" else HALF_GAP
    if HfWorkload.build(ours.trial.config).has_dropout():
        allowed = DROPOUT_GAP
    report.notes.append(f"No step's loss differs from mpt's by more than {max(gaps.values()):.1e} of itself.")
    report.problems += [
        f"{name} is {gap:.1e} of the loss away from mpt at some step, and {allowed:g} is allowed"
        for name, gap in gaps.items()
        if gap > allowed
    ]
    return report


def _loss_gap(ours: TokenResult, theirs: TokenResult) -> float:
    """The largest relative difference at any step. A step that is missing or not finite counts as endless."""
    first, second = (result.measurements[0].losses for result in (ours, theirs))
    if len(first) != len(second) or None in first or None in second:
        return math.inf
    return max(abs(a - b) / max(abs(a), 1e-3) for a, b in zip(first, second, strict=True) if a and b)
