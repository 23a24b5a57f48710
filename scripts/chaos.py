#!/usr/bin/env python
"""Kill a random worker or the launcher at a random moment, resume, and check that nothing was lost.

A round is one SIGKILL. One run takes several, so that a round costs about one launch. Under ddp, in
pipeline stages and with streamed weights, a run must end with the uninterrupted run's weights, bit for bit.
In every arrangement each sample must be trained once an epoch, and no process may be left. The seed fixes
the victims and the steps; the instant within a step is the machine's.

One more run then fails inside validation, `metrics`, `preview`, saving and export, by an error, for lack of
memory or by a kill. A failed validation must leave a checkpoint of its own step, and a failed export nothing.
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import psutil
from safetensors.numpy import load_file

STREAMED = ["distributed.workers.0.streamed_blocks=2", "distributed.workers.1.streamed_blocks=1"]
ARRANGEMENTS = {
    "ddp": ["distributed.policy=ddp"],
    "balanced": ["distributed.policy=balanced"],
    "el-che": ["distributed.policy=el-che"],
    "pipeline": ["distributed.sharding=pipeline", "train.micro_batch_size=4", "preview=null"],
    "streaming": ["distributed.policy=ddp", "distributed.offload=frozen", *STREAMED],
}
REPEATABLE = ("ddp", "pipeline", "streaming")  # whose shares do not follow the clock
SAMPLES, BATCH, EPOCHS = 480, 12, 3
STEPS = SAMPLES // BATCH * EPOCHS
EVAL_EVERY = 10
PATIENCE = 300.0
MARK = "MPT_CHAOS_FOLDER"

# `visits` has one entry a sample, and its gradient is -1/BATCH for each visit. With plain SGD at a rate of
# BATCH * 3**epoch it ends as a number in base 3, whose digits are the sample's visits in each epoch.
CONFIG = f"""\
model: {{target: "job.py:Net", args: {{size: {SAMPLES}}}}}
data:
  train: {{target: "job.py:samples", args: {{size: {SAMPLES}}}}}
  val: {{target: "job.py:samples", args: {{size: {BATCH}}}}}
  loader_workers: 0
step: job.py:step
eval_step: job.py:eval_step
metrics: job.py:metrics
preview: job.py:preview
optimizer:
  name: sgd
  lr: 0.003
  groups: [{{match: visits.weight, lr_scale: {BATCH / 0.003}}}, {{match: "blocks.*", momentum: 0.5}}]
schedule: {{target: "job.py:schedule", args: {{steps_per_epoch: {SAMPLES // BATCH}}}}}
train: {{epochs: {EPOCHS}, batch_size: {BATCH}, eval_every: {EVAL_EVERY}}}
precision: {{mode: fp32}}
distributed: {{workers: [cpu, {{device: cpu, slowdown: 1.5}}], el_che: {{local_batch: share}}}}
checkpoint: {{every: 4}}
"""


class Fault(Exception):
    pass


@dataclass(frozen=True)
class Kill:
    victim: str  # "launcher", or a rank
    step: int  # once a checkpoint has reached it
    delay: float

    @classmethod
    def draw(cls, rng: random.Random) -> "Kill":
        victim = rng.choice(["launcher", "0", "1"])
        if rng.random() < 0.2:
            return cls(victim, 0, rng.uniform(0, 3))  # during start-up
        return cls(victim, rng.randrange(1, STEPS - 8), rng.uniform(0, 0.04))


@dataclass(frozen=True)
class Failure:
    place: str
    how: str  # "error", "memory" or "kill"
    rank: str = "0"
    step: int = 0  # from this one on
    spared: int = 0  # visits to the place that pass first

    @classmethod
    def draw(cls, place: str, how: str, step: int, rng: random.Random) -> "Failure":
        rank = rng.choice("01") if place in ("validation", "metrics") else "0"
        return cls(place, how, rank, step, rng.randrange(10) if place == "saving" else 0)

    def order(self, project: Path) -> Path:
        """Write the file that the job reads, and deletes as it fails."""
        (path := project / "failure.json").write_text(json.dumps(asdict(self)))
        return path


FAILURES = [
    ("validation", "kill", 10),
    ("saving", "kill", 18),
    ("preview", "error", 50),
    ("saving", "error", 58),
    ("metrics", "error", 90),
    ("preview", "kill", 110),
    ("validation", "error", STEPS),
    ("validation", "memory", STEPS),
]


class Run:
    def __init__(self, project: Path, name: str, arrangement: str) -> None:
        self._project, self._keys = project, ARRANGEMENTS[arrangement]
        self._folder, self._log = project / name, project / f"{name}.log"

    def suffer(self, kill: Kill) -> bool:
        """Start or resume, and strike. False if the run finished first."""
        launcher, began, deadline = self._start(), self._saved_step(), time.monotonic() + PATIENCE
        victim = None
        while launcher.poll() is None:
            if time.monotonic() > deadline:
                raise Fault(f"no progress; see {self._log}")
            victim = victim or self._find(kill.victim, launcher)
            if victim and (kill.step == 0 or self._saved_step() >= max(kill.step, began + 1)):
                break
            time.sleep(0.005 if victim else 0.05)
        time.sleep(kill.delay)
        if victim and launcher.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.kill()
        return self._wait(launcher, allowed=(0, -9 if kill.victim == "launcher" else 1)) != 0

    def fail(self, failure: Failure) -> None:
        """Start or resume, until the job fails as ordered. A lack of memory must not end it."""
        order, before = failure.order(self._project), self._saved_step()
        status = self._wait(self._start(), allowed=(0,) if failure.how == "memory" else (1,))
        if order.exists():
            raise Fault(f"{failure} never happened; see {self._log}")
        saved = self._saved_step()
        if saved < before or (status and failure.place != "saving" and saved < failure.step):
            raise Fault(f"{failure} left step {saved} as the newest checkpoint")
        if failure.step == STEPS and not (self._folder / "model.safetensors").exists():
            raise Fault(f"{failure} left no model")

    def fail_export(self, how: str, weights: dict[str, np.ndarray]) -> None:
        """An export that fails leaves no file, and the same command then works."""
        out = self._project / "exported" / f"{how}.safetensors"
        out.parent.mkdir(exist_ok=True)
        command = [sys.executable, self._project / "job.py", "export", self._folder, out]
        order = Failure("export", how, spared=1).order(self._project)
        if not subprocess.run(command, capture_output=True).returncode or order.exists() or out.exists():
            raise Fault(f"the export did not fail as ordered, or left {out}")
        if (retry := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise Fault(f"the export cannot be repeated: {retry.stderr}")
        if not same_weights(load_file(out), weights):
            raise Fault(f"{out} does not hold the run's weights")

    def finish(self) -> dict[str, np.ndarray]:
        self._wait(self._start(), allowed=(0,))
        report = json.loads((self._folder / "report.json").read_text())
        counted = report["status"], report["steps"], report["samples"]
        if counted != ("completed", STEPS, SAMPLES * EPOCHS):
            raise Fault(f"{self._folder} reports {counted}")
        weights = load_file(self._folder / "model.safetensors")
        once = sum(3**epoch for epoch in range(EPOCHS))
        if wrong := np.flatnonzero(~(np.abs(weights["visits.weight"] - once) < 0.5)).tolist():
            raise Fault(f"{self._folder}: samples {wrong} were not trained once an epoch")
        return weights

    def _start(self) -> subprocess.Popen[bytes]:
        mpt = str(Path(sys.executable).with_name("mpt"))
        command = [mpt, "train", "chaos.yaml", *self._keys, "--auto-resume"]
        with self._log.open("ab") as log:
            return subprocess.Popen(
                [*command, "--run-dir", self._folder],
                cwd=self._project,
                env=os.environ | {MARK: str(self._project), "OMP_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _wait(self, launcher: subprocess.Popen[bytes], allowed: tuple[int, ...]) -> int:
        if (status := launcher.wait(PATIENCE)) not in allowed:
            raise Fault(f"exit status {status}; see {self._log}")
        deadline = time.monotonic() + (10 if status < 0 else 0)
        while left := processes_of(self._project):
            if time.monotonic() > deadline:
                raise Fault(f"processes left behind: {list(left)}")
            time.sleep(0.05)
        return status

    def _find(self, victim: str, launcher: subprocess.Popen[bytes]) -> psutil.Process | None:
        if victim == "launcher":
            return psutil.Process(launcher.pid)
        ranked = [
            p for p, environment in processes_of(self._project).items() if environment.get("RANK") == victim
        ]
        return min(ranked, key=psutil.Process.create_time, default=None)

    def _saved_step(self) -> int:
        names = self._folder.glob("checkpoints/[0-9]*-step-*[0-9]")
        return max((int(path.name.rpartition("-")[2]) for path in names), default=0)


def processes_of(project: Path) -> dict[psutil.Process, dict[str, str]]:
    found = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if (environment := process.environ()).get(MARK) == str(project):
                found[process] = environment
    return found


def same_weights(one: dict[str, np.ndarray], other: dict[str, np.ndarray]) -> bool:
    return one.keys() == other.keys() and all(np.array_equal(one[name], other[name]) for name in one)


@functools.cache
def uninterrupted(project: Path, arrangement: str) -> dict[str, np.ndarray]:
    return Run(project, f"uninterrupted-{arrangement}", arrangement).finish()


def fail_outside_training(project: Path, arrangement: str, rng: random.Random) -> None:
    run, staged = Run(project, "failing", arrangement), arrangement == "pipeline"
    failures = [each for each in FAILURES if not (staged and each[0] == "preview")]
    for place, how, step in failures:
        failure = Failure.draw(place, how, step, rng)
        run.fail(failure)
        print(f"{how} in {place} on rank {failure.rank}, from step {failure.step}", flush=True)
    weights = run.finish()
    if arrangement in REPEATABLE and not same_weights(weights, uninterrupted(project, arrangement)):
        raise Fault("the failing run did not end with the uninterrupted run's weights")
    for how in ("error", "kill"):
        run.fail_export(how, weights)
        print(f"{how} in export", flush=True)
    print(f"{len(failures) + 2} failures outside training, and nothing lost")


def torment(project: Path, rounds: int, per_run: int, arrangements: list[str], rng: random.Random) -> None:
    done = 0
    for number, arrangement in enumerate(itertools.cycle(arrangements), 1):
        run = Run(project, f"run-{number}", arrangement)
        kills = [Kill.draw(rng) for _ in range(min(per_run, rounds - done))]
        for kill in sorted(kills, key=lambda kill: kill.step or rng.randrange(STEPS)):
            if not run.suffer(kill):
                break
            done += 1
            who = "the launcher" if kill.victim == "launcher" else f"rank {kill.victim}"
            when = f"past step {kill.step}" if kill.step else f"{kill.delay:.1f} s into its start"
            print(f"round {done}: {arrangement}, killed {who} {when}", flush=True)
        weights = run.finish()
        if arrangement in REPEATABLE and not same_weights(weights, uninterrupted(project, arrangement)):
            raise Fault(f"run-{number} did not end with the uninterrupted run's weights")
        print(f"run {number}: intact", flush=True)
        if done >= rounds:
            print(f"{done} kills in {number} run(s), and nothing lost")
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--kills-per-run", type=int, default=5)
    parser.add_argument("--no-failures", action="store_true", help="leave out those outside training")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--arrangement", choices=ARRANGEMENTS, help="default: each in turn")
    options = parser.parse_args()
    if min(options.rounds, options.kills_per_run) < 1:
        parser.error("--rounds and --kills-per-run must be 1 or more")
    project = Path(tempfile.mkdtemp(prefix="chaos-"))
    arrangements = [options.arrangement] if options.arrangement else list(ARRANGEMENTS)
    try:
        shutil.copy(Path(__file__).with_name("chaos_job.py"), project / "job.py")
        (project / "chaos.yaml").write_text(CONFIG)
        rng = random.Random(options.seed)
        torment(project, options.rounds, options.kills_per_run, arrangements, rng)
        if not options.no_failures:
            fail_outside_training(project, arrangements[0], rng)
    except Fault as fault:
        sys.exit(f"FAILED: {fault}\nThe runs are kept in {project}")
    finally:
        for process in processes_of(project):
            with contextlib.suppress(psutil.Error):
                process.kill()
    shutil.rmtree(project)


if __name__ == "__main__":
    main()
