"""The data named on the command line, which is read with the settings of the run's own where they fit."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mpt.config import Config, FileSource, Target
from mpt.config.data import listed_sources
from mpt.config.overrides import read_override_value
from mpt.config.sources import FieldNames
from mpt.errors import InputError

OF_RECORDS = ("pack", "ignore", "label_separator")  # taken from the run's data for any file
OF_FORMAT = ("format", "delimiter", "quoted")  # for a file with the same suffix
MAPPING = "'{path: a.tsv, quoted: false}'"


def source_named(given: str, fields: Sequence[str], config: Config) -> FileSource | Target:
    """A path, a target, or a mapping with the keys of `data.val`."""
    file, _, name = given.rpartition(":")
    if name.isidentifier() and file and not Path(given).exists():
        if fields:
            raise InputError(f"--field does nothing for the target {given}.")
        return Target(target=f"{Path(file).absolute()}:{name}" if file.endswith(".py") else given)
    is_mapping = re.fullmatch(r"\{.*:.*\}", given) and not Path(given).exists()
    settings = read_override_value("data.val", given) if is_mapping else {"path": given}
    if "path" in settings:
        settings["path"] = str(Path(str(settings["path"])).expanduser().absolute())
    if fields:
        settings["fields"] = _field_names(fields)
    try:
        return FileSource.model_validate(_inherited(config, settings.get("path", "")) | settings)
    except ValidationError as error:
        problem = error.errors()[0]
        place = "".join(f"{key}: " for key in problem["loc"][:1])
        raise InputError(f"{given}: {place}{problem['msg']}. It takes the keys of data.val.") from None


def plainer_sources(source: FileSource, config: Config) -> list[FileSource]:
    """`source`, and then the same with fewer and fewer of the settings that the run's data has too."""
    sources, inherited = [source], _inherited(config, source.path)
    for names in (OF_FORMAT, OF_RECORDS, ("fields",)):
        given = sources[-1].model_dump()
        kept = {key: value for key, value in given.items() if key not in names or value != inherited.get(key)}
        sources.append(FileSource.model_validate(kept))
    return [each for at, each in enumerate(sources) if each not in sources[:at]]


@contextlib.contextmanager
def explaining_keys(key: str, field: str | None = None) -> Iterator[None]:
    """The readers advise keys of a config. Say how a command line sets those of the source named `key`.

    `field` is the one that the run needs, where the readers would list those of every task.
    """
    try:
        yield
    except InputError as error:
        found, lists_all, _ = str(error).partition(", but mpt needs one of these:")
        if field and lists_all:
            advice = f"Name its column with --field {field}=COLUMN. A table needs a header in its first row"
            raise InputError(f'{found}, but this run reads the field "{field}". {advice}.') from None
        if re.search(rf"[Ss]et {re.escape(key)}\.", str(error)):
            raise InputError(f"{error}\nTo set a key, give {key} as a mapping, such as {MAPPING}.") from None
        if re.search("`fields`|as in fields:", str(error)):
            raise InputError(f"{error}\nOn the command line, that is --field text=body.") from None
        if f"{key}: no file found" in str(error):
            raise InputError(str(error).partition(" Paths are relative")[0]) from None
        raise


def _inherited(config: Config, path: str) -> dict[str, Any]:
    sources = [*listed_sources(config.data.val), *listed_sources(config.data.train)]
    own = [source for source in sources if isinstance(source, FileSource)]
    if same := [source for source in own if path and source.path == path]:
        return same[0].model_dump(exclude={"weight", "name"})
    if not own:
        return {}
    alike = Path(path).suffix and Path(path).suffix.lower() == Path(own[0].path).suffix.lower()
    # Not `encoding`: almost any file can be read as cp1252, so one in UTF-8 would be garbled unnoticed.
    return own[0].model_dump(include={"fields", *OF_RECORDS, *(OF_FORMAT if alike else ())})


def _field_names(pairs: Sequence[str]) -> FieldNames:
    names = {name: own for name, _, own in (pair.partition("=") for pair in pairs)}
    try:
        if all(names.values()):
            return FieldNames.model_validate(names)
    except ValidationError:
        pass
    raise InputError(
        f"--field takes FIELD=COLUMN, as in text=body, "
        f"where FIELD is one of {', '.join(FieldNames.model_fields)}."
    )
