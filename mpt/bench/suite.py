"""`mpt bench` with no config: the built-in models, on data that is made on the spot."""

import dataclasses
import statistics
import sysconfig
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mpt.bench.peers import ALL_PEERS, CONDITIONS, Case, compare, require_peers
from mpt.bench.pool import WorkerPool
from mpt.bench.results import Ratio, Report, TrialCounter
from mpt.config import parse_config, with_overrides
from mpt.errors import InputError

_IMAGES = {"data": {"train": {"path": "images.npz"}}, "train": {"batch_size": 128}}
_TEXT = {"data": {"train": {"path": "text.txt"}, "max_length": 32}, "train": {"batch_size": 32}}
MODELS: dict[str, dict[str, Any]] = {
    "mlp": {"model": "mlp", **_IMAGES},
    "cnn": {"model": "cnn", **_IMAGES},
    "gpt": {"model": {"name": "gpt", "args": {"depth": 2}}, **_TEXT},
}

_EL_CHE = ["distributed.policy=el-che", "distributed.el_che.overhead_target=0.02"]
CASES = {
    "one": Case("one worker", ["distributed.workers=[cpu]"], {"mpt": []}, ("hand-tuned",)),
    "equal": Case("two equal", [], {"mpt": []}, ALL_PEERS),
    "unequal": Case(
        "2.3 to 1",
        ["distributed.workers=[cpu, {device: cpu, slowdown: 2.3}]"],
        {
            "balanced": ["distributed.policy=balanced"],
            "el-che share": [*_EL_CHE, "distributed.el_che.local_batch=share"],
            "el-che whole": [*_EL_CHE, "distributed.el_che.local_batch=whole"],
        },
        ("hand-tuned",),
    ),
}


def run_suite(
    models: Sequence[str],
    case_names: Sequence[str],
    overrides: Sequence[str],
    progress: TrialCounter,
    *,
    peers: bool,
    seconds: float,
    rounds: int,
) -> Report:
    """Run the built-in benchmarks: all of them, where `models` or `case_names` is empty."""
    for option, given, known in (("--model", models, MODELS), ("--case", case_names, CASES)):
        if unknown := [name for name in given if name not in known]:
            raise InputError(f"{option} takes {', '.join(known)}, not {unknown[0]!r}")
    if any(override.startswith("distributed.workers") for override in overrides):
        raise InputError("the built-in suite sets distributed.workers itself; choose with --case")
    cases = [CASES[name] for name in dict.fromkeys(case_names or CASES)]
    if not peers:
        cases = [dataclasses.replace(case, peers=()) for case in cases]
    require_peers(cases)
    report = Report(notes=[CONDITIONS] if peers else [])
    if any(case.name == CASES["unequal"].name for case in cases):
        report.notes.append("The slow worker is simulated: it sleeps 1.3 × its compute time.")
    with tempfile.TemporaryDirectory(prefix="mpt-bench-") as name:
        folder = Path(name)
        common = {"optimizer": {"lr": 3e-4}, "distributed": {"workers": ["cpu", "cpu"]}}
        configs = [
            with_overrides(parse_config({"name": model, **common, **MODELS[model]}, folder), overrides)
            for model in dict.fromkeys(models or MODELS)
        ]
        _write_data(folder)
        progress.expect(len(configs) * (1 + rounds * sum(case.contenders for case in cases)))
        with WorkerPool.open(configs[0]) as pool:
            for config in configs:
                compare(pool, config, cases, report, progress, seconds, rounds)
    report.ratios += geometric_means(report.ratios)
    return report


def geometric_means(ratios: Sequence[Ratio]) -> list[Ratio]:
    """The geometric mean over the models, for each comparison that has several."""
    alike = defaultdict(list)
    for ratio in ratios:
        alike[ratio.name.partition(", ")[2]].append((ratio.median, ratio.low, ratio.high))
    return [
        Ratio(f"geometric mean, {name}", *map(statistics.geometric_mean, zip(*rows, strict=True)))
        for name, rows in alike.items()
        if len(rows) > 1
    ]


def _write_data(folder: Path) -> None:
    """Noisy pictures of ten patterns, some mislabelled to keep the loss clear of 0, and Python source."""
    random, count = np.random.default_rng(0), 32768
    patterns = np.kron(random.integers(0, 96, (10, 7, 7)), np.ones((4, 4))).astype(np.uint8)
    labels = random.integers(0, 10, count)
    images = patterns[labels] + random.integers(0, 160, (count, 28, 28), dtype=np.uint8)
    labels = np.where(random.random(count) < 0.2, random.integers(0, 10, count), labels)
    np.savez(folder / "images.npz", x=images, y=labels)
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:40]
    text = "".join(source.read_text("utf-8", "replace") for source in sources)
    (folder / "text.txt").write_text(text, "utf-8")
