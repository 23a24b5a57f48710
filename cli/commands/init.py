"""`mpt init`: a starter project."""

import enum
import shlex
from pathlib import Path
from typing import Annotated

import typer

TEMPLATES = Path(__file__).parents[1] / "templates"


class Template(enum.StrEnum):
    OWN_MODEL = "own-model"
    IMAGE_CLASSIFIER = "image-classifier"
    LANGUAGE_MODEL = "language-model"


def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to put it.")] = Path("."),
    template: Annotated[
        Template, typer.Option(case_sensitive=False, help="What to start from.")
    ] = Template.OWN_MODEL,
) -> None:
    """Write a starter project that runs as it is."""
    from mpt.errors import InputError, describe_full_disk

    files = sorted(file for file in (TEMPLATES / template.value).iterdir() if file.is_file())
    if taken := [file.name for file in files if (folder / file.name).exists()]:
        raise InputError(f"{folder} already has {', '.join(taken)}. Name another folder: mpt init DIR")
    written = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            with (folder / file.name).open("xb") as copy:
                written.append(folder / file.name)
                copy.write(file.read_bytes())
    except OSError as error:
        for path in written:  # or they would block the retry
            path.unlink()
        raise InputError(
            describe_full_disk(error, folder) or f"cannot write to {folder}: {error.strerror}"
        ) from None
    config = shlex.quote(str(folder / "train.yaml"))
    print(f"Wrote {', '.join(file.name for file in files)} to {folder.absolute()}. Next:")
    print(f"  mpt check {config}")
    print(f"  mpt train {config}")
