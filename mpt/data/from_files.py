"""Opening the file sources of one run. Training data comes first, and settles the classes and the task."""

from pathlib import Path

import numpy as np

from mpt.config import Config, FileSource
from mpt.config.sources import FieldNames
from mpt.data.array_files import read_arrays
from mpt.data.arrays import source_from_arrays
from mpt.data.batches import IGNORE
from mpt.data.encoders import ByteEncoder, Encoder, TokenizerEncoder
from mpt.data.files import detect_format, find_files
from mpt.data.labels import Classes, given_names, label_name
from mpt.data.pretrained import Pretrained
from mpt.data.source import Source
from mpt.data.token_cache import Summary
from mpt.data.token_source import TokenSource
from mpt.data.tokenizing import Recipe, tokenize
from mpt.errors import InputError
from mpt.runs.events import Note

DEFAULT_LENGTH = 1024
DEFAULT_BYTE_WINDOW = 128

TALLY_WORDING = {
    "empty": "left out, being empty",
    "unanswered": "left out, having no assistant's or completion's token to learn",
    "truncated": "cut to {limit} tokens",
    "cut-away": "left out, since nothing to learn lies within the first {limit} tokens",
}


class FileOpener:
    def __init__(self, config: Config, pretrained: Pretrained | None) -> None:
        self.config = config
        self.pretrained = pretrained
        self.task: str = "causal-lm" if config.model.name == "gpt" else config.model.task
        self.classes: Classes | None = None
        self.vocabulary: int | None = None  # these two are set by a text source
        self.max_length: int | None = None
        self.has_chats = False
        self.notes: list[Note] = []

    def open(self, source: FileSource, key: str) -> Source:
        files = find_files(source.path, key)
        file_format = detect_format(source, files, key)
        _refuse_idle_keys(source, file_format, key)
        if file_format in ("text", "json"):
            return self._open_text(source, files, file_format, key)
        inputs, targets = read_arrays(source, files[0], file_format, key)
        if targets is not None:
            targets = self._targets(targets, str(source.labels or files[0]))
        return source_from_arrays(inputs, targets)

    def _targets(self, targets: np.ndarray, file: str) -> np.ndarray:
        words = targets.dtype.kind in "US"
        if not words and targets.dtype.kind not in "biuf":
            raise InputError(f"{file}: the targets must be real numbers or words, not {targets.dtype}.")
        if self.config.loss == "bce" and not words and (wrong := ~((targets >= 0) & (targets <= 1))).any():
            sample = np.argwhere(wrong)[0][0]
            raise InputError(
                f"{file}, sample {sample}: bce needs targets from 0 to 1, not {targets[wrong][0]}."
            )
        classifies = self.config.step is None and self.config.loss in (None, "cross_entropy")
        if targets.size != len(targets) or not (words or classifies):
            return targets
        targets = targets.reshape(-1) if targets.dtype.kind != "b" else targets.reshape(-1).astype(np.int64)
        values, firsts, positions = np.unique(targets, return_index=True, return_inverse=True)
        names = [label_name(value) for value in values]
        places = {name: f"{file}, sample {first}" for name, first in zip(names, firsts, strict=True)}
        places.pop(str(IGNORE), None)
        index = dict(zip(places, self._class_indices(places, len(targets)), strict=True))
        return np.array([index.get(name, IGNORE) for name in names], np.int64)[positions]

    def _class_indices(self, places: dict[str, str], samples: int) -> np.ndarray:
        if self.classes is None and self.pretrained and "id2label" in self.config.model.args:
            self.classes = Classes(given_names(self.config.model.args["id2label"]), [], given=True)
        if self.classes is None:
            known = self.pretrained.config.id2label if self.pretrained else {}
            self.classes = Classes.of(places, samples, [known[index] for index in sorted(known)])
            self.notes += self.classes.notes()
        return self.classes.indices(places)

    def _open_text(self, source: FileSource, files: list[Path], file_format: str, key: str) -> Source:
        pack = file_format == "text" if source.pack is None else source.pack
        if file_format == "text" and self.task == "classification":
            raise InputError(
                f"{key}: plain text has no labels. A classifier needs JSON records of text and label."
            )
        encoder = self._encoder()
        length = self.max_length = self.max_length or self._max_length(pack)
        recipe = Recipe(
            file_format, source.fields, None if pack else length, self.task, self.config.data.train_on
        )
        store = tokenize(files, recipe, encoder)
        summary = store.summary
        notes = _notes(summary, key, length)
        if summary.samples == 0:
            raise InputError(
                " ".join([f"{key}: {source.path} holds no samples.", *(n.message for n in notes)])
            )
        loss = self.config.loss
        if summary.labels and loss in ("mse", "l1", "bce"):
            raise InputError(
                f"{key}: the labels of JSON records are classes, which loss: {loss} cannot train. "
                "Remove `loss`, or return a Dataset with float labels from a target."
            )
        self.has_chats |= summary.kind == "messages"
        self.notes += notes
        self.vocabulary = encoder.vocabulary
        self.task = "classification" if summary.labels else "causal-lm"
        return TokenSource(
            store,
            pad_id=encoder.pad_id,
            named=self.pretrained is not None,
            window=length if pack else None,
            classes=self._class_indices(summary.labels, summary.samples) if summary.labels else None,
        )

    def _encoder(self) -> Encoder:
        if self.pretrained is None:
            return ByteEncoder()
        return TokenizerEncoder(self.pretrained.tokenizer, self.pretrained.pad_id)

    def _max_length(self, pack: bool) -> int:
        asked = self.config.data.max_length
        if self.pretrained is None:
            return asked or (DEFAULT_BYTE_WINDOW if pack else DEFAULT_LENGTH)
        positions = getattr(self.pretrained.config, "max_position_embeddings", None)
        if asked is not None and positions and asked > positions > 0:
            raise InputError(
                f"data.max_length is {asked}, but {self.pretrained.name} takes {positions} at most."
            )
        limits = (DEFAULT_LENGTH, positions, self.pretrained.tokenizer.model_max_length)
        return asked or min(limit for limit in limits if limit and limit > 0)


def _refuse_idle_keys(source: FileSource, file_format: str, key: str) -> None:
    mapped = {
        name
        for name, field in FieldNames.model_fields.items()
        if getattr(source.fields, name) != field.default
    }
    read = {"npz": {"input", "target"}, "json": {"text", "label", "prompt", "completion", "messages"}}
    idle = [f"fields.{name}" for name in sorted(mapped - read.get(file_format, set()))]
    if source.labels is not None and file_format != "idx":
        idle.append("labels")
    if source.pack is not None and file_format in ("idx", "npz"):
        idle.append("pack")
    if idle:
        raise InputError(f"{key}.{idle[0]} does nothing for {source.path}, whose format is {file_format}.")


def _notes(summary: Summary, key: str, limit: int) -> list[Note]:
    total = summary.samples + sum(t.count for what, t in summary.tallies.items() if what != "truncated")
    notes = []
    for what, tally in summary.tallies.items():
        wording = TALLY_WORDING[what].format(limit=limit)
        notes.append(
            Note(
                severity="warning" if tally.count > 0.05 * total else "info",
                code=f"records-{what}",
                message=f"{key}: {tally.count:,} of {total:,} records were {wording}. "
                f"The first is {tally.first}."
                + (" A larger data.max_length keeps more." if what in ("truncated", "cut-away") else ""),
            )
        )
    return notes
