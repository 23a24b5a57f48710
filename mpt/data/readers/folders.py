"""Telling a folder's data from the other files that lie in it."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from mpt.data.readers.base import NEW_WORD, SPLIT, TRAINING_SPLITS, split_named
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
# What may stand beside a split in a name without making it the name of something else, as `tube` does.
FILLER = re.compile(r"(v?\d++(of)?|(data|set|split|part|file|sample|example|image|img|picture|pic|photo)s?)*")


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
    has_records = form not in ("images", "text")
    while has_records and len(tops := {file.parts[len(folder.parts)] for file in files}) == 1:
        folder /= tops.pop()  # the name of a folder that holds everything sets nothing apart
    splits: dict[str | None, list[Path]] = {}
    nested = False  # whether a folder of the training split holds folders, as of classes
    for file in files:
        at, split = _first_split(file, folder)
        splits.setdefault(split, []).append(file)
        nested |= split == "train" and len(file.parts) - at > 2
    if "train" not in splits and "trainval" in splits:
        splits["train"] = splits.pop("trainval")
    rest = splits.pop(None, [])
    named = {name: own for name, own in splits.items() if name}
    most = len(rest) < 0.1 * len(files)
    if form == "images":
        if (nested and not rest) or (len(named) > 1 and (most or nested)):
            return named  # a folder of pictures outside the splits would become a class
    elif "train" in named and len(named) > 1 and (form != "text" or most):
        return named | {"train": sorted([*named["train"], *rest], key=str)}
    held = _held_out(files, folder, form)
    others = sorted(set(files).difference(*held.values()), key=str)
    if form == "images" and any(split_named(file.parts[len(folder.parts)]) for file in others):
        return {}  # beside splits, a class such as `train` would be read as one
    found = held | ({"train": others} if others else {})
    return found if len(found) > 1 else {}


def refuse_doubtful_splits(files: list[Path], folder: Path, form: str, key: str) -> None:
    """Raise if the names of some of the files to train on suggest that they are held out."""
    if form == "images":
        doubtful = [file for own in _held_out(files, folder, form).values() for file in own]
    else:  # a folder such as label=valid is a column
        splits = {file: _first_split(file, folder) for file in files if "=" not in _name(file, folder)}
        doubtful = [file for file, (_, split) in splits.items() if split not in (None, *TRAINING_SPLITS)]
    if form == "text" and 2 * sum(_suffix(file) in PROSE for file in doubtful) < len(files):
        return  # among documents, some are about tests
    if 0 < len(doubtful) < len(files):
        at, split = _first_split(doubtful[0], folder)
        raise InputError(
            f"{key}: by its name, {Path(*doubtful[0].parts[: at + 1])} may be the split {split}, which must "
            "not be trained on. If it is, move it out of the source. To train on it too, rename it or set "
            "data.reading.splits: join."
        )


def _held_out(files: list[Path], folder: Path, form: str) -> dict[str, list[Path]]:
    """Return the files of each split besides training that a name shows beyond doubt."""
    depth = len(folder.parts)
    splits = {file: _first_split(file, folder) for file in files}
    others = {file: split for file, (_, split) in splits.items() if split in (None, *TRAINING_SPLITS)}
    if len(others) == len(files):
        return {}
    classes = {file.parts[depth] for file in others if len(file.parts) > depth + 1}
    bare = Counter(_bare(file.name) for file in others) if form != "images" else Counter()
    trained = {_bare(file.name) for file, split in others.items() if split and _words(file.stem)}
    marked = Counter(_bare(file.name) for file in files if file not in others) if bare else Counter()
    # Documents are twins by chance, as blood.txt and blood_test.txt, unless most of them have one.
    twins = set(bare) if form != "text" or 2 * sum(bare[name] for name in marked) >= len(others) else trained
    held: dict[str, list[Path]] = {}
    for file, (at, split) in splits.items():
        if split is None or file in others:
            continue
        is_file = at == len(file.parts) - 1
        stem = file.parts[at].partition(".")[0]
        plain = bool(split_named(stem) and FILLER.fullmatch(_words(stem)))
        if form == "images":  # `valid` beside `invalid` is a class
            holds_classes = at < len(file.parts) - 2 and file.parent.name in classes
            sure = len(classes) > 1 and not is_file
            sure &= holds_classes or (plain and split not in ("valid", "dev"))
        else:
            is_topic = at > depth and (form == "text" or stem.lower().endswith(("ing", "uation")))
            sure = not is_topic if plain else is_file and _bare(file.name) in twins
            sure &= form != "text" or _suffix(file) in PROSE
        if sure:
            held.setdefault(split, []).append(file)
    return held


def _first_split(file: Path, folder: Path) -> tuple[int, str | None]:
    """Return the first split that a file's path names below `folder`, and its place among the parts."""
    named = ((at, split_named(file.parts[at])) for at in range(len(folder.parts), len(file.parts)))
    return next((each for each in named if each[1]), (0, None))


def _words(name: str) -> str:
    """Return a name without any split, and without punctuation."""
    return re.sub(r"[\W_]", "", SPLIT.sub("", NEW_WORD.sub("_", name).lower()))


def _bare(name: str) -> str:
    """Return what reviews_2024.csv and reviews_test.csv have in common."""
    return re.sub(r"v?\d+(of)?|data|set", "", _words(name))


def _name(file: Path, folder: Path) -> str:
    return "/".join(file.parts[len(folder.parts) :])


def _suffix(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix
