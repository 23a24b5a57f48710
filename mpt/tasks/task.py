"""The base of every task. A subclass says which records and models it takes, and how to score a batch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from mpt.config import Config
from mpt.config.data import DataConfig
from mpt.data.batches import IGNORE, input_and_target, outline, to_device
from mpt.data.pretrained import Pretrained
from mpt.data.record_set import RecordSet
from mpt.data.records.kinds import Kind
from mpt.data.records.labels import LabelIndex
from mpt.data.source import Source
from mpt.data.text.encoders import ByteEncoder, Encoder, TokenizerEncoder
from mpt.data.text.token_cache import Tokens
from mpt.data.text.tokenizing import RecordEncoding, tally_notes, tokenize
from mpt.errors import InputError
from mpt.fastpath.check import assume_optimizations, choose_optimizations, describe_fallbacks
from mpt.fastpath.path import FastPath
from mpt.models.builtin import sizes_from_data
from mpt.models.spec import BuiltModel, Head, ModelSpec
from mpt.runs.events import Confusion, Note
from mpt.runs.folder import RunFolder
from mpt.tasks.criterion import Criterion
from mpt.tasks.output import LossOutput
from mpt.tasks.own_prediction import batch_of, predict_own
from mpt.tasks.own_terms import losses_differ, probe_tokens
from mpt.tasks.prediction import Prediction, Sampling, device_of
from mpt.tasks.reference_cache import read_checked

DEFAULT_LENGTH = 1024  # of a packed sample
LONGEST_RECORD = 8192  # by default, since one longer record would set the memory of the whole run
DEFAULT_BYTE_WINDOW = 128
OWN_TERMS = (
    "The model adds terms of its own to the loss, so it computes the training loss itself, on padded groups "
    "of samples. A term that is a statistic of one pass depends on how the batch is divided. val_loss leaves "
    "the terms out. train.own_loss_terms=false trains without them."
)


class Task(ABC):
    name: ClassVar[str]  # the value of model.task
    kinds: ClassVar[tuple[Kind, ...]] = ()  # of the records that it learns from
    takes: ClassVar[str] = ""  # those records, in words
    input_field: ClassVar[str | None] = None  # the one that a prediction usually reads
    head: ClassVar[Head | None] = None  # what it loads for model.hf
    pipeline_tag: ClassVar[str | None] = None  # the Hugging Face hub's name for it, in a model card
    losses: ClassVar[tuple[str, ...]] = (
        "cross_entropy",
    )  # the built-in ones for its records; its default first
    own_keys: ClassVar[tuple[str, ...]] = ()  # of the config, which other tasks refuse
    has_classes: ClassVar[bool] = True  # any labels that its records have are names of classes
    own_loss: ClassVar[bool] = False  # the config's `loss` has no place in it
    whole_batch: ClassVar[bool] = False  # `features` and `batch_loss` take the place of `loss`

    def __init__(
        self, config: Config, pretrained: Pretrained | None, labels: LabelIndex, max_length: int | None = None
    ) -> None:
        self.config = config
        self.pretrained = pretrained  # None for a built-in model or a target
        self.labels = labels
        self.max_length = max_length  # None until text has been encoded
        # A language model's kind of training record, or `instructions` for Alpaca's as plain text.
        self.trained_on: str | None = None
        self.criterion = Criterion(config, self.losses[0])
        self.batch_size = config.train.batch_size_for()  # until the training data has been read
        self.notes: list[Note] = []
        self.precomputed: dict[str, Tensor] = {}  # by `precompute`. A run keeps it
        self.confusion: Confusion | None = None  # a classifier's, from the last call of `metrics`
        self.fast_path: FastPath | None = None  # set by `prepare`
        self.skips_blocks = False  # some samples leave some of the model's blocks out
        self.has_own_terms = False  # set by `prepare`: training takes the loss that the model computes

    @classmethod
    def refusal(cls, pretrained: Pretrained | None) -> str | None:
        """What a model must be for this task, such as "an image model", or None if this one is."""
        return None

    @classmethod
    def claims(cls, records: RecordSet | None) -> bool:
        """Return whether records of its kind are meant for it, where several tasks take that kind."""
        return True

    @classmethod
    def snippet(cls, spec: ModelSpec, load: str) -> str:
        """Return Python that uses an export in the folder `path`. The lines in `load` define `model`."""
        return load

    @abstractmethod
    def encode(self, records: RecordSet) -> Source:
        """The samples of a file source. The training data comes first."""

    def require(self, records: RecordSet) -> None:
        """Refuse records of another kind, and the keys that only a language model's text has a use for."""
        if records.kind not in self.kinds:
            raise records.refuse(f"the task {self.name} needs {self.takes}. Map other names with `fields`")
        if records.pack or self.config.data.train_on != "assistant":
            key = f"{records.key}.pack" if records.pack else "data.train_on"
            raise InputError(f"{key} does nothing for the task {self.name}. Remove it.")

    def head_args(self, train: Source | None) -> dict[str, Any]:
        """Return the arguments for `from_pretrained` that follow from the data, if that could be read."""
        return {}

    @property
    def takes_fast_path(self) -> bool:
        """Whether its loss needs no more of a causal language model than each counted token's loss."""
        return False

    def prepare(self, model: nn.Module, check: bool = True) -> list[Note]:
        """Choose how to compute the loss, once the model is on its device. Only `check` runs passes."""
        self.fast_path = FastPath(model) if self.takes_fast_path else None
        self.has_own_terms = check and self._finds_own_terms(model)
        if self.has_own_terms:
            return [Note(severity="info", code="own-loss-terms", message=OWN_TERMS)]
        if self.fast_path is None or not self.config.train.fast_path:
            return []
        compiled = bool(self.config.train.compile)
        if check:
            return describe_fallbacks(choose_optimizations(self.fast_path, compiled))
        assume_optimizations(self.fast_path, compiled)
        return []

    def _finds_own_terms(self, model: nn.Module) -> bool:
        config = self.config
        replaced = self.own_loss or config.step or self.criterion.loss != self.losses[0]
        if self.pretrained is None or replaced or not config.train.own_loss_terms:
            return False
        if (probe := self.probe_batch(model)) is None:
            return False
        batch = to_device(probe, device_of(model))
        return losses_differ(
            model,
            lambda: self.loss(model, batch, 2, False).loss,
            lambda: self.model_loss(model, batch, 2).loss,
            may_grow=True,
        )

    def probe_batch(self, model: Any) -> dict[str, Tensor] | None:
        """Return two made-up samples, on which the model's own loss is compared with the task's."""
        return self.stand_in_batch(probe_tokens(model.config), model.config.num_labels)

    def stand_in_batch(self, tokens: Tensor, outputs: int) -> dict[str, Any]:
        """Return a batch of these rows of tokens with made-up labels, for a head with so many outputs."""
        labels = self.stand_in_labels(tokens, outputs)
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": labels}

    def stand_in_labels(self, tokens: Tensor, outputs: int) -> Tensor:
        return tokens

    def model_loss(self, model: nn.Module, batch: Any, samples: int) -> LossOutput:
        """Return the loss that a Hugging Face model computes when it is given the batch's labels."""
        labels = batch["labels"]
        weight = samples if labels.is_floating_point() else (labels != IGNORE).sum()
        return LossOutput(model(**batch).loss, weight)

    def sample_costs(self, source: Source, indices: np.ndarray, shared_prefixes: bool) -> np.ndarray:
        """The work of each of these samples, in tokens. `source` knows their lengths."""
        return source.lengths_of(indices).astype(np.float64)

    def adapt(self, built: BuiltModel) -> None:  # noqa: B027
        """Change the model that training starts from, or add to the files that are saved with it."""

    def recall(self, run: RunFolder) -> None:
        """Take what `precompute` gave when the run began, so that the starting model is not needed again."""
        if run.reference.is_file():
            self.precomputed = read_checked(run.reference)

    @property
    def needs_starting_model(self) -> bool:
        """Whether a resume must build the model that training started from, for `precompute`."""
        return False

    def precompute(self, start: Callable[[], nn.Module], device: torch.device) -> None:  # noqa: B027
        """Compute what the sources encoded so far need from the model as it was before any training."""

    def forward(self, model: nn.Module, batch: Any) -> tuple[Any, Any]:
        """The model's output for a batch, and the target to compare it with."""
        inputs, target = input_and_target(batch)
        return model(inputs), target

    def loss(self, model: nn.Module, batch: Any, samples: int, score: bool) -> LossOutput:
        """The mean loss of a batch. With `score`, also the sums that `metrics` needs, named `mpt.*`."""
        output, target = self.forward(model, batch)
        result = self.criterion(output, target, samples, score, len(self.labels.names or ()))
        result.sums |= self.scores(output, target) if score else {}
        return result

    def scores(self, output: Any, target: Any) -> dict[str, Tensor]:
        """What `metrics` needs from a batch beside its accuracy."""
        return {}

    def features(self, model: nn.Module, batch: Any) -> tuple[Tensor, ...]:
        """With `whole_batch`: tensors that have a row for each sample."""
        raise NotImplementedError

    def batch_loss(self, model: nn.Module, *features: Tensor) -> LossOutput:
        """With `whole_batch`: the mean loss, from all workers' rows of the features."""
        raise NotImplementedError

    def metrics(self, means: dict[str, float], sums: dict[str, Tensor]) -> dict[str, float]:
        """What a validation reports beside its loss and accuracy."""
        return {}

    def predict(
        self, model: nn.Module, records: Sequence[Mapping[str, Any]], sampling: Sampling
    ) -> list[Prediction]:
        """One prediction for each record, whose fields have their standard names and may lack the answer."""
        batch = batch_of(records, model, self.config)
        return self.predict_batch(model, to_device(batch, device_of(model)), sampling)

    def predict_batch(self, model: nn.Module, batch: Any, sampling: Sampling) -> list[Prediction]:
        """One prediction for each sample of a batch from a user's dataset."""
        if self.pretrained is not None:
            raise InputError(f"to predict for the task {self.name}, give a file of records, not a Dataset.")
        return predict_own(model, batch, self.config, self.labels.names)

    def prompts_of(self, batch: Mapping[str, Tensor]) -> list[tuple[list[int], list[int]]]:
        """For a task that `generates`: the tokens of each sample's prompt, and those of its own answer."""
        return []

    def pictures_of(self, batch: Mapping[str, Tensor], length: int) -> dict[str, Tensor]:
        """Return what the model needs beside a prompt, which is the first tokens of a batch's only sample."""
        return {}

    @property
    def generates(self) -> bool:
        """Whether its predictions are text that the model writes."""
        return self.head is not None and self.head.peft_type in ("CAUSAL_LM", "SEQ_2_SEQ_LM")

    def model_spec(self, sources: Sequence[Source]) -> ModelSpec:
        """What the model takes from `sources`, of which the first is the training data."""
        name, args = self.config.model.name, {}
        if self.pretrained is not None:
            args = self.head_args(sources[0])
        elif name is not None and self.max_length is None:
            args = sizes_from_data(self.config, sources, self.labels.names)
        elif name == "gpt":
            args = {"vocabulary": self.encoder.vocabulary, "context": self.max_length}
        elif name is not None:
            raise InputError(f"the built-in {name} cannot read text. Use model.name: gpt, or model.hf.")
        head = self.head if self.pretrained else None
        return ModelSpec(self.name, head, args, self.labels.names, self.max_length, self.trained_on)

    @cached_property
    def encoder(self) -> Encoder:
        if self.pretrained is None:
            return ByteEncoder()
        return TokenizerEncoder(self.pretrained.tokenizer, self.pretrained.pad_id)

    def length_limit(self, pack: bool = False) -> int:
        """The most tokens in a sequence. The first text source settles it."""
        self.max_length = self.max_length or _max_length(self.config.data, self.pretrained, pack)
        return self.max_length

    def tokenize(self, records: RecordSet, encoding: RecordEncoding, sequences: int = 1) -> Tokens:
        """The cached tokens of `records`, each of which gives that many `sequences`."""
        store = tokenize(records, encoding)
        self.notes += tally_notes(store.summary, records, self.length_limit(), sequences)
        return store


def perplexity(criterion: Criterion, means: dict[str, float]) -> dict[str, float]:
    if criterion.loss != "cross_entropy":
        return {}
    return {"perplexity": math.inf if means["loss"] > 700 else math.exp(means["loss"])}


def split_labels(batch: Any, needed: str = "input_ids") -> tuple[dict[str, Tensor], Tensor | None]:
    """A Hugging Face model's keyword arguments, and the batch's labels if it has any."""
    if not isinstance(batch, Mapping) or needed not in batch:
        raise InputError(
            f"model.hf needs batches with {needed}, but a batch is {outline(batch)}. Or set `step`."
        )
    inputs = dict(batch)
    return inputs, inputs.pop("labels", None)


def _max_length(settings: DataConfig, pretrained: Pretrained | None, pack: bool) -> int:
    asked = settings.max_length
    if pretrained is None:
        return asked or (DEFAULT_BYTE_WINDOW if pack else DEFAULT_LENGTH)
    positions = getattr(pretrained.config.get_text_config(), "max_position_embeddings", None)
    if asked is not None and positions and asked > positions > 0:
        raise InputError(f"data.max_length is {asked}, but {pretrained.name} takes {positions} at most.")
    longest = LONGEST_RECORD if settings.reading.length == "whole" else DEFAULT_LENGTH
    limits = (longest, positions, pretrained.tokenizer.model_max_length)
    return asked or min(limit for limit in limits if limit and limit > 0)
