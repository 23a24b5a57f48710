"""IDX files, as MNIST has them: one for the images and one for the labels."""

import math
import re
import struct
from pathlib import Path

import numpy as np

from mpt.data.readers.base import PREDICTION_KEY, ArrayReader, Arrays
from mpt.data.readers.files import open_bytes
from mpt.errors import InputError

IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


class IdxReader(ArrayReader):
    name = "idx"
    title = "IDX"
    pattern = re.compile(r"(idx\d?|ubyte)$")
    keys = frozenset({"labels"})

    def load(self, file: Path) -> Arrays:
        labels = Path(self.source.labels) if self.source.labels else _labels_beside(file, self.key)
        if labels is None:
            return read_idx(file), None
        self.remarks["labels"] = f"The labels are in {labels.name}."
        return read_idx(file), read_idx(labels)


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


def _labels_beside(images: Path, key: str) -> Path | None:
    name = re.sub(r"idx\d", "idx1", images.name.replace("images", "labels")).removesuffix(".gz")
    for candidate in (images.with_name(name), images.with_name(f"{name}.gz")):
        if candidate != images and candidate.is_file():
            return candidate
    if key == PREDICTION_KEY:
        return None
    raise InputError(f"{images}: found no labels file beside it (looked for {name}). Set {key}.labels.")
