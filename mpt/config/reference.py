"""The tables of docs/config.md. `python -m mpt.config.reference docs/config.md` rewrites them."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from mpt.config.intervals import Seconds, seconds_text
from mpt.config.optimizer import Group, TorchOptions
from mpt.config.problems import sections_in
from mpt.config.root import Config
from mpt.config.sources import FileSource
from mpt.config.targets import Target

MARKER = "<!-- Generated from here on by `python -m mpt.config.reference docs/config.md`. -->\n"


def reference() -> str:
    tables: dict[str, list[str]] = {"Top level": []}
    for name, field in Config.model_fields.items():
        if inner := [section for section in sections_in(field.annotation) if section is not Target]:
            tables[f"`{name}`"] = list(_rows(inner[0], f"{name}."))
        if not inner or field.default is None:
            tables["Top level"].append(_row(name, field))
    tables["A file source, under `data.train` or `data.val`"] = list(_rows(FileSource, ""))
    head = "| key | default | meaning |\n|---|---|---|\n"
    return "".join(f"\n### {title}\n\n{head}{''.join(rows)}" for title, rows in tables.items())


def _rows(section: type[BaseModel], prefix: str) -> Iterator[str]:
    inherited = TorchOptions.model_fields if issubclass(section, TorchOptions) else {}
    names = [name for name in section.model_fields if name not in inherited]
    for name in names if section is Group else [*names, *inherited]:
        field = section.model_fields[name]
        yield _row(prefix + name, field)
        for inner in sections_in(field.annotation):
            if inner not in (Target, FileSource):
                yield from _rows(inner, f"{prefix}{name}{'.N.' if 'list[' in str(field.annotation) else '.'}")


def _row(key: str, field: FieldInfo) -> str:
    choices = _choices(field.annotation)
    listed = f" Values: {', '.join(f'`{choice}`' for choice in choices)}." if len(choices) > 1 else ""
    return f"| `{key}` | {_default(key, field)} | {field.description}{listed} |\n"


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for argument in get_args(annotation) for choice in _choices(argument)]


def _default(key: str, field: FieldInfo) -> str:
    if key in ("name", "workdir"):
        return ""
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if isinstance(value, BaseModel):
        value = value.model_dump()
        if isinstance(value, dict):
            return ""
    if isinstance(value, float):
        is_time = get_args(Seconds)[-1] in field.metadata
        return f"`{seconds_text(value) if is_time else format(value, '.10g')}`"
    return "`" + json.dumps(value).replace('"', "") + "`"


if __name__ == "__main__":
    page = Path(sys.argv[1])
    page.write_text(page.read_text("utf-8").partition(MARKER)[0] + MARKER + reference(), "utf-8")
