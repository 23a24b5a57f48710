"""Where things are in a run folder."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def launcher_events(self) -> Path:
        return self.path / "events" / "launcher.jsonl"

    @property
    def worker_events(self) -> Path:
        return self.path / "events" / "workers.jsonl"

    @property
    def thinned(self) -> Path:
        return self.path / "events" / ".thinned.npz"

    @property
    def listed_files(self) -> Path:
        """The images that the run's records name, and their digests at its last start."""
        return self.path / "events" / "listed-files.json"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def model(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def ema(self) -> Path:
        return self.path / "ema.safetensors"

    @property
    def extra_state(self) -> Path:
        """What the final model's `get_extra_state` gave, where that is no tensor."""
        return self.path / "extra_state.json"

    @property
    def frozen(self) -> Path:
        """Frozen weights, saved once a run and left out of checkpoints."""
        return self.path / "frozen.safetensors"

    @property
    def reference(self) -> Path:
        """What a task computed with the model that training started from, such as DPO's reference scores."""
        return self.path / "reference.safetensors"

    @property
    def pretrained(self) -> Path:
        """A Hugging Face model's config, its tokenizer and its adapter's config."""
        return self.path / "pretrained"

    @property
    def adapter_config(self) -> Path:
        """Only a run that trains an adapter has it."""
        return self.pretrained / "adapter_config.json"

    @property
    def model_spec(self) -> Path:
        return self.path / "model.json"

    @property
    def report(self) -> Path:
        return self.path / "report.json"

    @property
    def report_html(self) -> Path:
        return self.path / "report.html"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def lock(self) -> Path:
        """Held by the launcher for as long as it lives."""
        return self.path / ".lock"

    def log(self, rank: int) -> Path:
        return self.path / "logs" / f"rank{rank}.log"

    def tracker_state(self, name: str) -> Path:
        """A tracker's id for this run, and how far into the workers' events it has been sent."""
        return self.path / "events" / f".{name}.json"

    def trace(self, rank: int) -> Path:
        return self.path / "profile" / f"rank{rank}.json"

    def previews(self, step: int) -> Path:
        return self.path / "previews" / f"step-{step:09d}"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft that takes the place of `path`. A reader sees the old file or the new one, never a part."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
