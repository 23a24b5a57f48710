"""One class for each text or pair of texts, and what all tasks share that put a head of scores on a model."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from mpt.data.batches import IGNORE, outline, to_device
from mpt.data.pretrained import Pretrained
from mpt.data.readers import TextReader
from mpt.data.record_set import RecordSet
from mpt.data.records.kinds import BadRecord, Example, Kind
from mpt.data.records.labels import given_names
from mpt.data.source import Source, spread
from mpt.data.text.encoders import Encoded, TokenizerEncoder
from mpt.data.text.token_cache import Tokens
from mpt.data.text.token_source import TokenSource
from mpt.data.text.tokenizing import RecordEncoding, Sample
from mpt.errors import InputError
from mpt.models.cross_encoder import CrossEncoder
from mpt.models.spec import SEQUENCE_CLASSIFIER, BuiltModel, Head, ModelSpec
from mpt.runs.events import Confusion, Note
from mpt.tasks.confusion import BY_CLASS, CONFUSION, count_classes, macro_f1
from mpt.tasks.labelled_texts import COLUMNS, TextEncoding, TextSource, class_of, encode_pairs, first_fields
from mpt.tasks.losses import ELEMENTWISE, are_classes
from mpt.tasks.output import LossOutput
from mpt.tasks.prediction import Prediction, Sampling, class_predictions, device_of, encode_inputs
from mpt.tasks.task import Task, split_labels

LABELS_SCANNED = 2048
SINGLE_LABEL = "single_label_classification"


class TextScoring(Task):
    """A task whose model has a head that gives scores, which the loss compares with a batch's `labels`."""

    kinds: ClassVar[tuple[Kind, ...]] = ("labelled",)
    input_field = "text"
    head: ClassVar[Head] = SEQUENCE_CLASSIFIER
    input_name = "input_ids"
    problem_type: ClassVar[str | None] = None  # as transformers calls it, where its default would be wrong

    @classmethod
    def refusal(cls, pretrained: Pretrained | None) -> str | None:
        return None if pretrained and pretrained.loads_as(cls.head.auto_class) else "a text classifier"

    @cached_property
    def tokenizer_encoder(self) -> TokenizerEncoder:
        assert isinstance(self.encoder, TokenizerEncoder)
        return self.encoder

    @cached_property
    def _cross_encoder(self) -> CrossEncoder | None:
        if self.pretrained is None or self.head != SEQUENCE_CLASSIFIER:
            return None
        found = CrossEncoder.read(self.pretrained)
        if found and not self.config.train.default_prompt:
            return found.without("default_prompt_name")
        return found

    @property
    def _prompt(self) -> str:
        return self._cross_encoder.default_prompt if self._cross_encoder else ""

    def tokenize(self, records: RecordSet, encoding: RecordEncoding, sequences: int = 1) -> Tokens:
        if isinstance(encoding, TextEncoding):
            encoding = replace(encoding, prompt=self._prompt)
        return super().tokenize(records, encoding, sequences)

    def adapt(self, built: BuiltModel) -> None:
        if self.pretrained is not None and (own := self._cross_encoder):
            model: Any = built.module
            has_same_head = model.config.num_labels == self.pretrained.config.num_labels
            built.assets.append(own if has_same_head else own.without("activation_fn"))

    def require(self, records: RecordSet) -> None:
        super().require(records)
        if isinstance(loss := self.criterion.loss, str) and loss not in self.losses:
            raise InputError(
                f"{records.key}: the task {self.name} cannot train with loss: {loss}. Remove `loss`, or set "
                "model.task: regression if the labels are quantities."
            )

    def class_indices(self, records: RecordSet) -> dict[str, int]:
        """Return the class of each label that the records have. -100 stands for none."""
        labels = records.survey(records.kind).labels
        places = {name: place for name, (_, place) in labels.items() if name != str(IGNORE)}
        if not places and self.labels.names is None:
            raise records.refuse("no record has any label that names a class")
        indices = self.labels.indices(places, sum(count for count, _ in labels.values()))
        return dict(zip(places, indices.tolist(), strict=True))

    def head_args(self, train: Source | None) -> dict[str, Any]:
        assert self.pretrained is not None
        if train is None:
            return {"pad_token_id": 0}
        head: dict[str, Any] = {"ignore_mismatched_sizes": True}
        if self.input_name == "input_ids":
            head["pad_token_id"] = self.pretrained.pad_id
        # What the pretrained head was trained for need no longer hold.
        if self.problem_type or self.pretrained.config.problem_type not in (None, SINGLE_LABEL):
            head["problem_type"] = self.problem_type
        return head | self.output_args(train)

    def output_args(self, train: Source) -> dict[str, Any]:
        """Return the arguments that say how many scores the head gives, and what they are called."""
        args = self.config.model.args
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
        labels = [labels.flatten() for labels in labels_of(train, LABELS_SCANNED) if labels is not None]
        if not labels:
            return {}
        if labels[0].is_floating_point():
            if (
                self.config.loss is None
                and self.config.step is None
                and self.criterion.loss == "cross_entropy"
            ):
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
        return self._logits(model, inputs), labels

    def _logits(self, model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        pads_left = self.pretrained and self.pretrained.pads_on_the_left(self.config)
        mask = inputs.get("attention_mask")
        if pads_left and self.head == SEQUENCE_CLASSIFIER and mask is not None:
            order = mask.argsort(dim=1, stable=True)  # the padding first
            inputs = {k: v.gather(1, order) if v.shape == mask.shape else v for k, v in inputs.items()}
        return model(**inputs).logits

    def predict(
        self, model: nn.Module, records: Sequence[Mapping[str, Any]], sampling: Sampling
    ) -> list[Prediction]:
        if not all("text" in record for record in records):
            raise BadRecord("a text classifier needs a text. Name its field, as in --field text=body")
        batch, cuts = self.inputs_of(records)
        predictions = self.predict_batch(model, to_device(batch, device_of(model)), sampling)
        return [prediction | cut for prediction, cut in zip(predictions, cuts, strict=True)]

    def inputs_of(self, records: Sequence[Mapping[str, Any]]) -> tuple[Any, list[Prediction]]:
        """Return a batch of the records' texts, and the remark on each that was cut."""
        return encode_pairs(self.tokenizer_encoder, records, self.length_limit(), self._prompt)

    def predict_batch(self, model: Any, batch: Any, sampling: Sampling) -> list[Prediction]:
        if self.pretrained is None:
            return super().predict_batch(model, batch, sampling)
        return self.predictions(model, self._logits(model, split_labels(batch, self.input_name)[0]))

    @abstractmethod
    def predictions(self, model: Any, logits: Tensor) -> list[Prediction]:
        """Return what each sample's scores mean."""


def _one_label(fields: dict[str, Any]) -> str:
    if isinstance(fields["label"], list):
        raise BadRecord("this record has a list of labels. For several labels, set model.task: multi-label")
    return fields["label"]


class LabelledEncoding(RecordEncoding):
    def examples(self, fields: dict[str, Any]) -> list[Example]:
        if "text_pair" in fields:
            raise BadRecord("this record has two texts. That needs model.hf, and two in the first record too")
        return [Example(fields["text"], label=_one_label(fields))]

    def sample(self, examples: list[Example], encoded: list[Encoded]) -> Sample:
        length = len(encoded[0].tokens)
        if self.limit is not None and length > self.limit:
            return Sample(self.encoder.encode(examples, special=True, limit=self.limit), "truncated")
        return Sample(encoded) if length else Sample([], "empty")


@dataclass(frozen=True)
class LabelledPairEncoding(TextEncoding):
    classes: dict[str, int]  # the index of each label

    def targets(self, fields: dict[str, Any]) -> Sequence[float]:
        return [class_of(self.classes, _one_label(fields))]


class LabelledPairSource(TextSource):
    def labels(self, targets: Tensor) -> Tensor:
        return targets[:, 0].long()


class Classification(TextScoring):
    name = "classification"
    pipeline_tag = "text-classification"
    takes = "records of text and label"

    @classmethod
    def snippet(cls, spec: ModelSpec, load: str) -> str:
        load += "tokenizer = transformers.AutoTokenizer.from_pretrained(path)\n"
        if len(spec.args.get("id2label", ())) == 1:  # a reranker's head, whose one score is a logit
            return load + (
                'inputs = tokenizer("Your query", "Your passage", truncation=True, return_tensors="pt")\n'
                "print(model(**inputs).logits.sigmoid().item())  # the chance of model.config.id2label[0]\n"
            )
        return load + (
            'inputs = tokenizer("Your text", truncation=True, return_tensors="pt")\n'
            "print(model.config.id2label[model(**inputs).logits.argmax().item()])\n"
        )

    @classmethod
    def refusal(cls, pretrained: Pretrained | None) -> str | None:
        return None if pretrained is None else super().refusal(pretrained)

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
        if self.criterion.loss == "bce" and self._has_one_score:
            self.criterion.loss = "cross_entropy"  # which is the same loss there
        if self.criterion.loss in tuple(ELEMENTWISE):
            raise InputError(
                f"{records.key}: the labels of records are classes, which loss: {self.criterion.loss} cannot "
                "train. Remove `loss`, or set model.task: regression if they are quantities."
            )
        if self.pretrained is not None and (self._has_token_types or "text_pair" in first_fields(records)):
            classes = self.class_indices(records)
            encoding = LabelledPairEncoding(self.tokenizer_encoder, "labelled", self.length_limit(), classes)
            return LabelledPairSource(self.tokenize(records, encoding, len(COLUMNS)), self.tokenizer_encoder)
        store = self.tokenize(records, LabelledEncoding(self.encoder, "labelled", self.length_limit()))
        indices = self.labels.indices(store.summary.labels, store.summary.samples)
        named = self.pretrained is not None
        return TokenSource(store, self.encoder.pad_id, named, indices)

    @cached_property
    def _has_token_types(self) -> bool:
        """Whether even a single text has tokens of several types, as in XLNet and Funnel."""
        types = self.tokenizer_encoder.tokenizer("a").get("token_type_ids", ())
        return any(types) and self.config.data.reading.fields != "basic"

    @property
    def _has_one_score(self) -> bool:
        """Whether the pretrained model has a head that gives a single score, as a reranker does."""
        config = self.pretrained.config if self.pretrained else None
        return config is not None and config.num_labels == 1 and self.config.train.keep_score_head

    def output_args(self, train: Source) -> dict[str, Any]:
        names = self.labels.names or []
        if not self._has_one_score or len(names) != 2 or self.config.model.args.get("num_labels", 1) != 1:
            return super().output_args(train)
        # transformers then takes the score for a logit, and its own loss is the binary cross-entropy.
        return {
            "id2label": {0: names[1]},
            "label2id": {names[1]: 0},
            "problem_type": "multi_label_classification",
        }

    def adapt(self, built: BuiltModel) -> None:
        super().adapt(built)
        if len(names := self.labels.names or []) == 2 and len(built.spec.args.get("id2label", names)) == 1:
            message = (
                f'The model keeps its head, whose one score is the logit of "{names[1]}" against '
                f'"{names[0]}". model.args.id2label can order the two the other way.'
            )
            built.notes.append(Note(severity="info", code="one-score", message=message))

    def stand_in_labels(self, tokens: Tensor, outputs: int) -> Tensor:
        return torch.arange(len(tokens)) % 2

    def forward(self, model: nn.Module, batch: Any) -> tuple[Any, Any]:
        output, target = super().forward(model, batch)
        return (output if self.pretrained is None else self._for_each_class(output)), target

    def _for_each_class(self, logits: Tensor) -> Tensor:
        """Return the scores of two classes in place of a single one, which is the logit of the second."""
        return F.pad(logits, (1, 0)) if logits.shape[1] == 1 and len(self.labels.names or ()) == 2 else logits

    def model_loss(self, model: Any, batch: Any, samples: int) -> LossOutput:
        if model.config.num_labels == 1:
            batch = {**batch, "labels": batch["labels"].float().reshape(-1, 1)}
        return super().model_loss(model, batch, samples)

    def scores(self, output: Any, target: Any) -> dict[str, Tensor]:
        logits = getattr(output, "logits", output)
        if self.criterion.loss in tuple(ELEMENTWISE) or not are_classes(logits, target) or logits.ndim != 2:
            return {}
        return count_classes(logits, target.reshape(-1))

    def metrics(self, means: dict[str, float], sums: dict[str, Tensor]) -> dict[str, float]:
        if CONFUSION in sums:
            counts, names = sums[CONFUSION].tolist(), self.labels.names or []
            self.confusion = Confusion(
                classes=[*names, *map(str, range(len(names), len(counts)))], counts=counts
            )
        return {"macro_f1": macro_f1(sums[BY_CLASS])} if BY_CLASS in sums else {}

    def inputs_of(self, records: Sequence[Mapping[str, Any]]) -> tuple[Any, list[Prediction]]:
        if self.pretrained is not None and (
            self._has_token_types or any("text_pair" in each for each in records)
        ):
            return super().inputs_of(records)
        rows, cuts = encode_inputs(self.encoder, [record["text"] for record in records], self.length_limit())
        tokens = pad_sequence(rows, True, self.encoder.pad_id)
        if self.pretrained is None:
            return tokens, cuts
        mask = pad_sequence([torch.ones_like(row) for row in rows], True)
        return {"input_ids": tokens, "attention_mask": mask}, cuts

    def predictions(self, model: Any, logits: Tensor) -> list[Prediction]:
        if (scores := self._for_each_class(logits)) is not logits:
            rows = zip(class_predictions(scores, self.labels.names), logits[:, 0].tolist(), strict=True)
            return [prediction | {"logit": logit} for prediction, logit in rows]
        if self.criterion.loss in tuple(ELEMENTWISE) or logits.shape[1] == 1:
            return [{"prediction": row} for row in logits.float().tolist()]
        return class_predictions(logits, class_names_of(self, model))


def class_names_of(task: Task, model: Any) -> list[str]:
    """Return the names of the classes in the data, or else those in the model's config."""
    return task.labels.names or [name for _, name in sorted(model.config.id2label.items())]


def labels_of(source: Source, count: int) -> Iterator[Any]:
    """Some samples' labels, one at a time, since a user's collate need not pad beyond a micro-batch."""
    for index in spread(source.size or count, count):
        batch = source.fetch(index[None], 0)
        yield batch.get("labels") if isinstance(batch, Mapping) else None
