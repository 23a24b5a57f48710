"""The plain kinds of value: numbers, choices, `auto` and globs."""

from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
)


def expecting(what: str) -> WrapValidator:
    """Give one error for a union, where pydantic gives one for each member."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"expected {what}, got {value!r}") from None

    return WrapValidator(validate)


def fold_choice(value: Any) -> Any:
    """`FP16` is `fp16`, and `el_che` is `el-che`."""
    return value.strip().lower().replace("_", "-") if isinstance(value, str) else value


def fold_name(value: Any) -> Any:
    """The same, for the choices that are spelled with underscores."""
    return value.strip().lower().replace("-", "_") if isinstance(value, str) else value


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, got {str(value).lower()}")
    return value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Folded = BeforeValidator(fold_choice)
_Numeric = BeforeValidator(_refuse_boolean)

Count = Annotated[int, Field(ge=1), _Numeric]
Natural = Annotated[int, Field(ge=0), _Numeric]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), _Numeric]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), _Numeric]
AtLeastOne = Annotated[float, Field(ge=1, allow_inf_nan=False), _Numeric]
AboveOne = Annotated[float, Field(gt=1, allow_inf_nan=False), _Numeric]
BelowOne = Annotated[float, Field(ge=0, lt=1), _Numeric]
Fraction = Annotated[float, Field(gt=0, lt=1), _Numeric]
UpToOne = Annotated[float, Field(ge=0, le=1), _Numeric]
Seed = Annotated[int, Field(ge=0, lt=2**63), _Numeric]

Auto = Annotated[Literal["auto"], Folded]
AutoCount = Annotated[Auto | Count, expecting("auto or a whole number from 1")]
AutoNatural = Annotated[Auto | Natural, expecting("auto or a whole number from 0")]
AutoSwitch = Annotated[Auto | bool, expecting("auto, true or false")]

Text = Annotated[str, Field(min_length=1), WithJsonSchema({"type": ["string", "number"]})]
Globs = Annotated[list[Text], BeforeValidator(_listed, json_schema_input_type=Text | list[Text])]
PrecisionMode = Annotated[Literal["auto", "fp32", "bf16", "fp16"], Folded]
