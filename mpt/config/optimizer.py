"""The `optimizer`, `schedule` and `ema` sections."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from mpt.config.arguments import Arguments
from mpt.config.intervals import Interval
from mpt.config.model import name_or_target
from mpt.config.section import Conflict, Section
from mpt.config.targets import TargetName
from mpt.config.values import BelowOne, Count, Folded, Fraction, Natural, NonNegative, Text, UpToOne

_ADAM = {"betas": (0.9, 0.999), "eps": 1e-8, "amsgrad": False, "maximize": False}
TORCH_DEFAULTS: dict[str, dict[str, Any]] = {
    "adamw": {**_ADAM, "weight_decay": 0.01},
    "adamw-8bit": {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01},
    "adam": {**_ADAM, "weight_decay": 0.0},
    "sgd": {"momentum": 0.0, "dampening": 0.0, "nesterov": False, "weight_decay": 0.0, "maximize": False},
    # The decay is left to each of its two optimizers. Moonshot's adjustment lets them share a learning rate.
    "muon": {
        "momentum": 0.95,
        "nesterov": True,
        "adjust_lr_fn": "match_rms_adamw",
        "betas": (0.9, 0.999),
        "eps": 1e-8,
        "weight_decay": None,
    },
}
PLATEAU_KEYS = ("factor", "patience")


class TorchOptions(Section):
    """The arguments of torch's optimizers. None is "not set"."""

    weight_decay: NonNegative | None = Field(
        None, description="0.01 for `adamw`, and 0.1 on the hidden matrices of `muon`; otherwise 0."
    )
    betas: tuple[BelowOne, BelowOne] | None = Field(
        None, description="`adamw`, `adam`, `muon`: [0.9, 0.999]."
    )
    eps: NonNegative | None = Field(None, description="`adamw`, `adam`, `muon`: 1e-8.")
    amsgrad: bool | None = Field(None, description="`adamw`, `adam`: false.")
    momentum: NonNegative | None = Field(None, description="`sgd`: 0. `muon`: 0.95.")
    dampening: UpToOne | None = Field(None, description="`sgd`: 0.")
    nesterov: bool | None = Field(None, description="`sgd`: false. `muon`: true.")
    maximize: bool | None = Field(
        None, description="Whether to raise the loss, not lower it. By default false."
    )
    adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = Field(
        None, description="`muon`: how a matrix's shape scales its learning rate; `match_rms_adamw`."
    )

    def _given(self) -> dict[str, Any]:
        return {key: value for key in TorchOptions.model_fields if (value := getattr(self, key)) is not None}


class Group(TorchOptions):
    match: Text = Field("*", description="A glob over parameter names.")
    min_ndim: Natural | None = Field(None, description="Only parameters with at least this many dimensions.")
    max_ndim: Natural | None = Field(
        None, description="Only those with at most this many; 1 is biases and norms."
    )
    lr_scale: NonNegative = Field(1.0, description="A factor on `optimizer.lr`.")
    muon: bool | None = Field(
        None, description="With `muon`: give these matrices to Muon (`true`) or to AdamW (`false`)."
    )

    def options(self) -> dict[str, Any]:
        """The optimizer arguments that this group sets."""
        return self._given()

    def _conflicts(self) -> Iterator[Conflict]:
        if self.min_ndim is not None and self.max_ndim is not None and self.min_ndim > self.max_ndim:
            yield "min_ndim", "is above max_ndim, so the group matches nothing"


class OptimizerConfig(TorchOptions):
    name: Annotated[Literal["adamw", "adamw-8bit", "adam", "sgd", "muon"], Folded] | None = Field(
        "adamw", description="One of torch's optimizers, or bitsandbytes' AdamW with 8-bit state."
    )
    target: TargetName | None = Field(
        None,
        description="In place of `name`: `fn(param_groups)`, which returns an optimizer or a list of them.",
    )
    args: Arguments = Field(default_factory=dict, description="Keyword arguments for `target`.")
    lr: NonNegative | None = Field(1e-3, description="The peak learning rate. Required with `model.hf`.")
    groups: list[Group] = Field(
        default_factory=list,
        description="Parameters with their own `weight_decay` or other options. The first match wins.",
    )

    def options(self) -> dict[str, Any]:
        """torch's keyword arguments, with its defaults filled in. For a target, only `lr`, if set."""
        lr = {} if self.lr is None else {"lr": self.lr}
        defaults = TORCH_DEFAULTS.get(self.name or "", {})
        return {**lr, **{key: value for key, value in defaults.items() if value is not None}, **self._given()}

    @property
    def is_flat(self) -> bool:
        """Whether it updates each element alone, so that it can run over any span of a flat buffer."""
        return self.name in ("adamw", "adam", "sgd")

    @classmethod
    def _expand(cls, given: Any) -> Any:
        given = name_or_target(given)
        if isinstance(given, dict) and given.get("target") is not None:
            return {"name": None, "lr": None, **given}
        return given

    def _conflicts(self) -> Iterator[Conflict]:
        yield from _name_or_target_conflicts(self, "optimizer")
        for index, group in enumerate(self.groups):
            if group.muon is not None and self.name != "muon":
                yield f"groups.{index}.muon", "does nothing unless optimizer.name is muon"
        if self.name is None:
            for key in self._given():
                yield key, "does not reach a target; put it under optimizer.args"
            if self.lr is not None and "lr" in self.args:
                yield "lr", "is given under optimizer.args too; keep one"
            return
        if self.lr is None:
            yield "lr", f"{self.name} needs a learning rate"
        parts = {"": self} | {f"groups.{index}.": group for index, group in enumerate(self.groups)}
        for prefix, part in parts.items():
            for key in part._given():
                if key not in TORCH_DEFAULTS[self.name]:
                    yield prefix + key, f"is not an argument of {self.name}"
            options = self._given() | part._given()
            if (
                self.name == "sgd"
                and part.nesterov
                and (not options.get("momentum") or options.get("dampening"))
            ):
                yield prefix + "nesterov", "needs momentum above 0 and no dampening"


def _zero_is_none(value: Any) -> Any:
    return None if str(value).strip() in ("0", "0.0", "0%", "0steps", "0epochs") else value


class ScheduleConfig(Section):
    name: Annotated[Literal["constant", "cosine", "linear", "wsd", "plateau"], Folded] | None = Field(
        "constant", description="The shape after the warm-up. `wsd` decays over the last 20%."
    )
    target: TargetName | None = Field(
        None, description="In place of `name`: `fn(step, total_steps) -> multiplier`."
    )
    args: Arguments = Field(default_factory=dict, description="Keyword arguments for `target`.")
    warmup: Annotated[Interval | None, BeforeValidator(_zero_is_none)] = Field(
        None, description="A linear rise, over steps, epochs or a fraction of the run."
    )
    min_lr_ratio: UpToOne = Field(0.0, description="Where the decay ends, as a fraction of `optimizer.lr`.")
    factor: Fraction = Field(0.1, description="`plateau`: what each cut multiplies the learning rate by.")
    patience: Natural = Field(
        10, description="`plateau`: validations without a better `checkpoint.best.metric` to let pass."
    )

    @classmethod
    def _expand(cls, given: Any) -> Any:
        given = name_or_target(given)
        if isinstance(given, dict) and given.get("target") is not None:
            return {"name": None, **given}
        return given

    def _conflicts(self) -> Iterator[Conflict]:
        yield from _name_or_target_conflicts(self, "schedule")
        if self.target and self.target.startswith("torch.optim"):
            yield (
                "target",
                "cannot be one of torch's schedulers; set schedule.name to cosine, linear, wsd or plateau, "
                "or name a function of (step, total_steps) that returns the factor on optimizer.lr",
            )
        if self.warmup is not None and self.warmup.seconds is not None:
            yield (
                "warmup",
                "cannot be a time, as the learning rate follows the data; give steps, epochs or a share",
            )
        if self.min_lr_ratio and self.name in ("constant", None):
            yield "min_lr_ratio", "does nothing unless schedule.name is cosine, linear, wsd or plateau"
        for key in PLATEAU_KEYS:
            if self.name != "plateau" and getattr(self, key) != ScheduleConfig.model_fields[key].default:
                yield key, "does nothing unless schedule.name is plateau"


def _name_or_target_conflicts(section: OptimizerConfig | ScheduleConfig, key: str) -> Iterator[Conflict]:
    if section.name is None and section.target is None:
        yield "name", "give a name or a target"
    if section.name is not None and section.target is not None:
        yield "target", f"cannot be given with {key}.name; keep one"
    if section.args and section.target is None:
        yield "args", f"is for {key}.target; the options of {section.name} go directly under {key}"


class Ema(Section):
    decay: Fraction = Field(0.999, description="The fraction of the average that each update keeps.")
    every: Count = Field(1, description="Steps between updates.")
