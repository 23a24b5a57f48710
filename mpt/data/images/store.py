"""A source's images by index. Each is checked once, and decoded again whenever it is asked for."""

import itertools
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mpt import cache
from mpt.data.images.decoding import THREADS, open_image
from mpt.data.progress import ProgressBar
from mpt.data.readers import ArrayReader
from mpt.data.readers.image_folder import ImageFolderReader
from mpt.data.record_set import RecordSet, errors_at
from mpt.data.records.pictures import take_pictures
from mpt.data.source import spread
from mpt.data.text.token_cache import Tokens, TokenWriter, cached_tokens
from mpt.errors import InputError
from mpt.extras import require

if TYPE_CHECKING:
    from PIL.Image import Image

GROUP_IMAGES = 64  # checked side by side
LISTED_FAULTS = 100


class ImageStore:
    """An entry of the token cache, whose tokens are bytes. It pickles as that entry's path.

    A sample is the record's place, the image's path and the image's content, with NUL between them.
    The content is there only for an image that has no file of its own.
    """

    def __init__(self, entry: Tokens) -> None:
        self._entry = entry

    def __len__(self) -> int:
        return self._entry.summary.samples

    @property
    def label_places(self) -> dict[str, str]:
        """Each label, with the place where it first appears."""
        return self._entry.summary.labels

    @property
    def labels(self) -> np.ndarray:
        """For each image, its label's position in `label_places`."""
        return self._entry.labels

    @property
    def marks(self) -> np.ndarray:
        """A hash of each image's file."""
        return self._entry.marks

    def image(self, index: int) -> "Image":
        return open_image(*self._sample(index))

    def digest(self) -> str:
        """A mark of every label and a few files' content, which does not depend on where they lie."""
        images = (self._sample(index)[0] for index in spread(len(self), 16))
        contents = map(content_of, images)
        return cache.digest(
            [list(self.label_places), zlib.crc32(self.labels.data), *map(zlib.crc32, contents)]
        )

    def _sample(self, index: int) -> tuple[Path | bytes, str]:
        ends = self._entry.ends
        sample = self._entry.tokens[ends[index - 1] if index else 0 : ends[index]].tobytes()
        place, path, content = sample.split(b"\0", 2)
        return content or Path(os.fsdecode(path)), os.fsdecode(place)


def store_images(records: RecordSet) -> ImageStore:
    """The images of `records`. Any that cannot be decoded raise one `InputError`, with their places."""

    def write(writer: TokenWriter) -> None:
        require("PIL", "hf", "reading images")
        bar = ProgressBar("Checking images", sum(file.stat().st_size for file in records.files))
        rows, faults = records.read("image", bar.advance), list[str]()
        with ThreadPoolExecutor(min(os.cpu_count() or 1, THREADS)) as threads:
            while group := [(fields, row.place) for fields, row in itertools.islice(rows, GROUP_IMAGES)]:
                faults += filter(None, threads.map(lambda row: _fault(row[0]["image"], row[1]), group))
                for fields, place in [] if faults else group:
                    image = fields["image"]
                    writer.extend(np.frombuffer(_sample(image, place), np.uint8))
                    writer.end_sample(fields.get("label"), place, content_of(image))
        bar.finish()
        refuse_faults(records.key, faults)

    store = ImageStore(cached_tokens(files_of(records), ["images", records.identity()], 256, write))
    if not len(store):
        raise InputError(f"{records.key}: {records.source.origin} holds no samples.")
    return store


def listed_images(records: RecordSet) -> list[str]:
    """Return the paths of the image files that a table or a file of records names."""
    if isinstance(records.reader, ArrayReader | ImageFolderReader):
        return []
    if records.kind != "image" and not records.has_pictures:
        return []
    key = [cache.stamps(records.files), records.identity()]
    if (paths := cache.recall("listed-images", key)) is None:
        found: dict[str, None] = {}
        for fields, record in records.read(records.kind):
            with errors_at(record.place):
                images = (
                    [fields["image"]] if records.kind == "image" else take_pictures(fields["messages"])[1]
                )
            found |= {str(image): None for image in images if isinstance(image, Path)}
        cache.remember("listed-images", key, paths := list(found))
    return list(paths)


def files_of(records: RecordSet) -> list[Path]:
    """Return all the files that the samples come from. A missing image is reported when it is checked."""
    return [*records.files, *map(Path, filter(os.path.isfile, listed_images(records)))]


def refuse_faults(key: str, faults: list[str]) -> None:
    """Raise one `InputError` for all the images of a source that cannot be read, if there are any."""
    if faults:
        shown = faults[:LISTED_FAULTS]
        if more := len(faults) - len(shown):
            shown.append(f"And {more:,} more.")
        lead = [f"{key}: {len(faults):,} images cannot be read."] if len(faults) > 1 else []
        raise InputError("\n".join([*lead, *shown]))


def content_of(image: Path | bytes) -> bytes:
    return image if isinstance(image, bytes) else image.read_bytes()


def _fault(image: Path | bytes, place: str) -> str | None:
    try:
        open_image(image, place, draft=True).close()
    except InputError as error:
        return str(error)
    return None


def _sample(image: Path | bytes, place: str) -> bytes:
    path, content = (b"", image) if isinstance(image, bytes) else (os.fsencode(image), b"")
    return b"\0".join([os.fsencode(place), path, content])
