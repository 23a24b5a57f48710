"""Telling a folder's data from the other files that lie in it."""

import re
from collections.abc import Mapping
from pathlib import Path

from mpt.data.readers.base import SPLIT, split_named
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
NUMBERING = re.compile(r"[-_ ]*\d+(-of-\d+)?$")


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
    """Say which of a folder's files are left out."""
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
    return notes


def splits_among(files: list[Path], folder: Path, form: str) -> dict[str, list[Path]]:
    """Return the files of each split that the names of files or folders show, or nothing if they show none.

    `form` is the files' format. A class may be called `train`, and a document `test.py`, so pictures
    and plain text need more signs than records do.
    """
    splits: dict[str | None, list[Path]] = {}
    exact: set[str | None] = set()  # the splits that have a file or top folder with no other word in its name
    nested = False  # whether a folder of the training split holds folders, as of classes
    unmarked = {_bare(file) for file in files if not split_named(file.name)}
    for file in files:
        parts = file.parts[len(folder.parts) :]
        at, split = next(((at, s) for at, part in enumerate(parts) if (s := split_named(part))), (0, None))
        splits.setdefault(split, []).append(file)
        if split and at == 0 and SPLIT.fullmatch(NUMBERING.sub("", parts[0].lower().partition(".")[0])):
            exact.add(split if form != "text" or _suffix(file) in PROSE else None)
        if split and len(parts) == 1 and form not in ("text", "images") and _bare(file) in unmarked:
            exact.add(split)  # such as reviews_test.csv beside reviews.csv
        nested |= split == "train" and len(parts) - at > 2
    rest = splits.pop(None, [])
    most = len(rest) < 0.1 * len(files)
    if form == "images":
        shown = (nested and not rest) or (len(splits) > 1 and (most or nested))
        if not shown and (held := _splits_beside_classes(splits, rest, exact, folder)):
            return held | {"train": sorted(set(files).difference(*held.values()), key=str)}
    elif "train" in splits:
        shown = len(splits) > 1 and (form != "text" or most or len(exact - {None}) > 1)
    else:  # such as data.jsonl beside test.jsonl
        shown = len(splits) + bool(rest) > 1 and set(splits) <= exact
    if not shown:
        return {}
    found = {name: own for name, own in splits.items() if name}
    if rest and form != "images":  # a folder of pictures outside the splits would become a class
        found["train"] = sorted([*found.get("train", ()), *rest], key=str)
    return found


def _splits_beside_classes(
    splits: Mapping[str | None, list[Path]], rest: list[Path], exact: set[str | None], folder: Path
) -> dict[str, list[Path]]:
    """Return the splits that lie among folders of classes. `valid` beside `invalid` is a class."""
    depth = len(folder.parts)
    classes = {file.parts[depth] for file in rest if len(file.parts) > depth + 1}
    return {
        name: own
        for name, own in splits.items()
        if name and name != "train" and name in exact and len(classes) > 1
        if name not in ("valid", "dev") or any(file.parent.name in classes for file in own)
    }


def _bare(file: Path) -> str:
    """Return a file's name without any split, and without punctuation."""
    return re.sub(r"[\W_]", "", SPLIT.sub("", file.name.lower()))


def _name(file: Path, folder: Path) -> str:
    return "/".join(file.parts[len(folder.parts) :])


def _suffix(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix
