"""Readers for IDX and .npz files."""

import math
import re
import struct
import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np

from mpt.config.sources import FileSource
from mpt.data.files import open_bytes
from mpt.errors import InputError

Arrays = tuple[np.ndarray, np.ndarray | None]

IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
INPUT_NAMES = ("x", "input", "inputs", "image", "images", "features", "data", "arr_0")
TARGET_NAMES = ("y", "target", "targets", "label", "labels", "arr_1")


def read_arrays(source: FileSource, file: Path, file_format: str, key: str) -> Arrays:
    """Inputs and targets, checked against each other."""
    if file_format == "idx":
        labels = Path(source.labels) if source.labels else _labels_beside(file, key)
        arrays: Arrays = read_idx(file), read_idx(labels)
    else:
        arrays = _read_npz(source, file, key)
    inputs, targets = arrays
    if inputs.ndim == 0 or inputs.size == 0:
        raise InputError(f"{file}: it holds no samples.")
    if inputs.dtype.kind not in "biuf":
        raise InputError(f"{file}: the inputs must be real numbers, not {inputs.dtype}.")
    if targets is not None and targets.shape[:1] != inputs.shape[:1]:
        count = len(targets) if targets.ndim else 1
        raise InputError(f"{file}: {len(inputs)} inputs but {count} targets. Each input needs one target.")
    return arrays


def read_idx(file: Path) -> np.ndarray:
    with open_bytes(file) as (stream, _):
        content = bytearray()
        while block := stream.read(1 << 20):
            content += block
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in IDX_TYPES or content[3] == 0:
        raise InputError(f"{file}: not an IDX file: it starts with {bytes(content[:4])!r}.")
    dtype, start = np.dtype(IDX_TYPES[content[2]]), 4 + 4 * content[3]
    if len(content) < start:
        raise InputError(f"{file}: truncated inside its header. Copy it again.")
    shape = struct.unpack(f">{content[3]}I", content[4:start])
    expected, found = math.prod(shape) * dtype.itemsize, len(content) - start
    if found != expected:
        raise InputError(
            f"{file}: {'truncated' if found < expected else 'damaged'}: its header promises "
            f"{expected:,} bytes for shape {shape}, and it holds {found:,}. Copy it again."
        )
    return np.frombuffer(content, dtype, offset=start).reshape(shape)


def _labels_beside(images: Path, key: str) -> Path:
    name = re.sub(r"idx\d", "idx1", images.name.replace("images", "labels")).removesuffix(".gz")
    for candidate in (images.with_name(name), images.with_name(f"{name}.gz")):
        if candidate != images and candidate.is_file():
            return candidate
    raise InputError(f"{images}: found no labels file beside it (looked for {name}). Set {key}.labels.")


def _read_npz(source: FileSource, file: Path, key: str) -> Arrays:
    try:
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream) as archive:
            inputs, targets = _choose_arrays(source, archive.files, file, key)
            return np.asarray(archive[inputs]), None if targets is None else np.asarray(archive[targets])
    except (zipfile.BadZipFile, zlib.error, tokenize.TokenError, EOFError, OSError, ValueError) as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{file}: it holds Python objects, which mpt does not unpickle. Save arrays of numbers."
            ) from None
        raise InputError(f"{file}: truncated, or not an .npz file ({error}). Save it again.") from None


def _choose_arrays(source: FileSource, names: list[str], file: Path, key: str) -> tuple[str, str | None]:
    splits = ("train",) if key == "data.train" else ("val", "valid", "test")
    by_lower = {name.lower(): name for name in names}

    def usual(stems: tuple[str, ...]) -> str | None:
        forms = [form for s in splits for stem in stems for form in (f"{stem}_{s}", f"{s}_{stem}")]
        return next((by_lower[form] for form in (*forms, *stems) if form in by_lower), None)

    inputs = source.fields.input or (names[0] if len(names) == 1 else usual(INPUT_NAMES))
    targets = source.fields.target or (None if len(names) == 1 else usual(TARGET_NAMES))
    targets_found = targets in names if targets else len(names) == 1 or source.fields.input
    if inputs is None or inputs not in names or not targets_found:
        raise InputError(
            f"{file}: cannot tell inputs from targets among its arrays ({', '.join(names) or 'none'}). "
            f"Name them, as in {key}.fields: {{input: x, target: y}}."
        )
    return inputs, targets
