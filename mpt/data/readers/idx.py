"""IDX files, as MNIST has them: one for the images and one for the labels."""

import gzip
import math
import re
import struct
from pathlib import Path

import numpy as np

from mpt.data.readers.base import PREDICTION_KEY, ArrayReader, Arrays
from mpt.data.readers.files import open_bytes
from mpt.data.records.limits import check_arrays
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
        start = stream.read(4)
        if len(start) < 4 or start[:2] != b"\0\0" or start[2] not in IDX_TYPES or start[3] == 0:
            raise InputError(f"{file}: not an IDX file: it starts with {start!r}.")
        dtype, sizes = np.dtype(IDX_TYPES[start[2]]), stream.read(4 * start[3])
        if len(sizes) < 4 * start[3]:
            raise InputError(f"{file}: truncated inside its header. Copy it again.")
        shape = struct.unpack(f">{start[3]}I", sizes)
        expected, content, stored = math.prod(shape) * dtype.itemsize, bytearray(), file.stat().st_size
        if stored > expected or isinstance(stream, gzip.GzipFile):
            check_arrays(file, expected)
        while len(content) <= expected and (block := stream.read(1 << 20)):
            content += block
    if (found := len(content)) != expected:
        raise InputError(
            f"{file}: {'truncated' if found < expected else 'damaged'}: its header promises {expected:,} "
            f"bytes for shape {shape}, and it holds {f'{found:,}' if found < expected else 'more'}. "
            "Copy it again."
        )
    return np.frombuffer(content, dtype).reshape(shape)


def _labels_beside(images: Path, key: str) -> Path | None:
    name = re.sub(r"idx\d", "idx1", images.name.replace("images", "labels")).removesuffix(".gz")
    for candidate in (images.with_name(name), images.with_name(f"{name}.gz")):
        if candidate != images and candidate.is_file():
            return candidate
    if key == PREDICTION_KEY:
        return None
    raise InputError(f"{images}: found no labels file beside it (looked for {name}). Set {key}.labels.")
