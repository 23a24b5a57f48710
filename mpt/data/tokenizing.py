"""Reading text and JSON files into the token cache, in bounded memory."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mpt.config.sources import FieldNames
from mpt.data.encoders import Encoded, Encoder
from mpt.data.json_files import read_json
from mpt.data.progress import ProgressBar
from mpt.data.records import BadRecord, Example, Kind, example_of, kind_of
from mpt.data.text_files import OnRead, read_lines, read_passages
from mpt.data.token_cache import Tokens, TokenWriter, cached_tokens
from mpt.errors import InputError

GROUP_CHARACTERS = 1 << 19  # tokenized in one call
GROUP_RECORDS = 1024


@dataclass(frozen=True)
class Recipe:
    """How files become tokens."""

    format: str  # text or json
    fields: FieldNames
    limit: int | None  # tokens in a record; None when packing
    task: str  # auto, causal-lm or classification
    train_on: str


def tokenize(files: list[Path], recipe: Recipe, encoder: Encoder) -> Tokens:
    def write(writer: TokenWriter) -> None:
        title = f"Tokenizing {files[0].name if len(files) == 1 else f'{len(files)} files'}"
        bar = ProgressBar(title, sum(file.stat().st_size for file in files))
        if recipe.format == "text" and recipe.limit is None:
            for file in files:
                _write_document(file, encoder, writer, bar.advance)
        else:
            RecordTokenizer(recipe, encoder, writer).write(_records(files, recipe, bar.advance))
        bar.finish()

    return cached_tokens(files, [dataclasses.asdict(recipe), encoder.identity()], encoder.vocabulary, write)


def _write_document(file: Path, encoder: Encoder, writer: TokenWriter, on_read: OnRead) -> None:
    passages = (Example(text) for text in read_passages(file, on_read))
    first = next(passages, None)
    if first is None:
        writer.tally("empty", str(file))
        return
    opening = encoder.encode([first], special=True)[0].tokens
    writer.extend(opening[:-1] if len(opening) and opening[-1] == encoder.end_id else opening)
    while group := list(itertools.islice(passages, 8)):
        for encoded in encoder.encode(group, special=False):
            writer.extend(encoded.tokens)
    if encoder.end_id is not None:
        writer.extend(np.array([encoder.end_id]))
    writer.end_sample()


def _records(files: list[Path], recipe: Recipe, on_read: OnRead) -> Iterator[tuple[str, Any]]:
    for file in files:
        if recipe.format == "json":
            yield from ((f"{file}:{line}", record) for line, record in read_json(file, on_read))
        else:
            yield from ((f"{file}:{line}", {"text": text}) for line, text in read_lines(file, on_read))


class RecordTokenizer:
    """The first record decides the kind of all of them."""

    def __init__(self, recipe: Recipe, encoder: Encoder, writer: TokenWriter) -> None:
        self.recipe = recipe
        self.encoder = encoder
        self.writer = writer
        self.kind: Kind | None = None

    def write(self, records: Iterator[tuple[str, Any]]) -> None:
        group: list[tuple[str, Example]] = []
        characters, place = 0, ""
        try:
            for place, record in records:
                example = self._example(record)
                if not example.text.strip():
                    self.writer.tally("empty", place)
                    continue
                group.append((place, example))
                characters += len(example.text)
                if characters >= GROUP_CHARACTERS or len(group) >= GROUP_RECORDS:
                    self._write_group(group)
                    group, characters = [], 0
            if group:
                self._write_group(group)
        except BadRecord as fault:
            raise InputError(f"{place}: {fault}.") from None

    def _example(self, record: Any) -> Example:
        if self.kind is None:
            self.kind = kind_of(record, self.recipe.fields)
            if self.kind == "labelled" and self.recipe.task == "causal-lm":
                self.kind = "text"
            if self.kind != "labelled" and self.recipe.task == "classification":
                raise BadRecord("a classifier needs records of text and label. Map other names with `fields`")
            if self.kind == "labelled" and self.recipe.limit is None:
                raise BadRecord("records with a label cannot be packed. Remove `pack`")
            self.writer.summary.kind = self.kind
        elif self.kind == "text" and self.recipe.task == "auto" and self._has_label(record):
            raise BadRecord("this record has a label, and the first has none. Add it, or set model.task")
        example = example_of(record, self.kind, self.recipe.fields, self.encoder.render)
        if self.recipe.train_on == "all":
            example.counted = None
        return example

    def _has_label(self, record: Any) -> bool:
        return isinstance(record, dict) and self.recipe.fields.label in record

    def _write_group(self, group: list[tuple[str, Example]]) -> None:
        limit = self.recipe.limit
        # A chat template writes its own markers.
        encodings = self.encoder.encode([example for _, example in group], special=self.kind != "messages")
        for (place, example), encoded in zip(group, encodings, strict=True):
            tokens, counted = self._closed(encoded)
            truncated = limit is not None and len(tokens) > limit
            if truncated and self.kind == "labelled":
                tokens = self.encoder.encode([example], special=True, limit=limit)[0].tokens
            tokens, counted = tokens[:limit], None if counted is None else counted[:limit]
            # A language model cannot predict a sample's first token.
            if len(tokens) < (1 if self.kind == "labelled" else 2):
                self.writer.tally("empty", place)
            elif counted is not None and not counted[1:].any():
                self.writer.tally("cut-away" if truncated else "unanswered", place)
            else:
                if truncated:
                    self.writer.tally("truncated", place)
                self.writer.extend(tokens, counted)
                self.writer.end_sample(example.label, place)

    def _closed(self, encoded: Encoded) -> Encoded:
        """With the end-of-text token, counted, so that the model learns to stop."""
        tokens, counted = encoded
        end = self.encoder.end_id
        if self.kind in ("labelled", "messages") or end is None:
            return encoded
        if len(tokens) and tokens[-1] == end:
            tokens, counted = tokens[:-1], None if counted is None else counted[:-1]
        return Encoded(np.append(tokens, end), None if counted is None else np.append(counted, True))
