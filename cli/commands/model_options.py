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


Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder from mpt train.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="KEY=VALUE",
        help="Config keys to override, such as 'distributed.workers=[{device: cpu}]' to choose the device.",
        show_default=False,
    ),
]
Checkpoint = Annotated[
    str | None,
    typer.Option(
        metavar="WHICH",
        help="The weights to load: final, best, latest, or a checkpoint's name or step number. "
        "By default final, which is the best after an early stop, or latest if the run has not finished.",
        show_default=False,
    ),
]
Ema = Annotated[
    bool,
    typer.Option(
        "--ema", help="Use the weights' exponential moving average. The run's config must have set ema."
    ),
]
Precision = Annotated[
    PrecisionChoice,
    typer.Option(
        case_sensitive=False,
        help="The precision to run in. auto is the one that the run validated in, where the device has it.",
    ),
]
Fields = Annotated[
    list[str] | None,
    typer.Option(
        "--field",
        metavar="FIELD=COLUMN",
        help="Read a field from a column of another name: text=body takes the text from the column body. "
        "Can be repeated. By default, the names are those of the training data.",
        show_default=False,
    ),
]
MaxNewTokens = Annotated[
    int, typer.Option(min=1, metavar="N", help="The maximum number of tokens to generate for an answer.")
]
Temperature = Annotated[
    float, typer.Option(min=0, metavar="T", help="The sampling temperature. 0 is greedy decoding.")
]
TopP = Annotated[
    float,
    typer.Option(
        min=0.001,
        max=1,
        metavar="P",
        help="The probability mass for nucleus sampling. It needs a --temperature above 0.",
    ),
]
Seed = Annotated[int, typer.Option(min=0, metavar="N", help="The random seed for sampling.")]


def refuse_idle_top_p(temperature: float, top_p: float) -> None:
    if top_p < 1 and not temperature:
        raise typer.BadParameter("it does nothing without --temperature", param_hint="--top-p")
