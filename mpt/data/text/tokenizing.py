"""Tokenizing a source's records into the token cache, in bounded memory."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mpt.data.progress import ProgressBar
from mpt.data.readers import OnRead, TextReader
from mpt.data.record_set import RecordSet, errors_at
from mpt.data.records.conversations import is_blank
from mpt.data.records.kinds import BadRecord, Example, Kind, Omission, require_encodable
from mpt.data.text.encoders import Encoded, Encoder
from mpt.data.text.token_cache import Summary, Tokens, TokenWriter, cached_tokens
from mpt.errors import InputError
from mpt.runs.events import Note

GROUP_CHARACTERS = 1 << 19  # tokenized in one call
GROUP_RECORDS = 1024

TALLY_WORDING = {
    "empty": "left out, being empty",
    "unanswered": "left out, having no assistant's or completion's token to learn",
    "same-answers": "left out, as the chosen and the rejected answer are the same",
    "unwritable": "kept, though the tokenizer has no token for some of the completion's characters",
    "truncated": "cut to {limit} tokens",
    "pictures-cut": "left out, since their pictures end after the first {limit} tokens",
    "cut-away": "left out, since nothing to learn lies within the first {limit} tokens",
}


class Sample(NamedTuple):
    sequences: list[Encoded]  # as many for every record of a source; none if this one is left out
    tally: str | None = None  # a key of TALLY_WORDING


@dataclass(frozen=True)
class RecordEncoding(ABC):
    """A task's way from one record to its sequences of tokens. Its class and fields key the cache."""

    encoder: Encoder
    kind: Kind
    limit: int | None  # tokens in a sequence; None when packing

    @abstractmethod
    def examples(self, fields: dict[str, Any]) -> list[Example]:
        """The texts to tokenize, from a record's fields under their standard names."""

    @abstractmethod
    def sample(self, examples: list[Example], encoded: list[Encoded]) -> Sample:
        """What to keep of one record, given its texts and their tokens, not yet cut to `limit`."""

    def check(self, record: dict[str, Any]) -> None:  # noqa: B027
        """Raise `BadRecord` if the fields that are not read show that the record is misread."""

    def encode(self, examples: list[Example]) -> list[Encoded]:
        # A chat template writes its own markers.
        return self.encoder.encode(examples, special=self.kind != "messages")


def within_limit(encoded: Encoded, limit: int | None) -> Sample:
    """Return a causal language model's sample, cut to `limit` tokens, or none if it has nothing to learn."""
    truncated = limit is not None and len(encoded.tokens) > limit
    tokens, counted = encoded.tokens[:limit], None if encoded.counted is None else encoded.counted[:limit]
    if len(tokens) < 2:  # a sample's first token cannot be predicted
        return Sample([], "empty")
    if counted is not None and not counted[1:].any():
        return Sample([], "cut-away" if truncated else "unanswered")
    return Sample([Encoded(tokens, counted)], "truncated" if truncated else None)


def tokenize(records: RecordSet, encoding: RecordEncoding) -> Tokens:
    files, reader, encoder = records.files, records.reader, encoding.encoder

    def write(writer: TokenWriter) -> None:
        title = f"Tokenizing {files[0].name if len(files) == 1 else f'{len(files)} files'}"
        bar = ProgressBar(title, sum(file.stat().st_size for file in files))
        if isinstance(reader, TextReader) and records.pack:
            for file in files:
                _write_document(reader.passages(file, bar.advance), file, encoder, writer)
        else:
            for group in grouped_examples(records, encoding, writer, bar.advance):
                _write_group(group, encoding, writer)
        bar.finish()

    settings = [type(encoding).__name__, vars(encoding) | {"encoder": encoder.identity()}]
    return cached_tokens(files, [*settings, records.identity()], encoder.vocabulary, write)


def _write_document(texts: Iterator[str], file: Path, encoder: Encoder, writer: TokenWriter) -> None:
    passages = map(Example, texts)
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


Group = list[tuple[str, list[Example]]]  # each record's place and texts


def grouped_examples(
    records: RecordSet, how: RecordEncoding, writer: TokenWriter, on_read: OnRead
) -> Iterator[Group]:
    """Yield the records' texts, a bounded number at a time. `writer` is told of those that are left out."""
    group: Group = []
    characters = 0
    for fields, record in records.read(how.kind, on_read):
        with errors_at(record.place):
            how.check(record.fields)
            examples = how.examples(fields)
            for example in examples:
                require_encodable(example.text)
                if isinstance(example.label, list):
                    raise BadRecord("this record has a list of labels. Set model.task: multi-label")
        for remark in dict.fromkeys(remark for example in examples for remark in example.remarks):
            if isinstance(remark, Omission) and records.answers and records.reading.dropped == "refuse":
                raise InputError(
                    f"{record.place}: this record has {remark.removeprefix('have ')}. "
                    "To train without that part, set data.reading.dropped: warn."
                )
            writer.remark(remark, record.place)
        prefers_silence = (
            "chosen" in fields and records.reading.turns == "marked" and is_blank(fields["chosen"])
        )
        if prefers_silence or not all(example.text.strip() for example in examples):
            writer.tally("empty", record.place)
            continue
        group.append((record.place, examples))
        characters += sum(len(example.text) for example in examples)
        characters += sum(len(each) // 64 for each in examples[0].pictures if isinstance(each, bytes))
        if characters >= GROUP_CHARACTERS or len(group) >= GROUP_RECORDS:
            yield group
            group, characters = [], 0
    if group:
        yield group


def _write_group(group: Group, encoding: RecordEncoding, writer: TokenWriter) -> None:
    texts = [example for _, examples in group for example in examples]
    if encoding.kind != "tokens":  # whose text spells out ids, and meets no tokenizer
        for example in texts:
            example.text = encoding.encoder.shortened(example.text, encoding.limit)
    with errors_at(group[0][0]):
        encoded = iter(encoding.encode(texts))
    for place, examples in group:
        sequences, tally = encoding.sample(examples, list(itertools.islice(encoded, len(examples))))
        if tally is not None:
            writer.tally(tally, place)
        for sequence in sequences:
            writer.extend(*sequence)
            writer.end_sample(examples[0].label, place)


def tally_notes(summary: Summary, records: RecordSet, limit: int, sequences: int = 1) -> list[Note]:
    """Say which records were cut or left out, and raise if none is left. Each gave `sequences`."""
    key, kept = records.key, summary.samples // sequences
    total = kept + sum(
        tally.count for what, tally in summary.tallies.items() if what not in ("truncated", "unwritable")
    )
    notes = [
        Note(
            severity="warning" if tally.count > 0.05 * total else "info",
            code=f"records-{what}",
            message=f"{key}: {tally.count:,} of {total:,} records were "
            f"{TALLY_WORDING[what].format(limit=limit)}. The first is {tally.first}."
            + (" A larger data.max_length keeps more." if "{limit}" in TALLY_WORDING[what] else ""),
        )
        for what, tally in summary.tallies.items()
    ]
    for number, (remark, tally) in enumerate(summary.remarks.items(), 1):
        message = f"{key}: {tally.count:,} of {total:,} records {remark}. The first is {tally.first}."
        notes.append(Note(severity="warning", code=f"chat-template-{number}", message=message))
    if kept == 0:
        remarks = [note.message for note in notes]
        raise InputError(" ".join([f"{key}: {records.source.origin} holds no samples.", *remarks]))
    return notes
