"""A run's trained model, for evaluation and export."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from mpt.config import Config
from mpt.data.pretrained import Pretrained
from mpt.models.build import build_from_run, rebuild_start
from mpt.models.migration import read_spec
from mpt.models.quantize import round_layers
from mpt.models.spec import BuiltModel, ModelSpec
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
    def read(
        cls,
        run: RunFolder,
        weights: dict[str, Tensor],
        config: Config | None = None,
        spec: ModelSpec | None = None,
    ) -> "RunModel":
        config = config or load_saved_config(run)
        pretrained = Pretrained.of_run(run, config) if config.model.hf else None
        return cls(run, config, spec or read_spec(run, config, weights), pretrained, weights)

    def trained(self) -> Any:
        """Load the model in fp32. A LoRA run's comes with its adapter unmerged."""
        return _in_fp32(build_from_run(self.config, self.spec, self.pretrained, self.run, self.weights))

    def untrained(self) -> nn.Module:
        """Load the model that a run of `model.hf` started from."""
        assert self.pretrained is not None
        return _in_fp32(rebuild_start(self.config, self.spec, self.pretrained, self.run, self.weights))


def _in_fp32(built: BuiltModel) -> nn.Module:
    """An adapter that was trained on a quantized base has learnt to suit its rounding."""
    round_layers(model := built.module.float())
    return model
