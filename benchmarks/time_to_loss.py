"""Time to a target loss, and share of the summed speed, on two CPU workers at 2.3 to 1.

The target is the validation loss of the fast worker alone, averaged over its last three validations.
Every contender, that worker too, is timed to its first crossing of it, without validation time.
All use one learning rate, constant after a warm-up: the best for the lone worker, which `--tune` finds.
Needs Debian's dataset-fashion-mnist and bible-kjv.
"""

import argparse
import math
import statistics
import subprocess
import tempfile
from pathlib import Path

from mpt.bench.pool import WorkerPool
from mpt.bench.results import Ratio, Result, interleave
from mpt.bench.trial import NO_VALIDATION, WARM_UP, Measurement, Trial, seconds_to
from mpt.config import Config, parse_config, with_overrides
from mpt_cli.views.bench import progress_bar
from mpt_cli.views.terminal import heading, make_console, show, table

GRID = (1e-3, 2e-3, 4e-3, 8e-3, 16e-3)
# The lone worker's loss at each rate of the grid, on seed 0:
#   cnn  0.3083  0.2953  0.3032  0.3246  0.3687
#   gpt  2.0564  1.8873  1.8267  2.0690  2.3484
TUNED = {"cnn": 2e-3, "gpt": 4e-3}
STEPS = 300
FASHION = "/usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz"
MODELS = {
    "cnn": {
        "model": "cnn",
        "data": {"train": FASHION, "val_fraction": 0.02},
        "train": {"batch_size": 128},
    },
    "gpt": {
        "model": {"name": "gpt", "args": {"width": 64, "depth": 2}},
        "data": {"train": "bible.txt", "max_length": 64, "val_fraction": 0.003},
        "train": {"batch_size": 64},
    },
}
EL_CHE = ["distributed.policy=el-che", "distributed.el_che.overhead_target=0.02"]
SPEED_POLICIES = {
    "balanced": ["distributed.policy=balanced"],
    "el-che, share": [*EL_CHE, "distributed.el_che.local_batch=share"],
    "el-che, whole": [*EL_CHE, "distributed.el_che.local_batch=whole"],
}


def worker(slowdown: float) -> str:
    return f"{{device: cpu, threads: 1, slowdown: {slowdown}}}"


def workers(*slowdowns: float) -> str:
    return f"distributed.workers=[{', '.join(map(worker, slowdowns))}]"


def model_config(name: str, folder: Path, steps: int, overrides: list[str]) -> Config:
    settings = [f"optimizer.lr={TUNED[name]}", f"train.steps={steps}", f"train.eval_every={steps // 10}"]
    settings += [f"schedule.warmup={steps // 10}", "precision.mode=fp32", workers(1, 2.3), *overrides]
    return with_overrides(parse_config({"name": name, **MODELS[name]}, folder), settings)


def final_loss(measurement: Measurement) -> float:
    return statistics.fmean(loss for _, loss in measurement.curve[-3:])


def steps_to(target: float, measurement: Measurement, config: Config) -> float:
    """Validations fall a tenth of the lone worker's run apart, whatever the policy."""
    every = config.train.steps // 10
    curve = [(number * every, loss) for number, (_, loss) in enumerate(measurement.curve, 1)]
    return seconds_to(target, curve) or math.inf


def idle_share(measurement: Measurement, slowdowns: list[float]) -> float:
    """The share of the workers' time that went on waiting and syncing, each weighed by its speed."""
    last = measurement.progress[-1]
    first = next(each for each in measurement.progress if each.step >= WARM_UP * last.step)
    idle = [
        after.wait_seconds + after.sync_seconds - before.wait_seconds - before.sync_seconds
        for before, after in zip(first.workers, last.workers, strict=True)
    ]
    speeds = [1 / slowdown for slowdown in slowdowns]
    return statistics.fmean(idle, speeds) / (last.train_seconds - first.train_seconds)


def tune(pool: WorkerPool, config: Config) -> list[str]:
    runs = (pool.run(Trial.of(config, [workers(1), f"optimizer.lr={lr}"])) for lr in GRID)
    return [config.name, *(f"{final_loss(measurement):.4f}" for measurement in runs)]


def race(pool: WorkerPool, config: Config, seeds: int, progress) -> list[list[str]]:
    """A slow link makes each sync as long as one step of the fast worker, as measured for that seed."""
    contenders = [
        ("fast", "ddp"),
        ("fast", "balanced"),
        ("fast", "el-che"),
        ("slow", "ddp"),
        ("slow", "el-che"),
    ]
    times: dict[tuple[str, str], list[float]] = {contender: [] for contender in contenders}
    samples: dict[tuple[str, str], list[float]] = {contender: [] for contender in contenders}
    alone, targets, anchors = [], [], {}
    progress.expect(seeds * (1 + len(contenders)))
    for seed in range(seeds):
        progress.begin(f"{config.name}, seed {seed}: the fast worker alone")
        lone = pool.run(Trial.of(config, [f"seed={seed}", workers(1)]))
        targets.append(final_loss(lone))
        alone.append(seconds_to(targets[-1], lone.curve))
        step_seconds = config.train.batch_size_for() / lone.samples_per_second
        for link, policy in contenders[:: -1 if seed % 2 else 1]:
            progress.begin(f"{config.name}, seed {seed}: {policy} on a {link} link")
            overrides = [
                f"seed={seed}",
                f"train.steps={2 * config.train.steps}",
                f"distributed.policy={policy}",
            ]
            overrides.append(f"distributed.sync_delay={step_seconds if link == 'slow' else 0:.5f}s")
            measurement = pool.run(Trial.of(config, overrides, target_loss=targets[-1]))
            times[link, policy].append(seconds_to(targets[-1], measurement.curve) or math.inf)
            needed = [steps_to(targets[-1], each, config) for each in (measurement, lone)]
            samples[link, policy].append(needed[0] / needed[1])
            anchors[link, policy] = measurement.progress[-1].anchor

    def sooner(others: list[float], own: list[float]) -> str:
        misses = sum(math.inf in pair for pair in zip(others, own, strict=True))
        return f"target missed on {misses} of {seeds} seeds" if misses else str(Ratio.of("", others, own))

    loss = f"{statistics.fmean(targets):.3f}"
    rows = [[config.name, "", "alone", loss, "", "", f"{statistics.median(alone):.1f}", "", ""]]
    for (link, policy), own in times.items():
        row = [
            config.name,
            link,
            policy,
            loss,
            str(anchors[link, policy] or ""),
            f"{statistics.median(samples[link, policy]):.2f}×",
            f"{statistics.median(own):.1f}",
        ]
        rows.append([*row, sooner(alone, own), "" if policy == "ddp" else sooner(times[link, "ddp"], own)])
    return rows


def speed_shares(
    pool: WorkerPool, config: Config, slowdowns: list[float], options, progress
) -> list[list[str]]:
    """A slowed worker's speed is taken as the fast one's ÷ its slowdown, which is the most it can be."""

    def timed(name: str, overrides: list[str]) -> Result:
        settings = [*NO_VALIDATION, "train.steps=1000000", *overrides]
        return Result(f"{config.name}: {name}", Trial.of(config, settings, seconds=options.seconds))

    lone = timed("alone", [workers(1)])
    results = {
        name: timed(name, [workers(*slowdowns), *overrides]) for name, overrides in SPEED_POLICIES.items()
    }
    progress.expect((1 + len(results)) * options.rounds)
    interleave(pool, [lone, *results.values()], options.rounds, progress)
    summed = [speed * sum(1 / slowdown for slowdown in slowdowns) for speed in lone.speeds]
    rows = []
    for name, result in results.items():
        if failure := lone.failure or result.failure:
            raise SystemExit(f"{result.name}: {failure}")
        share = Ratio.of(name, result.speeds, summed)
        idle = statistics.median(idle_share(measurement, slowdowns) for measurement in result.measurements)
        spread = f"{share.median:.1%} ({share.low:.1%} to {share.high:.1%})"
        rows.append([config.name, name, spread, f"{idle:.1%}"])
    return rows


def sleepers(options, progress) -> list[list[str]]:
    slowdowns = [1, 1.5, 2.3]
    mapping = {
        "name": "three sleepers",
        "model": "stand_ins.py:Sleeper",
        "data": {"train": "stand_ins.py:points"},
    }
    settings = ["train.batch_size=128", "precision.mode=fp32", workers(*slowdowns)]
    config = with_overrides(parse_config(mapping, Path(__file__).absolute().parent), settings)
    with WorkerPool.open(config) as pool:
        return speed_shares(pool, config, slowdowns, options, progress)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for the cnn and the gpt")
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument(
        "--parts", nargs="+", choices=["race", "speed", "sleep"], default=["race", "speed", "sleep"]
    )
    parser.add_argument("--steps", type=int, default=STEPS, help="of the lone worker; at least 10")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=5, help="of each speed trial")
    parser.add_argument("--seconds", type=float, default=3.0, help="of each speed trial")
    parser.add_argument("--tune", action="store_true", help="only try the grid of learning rates")
    options, console = parser.parse_args(), make_console()
    races, shares = [], []
    with tempfile.TemporaryDirectory() as name, progress_bar() as progress:
        with Path(name, "bible.txt").open("wb") as text:
            subprocess.run(["bible", "-l10000", "gen1:1-rev22:21"], stdout=text, check=True)
        configs = [
            model_config(model, Path(name), options.steps, options.overrides) for model in options.models
        ]
        with WorkerPool.open(configs[0]) as pool:
            if options.tune:
                return show(console, table(["loss at lr", *map(str, GRID)], [tune(pool, c) for c in configs]))
            for config in configs:
                if "speed" in options.parts:
                    shares += speed_shares(pool, config, [1, 2.3], options, progress)
                if "race" in options.parts:
                    races += race(pool, config, options.seeds, progress)
        if "sleep" in options.parts:
            shares += sleepers(options, progress)
    if races:
        header = ["model", "link", "policy", "target", "anchor", "samples", "seconds"]
        header += ["sooner than alone", "than ddp"]
        show(console, heading("Time to the target loss: median (range) over seeds"), table(header, races, 3))
    if shares:
        header = ["model", "policy", "median (range)", "waiting and syncing"]
        show(console, heading("Share of the workers' summed speed"), table(header, shares, 2))


if __name__ == "__main__":
    main()
