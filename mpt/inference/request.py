"""Which model to use, on which data and on which workers. None of this needs torch."""

import contextlib
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mpt.checkpoint import store
from mpt.config import Config, FileSource, Target, with_overrides
from mpt.config.secrets import secret_keys
from mpt.devices.kinds import is_host
from mpt.errors import InputError, MptError
from mpt.inference.inputs import source_named
from mpt.launch.placement import place_workers
from mpt.printing import printable
from mpt.runs.events import Note, Started
from mpt.runs.folder import RunFolder
from mpt.runs.reader import last_event
from mpt.runs.saved_config import load_saved_config, unsaved_keys
from mpt.runs.units import listed
from mpt.worker.job import WorkerSpec


@dataclass(frozen=True)
class ModelRequest:
    config: Config
    run_dir: Path | None  # None for the untrained model of a config
    checkpoint: str = "final"
    ema: bool = False
    whole: frozenset[tuple[object, ...]] = frozenset()  # the stamps of the run's files that have been checked

    @classmethod
    def of_run(
        cls, run_dir: Path, overrides: Sequence[str], checkpoint: str | None, ema: bool = False
    ) -> "ModelRequest":
        """Without a `checkpoint`, the final weights, or the latest of a run that has not finished."""
        run = RunFolder(run_dir.absolute())
        if not run.config.is_file():
            inside = sorted(file.parent for file in run_dir.glob(f"*/{run.config.name}"))
            advice = f"one inside it, such as {inside[-1]}" if inside else "the one that `mpt train` printed"
            raise InputError(f"{run_dir} is not a run folder: it has no {run.config.name}. Give {advice}.")
        if checkpoint is None:
            checkpoint = "final" if run.model.is_file() else "latest"
            if checkpoint == "latest":
                say(f"{run_dir} has not finished, so its latest checkpoint is used.")
        for override in overrides:
            if not override.startswith(_USEFUL_KEYS):
                raise InputError(
                    f"{override} does nothing to a trained model. These keys do: {', '.join(_USEFUL_KEYS)}."
                )
        config = with_overrides(load_saved_config(run), overrides)
        if lost := [k for k in unsaved_keys(run) if k.startswith("model.") and k not in secret_keys(config)]:
            say(f"The model is built without {listed(lost)}, as mpt does not save credentials.")
        return cls(config, run.path, checkpoint, ema)

    @contextlib.contextmanager
    def pinned(self) -> Iterator["ModelRequest"]:
        """Yield this request for one fixed checkpoint, which a run that is still training does not delete."""
        if self.run_dir is None or self.checkpoint == "final":
            yield self
            return
        with store.pinned(RunFolder(self.run_dir).checkpoints, self.checkpoint) as name:
            yield replace(self, checkpoint=name)

    def workers(self, precision: str = "auto") -> list[WorkerSpec]:
        """Return the config's workers, less those that the run left out, or else this machine's.

        Under `auto`, a CPU worker takes the precision that it validated in. Other workers keep `auto`, since
        loading must first see which of `validated_in` their devices have.
        """
        try:
            specs = place_workers(self.config)
        except MptError:
            if self.run_dir is None:
                raise
            specs = place_workers(with_overrides(self.config, ["distributed.workers=auto"]))
            devices = ", ".join(spec.device for spec in specs)
            say(f"The run's devices are not all here, so it takes {devices}. `mpt devices` says why.")
        used = {worker["device"] for worker in self._reported_workers()}
        if self.config.distributed.workers == "auto" and used and used < {spec.device for spec in specs}:
            specs = [spec for spec in specs if spec.device in used]
        on_cpu = [name for device, name in self._validations() if is_host(device)]

        def chosen(spec: WorkerSpec) -> str:
            if precision != "auto":
                return precision
            if self.run_dir is not None:
                return on_cpu.pop(0) if on_cpu and is_host(spec.device) else "auto"
            model = self.config.model
            freezes = model.lora or model.freeze or model.init_from
            return spec.precision if freezes or not self.config.precision.fp32_validation else "fp32"

        return [spec.model_copy(update={"precision": chosen(spec)}) for spec in specs]

    def validated_in(self, device: str) -> list[str]:
        """Return the precisions in which the run's workers validated, with this device's first."""
        return [name for _, name in sorted(self._validations(), key=lambda each: each[0] != device)]

    @property
    def validated_on_half_weights(self) -> bool:
        """Whether every worker validated on half copies of the weights that it trained."""
        casts = [worker.get("cast_model") for worker in self._reported_workers()]
        return bool(casts) and all(casts) and all(name != "fp32" for _, name in self._validations())

    def batch_size(self, workers: Sequence[WorkerSpec]) -> int:
        """`train.eval_batch_size`, or else what every worker took in a training pass, which must fit."""
        train = self.config.train
        if train.eval_batch_size != "auto":
            return train.eval_batch_size
        reported = self._reported_workers()
        passes = [spec.micro_batch_size for spec in workers] + [w.get("micro_batch_size") for w in reported]
        size = self._report.get("batch_size") if train.batch_size == "auto" else None
        return min([-(-(size or train.batch_size_for()) // self.ranks(workers)), *filter(None, passes)])

    def batch_tokens(self) -> int | None:
        """The most tokens in a batch of the run's validation, where it had such a limit."""
        if self.config.train.eval_batch_size != "auto" or self.config.eval_step is not None:
            return None
        return min(
            filter(None, (w.get("micro_batch_tokens") for w in self._reported_workers())), default=None
        )

    def ranks(self, workers: Sequence[WorkerSpec]) -> int:
        """Return how many workers shared the run's validation. A pipeline's stages all take every batch."""
        return 1 if self._report.get("sharding") == "pipeline" else len(self._reported_workers() or workers)

    def source(self, given: str, fields: Sequence[str] = ()) -> FileSource | Target:
        """A path or a target from the command line. Files are read with the settings of the run's own."""
        return source_named(given, fields, self.config)

    def _validations(self) -> list[tuple[str, str]]:
        """Return each worker's device and the precision that it validated in, as its `Evaluator` got it."""
        workers, sharding = self._reported_workers(), self._report.get("sharding")
        model = self._report.get("model") or self._report
        frozen_in_half = model.get("parameters") != model.get("trainable_parameters")
        if sharding == "full":
            frozen_in_half &= all(worker["precision"] == "bf16" for worker in workers)

        def precision(worker: dict[str, Any]) -> str:
            has_masters = not (sharding == "optimizer" and worker.get("cast_model"))
            in_fp32 = self.config.precision.fp32_validation and has_masters and not frozen_in_half
            return "fp32" if in_fp32 else worker["precision"]

        return [(worker["device"], precision(worker)) for worker in workers]

    def _reported_workers(self) -> list[dict[str, Any]]:
        return [worker for worker in self._report.get("workers", []) if worker.get("active", True)]

    @cached_property
    def _report(self) -> dict[str, Any]:
        """The run's report. One that has none yet gives the same facts in its `Started` event."""
        if self.run_dir is None:
            return {}
        run = RunFolder(self.run_dir)
        with contextlib.suppress(OSError, ValueError):
            return json.loads(run.report.read_bytes())
        started = last_event(run.worker_events, Started)
        return asdict(started) if started else {}


_USEFUL_KEYS = (
    "distributed.workers",
    "train.eval_batch_size",
    "data.val",
    "data.max_length",
    "data.train_on",
    "batch_loss",
    "eval_step",
    "metrics",
)


def say(message: str) -> None:
    """Tell the user, on standard error, since standard output holds the results."""
    print(printable(message), file=sys.stderr, flush=True)


def say_notes(notes: Iterable[Note]) -> None:
    for note in notes:
        say(f"{note.severity}: {note.message}")
