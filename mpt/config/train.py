"""The `train` and `checkpoint` sections."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from mpt.config.intervals import Interval, Seconds
from mpt.config.metric_direction import known_direction
from mpt.config.section import Conflict, Section
from mpt.config.values import AutoCount, AutoSwitch, Count, Folded, NonNegative, Positive, Text, expecting

CompileMode = Annotated[
    Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"], Folded
]
Compile = Annotated[
    bool | CompileMode,
    expecting("true, false, default, reduce-overhead, max-autotune or max-autotune-no-cudagraphs"),
]

# For `batch_size: auto`. A loss that compares the samples of a batch needs more of them.
LARGEST_BATCH, SMALLEST_BATCH, SMALLEST_WHOLE_BATCH, STEPS_AN_EPOCH = 64, 4, 16, 50


class EarlyStopping(Section):
    patience: Count = Field(3, description="Stop after this many validations in a row without a better one.")
    min_delta: NonNegative = Field(0.0, description="A gain of no more than this is not better.")
    restore_best: bool = Field(
        True, description="After a stop, the final weights are the best checkpoint's, not the last step's."
    )


class TrainConfig(Section):
    epochs: Count | None = Field(1, description="Passes over the training data.")
    steps: Count | None = Field(None, description="In place of `epochs`: batches to train on.")
    batch_size: AutoCount = Field(
        "auto",
        description="Samples in one step, of all workers together. `auto` is 64, halved until an epoch has "
        "50 steps, down to 4, or to 16 under a loss over the whole batch.",
    )
    micro_batch_size: AutoCount = Field(
        "auto", description="The most that one worker takes in one pass. The rest is accumulated."
    )
    micro_batch_tokens: AutoCount | None = Field(
        "auto",
        description="With `model.hf`: the most tokens in one pass. `auto` measures; "
        "`null` cuts by samples alone.",
    )
    min_micro_batch_size: AutoCount = Field(
        "auto", description="The least in one pass: 2 with BatchNorm, otherwise 1."
    )
    eval_batch_size: AutoCount = Field("auto", description="Samples in one validation pass.")
    eval_every: Interval | None = Field(
        Interval.model_validate("epoch"), description="How often to validate. `null` is only at the end."
    )
    eval_at_start: bool = Field(False, description="Validate before the first step too, to show the gain.")
    max_grad_norm: Positive | None = Field(None, description="Clip the combined gradient to this norm.")
    clip_value: Positive | None = Field(None, description="Clip each gradient value to this size.")
    max_time: Seconds | None = Field(None, description="Then write a checkpoint and exit with status 75.")
    early_stopping: EarlyStopping | None = Field(
        None, description="End the run when `checkpoint.best.metric` stops improving."
    )
    compile: Compile = Field(False, description="Use `torch.compile`: `true`, or one of its modes.")
    fast_path: bool = Field(
        True, description="For a Hugging Face language model: skip padding and full logits, after a check."
    )
    own_loss_terms: bool = Field(
        True, description="Train any terms that a Hugging Face model adds to its loss, such as a z-loss."
    )
    keep_score_head: bool = Field(
        True, description="With two classes, train a reranker's own head of one score, and not a new head."
    )
    quantize_reference: bool = Field(
        True, description="For `dpo` from an earlier adapter: quantize the reference if the model is."
    )
    mask_duplicates: bool = Field(
        True, description="For `embedding`: a copy of an anchor or of its positive is not its negative."
    )
    default_prompt: bool = Field(
        True, description="Put the default prompt of a sentence-transformers model before its input."
    )
    channels_last: AutoSwitch = Field(
        "auto", description="The memory layout of convolutions. `auto` uses it where it is safe and faster."
    )

    @classmethod
    def _expand(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("steps") is not None:
            return {"epochs": None, **given}
        return given

    def batch_size_for(self, samples: int | None = None, whole_batch: bool = False) -> int:
        """Return the batch size for so many training samples. A stream has no such number."""
        if self.batch_size != "auto":
            return self.batch_size
        least = 1 if self.min_micro_batch_size == "auto" else self.min_micro_batch_size
        size, smallest = LARGEST_BATCH, SMALLEST_WHOLE_BATCH if whole_batch else SMALLEST_BATCH
        while samples is not None and samples < STEPS_AN_EPOCH * size and size > smallest:
            size //= 2
        return max(size, least)

    def _conflicts(self) -> Iterator[Conflict]:
        if self.epochs is not None and self.steps is not None:
            yield "steps", "cannot be given with train.epochs; keep one"
        if self.epochs is None and self.steps is None:
            yield "epochs", "give train.epochs or train.steps"
        if self.max_time == 0:
            yield "max_time", "must be above 0; null is no limit"
        for key in ("batch_size", "micro_batch_size"):
            most = getattr(self, key)
            if self.min_micro_batch_size != "auto" and most != "auto" and self.min_micro_batch_size > most:
                yield "min_micro_batch_size", f"is above train.{key} ({most})"


class Best(Section):
    metric: Text = Field("val_loss", description="The validation metric that ranks checkpoints.")
    mode: Annotated[Literal["min", "max"], Folded] = Field(
        "min", description="Which end of it is best. Well-known names such as `val_f1` default to `max`."
    )

    @classmethod
    def _expand(cls, given: Any) -> Any:
        if isinstance(given, dict) and (mode := known_direction(str(given.get("metric")))):
            return {"mode": mode, **given}
        return given

    def direction_warning(self) -> str | None:
        """Why `mode` may be the wrong way round: it was assumed, or it goes against the metric's name."""
        usual, kept = known_direction(self.metric), "lowest" if self.mode == "min" else "highest"
        if usual is None and "mode" not in self.model_fields_set:
            return (
                f'mpt does not know which way "{self.metric}" improves, so it assumes mode: min and takes '
                "the lowest value as the best. Set checkpoint.best.mode to min or max."
            )
        if usual not in (None, self.mode):
            return (
                f'checkpoint.best.mode is {self.mode}, so the {kept} "{self.metric}" counts as the best. '
                f"A metric of that name usually takes checkpoint.best.mode={usual}."
            )
        return None


class CheckpointConfig(Section):
    every: Interval | None = Field(
        Interval.model_validate("10min"), description="How often to save. `null` is only at the end."
    )
    keep: Count = Field(2, description="How many of the newest checkpoints stay, beside the best.")
    best: Best | None = Field(Best(), description="Keep the best checkpoint too. `null` turns that off.")
