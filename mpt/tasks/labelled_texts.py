"""Samples for a Hugging Face model that scores texts: one text or a pair, and numbers to learn from it."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mpt.data.batches import IGNORE
from mpt.data.record_set import RecordSet
from mpt.data.records.kinds import BadRecord, Example, require_encodable
from mpt.data.text.column_source import ColumnSource
from mpt.data.text.encoders import Encoded, TokenizerEncoder
from mpt.data.text.token_cache import Tokens
from mpt.data.text.tokenizing import RecordEncoding, Sample
from mpt.tasks.prediction import REMARK, Prediction

COLUMNS = ("input_ids", "token_type_ids", "targets")  # the sequences that the cache holds of each record


@dataclass(slots=True)
class ScoredText(Example):
    pair: str | None = None
    targets: Sequence[float] = ()


@dataclass(frozen=True)
class TextEncoding(RecordEncoding):
    """Keeps a record's tokens, which of its two texts each belongs to, and its targets."""

    encoder: TokenizerEncoder
    prompt: str = field(default="", kw_only=True)

    @abstractmethod
    def targets(self, fields: dict[str, Any]) -> Sequence[float]:
        """Return the numbers that stand for a record's label."""

    def examples(self, fields: dict[str, Any]) -> list[Example]:
        require_encodable(fields.get("text_pair", ""))
        text, pair = _first_text(fields, self.prompt), _second_text(fields, self.encoder, self.limit)
        return [ScoredText(text, pair=pair, targets=self.targets(fields))]

    def encode(self, examples: list[Any], limit: int | None = None) -> list[Encoded]:
        """Return, for each text, its tokens with their types in a second row."""
        rows = tokenize_texts(self.encoder.tokenizer, [(each.text, each.pair) for each in examples], limit)
        return [Encoded(row, None) for row in rows]

    def sample(self, examples: list[Any], encoded: list[Encoded]) -> Sample:
        cut = self.limit is not None and encoded[0].tokens.shape[1] > self.limit
        tokens, types = (self.encode(examples, self.limit) if cut else encoded)[0].tokens
        return stored(tokens, types, examples[0].targets, cut)


def _first_text(fields: Mapping[str, Any], prompt: str) -> str:
    """A reranker's prompt goes before the first text of a pair."""
    return prompt + fields["text"].removeprefix(prompt) if "text_pair" in fields else fields["text"]


def _second_text(fields: Mapping[str, Any], encoder: TokenizerEncoder, limit: int | None) -> str | None:
    pair = fields.get("text_pair")
    return pair and encoder.shortened(pair, limit)


def stored(tokens: np.ndarray, types: np.ndarray, targets: Any, cut: bool) -> Sample:
    if not len(tokens):
        return Sample([], "empty")
    parts = [Encoded(tokens, None), Encoded(types, None), packed(targets)]
    return Sample(parts, "truncated" if cut else None)


def packed(numbers: Any) -> Encoded:
    """Return numbers as a sequence of bytes, since the token cache holds only small whole numbers."""
    return Encoded(np.array(numbers, np.float32).view(np.uint8), None)


def unpacked(column: Mapping[str, Tensor]) -> Tensor:
    """Return the numbers of a batch of `packed` sequences, padded with -100."""
    numbers = column["input_ids"].numpy().astype(np.uint8).view(np.float32)
    return torch.from_numpy(np.where(column["attention_mask"].numpy()[:, ::4], numbers, IGNORE))


class TextSource(ColumnSource):
    """Batches as transformers takes them. `labels` has a row of targets for each sample, padded with -100."""

    def __init__(self, store: Tokens, encoder: TokenizerEncoder) -> None:
        super().__init__(store, COLUMNS, encoder.pad_id)
        assert self._sequences.lengths is not None
        self.lengths = self._sequences.lengths[:: len(COLUMNS)].copy()
        self._typed = takes_token_types(encoder.tokenizer)

    def fetch(self, indices: np.ndarray, epoch: int) -> dict[str, Any]:
        tokens, types, targets = super().fetch(indices, epoch).values()
        batch = {name: tokens[name] for name in ("input_ids", "attention_mask")}
        if self._typed:
            batch["token_type_ids"] = types["input_ids"] * types["attention_mask"]
        return batch | {"labels": self.labels(unpacked(targets))}

    def marks(self) -> np.ndarray:
        """Samples with the same texts are copies, whatever their labels."""
        return self._sequences.store.marks[:: len(COLUMNS)]

    def labels(self, targets: Tensor) -> Tensor:
        """Return the targets in the form that the task's loss takes."""
        return targets


def takes_token_types(tokenizer: Any) -> bool:
    return "token_type_ids" in tokenizer.model_input_names


def tokenize_texts(
    tokenizer: Any, texts: Sequence[tuple[str, str | None]], limit: int | None = None
) -> list[np.ndarray]:
    """Return the tokens of each text or pair, with their types in a second row. A cut shortens the longer."""
    rows: dict[int, np.ndarray] = {}
    for sides in (1, 2):
        if places := [at for at, (_, pair) in enumerate(texts) if (pair is None) == (sides == 1)]:
            # A fast tokenizer also pairs each piece that it cuts from one text with each from the other.
            cut_here = limit is not None and sides == 2 and tokenizer.is_fast
            output = tokenizer(
                *([texts[at][side] for at in places] for side in range(sides)),
                truncation=limit is not None and not cut_here,
                max_length=None if cut_here else limit,
                return_token_type_ids=True,
                verbose=False,
            )
            found = zip(places, output["input_ids"], output["token_type_ids"], strict=True)
            rows |= {at: np.array([tokens, types], np.int64) for at, tokens, types in found}
            if limit is not None and cut_here:
                for row, at in enumerate(places):
                    rows[at] = _cut_pair(rows[at], output.sequence_ids(row), limit, tokenizer.truncation_side)
    return [rows[at] for at in range(len(texts))]


def _cut_pair(row: np.ndarray, owners: list[int | None], limit: int, side: str) -> np.ndarray:
    """Cut as the tokenizer does: the shorter text keeps up to half of the room, and the longer the rest."""
    short, long = sorted(
        ([at for at, owner in enumerate(owners) if owner == text] for text in (0, 1)), key=len
    )
    room = max(0, limit - owners.count(None))
    kept, step = min(len(short), room // 2), 1 if side == "right" else -1
    return np.delete(row, short[::step][kept:] + long[::step][room - kept :], axis=1)


def padded_inputs(encoder: TokenizerEncoder, rows: Sequence[np.ndarray]) -> dict[str, Tensor]:
    """Return the model's keyword arguments for rows such as `tokenize_texts` gives."""
    tokens, types = ([torch.from_numpy(row[at]) for row in rows] for at in (0, 1))
    batch = {
        "input_ids": pad_sequence(tokens, True, encoder.pad_id),
        "attention_mask": pad_sequence(list(map(torch.ones_like, tokens)), True),
    }
    return batch | (
        {"token_type_ids": pad_sequence(types, True)} if takes_token_types(encoder.tokenizer) else {}
    )


def encode_pairs(
    encoder: TokenizerEncoder, records: Sequence[Mapping[str, Any]], limit: int, prompt: str
) -> tuple[dict[str, Tensor], list[Prediction]]:
    """Return a batch of the records' texts as they are in training, and the remark on each that was cut."""
    texts = [
        (encoder.shortened(_first_text(record, prompt), limit), _second_text(record, encoder, limit))
        for record in records
    ]
    rows, wholes = (tokenize_texts(encoder.tokenizer, texts, most) for most in (limit, None))
    if not all(row.size for row in rows):
        raise BadRecord("the text is empty")
    cut = {REMARK: f"were cut to {limit} tokens, as in training"}
    return padded_inputs(encoder, rows), [cut if whole.shape[1] > limit else {} for whole in wholes]


def class_of(classes: Mapping[str, int], label: str) -> int:
    if label not in classes:
        raise BadRecord(f"the label {label} is no class. To predict a quantity, set model.task: regression")
    return classes[label]


def first_fields(records: RecordSet) -> dict[str, Any]:
    return next((fields for fields, _ in records.read(records.kind)), {})
