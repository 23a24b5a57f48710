"""Lengths of time, and intervals: steps, epochs, a share of the run, or a time."""

import math
import re
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PlainSerializer, model_serializer

from mpt.config.section import Section

_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
_MILLISECONDS = {
    name: length
    for length, names in {
        1: "ms",
        1000: "s sec secs second seconds",
        60_000: "m min mins minute minutes",
        3_600_000: "h hr hrs hour hours",
        86_400_000: "d day days",
    }.items()
    for name in names.split()
}
_UNITS = {
    "": "steps",
    "step": "steps",
    "steps": "steps",
    "epoch": "epochs",
    "epochs": "epochs",
    "%": "percent",
}


def _terms(value: Any) -> list[tuple[Decimal, str]]:
    """The numbers and units of `3h 50min`; nothing if the value has another form."""
    text = str(value).strip().lower().replace("_", "")
    terms = []
    while match := re.match(rf"({_NUMBER})\s*([a-z%]*)\s*", text):
        if not math.isfinite(float(match[1])):
            return []
        terms.append((Decimal(match[1]), match[2]))
        text = text[match.end() :]
    return [] if text else terms


def _as_seconds(terms: list[tuple[Decimal, str]]) -> float | None:
    if terms and all(unit in _MILLISECONDS for _, unit in terms):
        return float(sum(amount * _MILLISECONDS[unit] for amount, unit in terms) / 1000)
    return None


def _number_text(number: float) -> str:
    return repr(number).removesuffix(".0")


def parse_seconds(value: Any) -> float:
    """A time such as `90s` or `3h50min`. A bare number is seconds."""
    terms = _terms(value)
    seconds = float(terms[0][0]) if [unit for _, unit in terms] == [""] else _as_seconds(terms)
    if seconds is None:
        raise ValueError(f"expected a time such as 200ms, 90s, 10min or 3h50min, got {value!r}")
    return seconds


def seconds_text(seconds: float) -> str:
    for unit, length in (("h", 3600), ("min", 60)):
        if seconds and seconds % length == 0:
            return f"{int(seconds // length)}{unit}"
    return f"{_number_text(seconds)}s"


Seconds = Annotated[
    float, BeforeValidator(parse_seconds, json_schema_input_type=str | float), PlainSerializer(seconds_text)
]


class Interval(Section):
    """A number of steps, `epoch`, `5epochs`, a share of the run (`10%` or 0.1) or a time (`10min`)."""

    amount: float
    unit: Literal["steps", "epochs", "percent", "seconds"]

    @property
    def seconds(self) -> float | None:
        return self.amount if self.unit == "seconds" else None

    def steps(self, steps_per_epoch: int | None, total_steps: int) -> int | None:
        """The length in steps, at least 1. None for a time, and for epochs of a stream."""
        lengths = {"steps": 1, "epochs": steps_per_epoch, "percent": total_steps / 100, "seconds": None}
        length = lengths[self.unit]
        return None if length is None else max(1, round(self.amount * length))

    @classmethod
    def _expand(cls, given: Any) -> Any:
        if isinstance(given, Interval):
            return given
        terms = _terms("1epoch" if str(given).strip().lower() == "epoch" else given)
        if seconds := _as_seconds(terms):
            return {"amount": seconds, "unit": "seconds"}
        if len(terms) == 1 and terms[0][0] > 0 and terms[0][1] in _UNITS:
            amount, unit = terms[0]
            if amount < 1 and not unit:
                amount, unit = amount * 100, "%"
            if unit == "%" and amount > 100:
                raise ValueError(f"{given} is more than the whole run")
            if _UNITS[unit] != "steps" or amount == int(amount):
                return {"amount": float(amount), "unit": _UNITS[unit]}
        raise ValueError(
            "expected a number of steps from 1, epoch, 5epochs, a share of the run (10%), a time (10min) "
            f"or null, got {given!r}"
        )

    @model_serializer
    def _as_written(self) -> int | str:
        if self.unit == "steps":
            return int(self.amount)
        if self.unit == "seconds":
            return seconds_text(self.amount)
        if self.unit == "percent":
            return f"{_number_text(self.amount)}%"
        return "epoch" if self.amount == 1 else f"{_number_text(self.amount)}epochs"

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> dict[str, Any]:
        return {"type": ["number", "string"], "minimum": 0, "pattern": r"^([Ee]poch|[0-9.].*)$"}
