"""The samples of a Hugging Face job in the order that mpt takes them, and the arithmetic that they need."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mpt.config import Config
from mpt.data.loading.order import SampleOrder
from mpt.errors import InputError
from mpt.tasks.build import Data, build_data

Sample = dict[str, list[int]]  # input_ids and labels, without padding


@dataclass(frozen=True)
class HfWorkload:
    config: Config
    data: Data
    order: SampleOrder

    @classmethod
    def build(cls, config: Config) -> "HfWorkload":
        data, size = build_data(config), config.train.batch_size_for()
        if data.task.name != "causal-lm" or not data.task.takes_fast_path:
            raise InputError(
                "--peers compares a Hugging Face job only as a causal language model, on its own loss"
            )
        if (data.train.size or 0) < size:
            raise InputError(
                f"--peers needs a data set of known size, with at least one batch of {size} samples"
            )
        order = SampleOrder(
            data.train.size, size, seed=config.seed, shuffle=config.data.shuffle, drop_last=True
        )
        return cls(config, data, order)

    @property
    def steps(self) -> int:
        return self.config.train.steps or 0

    def has_dropout(self) -> bool:
        model = self.config.model
        settings = (self.data.pretrained.config.to_dict() if self.data.pretrained else {}) | model.args
        rates = [rate for name, rate in settings.items() if "drop" in name and not name.startswith("summary")]
        return any(rates) or bool(model.lora and model.lora.dropout)

    @property
    def tokenizer(self) -> Any:
        return self.data.pretrained and self.data.pretrained.tokenizer

    def batch(self, step: int) -> list[Sample]:
        indices = self.order.batch(step)
        batch = self.data.train.fetch(indices, self.order.epoch(step))
        if len(batch["input_ids"]) != len(indices):
            raise InputError("--peers cannot give the peers rows of several records: leave the data unpacked")
        tokens = batch["input_ids"].numpy()
        real = (
            batch["attention_mask"].numpy() != 0 if "attention_mask" in batch else np.ones_like(tokens, bool)
        )
        labels = batch["labels"].numpy() if "labels" in batch else tokens
        return [
            {"input_ids": tokens[row, own].tolist(), "labels": labels[row, own].tolist()}
            for row, own in enumerate(real)
        ]

    def samples(self, by_length: bool) -> list[Sample]:
        """All steps' batches end to end. `by_length` sorts within each batch, which changes no step."""
        batches = [self.batch(step) for step in range(self.steps)]
        if by_length:
            batches = [sorted(batch, key=lambda sample: -len(sample["input_ids"])) for batch in batches]
        return [sample for batch in batches for sample in batch]

    def tokens_by_step(self) -> list[int]:
        return [sum(len(sample["input_ids"]) for sample in self.batch(step)) for step in range(self.steps)]
