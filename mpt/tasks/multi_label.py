"""Any number of classes for each text, or for each pair of texts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mpt.data.batches import IGNORE
from mpt.data.record_set import RecordSet
from mpt.data.records.kinds import BadRecord
from mpt.data.source import Source
from mpt.models.spec import ModelSpec
from mpt.tasks.classification import TextScoring, class_names_of
from mpt.tasks.confusion import BY_CLASS
from mpt.tasks.criterion import ACCURACY
from mpt.tasks.labelled_texts import COLUMNS, TextEncoding, TextSource, class_of, first_fields
from mpt.tasks.prediction import Prediction

FLAGS = {"0": False, "1": True, "false": False, "true": True}


def _labels(fields: dict[str, Any]) -> list[str]:
    label = fields.get("label", [])
    return label if isinstance(label, list) else [label]


@dataclass(frozen=True)
class LabelSetEncoding(TextEncoding):
    classes: dict[str, int] | None  # the index of each label. None: a record has a flag for every class
    count: int

    def targets(self, fields: dict[str, Any]) -> Sequence[float]:
        labels = _labels(fields)
        if self.classes is not None:
            return [class_of(self.classes, label) for label in labels]
        if len(labels) != self.count or not FLAGS.keys() >= set(labels):
            raise BadRecord(f"the label must have a flag, 0 or 1, for each of the {self.count} classes")
        return [index for index, flag in enumerate(labels) if FLAGS[flag]]


class LabelSetSource(TextSource):
    classes = 0

    def labels(self, targets: Tensor) -> Tensor:
        """Return a row for each sample, with 1 for each of its classes and 0 for the others."""
        places = targets.long().masked_fill(targets == IGNORE, self.classes)
        return torch.zeros(len(targets), self.classes + 1).scatter(1, places, 1.0)[:, :-1].contiguous()


class MultiLabel(TextScoring):
    name = "multi-label"
    pipeline_tag = "text-classification"
    takes = "records of text and a label that is a list"
    losses = ("bce",)
    problem_type = "multi_label_classification"

    @classmethod
    def snippet(cls, spec: ModelSpec, load: str) -> str:
        return load + (
            "tokenizer = transformers.AutoTokenizer.from_pretrained(path)\n"
            'inputs = tokenizer("Your text", truncation=True, return_tensors="pt")\n'
            "chances = model(**inputs).logits[0].sigmoid()\n"
            "print([name for index, name in model.config.id2label.items() if chances[index] > 0.5])\n"
        )

    @classmethod
    def claims(cls, records: RecordSet | None) -> bool:
        return records is not None and isinstance(first_fields(records).get("label"), list)

    def encode(self, records: RecordSet) -> Source:
        self.require(records)
        survey, width = records.survey(records.kind), len(_labels(first_fields(records)))
        # Lists such as [0, 1, 1], all of one length, would make no sense as lists of classes.
        all_as_long = (
            width > 1 and sum(count for count, _ in survey.labels.values()) == width * survey.records
        )
        are_flags = all_as_long and survey.labels.keys() <= FLAGS.keys()
        if are_flags:
            self.labels.declare([str(index) for index in range(width)])
            self.labels.indices({}, survey.records)  # which settles the classes, if the config names them
        classes = None if are_flags else self.class_indices(records)
        count = len(self.labels.names or ())
        encoding = LabelSetEncoding(self.tokenizer_encoder, records.kind, self.length_limit(), classes, count)
        source = LabelSetSource(self.tokenize(records, encoding, len(COLUMNS)), self.tokenizer_encoder)
        source.classes = count
        return source

    def stand_in_labels(self, tokens: Tensor, outputs: int) -> Tensor:
        return torch.eye(len(tokens), outputs)

    def scores(self, output: Tensor, target: Tensor) -> dict[str, Tensor]:
        """A sample counts as right for the accuracy if all its labels are, as in scikit-learn."""
        predicted, true = output > 0, target > 0.5
        exact = (predicted == true).all(1)
        return {
            BY_CLASS: torch.stack([(predicted & true).sum(0), true.sum(0), predicted.sum(0)]),
            ACCURACY: torch.stack([exact.sum(), torch.ones_like(exact).sum()]),
        }

    def metrics(self, means: dict[str, float], sums: dict[str, Tensor]) -> dict[str, float]:
        """A class that is neither present nor predicted has an F1 of 0, as in scikit-learn."""
        if BY_CLASS not in sums:
            return {}
        right, true, predicted = sums[BY_CLASS].double()
        return {
            "micro_f1": float(2 * right.sum() / (true + predicted).sum().clamp(min=1)),
            "macro_f1": float((2 * right / (true + predicted).clamp(min=1)).mean()),
        }

    def predictions(self, model: Any, logits: Tensor) -> list[Prediction]:
        names = class_names_of(self, model)
        rows = (
            {names[at]: chance for at, chance in enumerate(row) if chance > 0.5}
            for row in logits.double().sigmoid().tolist()
        )
        return [{"prediction": list(row), "score": list(row.values())} for row in rows]
