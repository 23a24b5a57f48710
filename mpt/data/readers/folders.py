"""Telling a folder's data from the other files that lie in it."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from mpt.errors import InputError
from mpt.runs.events import Note
from mpt.runs.units import listed, plural

# What systems and editors leave behind, and what describes data without being any.
LITTER = re.compile(
    r"(^|/)(__macosx/|__pycache__/|(desktop\.ini|thumbs\.db|icon\r|_success|#[^/]*#|~\$[^/]*)$)"
    r"|(~|\.(bak|orig|swp|tmp|crc|lnk))$"
)
ABOUT = re.compile(r"(readme|license|licence|copying|citation)(\.\w+)?|dataset_infos?\.json")
ASSETS = re.compile(r"\.(svg|ico|pdf|docx?|pptx?|woff2?|ttf|mp[34]|mov|wav|heic|heif|pyc|so)$")
PROSE = {".txt", ".text", ".md", ".markdown", ".mdx", ".rst", ".tex", ".adoc"}
SPLIT = re.compile(r"(?<![a-z])(train|val|valid|validation|dev|test)(?![a-z])")


def is_litter(file: Path, folder: Path) -> bool:
    return LITTER.search(_name(file, folder).lower()) is not None


def is_about_data(file: Path) -> bool:
    return ABOUT.fullmatch(file.name.lower()) is not None


def data_among(formats: Mapping[Path, str | None], wanted: str) -> list[Path]:
    """The files of a folder that are its data, given the format that each one's name suggests.

    `wanted` is the source's `format`. Files of two formats are both kept, for the caller to refuse,
    unless one plainly accompanies the other, as a README does a table or a picture does a book.
    """
    files = [file for file in formats if not ASSETS.search(file.name.lower())]
    proper = [file for file in files if not is_about_data(file)]
    images = [file for file in proper if formats[file] == "images"]
    if wanted == "images" or (wanted == "auto" and 2 * len(images) > len(proper)):
        return images
    files = [file for file in files if formats[file] != "images"]
    if wanted not in ("auto", "text"):
        return [file for file in proper if formats[file] in (wanted, "text")]
    prose = [file for file in files if _suffix(file) in PROSE and formats[file] == "text"]
    records = [file for file in proper if formats[file] not in ("text", "images")]
    if wanted == "auto" and records and len(prose) <= 2 * len(records):
        return [file for file in files if not is_about_data(file)]
    return prose if 2 * len(prose) >= len(files) else files


def folder_notes(folder: Path, found: list[Path], kept: list[Path], key: str) -> list[Note]:
    """Say which of a folder's files are left out, and warn if the rest do not look like one data set."""
    left = sorted(set(found) - set(kept))
    doubtful = [file for file in left if not is_litter(file, folder) and not is_about_data(file)]
    names = listed([_name(file, folder) for file in dict.fromkeys([*doubtful, *left])])
    if not kept:
        raise InputError(f"{key}: {folder} holds no data that mpt reads, only {names}.")
    notes = []
    if left:
        message = f"{key}: left out {plural(len(left), 'file')} of {folder.name}: {names}."
        message += " To choose the files yourself, give a glob such as **/*.* as the path." * bool(doubtful)
        notes.append(Note(severity="warning" if doubtful else "info", code="files-left-out", message=message))
    splits = Counter(split[1] for file in kept if (split := SPLIT.search(_name(file, folder).lower())))
    if "train" in splits and len(splits) > 1 and splits.total() > 0.9 * len(kept):
        message = (
            f"{key}: {folder.name} has files named {' and '.join(sorted(splits))}, and all are read as one "
            "data set. To keep them apart, name each split's files with a glob."
        )
        notes.append(Note(severity="warning", code="splits-joined", message=message))
    return notes


def _name(file: Path, folder: Path) -> str:
    return "/".join(file.parts[len(folder.parts) :])


def _suffix(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix
