"""The `precision` section."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from mpt.config.section import Conflict, Section
from mpt.config.values import (
    AboveOne,
    Count,
    Folded,
    Fraction,
    Globs,
    Positive,
    PrecisionMode,
    expecting,
    fold_name,
)

Fp32Op = Annotated[
    Literal[
        "loss",
        "softmax",
        "layer_norm",
        "batch_norm_stats",
        "embedding",
        "reductions",
        "gradient_accumulation",
        "optimizer_update",
    ],
    BeforeValidator(fold_name),
]


def _default_fp32_ops() -> list[Fp32Op]:
    return ["loss", "softmax", "layer_norm", "batch_norm_stats"]


class ScalerConfig(Section):
    strategy: Annotated[Literal["fixed", "dynamic", "auto"], Folded] = Field(
        "dynamic", description="`dynamic` reacts to overflows; `auto` also moves before one costs a step."
    )
    initial_scale: Positive = Field(65536.0, description="The loss scale at the first step.")
    growth_factor: AboveOne = Field(2.0, description="The factor after `growth_interval` clean steps.")
    backoff_factor: Fraction = Field(0.5, description="The factor after an overflow.")
    growth_interval: Count = Field(2000, description="Clean steps before the scale grows.")
    min_scale: Positive = Field(1.0, description="The scale's floor.")
    max_scale: Positive = Field(16777216.0, description="The scale's ceiling.")
    max_consecutive_overflows: Count = Field(
        5, description="The overflow that makes this many in a row, and each after it, cuts the scale twice."
    )

    def _conflicts(self) -> Iterator[Conflict]:
        if not self.min_scale <= self.initial_scale <= self.max_scale:
            yield (
                "initial_scale",
                f"{self.initial_scale:.10g} is not between min_scale ({self.min_scale:.10g}) "
                f"and max_scale ({self.max_scale:.10g})",
            )


class PrecisionConfig(Section):
    mode: PrecisionMode = Field(
        "auto", description="`auto` measures each worker and takes its fastest safe one."
    )
    fp32_ops: list[Fp32Op] = Field(
        default_factory=_default_fp32_ops, description="Kinds of operation that run in fp32 on every device."
    )
    fp32_modules: Globs = Field(default_factory=list, description="Globs over the modules that run in fp32.")
    cast_model: bool | None = Field(
        None,
        description="Half weights with fp32 masters, in place of fp32 weights under autocast. "
        "`null` is `false` unless a worker needs it to fit.",
    )
    gradient_checkpointing: Annotated[
        bool | Globs | None, expecting("true, false or globs over module names")
    ] = Field(
        None,
        description="Recompute activations in the backward pass: `true`, or globs over modules. "
        "`null` is `false` unless a worker needs it to fit.",
    )
    scaler: ScalerConfig = Field(
        default_factory=ScalerConfig, description="In force when a worker runs fp16."
    )
    max_skipped_steps: Count = Field(50, description="This many non-finite steps in a row is divergence.")
    tf32: bool = Field(False, description="Let fp32 matmuls and convolutions use TF32 on GPUs that have it.")
    fp32_validation: bool = Field(True, description="Validate in fp32, whatever the worker trains in.")
    diagnose: bool = Field(
        True, description="Replay non-finite steps to find the cause, and watch how near fp16 is to overflow."
    )
