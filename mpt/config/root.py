"""The whole config."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, PlainValidator, SerializeAsAny

from mpt.config.data import DataConfig
from mpt.config.distributed import DistributedConfig
from mpt.config.log import LogConfig
from mpt.config.model import ModelConfig
from mpt.config.optimizer import Ema, OptimizerConfig, ScheduleConfig
from mpt.config.precision import PrecisionConfig
from mpt.config.section import Conflict, Section, did_you_mean
from mpt.config.sharding import sharding_conflicts
from mpt.config.targets import Target, is_target
from mpt.config.train import CheckpointConfig, TrainConfig
from mpt.config.values import Seed, Text, fold_name

LossName = Literal["cross_entropy", "mse", "l1", "bce"]


def _read_loss(given: Any) -> Any:
    if is_target(given) or not isinstance(given, str):
        return Target.model_validate(given)
    names = get_args(LossName)
    if fold_name(given) not in names:
        hint = did_you_mean(fold_name(given), names)
        raise ValueError(f"expected {', '.join(names)} or a target (net.py:loss), got {given!r}{hint}")
    return fold_name(given)


Loss = Annotated[
    LossName | Target, PlainValidator(_read_loss, json_schema_input_type=LossName | Target), SerializeAsAny()
]


class Config(Section):
    """One training run."""

    name: Text = Field("run", description="The run's name. By default, the config file's stem.")
    seed: Seed = Field(0, description="Seeds the weights, the sample order and every random draw.")
    workdir: Path = Field(description="The folder that your code runs in. By default, the config file's.")
    model: ModelConfig = Field(description="What to train: one of `target`, `name` and `hf`.")
    data: DataConfig = Field(description="What to train on.")
    loss: Loss | None = Field(
        None,
        description="A name, or `fn(output, target)`. By default `cross_entropy`.",
    )
    step: Target | None = Field(None, description="In place of `loss`: `fn(model, batch)`.")
    batch_loss: Target | None = Field(
        None, description="`fn(model, *features)`: a loss over the whole batch's rows of what `step` returns."
    )
    eval_step: Target | None = Field(None, description="The step for validation. Defaults to `step`.")
    metrics: Target | None = Field(None, description="`fn(sums) -> {name: value}`, after each validation.")
    preview: Target | None = Field(
        None, description="`fn(model, folder, step)`, on rank 0 at each `eval_every`."
    )
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig, description="How the weights move.")
    schedule: ScheduleConfig = Field(
        default_factory=ScheduleConfig, description="How the learning rate moves."
    )
    ema: Ema | None = Field(None, description="Keep, validate and save a moving average of the weights.")
    train: TrainConfig = Field(default_factory=TrainConfig, description="How long, and in what batches.")
    precision: PrecisionConfig = Field(default_factory=PrecisionConfig, description="Mixed precision.")
    distributed: DistributedConfig = Field(
        default_factory=DistributedConfig, description="The workers, and how they share the work."
    )
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig, description="When to save.")
    log: LogConfig = Field(default_factory=LogConfig, description="What to show and record.")

    def _conflicts(self) -> Iterator[Conflict]:
        yield from sharding_conflicts(self)
        yield from self._plateau_conflicts()
        if self.loss is not None and self.step is not None:
            yield "step", "cannot be given with loss; keep one"
        if self.loss is not None and self.batch_loss is not None:
            yield "batch_loss", "cannot be given with loss; keep one"
        if self.model.hf is not None and "lr" not in self.optimizer.model_fields_set:
            yield (
                "optimizer.lr",
                "is required with model.hf, as the default of 1e-3 wrecks pretrained weights; "
                "try 5e-5, or 2e-4 with lora",
            )

    def _plateau_conflicts(self) -> Iterator[Conflict]:
        asked = {
            "schedule.name": self.schedule.name == "plateau",
            "train.early_stopping": self.train.early_stopping,
        }
        for key in filter(asked.get, asked):
            if self.checkpoint.best is None:
                yield key, "follows checkpoint.best.metric, and checkpoint.best is null; remove that"
            if self.train.eval_every is None:
                yield key, "acts after each validation, and train.eval_every is null; give an interval"
