"""The `log` section."""

from typing import Annotated, Any

from pydantic import Field, PlainValidator, SerializeAsAny, TypeAdapter

from mpt.config.arguments import Arguments
from mpt.config.section import Section
from mpt.config.targets import Target
from mpt.config.values import AutoNatural, Text, expecting


class Mlflow(Section):
    tracking_uri: Text | None = Field(
        None, description="A server or a local store. By default, MLflow's own."
    )
    experiment: Text | None = Field(None, description="Its name. It is created if it does not exist.")


def _read_mlflow(given: Any) -> Any:
    if isinstance(given, dict | Mlflow):
        return Mlflow.model_validate(given)
    switch: Any = Annotated[bool, expecting("true, false or {tracking_uri: ..., experiment: ...}")]
    return TypeAdapter(switch).validate_python(given)


class LogConfig(Section):
    statistics: bool = Field(True, description="Show the loss scaler's statistics while training.")
    answers: AutoNatural = Field(
        "auto",
        description="Held-out prompts that a Hugging Face model answers before and after training. "
        "`auto` is 3, or none under `sharding: full`.",
    )
    tensorboard: bool = Field(False, description="Write TensorBoard files into the run folder.")
    wandb: Annotated[bool | Arguments, expecting("true, false or arguments for wandb.init")] = Field(
        False, description="Log to Weights & Biases: `true`, or arguments for `wandb.init`."
    )
    mlflow: Annotated[
        bool | Mlflow, PlainValidator(_read_mlflow, json_schema_input_type=bool | Mlflow), SerializeAsAny()
    ] = Field(False, description="Log to MLflow: `true`, or the keys below.")
    target: Target | None = Field(None, description="`fn(step, metrics)`, called for each logged row.")

    @property
    def trackers(self) -> list[str]:
        """The keys of the trackers that are turned on."""
        names = ("tensorboard", "wandb", "mlflow", "target")
        return [name for name in names if getattr(self, name) not in (False, None)]
