"""One number for each text, or for each pair of texts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mpt import cache
from mpt.data.record_set import RecordSet
from mpt.data.records.fields import shown
from mpt.data.records.kinds import BadRecord
from mpt.data.source import Source
from mpt.models.spec import ModelSpec
from mpt.tasks.classification import TextScoring, labels_of
from mpt.tasks.labelled_texts import COLUMNS, TextEncoding, TextSource
from mpt.tasks.output import ROWS
from mpt.tasks.prediction import Prediction

PAIRS = f"{ROWS}.regression"  # among the sums: each sample's prediction and its label
WITH_SIGMOID = "multi_label_classification"  # transformers' name for logits that `bce` has trained


def _number(label: Any) -> float | None:
    try:
        return number if math.isfinite(number := float(label)) else None
    except (TypeError, ValueError):
        return None


def number_of(fields: dict[str, Any]) -> float:
    if (number := _number(fields["label"])) is None:
        raise BadRecord(f"the label must be a number, not {shown(fields['label'])}")
    return number


@dataclass(frozen=True)
class NumberEncoding(TextEncoding):
    are_probabilities: bool

    def targets(self, fields: dict[str, Any]) -> Sequence[float]:
        number = number_of(fields)
        if self.are_probabilities and not 0 <= number <= 1:
            raise BadRecord(f"bce needs labels from 0 to 1, not {number:g}")
        return [number]


class Regression(TextScoring):
    name = "regression"
    pipeline_tag = "text-classification"
    takes = "records of text and a label that is a fractional number"
    has_classes = False
    losses = ("mse", "l1", "bce")

    @classmethod
    def snippet(cls, spec: ModelSpec, load: str) -> str:
        squashed = ".sigmoid()" if spec.args.get("problem_type") == WITH_SIGMOID else ""
        return load + (
            "tokenizer = transformers.AutoTokenizer.from_pretrained(path)\n"
            'inputs = tokenizer("Your text", truncation=True, return_tensors="pt")\n'
            f"print(model(**inputs).logits[0]{squashed}.tolist())\n"
        )

    @classmethod
    def claims(cls, records: RecordSet | None) -> bool:
        """Return whether a fractional label comes before any that is no number."""
        if records is None or records.reading.labels == "loose":  # which takes every label for a class
            return False
        key = [cache.stamps(records.files), records.identity()]
        if (found := cache.recall("fractions", key)) is None:
            numbers = (_number(fields["label"]) for fields, _ in records.read(records.kind))
            found = next((n is not None for n in numbers if n is None or not n.is_integer()), False)
            cache.remember("fractions", key, found)
        return bool(found)

    def encode(self, records: RecordSet) -> Source:
        self.require(records)
        encoding = NumberEncoding(
            self.tokenizer_encoder, records.kind, self.length_limit(), self.criterion.loss == "bce"
        )
        return TextSource(self.tokenize(records, encoding, len(COLUMNS)), self.tokenizer_encoder)

    def output_args(self, train: Source) -> dict[str, Any]:
        labels = next(labels_of(train, 1))
        kind = WITH_SIGMOID if self.criterion.loss == "bce" else "regression"
        return {"num_labels": 1 if labels is None else labels.numel(), "problem_type": kind}

    def stand_in_labels(self, tokens: Tensor, outputs: int) -> Tensor:
        return torch.ones(len(tokens), outputs)

    def scores(self, output: Tensor, target: Tensor) -> dict[str, Tensor]:
        return {PAIRS: torch.stack([self._numbers(output).flatten(), target.float().flatten()], 1)}

    def metrics(self, means: dict[str, float], sums: dict[str, Tensor]) -> dict[str, float]:
        if PAIRS not in sums:
            return {}
        predicted, true = sums[PAIRS].double().T
        return {"mae": float((predicted - true).abs().mean())} | correlations(predicted, true)

    def predictions(self, model: Any, logits: Tensor) -> list[Prediction]:
        return [{"prediction": row} for row in self._numbers(logits).squeeze(1).tolist()]

    def _numbers(self, logits: Tensor) -> Tensor:
        """Under `bce` the labels are probabilities, and the model gives their logits."""
        return logits.float().sigmoid() if self.criterion.loss == "bce" else logits.float()


def correlations(predicted: Tensor, true: Tensor) -> dict[str, float]:
    """Return Pearson's and Spearman's correlation, which are NaN if either side is constant."""
    return {
        "pearson": _correlation(predicted, true),
        "spearman": _correlation(_ranks(predicted), _ranks(true)) if predicted.isfinite().all() else math.nan,
    }


def _correlation(first: Tensor, second: Tensor) -> float:
    first, second = first - first.mean(), second - second.mean()
    return float(first @ second / (first.norm() * second.norm()))


def _ranks(values: Tensor) -> Tensor:
    """Return each value's rank. Equal values share the mean of theirs."""
    _, places, counts = values.unique(return_inverse=True, return_counts=True)
    return (counts.cumsum(0).double() - (counts - 1) / 2)[places]
