"""A folder that `datasets` wrote with `save_to_disk`: one data set, or one for each split."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mpt.data.readers.arrow import ArrowReader
from mpt.errors import InputError

STATE, SPLITS = "state.json", "dataset_dict.json"


class SavedDatasetReader(ArrowReader):
    name = "datasets"
    title = "a saved data set"
    pattern = re.compile("(?!)")  # known by its folder, not by a file's name

    @staticmethod
    def claims_folder(folder: Path) -> bool:
        return (folder / SPLITS).is_file() or all(
            (folder / n).is_file() for n in (STATE, "dataset_info.json")
        )

    def select(self, found: Sequence[Path]) -> list[Path]:
        """The files that the folder lists. Others, such as what `map` has cached, are no part of the data."""
        folder = Path(self.source.path)
        if (folder / SPLITS).is_file():
            folder /= self.choose_split(_entry(folder / SPLITS, "splits"))
        elif self.source.split is not None:
            raise InputError(f"{self.key}.split does nothing for {folder}, which holds a single data set.")
        files = [folder / shard["filename"] for shard in _entry(folder / STATE, "_data_files")]
        for file in files:
            if not file.is_file():
                raise InputError(
                    f"{file}: this part of the saved data set is missing. Copy the folder again."
                )
        return files


def _entry(file: Path, key: str) -> Any:
    try:
        return json.loads(file.read_bytes())[key]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{file}: not as `save_to_disk` writes it ({error}). Save the data set again."
        ) from None
