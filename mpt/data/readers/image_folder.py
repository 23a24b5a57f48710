"""Image files, each labelled by the folder that it lies under."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from mpt.data.readers.base import VALIDATION_SPLITS, OnRead, Reader, Record
from mpt.data.readers.files import glob_root
from mpt.errors import InputError


class ImageFolderReader(Reader):
    name = "images"
    title = "pictures"
    pattern = re.compile(r"\.(jpe?g|jfif|png|bmp|gif|webp|tiff?|avif|p[bgpn]m)$")
    keys = frozenset[str]()
    _root: Path

    def select(self, found: Sequence[Path]) -> list[Path]:
        self._root = glob_root(Path(self.source.path))
        tops = {file.parts[len(self._root.parts)].lower() for file in found}
        if "train" in tops and tops <= {"train", *VALIDATION_SPLITS}:
            raise InputError(
                f"{self.key}: the folders in {self._root} are splits, and would be taken for classes. "
                f"Name one of them, such as {self._root / 'train'}."
            )
        return list(found)

    def read(self, file: Path, on_read: OnRead) -> Iterator[Record]:
        """The class is the topmost folder, as in torchvision's `ImageFolder`. A loose image has none."""
        on_read(file.stat().st_size)
        folders = file.parts[len(self._root.parts) : -1]
        yield Record({"image": file, "label": folders[0]} if folders else {"image": file}, str(file))
