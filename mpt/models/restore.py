"""A run's trained model, as an export reads it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from mpt.config import Config
from mpt.data.pretrained import Pretrained, quietly
from mpt.models.build import build_from_run
from mpt.models.mapped import releasing_files
from mpt.models.migration import read_spec
from mpt.models.spec import ModelSpec
from mpt.runs.folder import RunFolder
from mpt.runs.saved_config import load_saved_config


@dataclass(frozen=True)
class RunModel:
    """A run's description of its model, with one set of its weights."""

    run: RunFolder
    config: Config
    spec: ModelSpec
    pretrained: Pretrained | None
    weights: dict[str, Tensor]

    @classmethod
    def read(cls, run: RunFolder, weights: dict[str, Tensor]) -> "RunModel":
        config = load_saved_config(run)
        pretrained = Pretrained.of_run(run, config) if config.model.hf else None
        return cls(run, config, read_spec(run, config, weights), pretrained, weights)

    def mapped(self) -> Any:
        """Load the model with its weights left in their files. A QLoRA's layers are only marked."""
        with quietly(), releasing_files(self.weights.values()):
            built = build_from_run(
                self.config, self.spec, self.pretrained, self.run, self.weights, as_stored=True
            )
        return built.module.eval()

    def empty(self) -> Any:
        """Build the model with its parameters on the meta device. Nothing of its base is read."""
        with quietly():
            return build_from_run(
                self.config, self.spec, self.pretrained, self.run, None, on_meta=True
            ).module
