"""One class for each text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from mpt.data.batches import outline, to_device
from mpt.data.pretrained import Pretrained
from mpt.data.readers import TextReader
from mpt.data.record_set import RecordSet
from mpt.data.records.kinds import BadRecord, Example, Kind
from mpt.data.records.labels import given_names
from mpt.data.source import Source, spread
from mpt.data.text.encoders import Encoded
from mpt.data.text.token_source import TokenSource
from mpt.data.text.tokenizing import RecordEncoding, Sample
from mpt.errors import InputError
from mpt.models.spec import SEQUENCE_CLASSIFIER
from mpt.runs.events import Confusion
from mpt.tasks.confusion import BY_CLASS, CONFUSION, count_classes, macro_f1
from mpt.tasks.losses import are_classes
from mpt.tasks.own_terms import probe_tokens
from mpt.tasks.prediction import Prediction, Sampling, class_predictions, device_of, encode_inputs
from mpt.tasks.task import Task, split_labels

LABELS_SCANNED = 2048


class LabelledEncoding(RecordEncoding):
    def examples(self, fields: dict[str, Any]) -> list[Example]:
        return [Example(fields["text"], label=fields["label"])]

    def sample(self, examples: list[Example], encoded: list[Encoded]) -> Sample:
        length = len(encoded[0].tokens)
        if self.limit is not None and length > self.limit:
            return Sample(self.encoder.encode(examples, special=True, limit=self.limit), "truncated")
        return Sample(encoded) if length else Sample([], "empty")


class Classification(Task):
    name = "classification"
    kinds: ClassVar[tuple[Kind, ...]] = ("labelled",)
    takes = "records of text and label"
    input_field = "text"
    head = SEQUENCE_CLASSIFIER
    input_name = "input_ids"

    @classmethod
    def refusal(cls, pretrained: Pretrained | None) -> str | None:
        return None if pretrained is None or pretrained.loads_as(cls.head.auto_class) else "a text classifier"

    def encode(self, records: RecordSet) -> Source:
        if isinstance(records.reader, TextReader):
            raise InputError(
                f"{records.key}: plain text has no labels. A classifier needs records of text and label."
            )
        if records.kind != "labelled":
            raise records.refuse(
                "a classifier needs records of text and label. Map other names with `fields`"
            )
        if records.pack:
            raise records.refuse("records with a label cannot be packed. Remove `pack`")
        if (loss := self.config.loss) in ("mse", "l1", "bce"):
            raise InputError(
                f"{records.key}: the labels of records are classes, which loss: {loss} cannot train. "
                "Remove `loss`, or return a Dataset with float labels from a target."
            )
        store = self.tokenize(records, LabelledEncoding(self.encoder, "labelled", self.length_limit()))
        classes = self.labels.indices(store.summary.labels, store.summary.samples)
        named = self.pretrained is not None
        return TokenSource(store, pad_id=self.encoder.pad_id, named=named, window=None, classes=classes)

    def head_args(self, train: Source) -> dict[str, Any]:
        assert self.pretrained is not None
        head = {"ignore_mismatched_sizes": True, "pad_token_id": self.pretrained.pad_id}
        return head | self.class_args(train)

    def class_args(self, train: Source) -> dict[str, Any]:
        config, args = self.config, self.config.model.args
        names = given_names(args["id2label"]) if "id2label" in args else self.labels.names
        if "num_labels" in args and args["num_labels"] != len(names or ()):
            if names is not None:
                raise InputError(
                    f"model.args.num_labels is {args['num_labels']}, but there are {len(names)} classes. "
                    "Remove it, or name every class in model.args.id2label."
                )
            return {}
        if names is not None:
            return {"id2label": dict(enumerate(names)), "label2id": {n: i for i, n in enumerate(names)}}
        labels = [labels for labels in labels_of(train, LABELS_SCANNED) if labels is not None]
        if not labels:
            return {}
        if labels[0].is_floating_point():
            if config.loss is None and config.step is None:
                raise InputError(
                    "the labels are floats. Set `loss` to mse, bce, or cross_entropy for probabilities."
                )
            return {"num_labels": labels[0].numel()}
        return {"num_labels": max(2, int(torch.cat(labels).max()) + 1)}

    def forward(self, model: nn.Module, batch: Any) -> tuple[Any, Any]:
        if self.pretrained is None:
            return super().forward(model, batch)
        inputs, labels = split_labels(batch, self.input_name)
        if labels is None:
            raise InputError(f"a classifier needs `labels` in each batch, but a batch is {outline(batch)}.")
        return model(**inputs).logits, labels

    def probe_batch(self, model: Any) -> dict[str, Tensor] | None:
        return probe_tokens(model.config) | {"labels": torch.tensor([0, 1])}

    def scores(self, output: Any, target: Any) -> dict[str, Tensor]:
        logits = getattr(output, "logits", output)
        if self.config.loss in ("mse", "l1", "bce") or not are_classes(logits, target) or logits.ndim != 2:
            return {}
        return count_classes(logits, target.reshape(-1))

    def metrics(self, means: dict[str, float], sums: dict[str, Tensor]) -> dict[str, float]:
        if CONFUSION in sums:
            counts, names = sums[CONFUSION].tolist(), self.labels.names or []
            self.confusion = Confusion(
                classes=[*names, *map(str, range(len(names), len(counts)))], counts=counts
            )
        return {"macro_f1": macro_f1(sums[BY_CLASS])} if BY_CLASS in sums else {}

    def predict(
        self, model: nn.Module, records: Sequence[Mapping[str, Any]], sampling: Sampling
    ) -> list[Prediction]:
        if not all("text" in record for record in records):
            raise BadRecord("a text classifier needs a text. Name its field, as in --field text=body")
        rows, cuts = encode_inputs(self.encoder, [record["text"] for record in records], self.length_limit())
        batch: Any = pad_sequence(rows, True, self.encoder.pad_id)
        if self.pretrained is not None:
            mask = pad_sequence([torch.ones_like(row) for row in rows], True)
            batch = {"input_ids": batch, "attention_mask": mask}
        predictions = self.predict_batch(model, to_device(batch, device_of(model)), sampling)
        return [prediction | cut for prediction, cut in zip(predictions, cuts, strict=True)]

    def predict_batch(self, model: Any, batch: Any, sampling: Sampling) -> list[Prediction]:
        if self.pretrained is None:
            return super().predict_batch(model, batch, sampling)
        logits = model(**split_labels(batch, self.input_name)[0]).logits
        if self.config.loss in ("mse", "l1", "bce") or logits.shape[1] == 1:
            return [{"prediction": row} for row in logits.float().tolist()]
        names = [model.config.id2label[index] for index in range(logits.shape[1])]
        return class_predictions(logits, self.labels.names or names)


def labels_of(source: Source, count: int) -> Iterator[Any]:
    """Some samples' labels, one at a time, since a user's collate need not pad beyond a micro-batch."""
    for index in spread(source.size or count, count):
        batch = source.fetch(index[None], 0)
        yield batch.get("labels") if isinstance(batch, Mapping) else None
