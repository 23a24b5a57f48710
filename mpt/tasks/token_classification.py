"""A tag for each word, as in named-entity recognition. A word's first token carries its tag."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mpt.data.batches import IGNORE, to_device
from mpt.data.record_set import RecordSet
from mpt.data.records.kinds import BadRecord, Example
from mpt.data.source import Source
from mpt.data.text.encoders import Encoded, TokenizerEncoder
from mpt.data.text.tokenizing import RecordEncoding, Sample
from mpt.errors import InputError
from mpt.models.spec import Head, ModelSpec
from mpt.runs.events import Note
from mpt.tasks.classification import TextScoring, class_names_of
from mpt.tasks.labelled_texts import COLUMNS, ScoredText, TextSource, class_of, padded_inputs, stored
from mpt.tasks.prediction import REMARK, Prediction, Sampling, device_of

ENTITIES = "mpt.entities"  # among the sums: how many were right, true and predicted
# What a tag's prefix says of its word: whether it must begin an entity, and whether it must end one.
PREFIXES = {"B-": (True, False), "I-": (False, False), "E-": (False, True), "L-": (False, True)}
PREFIXES |= dict.fromkeys(("S-", "U-"), (True, True))


class Window(NamedTuple):
    """A part of a text that fits the model."""

    row: np.ndarray  # its tokens, with their types in a second row
    words: np.ndarray  # for each token, the number of the word that it begins, or -1


def windows_of(tokenizer: Any, texts: Sequence[Sequence[str]], limit: int) -> list[list[Window]]:
    """Return the windows of each list of words, which is tokenized as one text with spaces between them."""
    output = tokenizer(
        [" ".join(words) for words in texts],
        return_offsets_mapping=True,
        return_token_type_ids=True,
        verbose=False,
    )
    found = []
    for at, words in enumerate(texts):
        row = np.array([output["input_ids"][at], output["token_type_ids"][at]], np.int64)
        added = np.array([text is None for text in output.sequence_ids(at)], bool)
        own, ends = (
            np.flatnonzero(~added),
            np.array(output["offset_mapping"][at], np.int64).reshape(-1, 2)[:, 1],
        )
        # A token belongs to the word in which it ends, or else to the next one, as a lone space does.
        owners = np.searchsorted(np.cumsum([len(word) + 1 for word in words]) - 1, ends[own])
        numbers, firsts = np.unique(owners, return_index=True)
        begins = np.full(len(added), -1)
        begins[own[firsts]] = numbers
        room = max(1, limit - int(added.sum()))
        parts = (
            np.union1d(np.flatnonzero(added), own[start : start + room]) for start in range(0, len(own), room)
        )
        found.append([Window(row[:, part], begins[part]) for part in parts])
    return found


@dataclass(slots=True)
class TaggedText(ScoredText):
    words: Sequence[str] = ()
    windows: Sequence[Window] = ()


@dataclass(frozen=True)
class TagEncoding(RecordEncoding):
    encoder: TokenizerEncoder
    limit: int
    classes: dict[str, int]  # the index of each tag

    def examples(self, fields: dict[str, Any]) -> list[Example]:
        words, targets = fields["tokens"], [class_of(self.classes, tag) for tag in fields["tags"]]
        return [TaggedText(" ".join(words), targets=targets, words=words)]

    def encode(self, examples: list[Any]) -> list[Encoded]:
        """Give each example its windows, of which `sample` keeps the first."""
        found = windows_of(self.encoder.tokenizer, [example.words for example in examples], self.limit)
        for example, windows in zip(examples, found, strict=True):
            example.windows = windows
        return []

    def sample(self, examples: list[Any], encoded: list[Encoded]) -> Sample:
        if not (windows := examples[0].windows):
            return Sample([], "empty")
        targets = np.append(examples[0].targets, IGNORE)[windows[0].words]
        return stored(windows[0].row[0], windows[0].row[1], targets, cut=len(windows) > 1)


class TagSource(TextSource):
    def labels(self, targets: Tensor) -> Tensor:
        return targets.long()


class TokenClassification(TextScoring):
    name = "token-classification"
    pipeline_tag = "token-classification"
    kinds = ("tagged",)
    takes = "records of tokens and tags"
    input_field = "tokens"
    head = Head("AutoModelForTokenClassification", "TOKEN_CLS", new=True)

    @classmethod
    def snippet(cls, spec: ModelSpec, load: str) -> str:
        return load + (
            "tokenizer = transformers.AutoTokenizer.from_pretrained(path)\n"
            'words = ["Ada", "lives", "in", "London"]\n'
            'inputs = tokenizer(words, is_split_into_words=True, return_tensors="pt")\n'
            "tags = model(**inputs).logits[0].argmax(-1).tolist()\n"
            "firsts = [inputs.word_to_tokens(word).start for word in range(len(words))]\n"
            "print([model.config.id2label[tags[first]] for first in firsts])\n"
        )

    @cached_property
    def tokenizer_encoder(self) -> TokenizerEncoder:
        """A byte-level tokenizer, such as RoBERTa's, gets `add_prefix_space`, which the export keeps.

        Words that are given with `is_split_into_words` then get the tokens that they have in a text.
        """
        from tokenizers.pre_tokenizers import ByteLevel

        assert isinstance(self.encoder, TokenizerEncoder)
        if not (tokenizer := self.encoder.tokenizer).is_fast:
            raise InputError("model.hf: this tokenizer cannot say where its tokens lie, which tags need.")
        if isinstance(splitter := tokenizer.backend_tokenizer.pre_tokenizer, ByteLevel):
            splitter.add_prefix_space = True
            tokenizer.add_prefix_space = tokenizer.init_kwargs["add_prefix_space"] = True
        return self.encoder

    def encode(self, records: RecordSet) -> Source:
        self.require(records)
        classes = self.class_indices(records) | {str(IGNORE): IGNORE}
        if not self._has_named_tags and all(note.code != "numbered-tags" for note in self.notes):
            message = (
                "The tags are numbers, so their entities are not known and there is no val_f1. Name them, "
                "as in model.args.id2label: {0: O, 1: B-PER, 2: I-PER}."
            )
            self.notes.append(Note(severity="warning", code="numbered-tags", message=message))
        encoding = TagEncoding(self.tokenizer_encoder, records.kind, self.length_limit(), classes)
        return TagSource(self.tokenize(records, encoding, len(COLUMNS)), self.tokenizer_encoder)

    @property
    def _has_named_tags(self) -> bool:
        return not all(name.isdigit() for name in self.labels.names or ())

    def stand_in_labels(self, tokens: Tensor, outputs: int) -> Tensor:
        return tokens % outputs

    def scores(self, output: Tensor, target: Tensor) -> dict[str, Tensor]:
        if not (names := self.labels.names) or not self._has_named_tags:
            return {}
        counts = np.zeros(3, np.int64)
        for wanted, guessed in zip(target.cpu(), output.argmax(-1).cpu(), strict=True):
            true, predicted = (
                set(entities([names[index] for index in row[wanted != IGNORE].tolist()], "O" in names))
                for row in (wanted, guessed)
            )
            counts += len(true & predicted), len(true), len(predicted)
        return {ENTITIES: torch.from_numpy(counts)}

    def metrics(self, means: dict[str, float], sums: dict[str, Tensor]) -> dict[str, float]:
        if ENTITIES not in sums:
            return {}
        right, true, predicted = sums[ENTITIES].tolist()
        return {
            "f1": 2 * right / max(true + predicted, 1),
            "precision": right / max(predicted, 1),
            "recall": right / max(true, 1),
        }

    def predict(
        self, model: nn.Module, records: Sequence[Mapping[str, Any]], sampling: Sampling
    ) -> list[Prediction]:
        """A text that is too long is tagged a window at a time. A word with no token gets None."""
        if not all("tokens" in record or "text" in record for record in records):
            raise BadRecord("token classification needs a list of tokens, or a text to split at its spaces")
        texts = [record["tokens"] if "tokens" in record else record["text"].split() for record in records]
        found = windows_of(self.tokenizer_encoder.tokenizer, texts, self.length_limit())
        tags: list[list[str | None]] = [[None] * len(words) for words in texts]
        names = class_names_of(self, model)
        queue = ((number, window) for number, windows in enumerate(found) for window in windows)
        while some := list(itertools.islice(queue, len(records))):
            batch = padded_inputs(self.tokenizer_encoder, [window.row for _, window in some])
            classes = model(**to_device(batch, device_of(model))).logits.argmax(-1).tolist()
            for (number, window), row in zip(some, classes, strict=True):
                for place in np.flatnonzero(window.words >= 0):
                    tags[number][window.words[place]] = names[row[place]]
        remark = {REMARK: f"are longer than {self.length_limit()} tokens, and were tagged in parts"}
        return [
            {"prediction": row} | (remark if len(windows) > 1 else {})
            for row, windows in zip(tags, found, strict=True)
        ]

    def predictions(self, model: Any, logits: Tensor) -> list[Prediction]:
        """A Dataset's samples have no words, so each token gets a tag."""
        names = class_names_of(self, model)
        return [{"prediction": [names[index] for index in row]} for row in logits.argmax(-1).tolist()]


def entities(tags: Sequence[str], in_runs: bool = True) -> Iterator[tuple[str, int, int]]:
    """Yield each entity's type, its first word and the word after it, by the rules of CoNLL's scorer.

    A tag without a prefix, such as PER, goes on from the same tag if `in_runs`. Parts of speech do not.
    """
    start, current = 0, None
    for place, tag in enumerate([*tags, "O"]):
        prefix = f"{tag}-" if len(tag) == 1 else tag[:2]
        begins, ends = PREFIXES.get(prefix, (not in_runs, not in_runs))
        kind = None if tag == "O" else tag[2:] if prefix in PREFIXES else tag
        if current is not None and (begins or kind != current):
            yield current, start, place
            current = None
        if current is None:
            start, current = place, kind
        if current is not None and ends:
            yield current, start, place + 1
            current = None
