"""What every section of the config shares."""

import difflib
from collections.abc import Iterable, Iterator
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, model_validator

Conflict = tuple[str, str]  # a dotted key within the section, and what is wrong with it


class Conflicts(ValueError):
    """Keys that are valid each alone, but not together."""

    def __init__(self, found: list[Conflict]) -> None:
        super().__init__("; ".join(f"{key}: {message}" for key, message in found))
        self.found = found


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True, protected_namespaces=()
    )

    @classmethod
    def _expand(cls, given: Any) -> Any:
        """The mapping that a short form stands for."""
        return given

    def _conflicts(self) -> Iterator[Conflict]:
        return iter(())

    @model_validator(mode="before")
    @classmethod
    def _read_short_forms(cls, given: Any) -> Any:
        if isinstance(given, dict):
            given = {key: value for key, value in given.items() if not cls._means_default(key, value)}
        return cls._expand(given)

    @classmethod
    def _means_default(cls, key: str, value: Any) -> bool:
        """A section, mapping or list left empty is null in YAML."""
        field = cls.model_fields.get(key)
        return value is None and field is not None and field.default_factory is not None

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if found := list(self._conflicts()):
            raise Conflicts(found)
        return self


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)), None)


def did_you_mean(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """The end of a message, or nothing where no name is close."""
    match = nearest(word, (name for name in known if name != word), cutoff)
    return f'; did you mean "{match}"?' if match else ""
