"""Conversations with pictures: checked and measured once, and processed whenever they are fetched."""

import json
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mpt import cache
from mpt.data.batches import IGNORE
from mpt.data.images.decoding import THREADS, open_image
from mpt.data.images.processor import Processor, first_tokens
from mpt.data.images.store import content_of, files_of, refuse_faults
from mpt.data.mixing import join_batches
from mpt.data.progress import ProgressBar
from mpt.data.record_set import RecordSet, errors_at
from mpt.data.records.conversations import read_conversation
from mpt.data.records.kinds import BadRecord, Example
from mpt.data.records.pictures import PLACEHOLDER, take_pictures
from mpt.data.source import Source, spread
from mpt.data.text.encoders import Encoded
from mpt.data.text.token_cache import Tokens, TokenWriter, cached_tokens
from mpt.data.text.tokenizing import RecordEncoding, Sample, grouped_examples, within_limit
from mpt.errors import InputError

HEAD_BYTES = 3 * 8  # a `Size`
MARGIN = 16  # tokens. A sample whose estimate comes this near to the limit is measured exactly
KNOWN_SHAPES = 10_000


class Size(NamedTuple):
    tokens: int
    counted: int
    pixels: int  # as the vision tower gets them


@dataclass(frozen=True)
class PictureEncoding(RecordEncoding):
    train_on: str
    processor: Processor

    def examples(self, fields: dict[str, Any]) -> list[Example]:
        messages, pictures = take_pictures(fields["messages"])
        chat = self.encoder.chat.render(read_conversation(messages, fields), self.train_on != "all")
        self.processor.check_places(chat.text, len(pictures))
        bare = not pictures and PLACEHOLDER in chat.text
        remarks = chat.remarks + [f"have {PLACEHOLDER} in their text, but no picture"] * bare
        return [Example(chat.text, chat.counted, remarks=remarks, pictures=pictures)]

    def sample(self, examples: list[Example], encoded: list[Encoded]) -> Sample:
        if self.processor.is_picture(encoded[0].tokens[self.limit :]).any():
            return Sample([], "pictures-cut")
        return within_limit(encoded[0], self.limit)

    def process(self, example: Example, place: str) -> tuple[dict[str, Tensor], str | None]:
        """Return the record as a batch of one, which is empty if it is left out, and what to tally it as."""
        inputs = self.processor(example.text, [open_image(each, place) for each in example.pictures])
        tokens = inputs["input_ids"][0].numpy()
        counted = self.processor.counted_in(tokens, self.encode([example])[0])
        kept, tally = self.sample([example], [Encoded(tokens, counted)])
        inputs["labels"] = torch.from_numpy(np.where(counted, tokens, IGNORE))[None]
        return first_tokens(inputs, len(kept[0].tokens)) if kept else {}, tally


class ConversationSource(Source):
    """An entry of the token cache, whose tokens are bytes.

    A sample is its `Size`, a line of JSON with its text and its pictures' paths, and then the content of
    each picture that has no file of its own.
    """

    def __init__(self, records: RecordSet, encoding: PictureEncoding) -> None:
        self._encoding = encoding
        self.entry = entry = _store(records, encoding)
        self._starts = np.r_[0, entry.ends]
        sizes = entry.tokens[self._starts[:-1, None] + np.arange(HEAD_BYTES)].view(np.int64)
        self.size, self._counted = len(sizes), int(sizes[:, 1].sum())
        self.lengths, self.picture_pixels = sizes[:, 0].astype(np.int32), sizes[:, 2].copy()

    def fetch(self, indices: np.ndarray, epoch: int) -> Any:
        samples = {index: self._processed(index) for index in dict.fromkeys(indices.tolist())}
        return join_batches([samples[index] for index in indices.tolist()], self._encoding.encoder.pad_id)

    def digest(self) -> str:
        """Return a mark of every record and of a few files as they are now, wherever they lie."""
        pictures = (each for at in spread(self.size or 0, 16) for each in self._example(at)[0].pictures)
        checks = map(zlib.crc32, [self.entry.marks.tobytes(), *map(content_of, pictures)])
        return cache.digest([*checks, self._counted])

    def marks(self) -> np.ndarray:
        return self.entry.marks

    def counted_tokens(self) -> int:
        return self._counted

    def _processed(self, index: int) -> dict[str, Tensor]:
        example, place = self._example(index)
        with errors_at(place):
            if not (inputs := self._encoding.process(example, place)[0]):
                raise BadRecord("a picture has changed, and no longer fits. Save this file again")
        return inputs

    def _example(self, index: int) -> tuple[Example, str]:
        sample = self.entry.tokens[self._starts[index] + HEAD_BYTES : self._starts[index + 1]].tobytes()
        line, _, stored = sample.partition(b"\n")
        place, text, counted, listed = json.loads(line)
        pictures = [Path(each) if isinstance(each, str) else stored[slice(*each)] for each in listed]
        return Example(text, counted, pictures=pictures), place


def _store(records: RecordSet, encoding: PictureEncoding) -> Tokens:
    def write(writer: TokenWriter) -> None:
        bar = ProgressBar("Checking images", sum(file.stat().st_size for file in records.files))
        measurer, faults = _Measurer(encoding), list[str]()
        with ThreadPoolExecutor(min(os.cpu_count() or 1, THREADS)) as threads:
            for group in grouped_examples(records, encoding, writer, bar.advance):
                shapes = list(threads.map(lambda row: _shapes(row[1][0], row[0]), group))
                faults += [fault for fault in shapes if isinstance(fault, str)]
                for (place, [example]), shape in [] if faults else zip(group, shapes, strict=True):
                    with errors_at(place):
                        size, tally = measurer.measure(example, shape, place)
                    if tally:
                        writer.tally(tally, place)
                    if size:
                        _write(writer, example, size, place)
        bar.finish()
        refuse_faults(records.key, faults)

    settings = [encoding.encoder.identity(), encoding.processor.own.to_json_string(), records.identity()]
    return cached_tokens(
        files_of(records), ["pictures", encoding.limit, encoding.train_on, *settings], 256, write
    )


class _Measurer:
    """Pictures of one shape give as many tokens, so the processor need only see the first of each."""

    def __init__(self, encoding: PictureEncoding) -> None:
        self._encoding = encoding
        self._added: dict[object, tuple[int, int]] = {}  # the tokens and the pixels, by the pictures' shapes

    def measure(self, example: Example, shapes: object, place: str) -> tuple[Size | None, str | None]:
        encoding, limit = self._encoding, self._encoding.limit
        plain = encoding.encode([example])[0]
        if shapes in self._added:
            added, pixels = self._added[shapes]
            counted = len(plain.tokens) - 1 if plain.counted is None else int(plain.counted[1:].sum())
            if counted and (limit is None or len(plain.tokens) + added + MARGIN < limit):
                return Size(len(plain.tokens) + added, counted, pixels), None
        inputs, tally = encoding.process(example, place)
        if not inputs:
            return None, tally
        pixels = inputs["pixel_values"].numel() // 3 if "pixel_values" in inputs else 0
        size = Size(inputs["input_ids"].shape[1], int((inputs["labels"][0, 1:] != IGNORE).sum()), pixels)
        if tally is None and len(self._added) < KNOWN_SHAPES:
            self._added[shapes] = size.tokens - len(plain.tokens), pixels
        return size, tally


def _shapes(example: Example, place: str) -> tuple[tuple[int, int], ...] | str:
    """Return the width and the height of each picture, or why one cannot be read."""
    try:
        return tuple(open_image(picture, place).size for picture in example.pictures)
    except InputError as error:
        return str(error)


def _write(writer: TokenWriter, example: Example, size: Size, place: str) -> None:
    listed: list[Any] = []
    stored = b""
    for picture in example.pictures:
        listed.append(
            str(picture) if isinstance(picture, Path) else [len(stored), len(stored) + len(picture)]
        )
        stored += b"" if isinstance(picture, Path) else picture
    line = json.dumps([place, example.text, example.counted, listed]).encode()
    writer.extend(np.frombuffer(np.array(size, np.int64).tobytes() + line + b"\n" + stored, np.uint8))
    writer.end_sample(content=b"".join([example.text.encode(), *map(content_of, example.pictures)]))
