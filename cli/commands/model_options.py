"""The arguments that `mpt eval`, `mpt predict` and `mpt chat` share."""

import enum
from pathlib import Path
from typing import Annotated

import typer


class PrecisionChoice(enum.StrEnum):
    auto = "auto"
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"


Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...",
        help="Overrides, such as distributed.workers=1 or train.eval_batch_size=8.",
        show_default=False,
    ),
]
Checkpoint = Annotated[
    str | None,
    typer.Option(
        metavar="WHICH",
        help="best, latest, or a checkpoint's name or step. By default, the final weights.",
        show_default=False,
    ),
]
Ema = Annotated[bool, typer.Option("--ema", help="Take the moving average of the weights.")]
Precision = Annotated[
    PrecisionChoice,
    typer.Option(case_sensitive=False, help="auto is fp32, unless the run itself validated in half."),
]
Fields = Annotated[
    list[str] | None,
    typer.Option(
        "--field",
        metavar="NAME=OWN",
        help="The file's own name for a field, as in text=body. By default, as in the run's data.",
        show_default=False,
    ),
]
MaxNewTokens = Annotated[int, typer.Option(min=1, help="The most tokens in a generated answer.")]
Temperature = Annotated[
    float, typer.Option(min=0, help="Draw each token at this temperature. 0 takes the likeliest.")
]
TopP = Annotated[
    float, typer.Option(min=0.001, max=1, help="Draw among the likeliest tokens that add up to this share.")
]
Seed = Annotated[int, typer.Option(min=0, help="For the draws under --temperature.")]


def refuse_idle_top_p(temperature: float, top_p: float) -> None:
    if top_p < 1 and not temperature:
        raise typer.BadParameter("it does nothing without --temperature", param_hint="--top-p")
