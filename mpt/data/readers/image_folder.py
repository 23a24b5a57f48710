"""Image files, each labelled by the folder that it lies under."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from mpt.data.readers.base import OnRead, Reader, Record, split_named
from mpt.data.readers.files import glob_root


class ImageFolderReader(Reader):
    name = "images"
    title = "pictures"
    pattern = re.compile(r"\.(jpe?g|jfif|png|bmp|gif|webp|tiff?|avif|p[bgpn]m)$")
    keys = frozenset({"split"})
    _root: Path

    def select(self, found: Sequence[Path]) -> list[Path]:
        self._root = glob_root(Path(self.source.path))
        return list(found)

    def read(self, file: Path, on_read: OnRead) -> Iterator[Record]:
        """The class is the topmost folder, as in torchvision's `ImageFolder`. A loose image has none."""
        on_read(file.stat().st_size)
        folders = file.parts[len(self._root.parts) : -1]
        at = next((at for at, name in enumerate(folders) if self.split_folders and split_named(name)), None)
        if at is not None:  # the classes lie below the splits, or else above them
            at += len(folders) > at + 2 and folders[at + 1] == folders[at]  # as unpacking leaves it
            folders = folders[at + 1 :] or folders[:at]
        yield Record({"image": file, "label": folders[0]} if folders else {"image": file}, str(file))
