"""NumPy's .npz archives, with inputs and targets found by their usual names."""

import re
import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np

from mpt.data.readers.base import ArrayReader, Arrays
from mpt.data.records.limits import check_arrays
from mpt.errors import InputError

INPUT_NAMES = ("x", "input", "inputs", "image", "images", "features", "data", "arr_0")
TARGET_NAMES = ("y", "target", "targets", "label", "labels", "arr_1")


class NpzReader(ArrayReader):
    name = "npz"
    title = "NumPy arrays"
    pattern = re.compile(r"\.npz$")
    keys = frozenset({"fields.input", "fields.target"})

    def load(self, file: Path) -> Arrays:
        try:
            with file.open("rb") as stream, np.lib.npyio.NpzFile(stream) as archive:
                inputs, targets = self._choose(archive.files, file)
                assert archive.zip is not None
                members = [each for each in archive.zip.infolist() if each.filename[:-4] in (inputs, targets)]
                check_arrays(file, sum(each.file_size for each in members))
                return np.asarray(archive[inputs]), None if targets is None else np.asarray(archive[targets])
        except MemoryError:
            raise InputError(f"{file}: its header promises an array that is too large for memory.") from None
        except (zipfile.BadZipFile, zlib.error, tokenize.TokenError, EOFError, OSError, ValueError) as error:
            if "allow_pickle" in str(error):
                raise InputError(
                    f"{file}: it holds Python objects, which mpt does not unpickle. Save arrays of numbers."
                ) from None
            raise InputError(f"{file}: truncated, or not an .npz file ({error}). Save it again.") from None

    def _choose(self, names: list[str], file: Path) -> tuple[str, str | None]:
        splits = ("train",) if self.trains else ("val", "valid", "test")
        by_lower = {name.lower(): name for name in names}

        def usual(stems: tuple[str, ...]) -> str | None:
            forms = [form for s in splits for stem in stems for form in (f"{stem}_{s}", f"{s}_{stem}")]
            return next((by_lower[form] for form in (*forms, *stems) if form in by_lower), None)

        inputs = self.source.fields.input or (names[0] if len(names) == 1 else usual(INPUT_NAMES))
        targets = self.source.fields.target or (None if len(names) == 1 else usual(TARGET_NAMES))
        targets_found = targets in names if targets else len(names) == 1 or self.source.fields.input
        if inputs is None or inputs not in names or not targets_found:
            raise InputError(
                f"{file}: cannot tell inputs from targets among its arrays ({', '.join(names) or 'none'}). "
                f"Name them, as in {self.key}.fields: {{input: x, target: y}}."
            )
        others = ", ".join(name for name in names if name not in (inputs, targets))
        used = f"{inputs} (as input)" + (f", {targets} (as target)" if targets else "")
        self.remarks["arrays"] = f"Arrays used: {used}; ignored: {others or 'none'}."
        return inputs, targets
